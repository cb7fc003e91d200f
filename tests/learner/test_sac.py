import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from paceline_core.errors import InputError
from paceline_core.settings.algorithms import SacSettings
from paceline_core.spaces import Spaces
from paceline_core.weights import dump_policy
from paceline_learner.algorithms.sac import Sac
from paceline_learner.batch import make_batches
from paceline_learner.devices import choose_device

LOW, HIGH = np.float32([0, -3]), np.float32([10, 1])
SPACES = Spaces.of(Box(-5, 5, (3,)), Box(LOW, HIGH))
ROWS = 16


def make(device="cpu", **changes):
    settings = SacSettings(**{"hidden_sizes": (8, 8), "lr": 0.01, "tau": 0.1, **changes})
    rng, count = np.random.default_rng(0), 4 * ROWS
    rows = {
        "obs": rng.normal(size=(count, 3)).astype(np.float32),
        "next_obs": rng.normal(size=(count, 3)).astype(np.float32),
        "reward": rng.normal(size=count),
        "terminated": rng.random(count) < 0.3,
        **SPACES.action.uniform(rng, count),
    }
    batches = make_batches(rows, ROWS, SPACES, settings.gamma, torch.device(device))
    return Sac(settings, SPACES, torch.device(device), seed=0), batches, rows


def as_sequential(mlp, member=...):
    layers = []
    for weight, bias in zip(mlp.weights, mlp.biases, strict=True):
        layer = nn.Linear(*weight.shape[-2:])
        layer.load_state_dict({"weight": weight[member].T, "bias": bias[member][0]})
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class SlowSac:
    """The paper's update, with separate networks, distribution objects and plain Adam."""

    def __init__(self, sac):
        self.actor = as_sequential(sac.policy.network)
        self.critics = nn.ModuleList(as_sequential(sac.critics, member) for member in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = torch.tensor(0.5).log().requires_grad_()
        groups = self.critics.parameters(), self.actor.parameters(), [self.log_alpha]
        self.optimisers = [torch.optim.Adam(group, 0.01) for group in groups]
        self.noise = torch.Generator().manual_seed(1)

    def draw(self, obs):
        out, tanh = self.actor(obs), TanhTransform(cache_size=1)
        mean, std = out[:, :2], out[:, 2:].exp()
        action = tanh(mean + std * torch.randn(ROWS, 2, generator=self.noise))
        return action, TransformedDistribution(Normal(mean, std), tanh).log_prob(action).sum(1)

    def step(self, index, loss):
        self.optimisers[index].zero_grad()
        loss.backward()
        self.optimisers[index].step()
        return loss.item()

    def update(self, obs, next_obs, reward, terminated, action):
        def q(critics, obs, action):
            return [critic(torch.hstack([obs, action]))[:, 0] for critic in critics]

        alpha = self.log_alpha.exp().item()
        next_action, next_log_prob = self.draw(next_obs)
        value = torch.minimum(*q(self.targets, next_obs, next_action)) - alpha * next_log_prob
        target = torch.where(terminated, reward, reward + 0.9 * value).detach().float()
        unit = 2 * (action - torch.tensor(LOW)) / torch.tensor(HIGH - LOW) - 1
        errors = [((each - target) ** 2).mean() for each in q(self.critics, obs, unit)]
        losses = {"critic_loss": self.step(0, sum(errors) / 2)}

        new_action, log_prob = self.draw(obs)
        new_q = torch.minimum(*q(self.critics, obs, new_action))
        losses["actor_loss"] = self.step(1, (alpha * log_prob - new_q).mean())
        losses["alpha_loss"] = self.step(2, -(self.log_alpha * (log_prob.detach() - 2)).mean())
        for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            old.data = 0.9 * old.data + 0.1 * new.data
        return {**losses, "alpha": alpha, "entropy": -log_prob.mean().item()}


def test_updates_equal_a_slow_reference():
    sac, batches, rows = make(gamma=0.9, initial_alpha=0.5)
    slow = SlowSac(sac)
    for index, batch in enumerate(batches):
        raw = {name: torch.tensor(column[index * ROWS :][:ROWS]) for name, column in rows.items()}
        losses = {name: value.item() for name, value in sac.update(batch).items()}
        assert losses == pytest.approx(slow.update(**raw), abs=1e-4)

    pairs = [(as_sequential(sac.policy.network), slow.actor)]
    for member in range(2):
        pairs.append((as_sequential(sac.critics, member), slow.critics[member]))
        pairs.append((as_sequential(sac.target_critics, member), slow.targets[member]))
    for fast, reference in pairs:
        torch.testing.assert_close(fast.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)


def outcome(**changes):
    sac, batches, _ = make(**changes)
    for batch in batches:
        sac.update(batch)
    return dump_policy(sac.policy)[-200:]  # the header's order varies


CHANGES = {
    "hidden_sizes": (8,),
    "gamma": 0.5,
    "lr": 0.02,
    "grad_clip": 0.001,
    "tau": 0.5,
    "initial_alpha": 0.1,
    "target_entropy": 5,
}


@pytest.mark.parametrize("key", SacSettings.model_fields)
def test_every_setting_changes_the_policy(key):
    assert outcome() == outcome() != outcome(**{key: CHANGES[key]})


def test_an_update_makes_no_tensor_on_the_default_device():
    """With another default, any tensor that is not put beside the data makes the update fail."""
    sac, batches, _ = make(grad_clip=1)
    with torch.device("meta"):
        losses = [sac.update(batch) for batch in batches][-1]
    assert all(value.device.type == "cpu" and value.isfinite() for value in losses.values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_sac_trains_on_cuda():
    sac, batches, _ = make("cuda", grad_clip=1)
    before = dump_policy(sac.policy)[-200:]
    losses = [sac.update(batch) for batch in batches][-1]
    assert all(value.is_cuda and value.isfinite() for value in losses.values())
    assert dump_policy(sac.policy)[-200:] != before


@pytest.mark.parametrize(("gpus", "chosen"), [(0, "cpu"), (1, "cuda")])
def test_auto_takes_cuda_when_there_is_one(monkeypatch, gpus, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert choose_device("auto").type == chosen
    with pytest.raises(InputError, match="device='cuda:1'"):
        choose_device("cuda:1")
