"""The guarantee, through real processes and real Ray actors.

Env steps are counted by the envs, and optimiser steps by a hook in torch.
"""

import os
import secrets
from fractions import Fraction

import pytest

from running import (
    PYTHONPATH,
    SUPPORT,
    TINY,
    TINY_ROUNDS,
    Process,
    read_json,
    read_reports,
    slow,
    start_training,
    wait_for,
)

# Holds a Ray that was started with the launcher's guard, for others to join by its address.
CLUSTER = """
import sys
from paceline.launchers.ray.cluster import ray_session
from paceline_core.settings.groups import LaunchSettings
with ray_session(LaunchSettings(), 2, None):
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


def probe(directory):
    return {
        "PYTHONPATH": os.pathsep.join([PYTHONPATH, str(SUPPORT / "probe")]),
        "OPTIMISER_STEPS_DIR": str(directory),
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    counts = tmp_path_factory.mktemp("optimisers")
    variables = {
        **probe(counts),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so that those who join stay on loopback too
    }
    with Process("-c", CLUSTER, cwd=tmp_path_factory.mktemp("ray"), variables=variables) as head:
        yield head.wait_for(lambda: head.stdout).strip(), variables, counts
        head.popen.stdin.close()
        head.wait()


@pytest.fixture
def train(tmp_path, request):
    def run(settings, where):
        """The summary, the reports, and the steps that each of the learner's optimisers took."""
        counts = tmp_path / "optimisers"
        counts.mkdir()
        variables = probe(counts)
        settings = {**settings, "compile": False}  # a build in the cache would step unseen
        if where == "cluster":
            address, variables, counts = request.getfixturevalue("cluster")
            settings = {**settings, "ray_address": address}
        elif where == "ray":
            settings = {**settings, "launcher": "ray"}
        earlier = set(counts.iterdir())
        with start_training(settings, tmp_path, variables) as driver:
            assert driver.wait() == 0, driver.stderr
            wait_for(lambda: not driver.family())
        steps = [path.stat().st_size for path in set(counts.iterdir()) - earlier]
        return read_json(tmp_path / "run/summary.json"), read_reports(tmp_path / "run"), steps

    return run


@pytest.mark.slow
def test_ten_updates_for_each_two_steps(train, tmp_path):
    settings = {
        "algorithm": "sac",
        "env": "toy_envs:counted_pendulum",
        "env_config": {"step_file": str(tmp_path / "steps")},
        "training_intensity": 1000,
        "train_batch_size": 200,
        "rollout_fragment_length": 2,
        "num_workers": 1,
        "num_envs_per_worker": 1,
        "min_sample_timesteps_per_iteration": 1,
        "min_time_s_per_iteration": 0.001,
        "learning_starts": 200,
        "total_steps": 230,
    }
    summary, reports, optimiser_steps = train(settings, "local")
    assert (tmp_path / "steps").stat().st_size == summary["steps_sampled"] == 230
    assert optimiser_steps == [150] * 3  # critics, actor, temperature
    assert (summary["updates"], summary["training_intensity"]) == (150, 1000)
    assert reports[-1]["updates"] == 150
    for report in reports:
        earned = 10 * max(0, report["steps_sampled"] - 200) // 2
        assert earned - 30 <= report["updates"] <= earned  # two rounds of lead, and one under way


@pytest.mark.parametrize(
    ("where", "intensity", "batch", "workers", "shards", "envs", "length", "total", "others"),
    [
        slow("local", 0.01, 3, 3, 2, 5, 20, 5000, {}),
        slow("local", 0.3, 3, 2, 3, 1, 1, 211, {"max_lead_steps": 0}),
        slow("local", 12.7, 32, 3, 1, 2, 3, 250, {"env": "toy_envs:NativeCounter-v0"}),
        slow("local", 1000, 192, 1, 3, 1, 7, 40, {"replay_capacity": 5}),
        ("local", "7/3", 8, 0, 2, 8, 2, 400, {}),
        slow("ray", 0.01, 1, 1, 1, 3, 11, 3000, {}),
        slow("local", 999.9, 256, 3, 3, 1, 2, 40, {"max_lead_steps": 0}),
        slow("cluster", 2.5, 7, 2, 2, 2, 1, 300, {"env": "toy_envs:NativeCounter-v0"}),
    ],
)
def test_updates_are_exactly_those_earned(
    train, tmp_path, where, intensity, batch, workers, shards, envs, length, total, others
):
    settings = TINY | others
    settings |= {
        "env_config": {"step_file": str(tmp_path / "steps")},
        "training_intensity": intensity,
        "train_batch_size": batch,
        "num_workers": workers,
        "num_replay_shards": shards,
        "num_envs_per_worker": envs,
        "rollout_fragment_length": length,
        "learning_starts": 11,
        "total_steps": total,
    }
    summary, reports, optimiser_steps = train(settings, where)

    def earned(steps):
        return Fraction(str(intensity)) * max(0, steps - 11)

    env_steps = (tmp_path / "steps").stat().st_size
    updates = earned(env_steps) // batch
    assert total <= env_steps < total + envs * length
    assert optimiser_steps == [updates] * 3
    assert (summary["steps_sampled"], summary["updates"]) == (env_steps, updates)
    assert summary["steps_trained"] == updates * batch
    assert summary["replay_size"] == min(env_steps, settings["replay_capacity"])
    assert max(report["steps_trained"] - earned(report["steps_sampled"]) for report in reports) <= 0
    logs = [log.read_text() for log in (tmp_path / "run/logs").iterdir()]
    assert len(logs) == 1 + shards + max(1, workers)
    assert all("Traceback" not in log for log in logs), logs


@pytest.mark.parametrize(
    ("where", "algorithm", "intensity"), [("local", "ppo", 2.5), ("cluster", "impala", 1)]
)
@pytest.mark.slow
def test_on_policy_updates_are_exactly_those_earned(train, tmp_path, where, algorithm, intensity):
    settings = {
        "algorithm": algorithm,
        "env_config": {"step_file": str(tmp_path / "steps")},
        "training_intensity": intensity,
        "train_batch_size": 23,
        "minibatch_size": 7,
        "num_workers": 2,
        "num_replay_shards": 1 if where == "cluster" else 2,  # actors are slow to start
        "total_steps": 300,
    }
    summary, _, optimiser_steps = train(TINY_ROUNDS | settings, where)
    assert (tmp_path / "steps").stat().st_size == summary["steps_sampled"] == 300
    assert optimiser_steps == [summary["updates"]] == [intensity * 300 // 7]
    assert summary["policy_lag_max"] <= summary["policy_lag_bound"]
