"""`activation`, `layer_norm` and the critic's sizes and rate reach the networks that they name."""

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import paceline
from paceline_core.policy.networks.layers import Mlp
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.training.batches import Batch, Trajectories
from paceline_learner.training.saving import parts_of
from parts.references import as_sequential

ROWS, AXES, CHOICE = 16, Box(-1, 1, (2,)), Discrete(4)
PLAIN = {"relu": nn.ReLU(), "tanh": nn.Tanh(), "elu": nn.ELU(), "silu": nn.SiLU()}
WITH_CRITIC = [("sac", AXES), ("sac", CHOICE), ("td3", AXES), ("apex_ddpg", AXES), ("a2c", CHOICE)]


def slow_forward(mlp, member, activation, layer_norm, x):
    *hidden, last = as_sequential(mlp, member)[::2]
    for index, layer in enumerate(hidden):
        x = layer(x)
        if layer_norm:
            gain, bias = (each[member] for each in mlp.norms[index].parameters())
            spread = (x.var(dim=1, keepdim=True, correction=0) + 1e-5).sqrt()
            x = gain * (x - x.mean(dim=1, keepdim=True)) / spread + bias
        x = PLAIN[activation](x)
    return last(x)


@pytest.mark.parametrize("copies", [None, 2])
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("activation", PLAIN)
def test_an_mlp_and_its_gradient_equal_plain_layers(activation, layer_norm, copies):
    torch.manual_seed(0)
    mlp = Mlp([3, 6, 5, 2], torch.default_generator, copies, activation, layer_norm)
    for gain_or_bias in mlp.norms.parameters():
        nn.init.normal_(gain_or_bias)
    x, member = torch.randn(7, 3, requires_grad=True), 1 if copies else ...
    outs = mlp(x)[member], slow_forward(mlp, member, activation, layer_norm, x)
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outs))


def build(name, actions, **own):
    settings = resolve({"algorithm": name, "env": "any", "hidden_sizes": [8]}, own)
    spec = settings.policy_spec(Spaces.of(Box(-5, 5, (3,)), actions))
    return build_algorithm(settings.training, spec, torch.device("cpu"), seed=0)


@pytest.mark.parametrize(("name", "actions"), WITH_CRITIC)
def test_actors_critics_and_targets_are_built_as_asked(name, actions):
    own = {"activation": "tanh", "layer_norm": True, "critic_hidden_sizes": [6, 5]}
    algorithm, widths = build(name, actions, **own), set()
    parts = nn.ModuleList(part for part in parts_of(algorithm) if isinstance(part, nn.Module))
    for mlp in (module for module in parts.modules() if isinstance(module, Mlp)):
        widths.add(tuple(weight.shape[-1] for weight in mlp.weights[:-1]))
        x, member = torch.randn(7, mlp.weights[0].shape[-2]), 0 if mlp.weights[0].ndim > 2 else ...
        torch.testing.assert_close(mlp(x)[member], slow_forward(mlp, member, "tanh", True, x))
    assert widths == {(8,), (6, 5)}
    assert algorithm.policy.network.weights[0].shape == (3, 8)
    policy = algorithm.policy
    assert policy.spec.weight_bytes == sum(each.nbytes for each in policy.state_dict().values())


def encoder(space):
    return nn.Linear(3, 3)


def one_update(algorithm, actions, step):
    torch.manual_seed(0)
    action = torch.randint(4, (ROWS,)) if actions is CHOICE else torch.rand(ROWS, 2)
    obs, reward, ones = torch.randn(ROWS + 1, 3), torch.randn(ROWS), torch.ones(ROWS)
    if hasattr(algorithm, "targets"):
        rows, logits = torch.arange(ROWS), torch.zeros(ROWS, 4)
        steps = Trajectories({"obs": obs}, rows, action, logits, reward, ones, rows == ROWS - 1)
        return algorithm.update(algorithm.targets(steps), step)
    batch = Batch({"obs": obs[:-1]}, action, reward, ones, {"obs": obs[1:]}, ones)
    return algorithm.update(batch, step)


@pytest.mark.parametrize(("name", "actions"), WITH_CRITIC)
def test_each_part_learns_at_its_rate(name, actions):
    """Adam's first step moves a weight by the rate, whatever its gradient."""
    algorithm = build(name, actions, lr=0.01, critic_lr=[[0, 0], [10, 0.06]], encoder=encoder)
    critic = algorithm.networks.critic if name == "a2c" else algorithm.critics
    rates = [
        (algorithm.policy.network.weights[-1], 0.01),
        (critic.weights[0], 0.03),
        (next(algorithm.features.parameters()), 0.01 if name == "a2c" else 0.03),
        *([(algorithm.log_alpha, 0.01)] if name == "sac" else []),
    ]
    before = [weight.detach().clone() for weight, _ in rates]
    one_update(algorithm, actions, step=5)
    moved = [(new - old).abs().max().item() for (new, _), old in zip(rates, before, strict=True)]
    assert moved == pytest.approx([rate for _, rate in rates], rel=0.01)


def test_a_critic_too_large_to_train_is_refused_before_it_is_built():
    settings = {"algorithm": "sac", "env": "Pendulum-v1", "num_workers": 0}
    with pytest.raises(paceline.InputError, match=r"^critic_hidden_sizes=.*one critic would take"):
        paceline.plan(settings | {"critic_hidden_sizes": [60_000, 60_000]})
    with pytest.raises(paceline.InputError, match=r"^hidden_sizes=.*one critic would take"):
        paceline.plan(settings | {"algorithm": "flash_sac", "hidden_sizes": [3000, 3000]})
