"""`paceline.train` and `load_policy`, with every role in this process."""

import threading

import numpy as np
import pytest
import torch
from prometheus_client import generate_latest

import paceline
from paceline.metrics.server import MetricsServer
from paceline.runtime.progress import Progress
from paceline.storage.config import settings_from
from running import TINY, read_json, read_reports, wait_for
from toy_envs import Aim, Counter

THREADS = TINY | {"num_workers": 0}
REPORT_FIELDS = {
    *("steps_sampled", "steps_trained", "updates", "updates_skipped", "episodes"),
    *("episode_return_mean", "episode_length_mean", "training_intensity", "target_intensity"),
    *("replay_size", "restarts", "wall_s", "steps_per_s", "updates_per_s"),
    *("critic_loss", "actor_loss", "alpha_loss"),
}


def action_of(result):
    return paceline.load_policy(result.path).act([0, 1, 2]).item()


def test_the_run_directory(tmp_path):
    threads = set(threading.enumerate())
    settings = THREADS | {"total_steps": 80, "training_intensity": "7/3"}
    result = paceline.train(settings, tmp_path / "a/b")

    summary = read_json(result.path / "summary.json")
    assert summary == result.summary
    assert summary == read_reports(result.path)[-1] | {
        "status": "finished",
        "stopped_by": "total_steps",
    }
    assert summary.keys() >= REPORT_FIELDS
    assert (summary["episodes"], summary["episode_length_mean"]) == (20, 4)
    assert summary["episode_return_mean"] == pytest.approx((0.6 + 1.5) / 2)
    assert settings_from(result.path / "config.yaml") == settings_from(settings)
    assert sorted(str(p.relative_to(result.path)) for p in result.path.rglob("*.*")) == [
        ".checkpointed",
        ".code.json",
        ".command.json",
        ".lock",
        "checkpoints/step-000000000080/checksums.json",
        "checkpoints/step-000000000080/cut.json",
        "checkpoints/step-000000000080/learner.safetensors",
        "checkpoints/step-000000000080/policy.safetensors",
        "checkpoints/step-000000000080/replay.safetensors",
        "config.yaml",
        "fragments/000000000000.log",
        "logs/learner.log",
        "logs/shard-0.log",
        "logs/worker-0.log",
        "progress.jsonl",
        "summary.json",
    ]
    wait_for(lambda: not set(threading.enumerate()) - threads)


def test_a_policy_refuses_a_batch_of_observations(run):
    policy = paceline.load_policy(run)
    with pytest.raises(ValueError, match=r"shape \(1, 4\)"):
        policy.act(np.zeros((1, 4)))


def test_a_run_is_never_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(paceline.InputError, match="never overwritten"):
        paceline.train(THREADS, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_default_directories_differ_and_stay_under_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = THREADS | {"total_steps": 1, "name": "../my run"}
    first, second = (paceline.train(settings).path for _ in range(2))
    assert first != second
    assert first.parent == second.parent == tmp_path / "runs"
    assert first.name.startswith("my-run-")


def test_stop_return_needs_a_full_window(tmp_path):
    settings = {
        "env_config": {"lengths": [8, 4, 4, 4, 8, 8, 8]},  # 8 steps pay 3.6, and 4 pay 1
        "stop_return": 2.7,
        "metrics_num_episodes_for_smoothing": 3,
        "min_time_s_per_iteration": 1000,
        "total_steps": 1000,
    }
    summary = paceline.train(THREADS | settings, tmp_path).summary
    assert (summary["stopped_by"], summary["episodes"]) == ("stop_return", 6)
    assert summary["episode_return_mean"] == pytest.approx((1 + 3.6 + 3.6) / 3)


def test_max_time_does_not_wait_for_owed_updates(tmp_path):
    settings = THREADS | {"max_time_s": 0.5, "training_intensity": 1e12, "total_steps": 100}
    summary = paceline.train(settings, tmp_path).summary
    assert (summary["status"], summary["stopped_by"]) == ("finished", "max_time_s")
    assert summary["wall_s"] >= 0.5


def test_natural_is_one_update_per_round(tmp_path):
    settings = {"training_intensity": None, "num_envs_per_worker": 3, "learning_starts": 12}
    summary = paceline.train(THREADS | settings | {"total_steps": 120}, tmp_path).summary
    assert (summary["updates"], summary["target_intensity"]) == (9, 8 / 12)


def test_free_trains_while_a_slow_env_steps(tmp_path):
    settings = {"training_intensity": "free", "env_config": {"sleep_s": 0.05}, "total_steps": 60}
    summary = paceline.train(THREADS | settings, tmp_path).summary
    assert (summary["steps_sampled"], summary["target_intensity"]) == (60, None)
    assert summary["training_intensity"] == summary["updates"] * 8 / 52 > 0


def test_an_unfinished_episode_has_no_return_yet(tmp_path):
    settings = {
        "env_config": {"lengths": [10_000]},
        "total_steps": 4,
        "min_time_s_per_iteration": 99,
    }
    summary = paceline.train(THREADS | settings, tmp_path).summary
    assert summary["episode_return_mean"] is summary["training_intensity"] is None
    assert summary["step_reward_mean"] == pytest.approx(0.25)


def test_reports_during_a_long_episode_advance_and_show_no_return(tmp_path, monkeypatch, spy):
    servers, step = spy(MetricsServer, "__init__", lambda _, server, *rest: server), Counter.step
    scrapes = spy(Progress, "publish", lambda *_: generate_latest(servers[0]).decode())

    def waits_for_each_report(env, action):
        wait_for(lambda: len(scrapes) >= env.obs[2] // 100)
        return step(env, action)

    monkeypatch.setattr(Counter, "step", waits_for_each_report)
    settings = {"env_config": {"lengths": [10_000]}, "min_sample_timesteps_per_iteration": 100}
    settings |= {"total_steps": 400, "rollout_fragment_length": 50, "training_intensity": 0.1}
    paceline.train(THREADS | settings, tmp_path)

    reports = read_reports(tmp_path)[:4]
    assert [report["steps_sampled"] for report in reports] == [100, 200, 300, 400]
    rewards = [report["step_reward_mean"] for report in reports]
    assert rewards == pytest.approx([5.05, 15.05, 25.05, 35.05])  # step t pays t / 10
    for report, scrape in zip(reports, scrapes[:4], strict=True):
        assert report["episode_return_mean"] is report["episode_length_mean"] is None
        assert f"\npaceline_steps_sampled_total {report['steps_sampled']}.0\n" in scrape
        assert "\npaceline_episode_return_mean" not in scrape


def test_in_lockstep_only_the_seed_changes_the_result_and_reporting_does_not(tmp_path):
    settings = THREADS | {"max_lead_steps": 0, "training_intensity": 8, "total_steps": 60}
    often = paceline.train(settings | {"min_time_s_per_iteration": 0}, tmp_path / "often")
    rarely = paceline.train(
        settings | {"min_sample_timesteps_per_iteration": 40}, tmp_path / "rare"
    )
    other = paceline.train(settings | {"seed": 1}, tmp_path / "other")
    assert action_of(often) == action_of(rarely) != action_of(other)
    assert all(report["steps_sampled"] >= 40 for report in read_reports(rarely.path))


def test_num_threads_reaches_the_learner(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    paceline.train(THREADS | {"total_steps": 1, "num_threads": 3}, tmp_path)
    *learners, last = calls
    assert (set(learners), last) == ({3}, torch.get_num_threads())  # the caller has its own again


def test_divergence_fails_the_run_and_saves_no_policy(tmp_path):
    with pytest.raises(paceline.RunError, match="failed: training diverged"):
        paceline.train(THREADS | {"lr": 1e30}, tmp_path)
    assert not (tmp_path / "checkpoints").exists()
    summary = read_json(tmp_path / "summary.json")
    assert (summary["target_intensity"], summary["updates"] > 0) == (2, True)


@pytest.mark.slow
def test_the_policy_learns_within_lopsided_bounds(tmp_path):
    settings = {
        "env": "toy_envs:Aim",
        "hidden_sizes": [32, 32],
        "learning_starts": 300,
        "total_steps": 1500,
        "rollout_fragment_length": 20,
        "max_lead_steps": 0,
        "train_batch_size": 64,
        "training_intensity": 32,
        "lr": 0.005,
        "initial_alpha": 0.01,
    }
    result = paceline.train(THREADS | settings, tmp_path)
    policy = paceline.load_policy(result.path)
    for obs in (2, 20):
        np.testing.assert_allclose((policy.act(obs) - Aim.target) / [10, 1, 1], 0, atol=0.1)
    # Uniform actions earn -0.6, so the workers too must have had the trained weights.
    assert result.summary["episode_return_mean"] > -0.35
