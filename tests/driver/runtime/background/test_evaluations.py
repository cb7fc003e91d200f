"""Greedy episodes during training, and the best policy."""

import contextlib
import json
import threading

import numpy as np
import pytest

import paceline
from paceline.results.evaluate import evaluate_run
from paceline.storage.reports import EvaluationScores
from paceline_actors.envs.source import EnvSource
from paceline_actors.evaluation.episodes import EpisodeRunner
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.env import EnvSettings
from paceline_learner.snapshots import Snapshot, Snapshots
from parts.collecting import spaces_for
from running import TINY, read_json, start_training, wait_for

EVALUATED = TINY | {"num_workers": 0, "evaluation_interval_steps": 25, "evaluation_episodes": 3}


def evaluations(run):
    return [json.loads(line) for line in (run / "evaluations.jsonl").read_text().splitlines()]


def play(env, seeds, envs=1, cap=None, **config):
    source = EnvSource(EnvSettings(env=f"toy_envs:{env}", env_config=config))
    policy = Policy(
        PolicySpec(spaces=spaces_for(f"toy_envs:{env}", **config), hidden_sizes=(), head="q_values")
    )
    with contextlib.closing(EpisodeRunner(source, policy.spec.spaces, envs, 0, cap)) as runner:
        runner.play({"": policy}, episodes := runner.schedule(seeds))
    return episodes


def test_episodes_are_chosen_before_they_start_and_all_run_to_their_end():
    lengths = [np.random.default_rng(seed).choice([10, 1000]) for seed in range(20)]
    assert set(lengths) == {10, 1000}
    for envs in (1, 8):
        played = play("ShortOrLong", range(20), envs)
        assert [(each.length, each.total_reward, each.capped) for each in played] == [
            (length, length, False) for length in lengths
        ]


@pytest.mark.parametrize(
    ("env", "cap", "outcome"),
    [
        ("ShortOrLong", None, (10_000, True)),
        ("LimitedShortOrLong-v0", None, (10_500, False)),
        ("LimitedShortOrLong-v0", 20, (20, True)),
    ],
)
def test_only_an_env_without_a_time_limit_is_capped_unasked(env, cap, outcome):
    (episode,) = play(env, [0], cap=cap, long=10**9)
    assert (episode.length, episode.capped) == outcome


def test_snapshots_fall_on_multiples_and_only_the_newest_wait():
    snapshots = Snapshots(interval=10)
    first = snapshots.take()
    for step in [5, 10, 10, 11, 12, 45, 51, 61, 71, 81, 90]:
        snapshots.before_update(step, lambda step=step: b"before %d" % step)
    assert (first.result(0).step, first.result(0).policy) == (10, b"before 11")
    snapshots.close(Snapshot(step=90, policy=b"final"))
    assert [snapshots.take().result(0).step for _ in range(5)] == [60, 70, 80, 90, 0]
    assert snapshots.skipped == 2


def test_of_equal_scores_the_later_is_best():
    scores = EvaluationScores()
    for step, mean in enumerate([-5, -3, -3, -4], 1):
        scores = scores.after({"step": step, "return_mean": mean})
    assert scores == EvaluationScores(4, 4, -4, 3, -3)


def test_the_best_policy_is_kept_and_evaluation_changes_nothing_in_training(tmp_path):
    # Evaluation pays for the opposite of training, so that the final policy is not the best.
    settings = EVALUATED | {
        "algorithm": "ddpg",
        "env": "toy_envs:Lean",
        "evaluation_env_config": {"side": -1},
        "training_intensity": 8,
        "max_lead_steps": 0,
        "lr": 0.01,
        "total_steps": 100,
    }
    result = paceline.train(settings, tmp_path / "with")
    played, summary = evaluations(result.path), result.summary
    assert [each["step"] for each in played] == [25, 50, 75, 100]
    best = max(played, key=lambda each: each["return_mean"])
    assert (summary["best_step"], summary["best_return_mean"]) == (
        best["step"],
        best["return_mean"],
    )
    assert summary["evaluation_return_mean"] == played[-1]["return_mean"] < best["return_mean"]
    for checkpoint, scored in [("best", best), ("latest", played[-1])]:
        action = paceline.load_policy(result.path, checkpoint).act(0).item()
        assert scored["returns"] == pytest.approx([-action] * 3)
        assert evaluate_run(result.path, checkpoint, 1, 0)["returns"] == pytest.approx([-action])

    alone = {key: value for key, value in settings.items() if "evaluation" not in key}
    without = paceline.train(alone, tmp_path / "without")
    assert paceline.load_policy(without.path).act(0) == paceline.load_policy(result.path).act(0)
    for field in ("steps_sampled", "episodes", "updates", "replay_size"):
        assert without.summary[field] == summary[field]


@pytest.mark.slow
def test_a_slow_evaluator_does_not_hold_training_up(tmp_path, monkeypatch):
    trained, real_play = threading.Event(), EpisodeRunner.play
    monkeypatch.setattr(
        EpisodeRunner, "play", lambda *given: trained.wait(200) and real_play(*given)
    )
    monkeypatch.setattr("paceline.runtime.checkpointer.drop_all_but", lambda *_: trained.set())
    summary = paceline.train(EVALUATED | {"total_steps": 400}, tmp_path).summary
    assert [each["step"] for each in evaluations(tmp_path)][-4:] == [325, 350, 375, 400]
    assert summary["evaluations"] + summary["evaluations_skipped"] == 16
    assert summary["evaluations"] <= 5


def test_an_env_that_never_ends_is_capped_in_training_and_by_the_command(tmp_path):
    settings = {"env_config": {"lengths": [-1]}, "evaluation_max_episode_steps": 7}
    paceline.train(EVALUATED | settings | {"total_steps": 12}, tmp_path)
    for result in (evaluations(tmp_path)[0], evaluate_run(tmp_path, "best", episodes=3, seed=0)):
        assert (result["length_mean"], result["episodes_capped"]) == (7, 3)


def test_a_line_has_the_means_of_info_keys(tmp_path):
    settings = {"env": "FrozenLake-v1", "info_keys": ["prob", "absent"], "total_steps": 12}
    paceline.train(EVALUATED | settings | {"algorithm": "dqn"}, tmp_path)
    (line,) = evaluations(tmp_path)
    assert line.keys() == {"step", *evaluate_run(tmp_path, "best", episodes=2, seed=0)}
    assert (line["info_prob_mean"], line["info_absent_mean"]) == (pytest.approx(1 / 3), None)


def test_a_broken_evaluation_env_fails_the_run_and_the_policy_is_kept(tmp_path):
    settings = {
        "env": "toy_envs:Faulty",
        "env_config": {"fault": "nan", "at": 0},
        "evaluation_env_config": {"at": 2},
        "total_steps": 12,
    }
    with pytest.raises(
        paceline.RunError, match=r"(?s)evaluator failed: reward is not finite.*3 fail"
    ):
        paceline.train(EVALUATED | settings, tmp_path)
    paceline.load_policy(tmp_path)


@pytest.mark.slow
def test_a_signal_ends_the_wait_for_an_evaluation_and_the_recording_is_whole(tmp_path):
    settings = {
        "env_config": {"step_file": "steps"},
        "evaluation_env_config": {"lengths": [9999], "sleep_s": 0.1, "step_file": "evaluating"},
        "record_transitions": True,
        "total_steps": 100,
    }
    with start_training(EVALUATED | settings, tmp_path) as driver:
        driver.wait_for(lambda: list(tmp_path.glob("run/checkpoints/step-*/policy.safetensors")))
        wait_for((tmp_path / "evaluating").exists)
        assert read_json(tmp_path / "run/run.json")["roles"][-1]["role"] == "evaluator"
        driver.popen.terminate()
        assert driver.wait() == 143, driver.stderr
    assert "error" not in read_json(tmp_path / "run/summary.json")
    assert len(paceline.read_transitions(tmp_path / "run")["t"]) == 100
