"""What the off-policy settings do to whole runs."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import paceline
from paceline_actors.acting import Actor
from paceline_learner.algorithms.sac import Sac
from running import TINY, slow, train_in_threads, wait_for

LOCKSTEP = TINY | {"num_workers": 0, "max_lead_steps": 0}
# The weights never move, so that the final policy says what was greedy all along.
FROZEN = TINY | {"lr": 1e-30, "training_intensity": 0.001, "record_transitions": True}


def env_for(algorithm):
    return {"env": "toy_envs:Chain", "env_config": {"discrete": "dqn" in algorithm}}


@pytest.mark.parametrize(
    ("algorithm", "workers", "envs", "length", "batch", "others"),
    [
        ("td3", 1, 1, 4, 8, {}),
        slow("ddpg", 1, 8, 4, 8, {"prioritized_replay": True}),
        ("dqn", 0, 8, 1, 32, {"n_step": 3, "learning_starts": 0, "max_lead_steps": 0}),
        slow("apex_dqn", 3, 2, 1, 4, {"learning_starts": 0, "max_lead_steps": 0}),
        ("apex_ddpg", 2, 3, 7, 50, {"batch_mode": "complete_episodes", "max_lead_steps": 1}),
        ("sac", 2, 1, 2, 16, {"n_step": 5, "prioritized_replay": True, "num_replay_shards": 3}),
    ],
)
def test_intensity_4_is_held_in_any_layout(
    tmp_path, algorithm, workers, envs, length, batch, others
):
    settings = TINY | env_for(algorithm) | others
    settings |= {
        "algorithm": algorithm,
        "training_intensity": 4,
        "num_workers": workers,
        "num_envs_per_worker": envs,
        "rollout_fragment_length": length,
        "train_batch_size": batch,
        "total_steps": 150,
    }
    summary = train_in_threads(settings, tmp_path).summary
    earned = Fraction(4) * (summary["steps_sampled"] - settings["learning_starts"])
    assert summary["steps_sampled"] >= 150
    assert (summary["updates"], summary["steps_trained"]) == (
        earned // batch,
        earned // batch * batch,
    )


def test_a_run_shorter_than_one_window_still_makes_its_updates(tmp_path):
    settings = {"n_step": 4, "rollout_fragment_length": 1, "learning_starts": 0, "total_steps": 1}
    settings |= {"env_config": {"lengths": [99]}, "training_intensity": 8}
    summary = paceline.train(LOCKSTEP | settings, tmp_path).summary
    assert (summary["steps_sampled"], summary["updates"], summary["replay_size"]) == (4, 4, 1)


def test_the_learners_errors_decide_what_is_drawn(tmp_path, monkeypatch):
    """An algorithm that finds an error only in the rows of step 2 soon gets nothing else."""
    drawn, update = [], Sac.update

    def only_step_2(sac, batch, step):
        drawn.append(batch.obs["obs"][:, 2])
        return update(sac, batch, step)._replace(errors=(drawn[-1] == 2) * 1e6)

    monkeypatch.setattr(Sac, "update", only_step_2)
    settings = {"prioritized_replay": True, "prioritized_replay_alpha": 1, "num_replay_shards": 2}
    settings |= {"learning_starts": 15, "total_steps": 16, "training_intensity": 400}
    paceline.train(LOCKSTEP | settings, tmp_path)
    assert (len(drawn), set(torch.cat(drawn[:8]).tolist())) == (50, {0, 1, 2, 3, 4})
    assert set(torch.cat(drawn[-16:]).tolist()) == {2}


def test_refused_priorities_are_reported(tmp_path, monkeypatch):
    update = Sac.update
    monkeypatch.setattr(Sac, "update", lambda *a: update(*a)._replace(errors=torch.ones(8) / 0))
    settings = {"prioritized_replay": True, "total_steps": 48}
    summary = paceline.train(LOCKSTEP | settings, tmp_path).summary
    # Ten calls of one batch each; the errors of the last two have no call to ride on.
    assert (summary["updates"], summary["priorities_refused"]) == (10, 8 * 8)


def test_epsilon_follows_the_steps_of_all_workers_together(tmp_path):
    settings = {"algorithm": "dqn", "epsilon": [[2000, 1], [6000, 0]], "total_steps": 8000}
    settings |= {"num_workers": 2, "num_envs_per_worker": 20, "rollout_fragment_length": 5}
    result = train_in_threads(FROZEN | env_for("dqn") | settings, tmp_path)
    steps, policy = paceline.read_transitions(result.path), paceline.load_policy(result.path)
    other = steps["action"] != np.take([policy.act(state) for state in range(3)], steps["obs"])
    assert other.mean() == pytest.approx((2000 + 4000 / 2) / 8000 / 2, abs=0.025)
    assert other[:1500].mean() == pytest.approx(0.5, abs=0.06)
    assert other[-1500:].mean() < 0.1  # one worker's fragments may be counted late
    assert result.summary["epsilon"] == 0


@pytest.mark.parametrize("algorithm", ["apex_dqn", "apex_ddpg"])
def test_each_env_of_each_worker_has_its_own_rung(tmp_path, monkeypatch, algorithm):
    used, explore = set(), Actor.explore

    def noting(actor, obs, levels, rng):
        used.add(tuple(levels.tolist()))
        wait_for(lambda: len(used) > 1)  # or one worker could take every permit
        return explore(actor, obs, levels, rng)

    monkeypatch.setattr(Actor, "explore", noting)
    settings = {"algorithm": algorithm, "num_workers": 2, "num_envs_per_worker": 3}
    settings |= {"total_steps": 120, "training_intensity": 2, "learning_starts": 0}
    train_in_threads(TINY | env_for(algorithm) | settings, tmp_path)
    spread = 7 if algorithm == "apex_dqn" else 2
    ladder = [0.4 ** (1 + spread * env / 5) for env in range(6)]
    np.testing.assert_allclose(np.ravel(sorted(used, reverse=True)), ladder, rtol=1e-5)


def test_schedules_are_reported_and_a_learning_rate_of_0_freezes_the_policy(tmp_path):
    settings = LOCKSTEP | {
        "algorithm": "td3",
        "lr": [[0, 0.01], [40, 0]],
        "prioritized_replay": True,
    }
    settings |= {"exploration_noise": [[0, 0.5], [200, 0.1]]}
    settings |= {"prioritized_replay_beta": [[0, 0], [400, 1]]}
    short, middle, long = (
        paceline.train(settings | {"total_steps": total}, tmp_path / str(total))
        for total in (20, 40, 100)
    )
    actions = [paceline.load_policy(each.path).act([0, 1, 2]) for each in (short, middle, long)]
    assert actions[0] != actions[1] == actions[2]
    figures = [short.summary[key] for key in ("lr", "exploration_noise", "prioritized_replay_beta")]
    assert figures == pytest.approx([0.005, 0.46, 0.05])


@pytest.mark.parametrize("algorithm", ["dqn", slow("apex_dqn"), slow("sac")])
def test_discrete_actions_with_an_offset_are_learned_through_the_filter(tmp_path, algorithm):
    settings = {
        "algorithm": algorithm,
        "env": "toy_envs:Match",
        "observation_filter": "MeanStdFilter",  # without it, 99.99 and 100 look alike
        "hidden_sizes": [32],
        "gamma": 0,
        "lr": 0.01,
        "rollout_fragment_length": 50,
        "learning_starts": 200,
        "total_steps": 1000,
        "train_batch_size": 32,
        "training_intensity": 8,
        "metrics_num_episodes_for_smoothing": 200,
    }
    own = {"initial_alpha": 0.05} if algorithm == "sac" else {"epsilon": 0.1}
    result = paceline.train(LOCKSTEP | settings | own, tmp_path)
    policy = paceline.load_policy(result.path)
    assert [policy.act([obs]) for obs in (99.99, 100, 100.01)] == [-1, 0, 1]
    assert result.summary["episode_return_mean"] > 0.8  # so the worker had the filter too
