"""FlashSAC against the paper's, written with torch's own layers, separate critics and loops."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from paceline_core.data.returns import ReturnSizes
from paceline_core.settings.resolve import SettingsError, resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.algorithms.flash_sac import projected
from paceline_learner.off_policy.loop import make_batches
from paceline_learner.training.saving import state_of

SPACES = Spaces.of(Box(-5, 5, (3,)), Box(0, 10, (2,)))
ROWS, UPDATES = 12, 5
ATOMS = np.linspace(-5, 5, 11).tolist()
SETTINGS = {
    "algorithm": "flash_sac",
    "env": "any",
    "hidden_sizes": [4],
    "critic_hidden_sizes": [6, 6],
    "num_atoms": len(ATOMS),
    "lr": 0.02,
    "critic_lr": 0.03,
    "tau": 0.1,
    "initial_alpha": 0.5,
}


def make(returns=(-2.0, 2.0), **changes):
    settings, cpu = resolve(SETTINGS, changes), torch.device("cpu")
    rng, count = np.random.default_rng(0), UPDATES * ROWS
    rows = {
        "obs": rng.normal(size=(count, 3)).astype(np.float32),
        "next_obs": rng.normal(1, 2, size=(count, 3)).astype(np.float32),
        "reward": rng.normal(0, 6, size=count),
        "discount": rng.choice([0, 0.81, 0.9], count),
        "weight": rng.random(count),
        "action": SPACES.action_leaf.uniform(rng, count),
    }
    algorithm = build_algorithm(settings.training, settings.policy_spec(SPACES), cpu, seed=0)
    algorithm.return_scale.adopt(ReturnSizes.of(np.array(returns)))
    return algorithm, make_batches(rows, ROWS, SPACES, cpu)


def linear(weight, bias=None):
    layer = nn.Linear(*reversed(weight.shape), bias=bias is not None)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def batch_norm(norm, index):
    layer = nn.BatchNorm1d(norm.scale.shape[1], momentum=0.01)
    ours = norm.scale, norm.shift, norm.mean, norm.variance
    theirs = layer.weight, layer.bias, layer.running_mean, layer.running_var
    for own, their in zip(ours, theirs, strict=True):
        their.data = own[index, :, 0].detach().clone()
    return layer


class Plain(nn.Module):
    """One copy of a residual network, with its present weights."""

    def __init__(self, network, index=0):
        super().__init__()
        self.first = nn.Sequential(
            batch_norm(network.norm, index), linear(network.embed.weight[index])
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(
                    linear(block.widen.weight[index]),
                    batch_norm(block.inner_norm, index),
                    nn.ReLU(),
                ),
                *(
                    linear(block.narrow.weight[index]),
                    batch_norm(block.outer_norm, index),
                    nn.ReLU(),
                ),
            )
            for block in network.blocks
        )
        self.rms = nn.RMSNorm(network.gain.shape[1], eps=1e-6)
        self.rms.weight.data = network.gain[index, :, 0].detach().clone()
        self.head = linear(network.head.weight[index], network.bias[index, 0])

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.rms(x))

    @torch.no_grad()
    def renormalise(self):
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                for unit in layer.weight:
                    unit /= unit.norm()
            elif isinstance(layer, nn.BatchNorm1d | nn.RMSNorm):
                length = torch.cat([*layer.parameters()]).norm()
                for part in layer.parameters():
                    part *= math.sqrt(len(part)) / length


def slow_projection(probs, returns):
    shares = [0.0] * len(ATOMS)
    for prob, value in zip(probs, returns, strict=True):
        for place, atom in enumerate(ATOMS):  # which lie 1 apart
            shares[place] += prob * max(0, 1 - abs(min(max(value, -5), 5) - atom))
    return shares


def mean_of(probs):
    return probs @ torch.tensor(ATOMS)


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.item()


class SlowFlashSac:
    def __init__(self, fast, divisor):
        self.actor, self.divisor = Plain(fast.actor), divisor
        self.critics = nn.ModuleList(Plain(fast.critics, index) for index in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = torch.tensor(0.5).log().requires_grad_()
        self.adam_actor = torch.optim.Adam(self.actor.parameters(), 0.02)
        self.adam_alpha = torch.optim.Adam([self.log_alpha], 0.02)
        self.adam_critics = torch.optim.Adam(self.critics.parameters(), 0.03)
        self.noise = torch.Generator().manual_seed(1)

    def draw(self, out, noise):
        mean, std = out[:, :2], (-10 + 6 * (1 + out[:, 2:].tanh())).exp()
        mean, std, tanh = mean.double(), std.double(), TanhTransform(cache_size=1)
        action = tanh(mean + std * noise)
        log_prob = TransformedDistribution(Normal(mean, std), tanh).log_prob(action).sum(1)
        return action.float(), log_prob.float()

    def step_actor(self, obs, next_obs):
        out = self.actor.train()(torch.vstack([obs, next_obs]))[:ROWS]
        action, log_prob = self.draw(out, torch.randn(ROWS, 2, generator=self.noise))
        pairs, alpha = torch.hstack([obs, action]), self.log_alpha.exp().item()
        q = torch.minimum(*(mean_of(critic(pairs).softmax(1)) for critic in self.critics.eval()))
        entropy = -log_prob.mean().item()
        excess = entropy - 2 * Normal(0.0, 0.15).entropy()
        figures = {
            "actor_loss": descend(self.adam_actor, (alpha * log_prob - q).mean()),
            "alpha_loss": descend(self.adam_alpha, self.log_alpha.exp() * excess),
        }
        self.actor.renormalise()
        return figures | {"alpha": alpha, "entropy": entropy}

    def update(self, batch, with_actor):
        obs, next_obs = batch.obs["obs"], batch.next_obs["obs"]
        noise = torch.randn(ROWS, 2, generator=self.noise)
        figures = self.step_actor(obs, next_obs) if with_actor else {}
        with torch.no_grad():
            action, log_prob = self.draw(self.actor.eval()(next_obs), noise)
            taken = batch.action / 5 - 1
            pairs = torch.vstack([torch.hstack([obs, taken]), torch.hstack([next_obs, action])])
            later = [target(pairs)[ROWS:].softmax(1) for target in self.targets.train()]
        target, alpha = [], self.log_alpha.exp().item()
        for row in range(ROWS):
            reward, discount = batch.reward[row].item() / self.divisor, batch.discount[row].item()
            returns = [reward + discount * (z - alpha * log_prob[row].item()) for z in ATOMS]
            lower = min((each[row] for each in later), key=mean_of)
            target.append(slow_projection(lower.tolist(), returns))
        target, logits = torch.tensor(target), [c(pairs)[:ROWS] for c in self.critics.train()]
        losses = [nn.functional.cross_entropy(each, target, reduction="none") for each in logits]
        figures["critic_loss"] = descend(self.adam_critics, (batch.weight * sum(losses)).mean() / 2)
        for critic in self.critics:
            critic.renormalise()
        for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            old.data = 0.9 * old.data + 0.1 * new.data
        errors = sum((mean_of(each.softmax(1)) - mean_of(target)).abs() for each in logits) / 2
        return errors, figures | {"reward_scale": 1 / self.divisor}


def numbers(network, buffers=True):
    state = network.state_dict() if buffers else dict(network.named_parameters())
    return {name: each for name, each in state.items() if each.is_floating_point()}


@pytest.mark.parametrize(
    ("returns", "divisor"), [((-2.0, 2.0), 2), ((-15.0, -14.0), 3)], ids=["spread", "largest"]
)
def test_updates_equal_a_slow_reference(returns, divisor):
    fast, batches = make(returns)
    slow = SlowFlashSac(fast, divisor)
    for index, batch in enumerate(batches):
        figures, _, errors, _ = fast.update(batch, 0)
        slow_errors, slow_figures = slow.update(batch, with_actor=index % 2 == 0)
        assert {k: v.item() for k, v in figures.items()} == pytest.approx(slow_figures, abs=1e-4)
        assert errors.tolist() == pytest.approx(slow_errors.tolist(), abs=1e-4)
    close = {"atol": 2e-4, "rtol": 0}
    torch.testing.assert_close(numbers(Plain(fast.actor)), numbers(slow.actor), **close)
    for index in range(2):
        critic, target = Plain(fast.critics, index), Plain(fast.target_critics, index)
        torch.testing.assert_close(numbers(critic), numbers(slow.critics[index]), **close)
        plain = numbers(slow.targets[index], buffers=False)
        torch.testing.assert_close(numbers(target, buffers=False), plain, **close)


def test_returns_on_an_atom_or_past_the_last_keep_all_their_probability():
    returns = torch.tensor([[-9, -5, -4, -0.25, 0, 1, 3.5, 4, 4.9, 5, 70]])
    probs = torch.arange(1.0, 12)[None] / 66
    expected = slow_projection(probs[0].tolist(), returns[0].tolist())
    assert projected(probs, returns, 5)[0].tolist() == pytest.approx(expected, abs=1e-6)
    assert sum(expected) == pytest.approx(1)


def test_every_unit_starts_with_weights_of_length_one():
    fast, _ = make()
    for name, weight in [*fast.actor.named_parameters(), *fast.critics.named_parameters()]:
        if name.endswith("weight"):
            assert weight.norm(dim=2).flatten().tolist() == pytest.approx(
                [1] * weight[..., 0].numel()
            )
    assert not torch.equal(*fast.critics.embed.weight)


@pytest.mark.parametrize("earlier", [1, 2], ids=["critics", "actor too"])
def test_a_batch_that_is_not_finite_reaches_no_weight_or_running_statistic(earlier):
    fast, batches = make()
    for batch in batches[:earlier]:
        fast.update(batch, 0)
    kept = ("policy", "critics", "target_critics", "log_alpha")
    before = {key: state_of(fast)[key] for key in kept}
    batches[-1].next_obs["obs"][0, 0] = math.inf
    assert not fast.update(batches[-1], 0).kept
    np.testing.assert_equal({key: state_of(fast)[key] for key in kept}, before)


def test_the_policy_acts_on_each_row_alone_even_while_it_is_trained():
    fast, batches = make()
    fast.update(batches[0], 0)
    obs, before = batches[1].obs["obs"].numpy(), state_of(fast.policy)
    together = fast.policy.act({"obs": obs})["action"]
    alone = [fast.policy.act({"obs": row[None]})["action"][0] for row in obs]
    np.testing.assert_allclose(together, alone, atol=1e-5)
    np.testing.assert_equal(state_of(fast.policy), before)


def test_by_default_it_has_the_published_size_which_plan_knows():
    settings = resolve({"algorithm": "flash_sac", "env": "any"})
    spec = settings.policy_spec(SPACES)
    fast = build_algorithm(settings.training, spec, torch.device("cpu"), seed=0)
    assert [block.widen.weight.shape for block in fast.actor.blocks] == [(1, 512, 128)] * 2
    assert [block.widen.weight.shape for block in fast.critics.blocks] == [(2, 1024, 256)] * 2
    assert spec.weight_bytes == sum(each.nbytes for each in fast.policy.state_dict().values())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("hidden_sizes", [], "the same width for each residual block"),
        ("hidden_sizes", [400, 300], "the same width for each residual block"),
        ("critic_hidden_sizes", [64, 32], "the same width for each residual block"),
        ("layer_norm", True, "not a setting of flash_sac"),
        ("num_atoms", 1, "num_atoms"),
    ],
)
def test_networks_that_it_cannot_build_are_refused(key, value, message):
    with pytest.raises(SettingsError, match=message):
        resolve(SETTINGS, {key: value})
