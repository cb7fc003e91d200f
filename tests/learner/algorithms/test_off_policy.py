"""Each update against the paper's, written with separate networks and plain Adam."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution

from paceline_core.data.fragment import Experience, Slices
from paceline_core.data.moments import Moments
from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.off_policy.loop import make_batches
from parts.references import as_sequential

LOW, HIGH = np.float32([0, -3]), np.float32([10, 1])
CONTINUOUS = Spaces.of(Box(-5, 5, (3,)), Box(LOW, HIGH))
DISCRETE = Spaces.of(Box(-5, 5, (3,)), Discrete(4, start=-1))
CASES = {
    "sac": ("sac", CONTINUOUS),
    "discrete sac": ("sac", DISCRETE),
    "td3": ("td3", CONTINUOUS),
    "ddpg": ("ddpg", CONTINUOUS),
    "apex_ddpg": ("apex_ddpg", CONTINUOUS),
    "dqn": ("dqn", DISCRETE),
    "apex_dqn": ("apex_dqn", DISCRETE),
    "qr dqn": ("dqn", DISCRETE),
    "qr apex_dqn": ("apex_dqn", DISCRETE),
}
ROWS = 16
STEPS = [100, 200, 300, 400, 500, 600]
LR = [[0, 0.02], [1000, 0.0]]


def make(case, device="cpu", **changes):
    name, spaces = CASES[case]
    own = {"target_network_update_freq": 250} if "dqn" in name else {"tau": 0.1}
    own |= {"num_quantiles": 3} if case.startswith("qr") else {}
    base = {"algorithm": name, "env": "any", "hidden_sizes": (8, 8), "lr": LR, **own}
    settings = resolve(base, changes)
    rng, count = np.random.default_rng(0), len(STEPS) * ROWS
    rows = {
        "obs": rng.normal(size=(count, 3)).astype(np.float32),
        "next_obs": rng.normal(size=(count, 3)).astype(np.float32),
        "reward": rng.normal(size=count),
        "discount": rng.choice([0, 0.81, 0.9], count),
        "weight": rng.random(count),
        "action": spaces.action_leaf.uniform(rng, count),
    }
    device = torch.device(device)
    algorithm = build_algorithm(settings.training, settings.policy_spec(spaces), device, seed=0)
    if algorithm.policy.features.filter is not None:
        algorithm.policy.features.filter.adopt(Moments(1, np.ones(3), np.full(3, 4.0)))
    if name == "dqn":  # a target that disagrees, so that it matters which of the two chooses
        for last in (algorithm.target_network.weights[-1], algorithm.target_network.biases[-1]):
            last.data.neg_()
    return algorithm, make_batches(rows, ROWS, spaces, device), rows


def as_list(critics):
    return nn.ModuleList(as_sequential(critics, i) for i in range(len(critics.weights[0])))


def descend(optimiser, loss, step):
    optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / 1000)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.item()


def follow(target, source):
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.data = 0.9 * old.data + 0.1 * new.data


def q_of(critics, obs, action):
    return [critic(torch.hstack([obs, action]))[:, 0] for critic in critics]


def unit(action):
    return 2 * (action - torch.tensor(LOW)) / torch.tensor(HIGH - LOW) - 1


def regress(optimiser, qs, target, weight, step):
    """The loss, and each row's error."""
    loss = sum((weight * (q - target) ** 2).mean() for q in qs) / len(qs)
    return descend(optimiser, loss, step), sum((q - target).abs() for q in qs) / len(qs)


class SlowSac:
    target_entropy = -2

    def __init__(self, sac):
        self.actor, self.critics = as_sequential(sac.policy.network), as_list(sac.critics)
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = torch.tensor(0.5).log().requires_grad_()
        groups = self.critics.parameters(), self.actor.parameters(), [self.log_alpha]
        self.optimisers = [torch.optim.Adam(group) for group in groups]
        self.noise = torch.Generator().manual_seed(1)

    def soft_value(self, critics, obs, alpha):
        out, tanh = self.actor(obs), TanhTransform(cache_size=1)
        mean, std = out[:, :2], out[:, 2:].exp()
        action = tanh(mean + std * torch.randn(ROWS, 2, generator=self.noise))
        log_prob = TransformedDistribution(Normal(mean, std), tanh).log_prob(action).sum(1)
        return torch.minimum(*q_of(critics, obs, action)) - alpha * log_prob, -log_prob.mean()

    def taken(self, obs, action):
        return q_of(self.critics, obs, unit(action))

    def update(self, step, obs, action, reward, discount, next_obs, weight):
        alpha = self.log_alpha.exp().item()
        target = reward + discount * self.soft_value(self.targets, next_obs, alpha)[0].detach()
        loss, errors = regress(self.optimisers[0], self.taken(obs, action), target, weight, step)
        value, entropy = self.soft_value(self.critics, obs, alpha)
        excess = entropy.item() - self.target_entropy
        figures = {
            "critic_loss": loss,
            "actor_loss": descend(self.optimisers[1], -value.mean(), step),
            "alpha_loss": descend(self.optimisers[2], self.log_alpha * excess, step),
        }
        follow(self.targets, self.critics)
        return errors, {**figures, "alpha": alpha, "entropy": entropy.item()}

    def pairs(self, sac):
        yield as_sequential(sac.policy.network), self.actor
        yield as_list(sac.critics), self.critics
        yield as_list(sac.target_critics), self.targets


class SlowDiscreteSac(SlowSac):
    target_entropy = np.log(2)

    def soft_value(self, critics, obs, alpha):
        policy, q = Categorical(logits=self.actor(obs)), torch.minimum(*(c(obs) for c in critics))
        terms = [
            policy.probs[:, a] * (q[:, a] - alpha * policy.log_prob(torch.tensor(a)))
            for a in range(4)
        ]
        return sum(terms), policy.entropy().mean()

    def taken(self, obs, action):
        return [critic(obs)[range(ROWS), action + 1] for critic in self.critics]


class SlowTd3:
    def __init__(self, td3, delay=2, noise=0.4):
        self.actor, self.critics = as_sequential(td3.policy.network), as_list(td3.critics)
        self.target_actor, self.targets = copy.deepcopy((self.actor, self.critics))
        self.optimisers = [torch.optim.Adam(n.parameters()) for n in (self.critics, self.actor)]
        self.delay, self.std, self.noise = delay, noise, torch.Generator().manual_seed(1)

    def update(self, step, obs, action, reward, discount, next_obs, weight):
        noise = (self.std * torch.randn(ROWS, 2, generator=self.noise)).clip(-0.8, 0.8)
        next_action = (self.target_actor(next_obs).tanh() + noise).clip(-1, 1)
        next_q = torch.stack(q_of(self.targets, next_obs, next_action)).min(0).values
        target, qs = reward + discount * next_q.detach(), q_of(self.critics, obs, unit(action))
        loss, errors = regress(self.optimisers[0], qs, target, weight, step)
        figures = {"critic_loss": loss}
        if STEPS.index(step) % self.delay == 0:
            value = q_of(self.critics, obs, self.actor(obs).tanh())[0]
            figures["actor_loss"] = descend(self.optimisers[1], -value.mean(), step)
            follow(self.target_actor, self.actor)
            follow(self.targets, self.critics)
        return errors, figures

    def pairs(self, td3):
        yield as_sequential(td3.policy.network), self.actor
        yield as_sequential(td3.target_actor), self.target_actor
        yield as_list(td3.critics), self.critics
        yield as_list(td3.target_critics), self.targets


def slow_ddpg(ddpg):
    assert len(as_list(ddpg.critics)) == 1
    return SlowTd3(ddpg, delay=1, noise=0)


class SlowDqn:
    def __init__(self, dqn, double=True, dueling=True):
        self.network, self.target = map(as_sequential, (dqn.network, dqn.target_network))
        self.optimiser = torch.optim.Adam(self.network.parameters())
        self.double, self.dueling = double, dueling

    def values(self, network, obs):
        out = network(obs)
        return [out[0] + a - sum(out[1:]) / 4 for a in out[1:]] if self.dueling else list(out)

    def update(self, step, obs, action, reward, discount, next_obs, weight):
        qs, errors, losses = [], [], []
        for row in range(ROWS):
            later = self.values(self.target, next_obs[row])
            judged = self.values(self.network, next_obs[row]) if self.double else later
            target = reward[row] + discount[row] * later[judged.index(max(judged))].item()
            qs.append(self.values(self.network, obs[row])[action[row] + 1])
            errors.append(error := abs(qs[-1] - target))
            losses.append(weight[row] * (error**2 / 2 if error < 1 else error - 0.5))
        loss = descend(self.optimiser, sum(losses) / ROWS, step)
        if step in (300, 500):  # the first at or past 250 and 500
            self.target = copy.deepcopy(self.network)
        return torch.stack(errors), {"q_loss": loss, "q_mean": sum(qs).item() / ROWS}

    def pairs(self, dqn):
        yield as_sequential(dqn.policy.network), self.network
        yield as_sequential(dqn.target_network), self.target


class SlowQrDqn(SlowDqn):
    """Algorithm 1 and equation 10 of the paper, for three quantiles, one pair at a time."""

    def quantiles(self, network, obs):
        out = list(network(obs).split(3))
        return [out[0] + a - sum(out[1:]) / 4 for a in out[1:]] if self.dueling else out

    def update(self, step, obs, action, reward, discount, next_obs, weight):
        qs, errors, loss = [], [], 0
        for row in range(ROWS):
            later = self.quantiles(self.target, next_obs[row])
            judged = self.quantiles(self.network, next_obs[row]) if self.double else later
            best = max(range(4), key=lambda a, judged=judged: sum(judged[a]))
            targets = [reward[row] + discount[row] * each for each in later[best].tolist()]
            guesses = self.quantiles(self.network, obs[row])[action[row] + 1]
            for level, guess in zip([1 / 6, 3 / 6, 5 / 6], guesses, strict=True):
                for u in (target - guess for target in targets):
                    huber = u**2 / 2 if abs(u) < 1 else abs(u) - 0.5
                    loss += weight[row] * abs(level - int(u < 0)) * huber / 3
            qs.append(sum(guesses) / 3)
            errors.append(abs(qs[-1] - sum(targets) / 3))
        loss = descend(self.optimiser, loss / ROWS, step)
        if step in (300, 500):
            self.target = copy.deepcopy(self.network)
        return torch.stack(errors), {"q_loss": loss, "q_mean": sum(qs).item() / ROWS}


@pytest.mark.parametrize(
    ("case", "changes", "reference"),
    [
        ("sac", {"initial_alpha": 0.5}, SlowSac),
        ("discrete sac", {"initial_alpha": 0.5}, SlowDiscreteSac),
        ("td3", {"target_noise": 0.4, "target_noise_clip": 0.8}, SlowTd3),
        ("ddpg", {}, slow_ddpg),
        ("apex_ddpg", {}, slow_ddpg),
        ("dqn", {}, SlowDqn),
        ("dqn", {"double_q": False}, lambda dqn: SlowDqn(dqn, double=False)),
        ("dqn", {"double_q": False, "dueling": False}, lambda dqn: SlowDqn(dqn, False, False)),
        ("qr dqn", {}, SlowQrDqn),
        ("qr dqn", {"double_q": False, "dueling": False}, lambda qr: SlowQrDqn(qr, False, False)),
    ],
)
@pytest.mark.parametrize("filtered", [False, True])
def test_updates_equal_a_slow_reference(case, changes, reference, filtered):
    filters = {"observation_filter": "MeanStdFilter"} if filtered else {}
    algorithm, batches, rows = make(case, **changes, **filters)
    slow = reference(algorithm)
    if filtered:
        rows |= {name: (rows[name] - 1) / 2 for name in ("obs", "next_obs")}
    for index, (batch, step) in enumerate(zip(batches, STEPS, strict=True)):
        raw = {name: torch.tensor(column[index * ROWS :][:ROWS]) for name, column in rows.items()}
        figures, _, errors, _ = algorithm.update(batch, step)
        slow_errors, slow_figures = slow.update(step, **raw)
        assert {k: v.item() for k, v in figures.items()} == pytest.approx(slow_figures, abs=1e-4)
        assert errors.tolist() == pytest.approx(slow_errors.tolist(), abs=1e-4)
    for fast, plain in slow.pairs(algorithm):
        torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["apex_dqn", "qr apex_dqn", "apex_ddpg"])
def test_a_workers_estimates_give_the_errors_that_the_learner_finds(case):
    algorithm, (batch, *_), rows = make(case, observation_filter="MeanStdFilter")
    ones, zeros = np.ones(ROWS, int), np.zeros(ROWS, int)
    obs = np.stack([rows["obs"], rows["next_obs"]], axis=1)[:ROWS].reshape(-1, 3)
    slices = Slices(zeros, zeros, ones, zeros, zeros, zeros)  # of one step each
    sent = algorithm.policy.with_values(
        Experience(slices, {"obs": obs}, {"action": rows["action"][:ROWS]})
    )
    target = rows["reward"][:ROWS] + rows["discount"][:ROWS] * sent.observations["value"][1::2]
    errors = abs(target - sent.steps["action_value"])
    np.testing.assert_allclose(errors, algorithm.update(batch, 0).errors, atol=1e-5)


def trained(case, device="cpu", **changes):
    algorithm, batches, _ = make(case, device, **changes)
    for batch, step in zip(batches, STEPS, strict=True):
        update = algorithm.update(batch, step)
    return algorithm.policy.network.weights[-1].tolist(), update


CHANGES = {
    "hidden_sizes": (8,),
    "activation": "elu",
    "layer_norm": True,
    "critic_hidden_sizes": (8,),
    "critic_lr": 0.02,
    "observation_filter": "MeanStdFilter",
    "lr": 0.02,
    "grad_clip": 0.001,
    "tau": 0.5,
    "initial_alpha": 0.1,
    "target_entropy": 1.38,
    "twin_q": False,
    "policy_delay": 3,
    "target_noise": 0.9,
    "target_noise_clip": 0.01,
    "target_network_update_freq": 1,
    "double_q": False,
    "dueling": False,
    "num_quantiles": 3,
}
# These act in the shards and workers, and have tests of their own.
ELSEWHERE = {"gamma", "epsilon", "exploration_noise", "exploration_spread"}
ELSEWHERE |= {"encoder", "encoder_config", "algorithm_config", "frame_stack", "clip_rewards"}
ELSEWHERE |= {"recurrent", "recurrent_size", "max_seq_len", "burn_in"}


@pytest.mark.parametrize("case", ["sac", "discrete sac", "td3", "dqn"])
def test_every_setting_changes_the_policy(case):
    fields = ALGORITHMS[CASES[case][0]].settings.model_fields
    usual, _ = trained(case)
    assert trained(case)[0] == usual
    for key in fields.keys() - ELSEWHERE - {"worker_side_prioritization"}:
        assert trained(case, **{key: CHANGES[key]})[0] != usual, key


@pytest.mark.parametrize("case", CASES)
def test_an_update_makes_no_tensor_on_the_default_device(case):
    """With another default, any tensor that is not put beside the data makes the update fail."""
    algorithm, batches, _ = make(case, grad_clip=1, observation_filter="MeanStdFilter")
    with torch.device("meta"):
        figures, _, errors, _ = [algorithm.update(batch, 300) for batch in batches][-1]
    assert all(t.device.type == "cpu" and t.isfinite().all() for t in (errors, *figures.values()))


@pytest.mark.cuda
def test_every_algorithm_trains_on_cuda():
    for case in CASES:
        changes = {"grad_clip": 1, "observation_filter": "MeanStdFilter"}
        weights, (figures, _, errors, _) = trained(case, "cuda", **changes)
        assert all(t.is_cuda and t.isfinite().all() for t in (errors, *figures.values()))
        assert weights != make(case, "cuda", **changes)[0].policy.network.weights[-1].tolist()
