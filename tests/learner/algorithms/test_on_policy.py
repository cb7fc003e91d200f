"""Whole training rounds against the papers', written with `torch.distributions` and plain Adam."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.distributions import kl_divergence

import paceline
from paceline_core.data.moments import Moments
from paceline_core.policy.networks.layers import GaussianMlp
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.algorithms.ppo import adapted
from paceline_learner.on_policy.trajectories import RewardScale, make_trajectories
from parts.collecting import as_experience
from parts.references import as_sequential, slow_gae, slow_vtrace, torch_distribution
from running import tiny

LENGTHS, ENDINGS = [5, 1, 7, 3], [1, 0, 2, 0]
GAMMA, LAMBDA = 0.9, 0.8
BASE = {
    "env": "any",
    "hidden_sizes": [8, 8],
    "observation_filter": "MeanStdFilter",
    "gamma": GAMMA,
    "lambda": LAMBDA,
    "lr": 0.02,
    "entropy_coeff": [[0, 0.5], [1000, 0]],
    "vf_loss_coeff": 0.7,
    "grad_clip": 2,
}
CLIPPED = {"clip_param": [[0, 0.2], [1000, 0.1]]}
VTRACE = {"vtrace_clip_rho_threshold": 1.5, "vtrace_clip_pg_rho_threshold": 1.2}
CASES = {
    "ppo": CLIPPED | {"algorithm": "ppo", "vf_clip_param": 0.05, "kl_target": 0.1},
    "a2c": {"algorithm": "a2c", "vf_share_layers": True},
    "impala": VTRACE | {"algorithm": "impala"},
    "appo": VTRACE
    | CLIPPED
    | {"algorithm": "appo", "target_network_update_freq": 500, "standardize_advantages": True},
}


def make(case, discrete, device="cpu", central=False, **changes):
    spaces = Spaces.of(Box(-5, 5, (3,)), Discrete(4) if discrete else Box(0, 10, (2,)))
    spaces = spaces.model_copy(update={"state_size": 2 * central})
    settings = resolve(BASE, CASES[case], changes)
    spec, device = settings.policy_spec(spaces), torch.device(device)
    algorithm = build_algorithm(settings.training, spec, device, seed=0)
    algorithm.policy.features.filter.adopt(Moments(1, np.ones(3), np.full(3, 4.0)))
    return algorithm


def random_round(seed, discrete, device="cpu", central=False):
    """Its behaviour is unlike the learner's policy, so that every clip is met on both sides."""
    torch.manual_seed(seed)
    behaviour = 0.6 * torch.randn(sum(LENGTHS), 4) - 0.3
    columns = {
        "obs": torch.randn(sum(LENGTHS) + len(LENGTHS), 3),
        "reward": torch.randn(sum(LENGTHS), dtype=torch.float64),
        "behaviour": behaviour,
        "sample": torch_distribution(behaviour, discrete).sample(),
    }
    experience = as_experience(LENGTHS, ENDINGS, **{k: v.numpy() for k, v in columns.items()})
    if central:  # and unlike in each round, so that stale statistics would show
        columns["state"] = (1 + seed / 300) * torch.randn(len(columns["obs"]), 2) + seed / 200
        experience.observations["state"] = columns["state"].numpy()
    scale, device = RewardScale(1, GAMMA), torch.device(device)
    return make_trajectories([experience], GAMMA, scale, False, device), columns


class Slow:
    def __init__(self, algorithm, case, discrete):
        self.case, self.discrete, self.kl_coeff = case, discrete, 0.2 if case == "ppo" else 0
        self.actor = as_sequential(algorithm.networks.actor)
        self.critic = as_sequential(algorithm.networks.critic)
        if not discrete:
            self.actor.log_std = nn.Parameter(torch.full((2,), -0.5))
        self.target = copy.deepcopy(self.actor)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.adam = torch.optim.Adam(self.parameters, lr=0.02)
        self.states = []  # those that earlier rounds acted in

    def policy(self, obs, actor=None):
        actor = actor or self.actor
        out = actor(obs[:, :3])
        if not self.discrete:
            out = torch.hstack([out, actor.log_std.repeat(len(obs), 1)])
        return torch_distribution(out, self.discrete)

    def value(self, obs):
        """Any state follows the three numbers of the observation."""
        own = self.actor[:-1](obs[:, :3]) if self.case == "a2c" else obs[:, :3]
        return self.critic(torch.hstack([own, obs[:, 3:]]))[:, 0]

    def standardised(self, state):
        seen = np.array(self.states or [[-1, -1], [1, 1]])
        return torch.tensor((state.numpy() - seen.mean(0)) / seen.std(0)).clamp(-10, 10).float()

    @torch.no_grad()
    def begin(self, obs, reward, behaviour, sample, state=None):
        obs, rows = (obs - 1) / 2, [length + 1 for length in LENGTHS]
        if state is not None:
            obs = torch.hstack([obs, self.standardised(state)])
            self.state = torch.cat([each[:-1] for each in state.split(rows)])
            self.states += self.state.tolist()
        slices = obs.split(rows)
        self.obs, self.sample = torch.cat([each[:-1] for each in slices]), sample
        self.behaviour = torch_distribution(behaviour, self.discrete)
        self.mu, self.old_value = self.behaviour.log_prob(sample).exp(), self.value(self.obs)
        evaluated = self.policy(self.obs, self.target if self.case == "appo" else None)
        self.evaluated = evaluated.log_prob(sample).exp()

        targets, advantages = [], []
        ratios = (self.evaluated / self.mu).split(LENGTHS)
        for own, rewards, ratio, ending in zip(
            slices, reward.split(LENGTHS), ratios, ENDINGS, strict=True
        ):
            values = self.value(own).tolist()
            facts = rewards.tolist(), values, ending == 1, GAMMA, LAMBDA
            if self.case in ("ppo", "a2c"):
                advantage = slow_gae(*facts)
                target = np.add(advantage, values[:-1]).tolist()
            else:
                target, advantage = slow_vtrace(*facts, ratio.tolist(), 1.5)
            targets, advantages = targets + target, advantages + advantage
        if self.case in ("ppo", "appo"):
            advantages = (np.array(advantages) - np.mean(advantages)) / np.std(advantages)
        self.targets, self.advantages = torch.tensor(targets), torch.tensor(advantages).float()
        self.clipped = []

    def objective(self, log_pi, clip, rows):
        pi, advantage = log_pi.exp(), self.advantages
        if self.case == "a2c":
            return pi / self.mu * advantage
        if self.case == "impala":
            return (pi / self.mu).clamp(max=1.2).detach() * advantage * log_pi
        ratio = pi / self.mu
        if self.case == "appo":
            ratio = (self.mu / self.evaluated).clamp(max=2) * ratio
            advantage = (self.evaluated / self.mu).clamp(max=1.2) * advantage
        self.clipped += [not 1 - clip <= each <= 1 + clip for each in ratio[rows].tolist()]
        return advantage * torch.where(
            advantage > 0, ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip)
        )

    def update(self, rows, step):
        policy, value = self.policy(self.obs), self.value(self.obs)
        objective = self.objective(policy.log_prob(self.sample), 0.2 - step / 10_000, rows)
        policy_loss = (self.kl_coeff * kl_divergence(self.behaviour, policy) - objective)[rows]
        vf_loss = (value - self.targets) ** 2
        if self.case == "ppo":
            near = self.old_value + (value - self.old_value).clamp(-0.05, 0.05)
            vf_loss = vf_loss.max((near - self.targets) ** 2)
        figures = policy_loss.mean(), vf_loss[rows].mean(), policy.entropy()[rows].mean()
        self.adam.zero_grad()
        (figures[0] + 0.7 * figures[1] - (0.5 - step / 2000) * figures[2]).backward()
        nn.utils.clip_grad_norm_(self.parameters, 2)
        self.adam.step()
        return dict(zip(["policy_loss", "vf_loss", "entropy"], as_numbers(figures), strict=True))

    def finish(self, step):
        targets, values = self.targets.numpy(), self.old_value.numpy()
        figures = {
            "explained_variance": 1 - np.var(targets - values) / np.var(targets),
            "clip_fraction": np.mean(self.clipped or 0),
        }
        if self.case in ("impala", "appo"):
            if step == 600:  # the one round's end at which another 500 steps have passed
                self.target = copy.deepcopy(self.actor)
            return figures
        kl = kl_divergence(self.behaviour, self.policy(self.obs)).mean().item()
        self.kl_coeff *= 2 if kl > 0.15 else 0.5 if kl < 0.1 / 1.5 else 1
        return figures | {"kl": kl, "kl_coeff": self.kl_coeff}


def as_numbers(tensors):
    return [tensor.item() for tensor in tensors]


def assert_same(figures, slow_figures):
    assert {k: v.item() for k, v in figures.items()} == pytest.approx(slow_figures, abs=2e-4)


@pytest.mark.parametrize(("discrete", "central"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("case", CASES)
def test_rounds_equal_a_slow_reference(case, discrete, central, monkeypatch):
    monkeypatch.setattr("paceline_learner.training.round_networks._MOST_FEATURES", 7 * 3)
    monkeypatch.setattr("paceline_learner.algorithms.ppo._UPDATES_BETWEEN_KLS", 1)
    algorithm = make(case, discrete, central=central)
    slow = Slow(algorithm, case, discrete)
    for end in (300, 600, 900, 950):
        trajectories, columns = random_round(end, discrete, central=central)
        rows = algorithm.targets(trajectories)
        slow.begin(**columns)
        for step, index in enumerate(torch.randint(sum(LENGTHS), (3, 10)), start=end - 2):
            assert_same(algorithm.update(rows.take(index), step).figures, slow.update(index, step))
        assert_same(algorithm.finish_round(trajectories, end), slow.finish(end))
    trajectories, columns = random_round(0, discrete, central=central)  # all in a single update
    slow.begin(**columns)
    whole = algorithm.bootstrapped(trajectories)
    assert_same(algorithm.update(whole, 960).figures, slow.update(slice(None), 960))
    state = {"state": slow.state} if central else {}
    out, values = algorithm.networks({"obs": 2 * slow.obs[:, :3] + 1} | state)
    assert kl_divergence(slow.policy(slow.obs), torch_distribution(out, discrete)).max() < 1e-5
    torch.testing.assert_close(values, slow.value(slow.obs), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("before", "kl_over_target", "after"),
    [
        (0.2, 1.51, 0.4),
        (0.2, 1.49, 0.2),
        (0.2, 0.67, 0.2),
        (0.2, 0.66, 0.1),
        (1e4, 9, 1e4),
        (1.5e-4, 0, 1e-4),
        (1e-9, 0, 1e-9),
    ],
)
def test_the_kl_penalty_adapts_within_its_range(before, kl_over_target, after):
    assert adapted(before, kl_over_target) == after


def test_an_update_past_kl_stop_changes_no_weight():
    trajectories, _ = random_round(0, discrete=True)
    for kl_stop, skipped in ((0.01, True), (9, False)):
        algorithm = make("ppo", True, kl_stop=kl_stop, kl_coeff=0)
        before = algorithm.policy.network.weights[0].clone()
        update = algorithm.update(algorithm.targets(trajectories), 0)
        assert (update.stopped, update.kept) == (skipped, not skipped)
        assert torch.equal(algorithm.policy.network.weights[0], before) == skipped


@pytest.mark.parametrize(("discrete", "central"), [(True, False), (False, True)])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_round_stays_on_the_learners_device(case, discrete, central, device):
    """With another default, any tensor that is not put beside the data makes the round fail."""
    algorithm = make(case, discrete, device, central)
    trajectories, _ = random_round(0, discrete, device, central)
    with torch.device("meta"):
        rows = algorithm.targets(trajectories)
        figures = algorithm.update(rows, 600).figures | algorithm.finish_round(trajectories, 600)
    assert all(t.device.type == device and t.isfinite() for t in figures.values())


@pytest.mark.parametrize(("algorithm", "passes"), [("impala", 20), ("a2c", 22)])
def test_a_round_of_one_update_takes_one_pass_through_the_actor(tmp_path, spy, algorithm, passes):
    """A2C makes another for the KL that it reports, in every tenth round."""
    rows = spy(GaussianMlp, "output", lambda out, *_: len(out))
    settings = tiny(algorithm, minibatch_size=8, training_intensity=1, total_steps=160)
    assert paceline.train(settings | {"reproducible": True}, tmp_path).summary["updates"] == 20
    assert sum(count > 1 for count in rows) == passes  # workers act on one row


def test_a_run_that_began_with_a_batch_norm_goes_on_with_whole_rounds(tmp_path):
    own = {"encoder": lambda space: nn.BatchNorm1d(3), "env_config": {"lengths": [99]}}
    settings = tiny("a2c", minibatch_size=8, training_intensity=1, rollout_fragment_length=8)
    with mock.patch("paceline.planning.preflight.own_code_faults", return_value=[]):
        paceline.train(settings | own | {"total_steps": 8}, tmp_path)
    assert paceline.resume(tmp_path, total_steps=24).summary["updates"] == 3
