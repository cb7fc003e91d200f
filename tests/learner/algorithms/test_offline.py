"""IQL, TD3+BC and behaviour cloning against their papers, one row at a time."""

import copy
import re

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import nn
from torch.distributions import Normal

from paceline_core.settings.algorithms.offline import BcSettings, IqlSettings, Td3BcSettings
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.training.batches import Batch
from parts.references import as_sequential

LOW, HIGH = np.float32([0, -3]), np.float32([10, 1])
VECTOR, AXES, CHOICE = Box(-5, 5, (3,)), Box(LOW, HIGH), Discrete(4, start=-1)
ROWS, UPDATES, TAU = 12, 5, 0.1
ONES = torch.ones(ROWS)
RATES = {"lr": [[0, 0.02], [10, 0.0]], "critic_lr": 0.01}
IQL = {"expectile": 0.8, "beta": 6, "max_advantage_weight": 1.2, "tau": TAU, **RATES}
TD3_BC = {"q_weight": 1.5, "target_noise": 0.4, "tau": TAU, **RATES}


def build(kind, actions, observations=VECTOR, **own):
    settings = kind(**{"hidden_sizes": (8, 8), **own})
    spec = settings.policy_spec(Spaces.of(observations, actions), prioritized=False)
    return build_algorithm(settings, spec, torch.device("cpu"), seed=0)


def batch_of(actions, seed):
    """A third of the Box actions lie on a bound. Discrete ones come with masks."""
    rng = np.random.default_rng(seed)
    obs, next_obs = ({"obs": each} for each in torch.tensor(rng.normal(size=(2, ROWS, 3))).float())
    if actions is AXES:
        action = torch.tensor(LOW + rng.uniform(-0.25, 1.25, (ROWS, 2)).clip(0, 1) * (HIGH - LOW))
        action = action.float()
    else:
        action = torch.tensor(rng.integers(-1, 3, ROWS))
        obs["action_mask"] = torch.tensor(rng.random((ROWS, 4)) < 0.5)
        obs["action_mask"][range(ROWS), action + 1] = True
    reward, discount = rng.normal(size=ROWS), rng.choice([0, 0.81, 0.9], ROWS)
    return Batch(obs, action, *torch.tensor(np.float32([reward, discount])), next_obs, ONES)


def rows_of(batch):
    """Each row's state, action, reward, discount, next state and allowed actions."""
    for row in range(ROWS):
        action, allowed = batch.action[row], None
        if action.ndim:
            action = 2 * (action - torch.tensor(LOW)) / torch.tensor(HIGH - LOW) - 1
        else:
            action, allowed = int(action) + 1, batch.obs["action_mask"][row]
        state, later = batch.obs["obs"][row], batch.next_obs["obs"][row]
        yield state, action, batch.reward[row], batch.discount[row], later, allowed


def twins(critics):
    return nn.ModuleList(as_sequential(critics, each) for each in range(2))


def q_of(critic, state, action):
    return (
        critic(state)[action] if isinstance(action, int) else critic(torch.cat([state, action]))[0]
    )


def log_softmax(logits, action, allowed):
    return logits[action] - sum(each.exp() for each in logits[allowed]).log()


def take_step(adam, losses, lr):
    adam.param_groups[0]["lr"] = lr
    adam.zero_grad()
    (loss := sum(losses) / len(losses)).backward()
    adam.step()
    return loss.item()


def actor_lr(update):
    return 0.02 - 0.002 * update


@torch.no_grad()
def soften(targets, sources):
    for target, source in zip(targets.parameters(), sources.parameters(), strict=True):
        target += TAU * (source - target)


class SlowIql:
    """Equations 5, 6 and 7, in the order of the authors' code."""

    def __init__(self, iql):
        self.actor, self.value = as_sequential(iql.policy.network), as_sequential(iql.value_network)
        self.critics, self.targets = twins(iql.critics), twins(iql.critics)
        self.log_std = torch.zeros(len(iql.log_std), requires_grad=True)
        groups = [*self.actor.parameters(), self.log_std], self.value.parameters()
        self.adams = [torch.optim.Adam(each) for each in (*groups, self.critics.parameters())]
        self.capped = set()

    def log_prob(self, state, action, allowed):
        if allowed is not None:
            return log_softmax(self.actor(state), action, allowed)
        return Normal(self.actor(state).tanh(), self.log_std.exp()).log_prob(action).sum()

    def gap(self, state, action):
        return min(q_of(each, state, action).item() for each in self.targets) - self.value(state)[0]

    def update(self, rows, update):
        gaps = [self.gap(state, action) for state, action, *_ in rows]
        value_loss = take_step(self.adams[1], [abs(0.8 - int(u < 0)) * u**2 for u in gaps], 0.01)
        weights, imitation, values, errors = [], [], [], []
        for state, action, reward, discount, later, allowed in rows:
            weights.append(min(np.exp(6 * self.gap(state, action).item()), 1.2))
            imitation.append(-weights[-1] * self.log_prob(state, action, allowed))
            for critic in self.critics:
                values.append(q_of(critic, state, action))
                errors.append((reward + discount * self.value(later).item() - values[-1]) ** 2)
        self.capped |= {weight == 1.2 for weight in weights}
        figures = {
            "value_loss": value_loss,
            "actor_loss": take_step(self.adams[0], imitation, actor_lr(update)),
            "critic_loss": take_step(self.adams[2], errors, 0.01),
            "advantage_weight": np.mean(weights),
            "q_mean": sum(values).item() / len(values),
        }
        soften(self.targets, self.critics)
        return figures

    def pairs(self, iql):
        assert self.capped == {False, True}
        torch.testing.assert_close(iql.log_std, self.log_std)
        yield as_sequential(iql.value_network), self.value
        yield twins(iql.critics), self.critics
        yield twins(iql.target_critics), self.targets


class SlowTd3Bc:
    """Equations 3 and 5, on TD3."""

    def __init__(self, fast):
        self.actor, self.critics = as_sequential(fast.policy.network), twins(fast.critics)
        self.target_actor, self.targets = copy.deepcopy((self.actor, self.critics))
        self.adams = [torch.optim.Adam(each.parameters()) for each in (self.actor, self.critics)]
        self.noise = torch.Generator().manual_seed(1)

    def update(self, rows, update):
        errors, noises = [], 0.4 * torch.randn(ROWS, 2, generator=self.noise)
        for (state, action, reward, discount, later, _), noise in zip(rows, noises, strict=True):
            chosen = (self.target_actor(later).tanh() + noise.clip(-0.5, 0.5)).clip(-1, 1)
            target = reward + discount * min(q_of(c, later, chosen).item() for c in self.targets)
            errors += [(q_of(critic, state, action) - target) ** 2 for critic in self.critics]
        figures = {"critic_loss": take_step(self.adams[1], errors, 0.01)}
        if update % 2:
            return figures
        values = [q_of(self.critics[0], state, self.actor(state).tanh()) for state, *_ in rows]
        scale = 1.5 / np.mean([abs(value.item()) for value in values])
        gaps = [((self.actor(state).tanh() - action) ** 2).mean() for state, action, *_ in rows]
        losses = [gap - scale * value for gap, value in zip(gaps, values, strict=True)]
        take_step(self.adams[0], losses, actor_lr(update))
        soften(self.target_actor, self.actor)
        soften(self.targets, self.critics)
        mean = sum(values).item() / ROWS
        own = {"actor_loss": -scale * mean, "bc_loss": sum(gaps).item() / ROWS, "q_mean": mean}
        return figures | own

    def pairs(self, fast):
        yield as_sequential(fast.target_actor), self.target_actor
        yield twins(fast.critics), self.critics
        yield twins(fast.target_critics), self.targets


class SlowBc:
    def __init__(self, bc):
        self.actor = as_sequential(bc.policy.network)
        self.log_std = torch.zeros(bc.policy.spec.log_stds, requires_grad=True)
        self.adam = torch.optim.Adam([*self.actor.parameters(), self.log_std])

    def loss(self, state, action, allowed):
        out = self.actor(state)
        if allowed is not None:
            return -log_softmax(out, action, allowed)
        if len(self.log_std):
            return -Normal(out, self.log_std.exp()).log_prob(action).sum()
        return sum((out.tanh() - action) ** 2) / 2

    def update(self, rows, update):
        losses = [self.loss(state, action, allowed) for state, action, *_, allowed in rows]
        return {"bc_loss": take_step(self.adam, losses, actor_lr(update))}

    def pairs(self, bc):
        if len(self.log_std):
            torch.testing.assert_close(bc.policy.network.log_std, self.log_std)
        return []


CASES = {
    "iql": (IqlSettings, AXES, IQL, SlowIql),
    "discrete iql": (IqlSettings, CHOICE, IQL, SlowIql),
    "td3_bc": (Td3BcSettings, AXES, TD3_BC, SlowTd3Bc),
    "bc": (BcSettings, AXES, {"lr": RATES["lr"]}, SlowBc),
    "gaussian bc": (BcSettings, AXES, {"lr": RATES["lr"], "squash_actions": False}, SlowBc),
    "discrete bc": (BcSettings, CHOICE, {"lr": RATES["lr"]}, SlowBc),
}


@pytest.mark.parametrize("case", CASES)
def test_updates_equal_a_slow_reference(case):
    kind, actions, own, reference = CASES[case]
    fast = build(kind, actions, **own)
    slow = reference(fast)
    for update in range(UPDATES):
        batch = batch_of(actions, update)
        figures = {name: each.item() for name, each in fast.update(batch, update).figures.items()}
        assert figures == pytest.approx(slow.update([*rows_of(batch)], update), abs=1e-4)
    for found, wanted in [(as_sequential(fast.policy.network), slow.actor), *slow.pairs(fast)]:
        torch.testing.assert_close(found.state_dict(), wanted.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["iql", "td3_bc", "bc", "gaussian bc"])
def test_a_dataset_whose_actions_all_lie_on_the_bounds_is_learned(case):
    kind, _, own, _ = CASES[case]
    algorithm, batch = build(kind, AXES, **own | {"lr": 0.03}), batch_of(AXES, 0)
    action = torch.where(batch.obs["obs"][:, :2] > 0, torch.tensor(HIGH), torch.tensor(LOW))
    batch = batch._replace(action=action, reward=ONES, discount=0 * ONES)
    assert all(algorithm.update(batch, 0).kept for _ in range(120))
    missed = (algorithm.policy(batch.obs)["action"] - action).abs() / torch.tensor(HIGH - LOW)
    assert missed.mean() < 0.1  # of the range; 0.5 untrained


def test_iql_joins_the_good_halves_of_bad_episodes_and_cloning_does_not():
    """From state 0, action 0 leads on to state 1, where action 0 pays 1 and the usual one -1.

    Action 1 in state 0 pays nothing. It is both the commoner and, on the data's mean, the better.
    """
    rows = [(0, 0, 0, 1)] * 2 + [(0, 1, 0, 0)] * 4 + [(1, 0, 1, 0)] * 2 + [(1, 1, -1, 0)] * 4
    state, action, reward, discount = torch.tensor(rows).T
    batch = Batch(
        {"obs": state}, action, reward.float(), 1.0 * discount, {"obs": 0 * state + 1}, ONES
    )

    def learned(kind, **own):
        algorithm = build(kind, Discrete(2), Discrete(2), lr=0.02, **own)
        for update in range(150):
            algorithm.update(batch, update)
        return algorithm.policy({"obs": torch.arange(2)})["action"].tolist()

    assert learned(IqlSettings, expectile=0.9, tau=0.2) == [0, 0]
    assert learned(IqlSettings, expectile=0.5, tau=0.2) == [1, 0]
    assert learned(BcSettings) == [1, 1]


@pytest.mark.parametrize("case", ["iql", "td3_bc", "discrete bc"])
def test_an_encoder_learns(case):
    kind, actions, own, _ = CASES[case]
    algorithm = build(kind, actions, Box(0, 255, (8, 8, 1), np.uint8), encoder="small", **own)
    before = copy.deepcopy(algorithm.policy.features.state_dict())
    obs = {"obs": torch.arange(ROWS * 64).view(ROWS, 8, 8, 1).to(torch.uint8)}
    assert algorithm.update(batch_of(actions, 0)._replace(obs=obs, next_obs=obs), 0).kept
    after = algorithm.policy.features.state_dict()
    assert before
    assert not any(torch.equal(before[name], after[name]) for name in before)


def test_iql_reads_its_target_critics_through_its_target_encoder():
    obs = {"obs": torch.arange(ROWS * 64).view(ROWS, 8, 8, 1).to(torch.uint8)}
    batch, losses = batch_of(AXES, 0)._replace(obs=obs, next_obs=obs), set()
    for shift in (0, 0.1):
        iql = build(IqlSettings, AXES, Box(0, 255, (8, 8, 1), np.uint8), encoder="small")
        for weight in iql.target_features.parameters():
            weight.add_(shift)
        losses.add(iql.update(batch, 0).figures["value_loss"].item())
    assert len(losses) == 2


@pytest.mark.parametrize(
    ("settings", "actions", "words"),
    [
        (IqlSettings(), MultiDiscrete([2, 2]), "one Box of floats or one Discrete"),
        (BcSettings(), MultiBinary(2), "one Box of floats or one Discrete"),
        (BcSettings(), Dict(only=AXES), "one Box of floats or one Discrete"),
        (Td3BcSettings(), CHOICE, "use iql or bc"),
        (IqlSettings(), Box(0, np.inf, (1,)), "unbounded.*squash_actions=false"),
        (BcSettings(squash_actions=False), CHOICE, "no effect on Discrete"),
    ],
)
def test_actions_that_do_not_suit_are_refused(settings, actions, words):
    assert re.search(words, settings.why_incompatible(Spaces.of(VECTOR, actions)))


def test_unsquashed_cloning_takes_unbounded_actions():
    unbounded = Box(-np.inf, np.inf, (2,))
    assert not BcSettings(squash_actions=False).why_incompatible(Spaces.of(VECTOR, unbounded))
    bc = build(BcSettings, unbounded, squash_actions=False, lr=0.05)
    batch = batch_of(AXES, 0)._replace(action=torch.full((ROWS, 2), 3.0))
    for update in range(100):
        bc.update(batch, update)
    torch.testing.assert_close(bc.policy(batch.obs)["action"], batch.action, atol=0.5, rtol=0)
