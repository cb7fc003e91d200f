"""PQN's rounds against the paper's, written row by row with torch's own layers and Adam."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import paceline
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.on_policy.trajectories import RewardScale, make_trajectories
from parts.collecting import as_experience
from parts.references import as_sequential, lambda_returns
from running import read_reports, saved_weights, tiny
from toy_envs import KnownValues

CPU, GAMMA, ACTIONS = torch.device("cpu"), 0.9, 4
LENGTHS, ENDINGS = [5, 1, 7, 3], [1, 0, 2, 0]  # terminated, unfinished, truncated, unfinished
STEPS = sum(LENGTHS)
ACTED_ON = torch.arange(STEPS) + torch.arange(4).repeat_interleave(torch.tensor(LENGTHS))


def make(lam):
    given = {"algorithm": "pqn", "env": "any", "hidden_sizes": [8, 8], "gamma": GAMMA}
    settings = resolve(given | {"lambda": lam, "lr": [[0, 0.02], [1000, 0]], "grad_clip": 2})
    spec = settings.policy_spec(Spaces.of(Box(-5, 5, (3,)), Discrete(ACTIONS)))
    return build_algorithm(settings.training, spec, CPU, seed=0)


def random_round(seed, masks):
    torch.manual_seed(seed)
    allowed = torch.rand(STEPS + len(LENGTHS), ACTIONS) > (0.5 if masks else -1)
    allowed[torch.arange(len(allowed)), torch.randint(ACTIONS, (len(allowed),))] = True
    columns = {
        "obs": torch.randn(len(allowed), 3),
        "reward": torch.randn(STEPS, dtype=torch.float64),
        "behaviour": torch.randn(STEPS, ACTIONS),
        "sample": allowed[ACTED_ON].float().multinomial(1)[:, 0],
    }
    experience = as_experience(LENGTHS, ENDINGS, **{k: v.numpy() for k, v in columns.items()})
    trajectories = make_trajectories([experience], GAMMA, RewardScale(1, GAMMA), False, CPU)
    if masks:
        trajectories.obs["action_mask"] = allowed
    return trajectories, (columns["obs"], allowed, columns["sample"], columns["reward"])


class SlowPqn:
    def __init__(self, algorithm, lam):
        linear = [each for each in as_sequential(algorithm.network) if isinstance(each, nn.Linear)]
        hidden = [part for each in linear[:-1] for part in (each, nn.LayerNorm(8), nn.ReLU())]
        self.q, self.lam = nn.Sequential(*hidden, linear[-1]), lam
        self.adam = torch.optim.Adam(self.q.parameters())

    def begin(self, obs, allowed, actions, rewards):
        self.obs, self.actions, self.targets = obs[ACTED_ON], actions, []
        best = [max(self.q(one)[legal].tolist()) for one, legal in zip(obs, allowed, strict=True)]
        for own, ending in zip(rewards.split(LENGTHS), ENDINGS, strict=True):
            values, best = best[: len(own) + 1], best[len(own) + 1 :]
            self.targets += lambda_returns(own.tolist(), values, ending == 1, GAMMA, self.lam)

    def update(self, rows, step):
        taken = [self.q(self.obs[row])[self.actions[row]] for row in rows]
        errors = [q - self.targets[row] for q, row in zip(taken, rows, strict=True)]
        loss = sum(error**2 for error in errors) / len(rows)
        self.adam.param_groups[0]["lr"] = 0.02 * (1 - step / 1000)
        self.adam.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.q.parameters(), 2)
        self.adam.step()
        figures = {"q_loss": loss.item(), "q_mean": sum(taken).item() / len(rows)}
        return pytest.approx(figures, abs=2e-4)


def figures(update):
    return {key: figure.item() for key, figure in update.figures.items()}


@pytest.mark.parametrize(("lam", "masks"), [(0.65, False), (0.65, True), (0, True), (1, True)])
def test_rounds_equal_a_slow_reference(lam, masks):
    algorithm = make(lam)
    slow = SlowPqn(algorithm, lam)
    for end in (300, 600):
        trajectories, columns = random_round(end, masks)
        rows = algorithm.targets(trajectories)
        slow.begin(*columns)
        assert rows.value_target.tolist() == pytest.approx(slow.targets, abs=1e-4)
        for step, index in enumerate(torch.randint(STEPS, (3, 10)), start=end - 2):
            assert figures(algorithm.update(rows.take(index), step)) == slow.update(index, step)
    trajectories, columns = random_round(0, masks)  # and one that is all a single update
    slow.begin(*columns)
    whole = algorithm.bootstrapped(trajectories)
    assert figures(algorithm.update(whole, 700)) == slow.update(range(STEPS), 700)
    found = algorithm.outputs({"obs": slow.obs})
    torch.testing.assert_close(found, slow.q(slow.obs), atol=1e-3, rtol=0)


def test_a_last_observation_that_allows_no_action_spoils_no_target():
    trajectories, _ = random_round(0, masks=True)
    trajectories.obs["action_mask"][[5, 15]] = False  # after the termination and the truncation
    assert make(0.65).targets(trajectories).value_target.abs().max() < 10


@pytest.mark.slow
@pytest.mark.parametrize("minibatch_size", [32, 64], ids=["minibatches", "whole rounds"])
def test_a_run_bootstraps_through_truncation_and_not_termination(tmp_path, built, minibatch_size):
    def env():
        return gymnasium.wrappers.TransformAction(KnownValues(), lambda _: [0], Discrete(2))

    settings = tiny("pqn", env=env, gamma=GAMMA, hidden_sizes=[32], total_steps=9600, epsilon=1)
    settings |= {"num_envs_per_worker": 16, "train_batch_size": 64, "training_intensity": 1}
    settings |= {"minibatch_size": minibatch_size, "lr": [[0, 0.02], [9600, 0]]}
    paceline.train(settings, tmp_path)
    for values in built[0].network(torch.eye(3)).T:
        assert values.tolist() == pytest.approx([1, GAMMA, -1], abs=0.05)


@pytest.mark.slow
def test_a_run_starts_from_an_earlier_runs_network(tmp_path):
    settings = tiny("pqn", env="CartPole-v1", lr=0.1)
    first = paceline.train(settings, tmp_path / "first").path
    later = paceline.train(settings | {"init_from": first, "lr": 1e-30}, tmp_path / "later").path
    np.testing.assert_equal(saved_weights(later), saved_weights(first))


def test_workers_follow_the_schedule_of_epsilon_and_it_is_reported(tmp_path):
    settings = tiny("pqn", env="CartPole-v1", epsilon=[[0, 1], [100, 0]], total_steps=400)
    settings |= {"lr": 1e-30, "train_batch_size": 200, "minibatch_size": 200}
    settings |= {"rollout_fragment_length": 200, "record_transitions": True}
    summary = paceline.train(settings, tmp_path).summary
    policy, steps = paceline.load_policy(tmp_path), paceline.read_transitions(tmp_path)
    greedy = np.array([policy.act(obs) for obs in steps["obs"]]) == steps["action"]
    assert 0.35 < greedy[:150].mean() < 0.65  # a fragment keeps the level at which it began
    assert greedy[200:].all()
    assert summary["epsilon"] == read_reports(tmp_path)[-1]["epsilon"] == 0


@pytest.mark.parametrize(
    "key",
    ["entropy_coeff", "vf_loss_coeff", "vf_share_layers", "standardize_advantages", "critic_lr"],
)
def test_the_settings_of_an_actor_and_a_critic_are_refused(key):
    with pytest.raises(paceline.InputError, match=f"{key}=.*pqn"):
        resolve({"algorithm": "pqn", "env": "any", key: 1})


def test_a_network_without_a_layer_to_normalise_is_refused():
    with pytest.raises(paceline.InputError, match=r"hidden_sizes=.*needs a layer under pqn"):
        resolve({"algorithm": "pqn", "env": "any", "hidden_sizes": []})
