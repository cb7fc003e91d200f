"""A GPU trains as a CPU does. What a GPU learner does differently is also run without one."""

import itertools

import numpy as np
import pytest
import torch

import paceline
from paceline_learner.optimiser import Optimiser
from running import TINY, TINY_ROUNDS, saved_weights

FIXED = {"num_workers": 0, "reproducible": True, "total_steps": 48}
PIXELS = {"env": "space_envs:Drift", "frame_stack": 2}
# Each kind of device has its own random numbers, so these draw none in their updates.
CASES = {
    "sac": TINY | PIXELS,
    "td3": TINY | {"target_noise": 0},
    "ddpg": TINY | {"observation_filter": "MeanStdFilter"},
    "apex_ddpg": TINY,
    "dqn": TINY | {"env": "space_envs:Doors"},
    "apex_dqn": TINY | PIXELS,
    "ppo": TINY_ROUNDS | PIXELS,
    "a2c": TINY_ROUNDS | {"env": "space_envs:Lock"},
    "impala": TINY_ROUNDS,
    "appo": TINY_ROUNDS | {"recurrent": "lstm"},
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch():
        for module in ("optimiser", "trainee"):
            monkeypatch.setattr(f"paceline_learner.{module}.works_apart", lambda _: True)

    return switch


def spoil(monkeypatch, calls):
    count, minimise = itertools.count(), Optimiser.minimise
    monkeypatch.setattr(
        Optimiser,
        "minimise",
        lambda o, loss, step: minimise(o, loss / (next(count) not in calls), step),
    )


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_skip_that_is_found_late_ends_as_one_found_at_once(
    tmp_path, monkeypatch, as_on_a_gpu, algorithm
):
    config, results = {**CASES[algorithm], **FIXED, "algorithm": algorithm}, []
    for name in ("at once", "late"):
        with monkeypatch.context() as patches:
            spoil(patches, calls={2, 9})
            skipped = paceline.train(config, tmp_path / name).summary["updates_skipped"]
        results.append((skipped, saved_weights(tmp_path / name)))
        as_on_a_gpu()
    assert results[0][0] == 2
    np.testing.assert_equal(*results)


def test_skips_without_end_fail_the_run_also_when_found_late(tmp_path, monkeypatch, as_on_a_gpu):
    as_on_a_gpu()
    spoil(monkeypatch, calls=range(10**6))
    with pytest.raises(paceline.RunError, match="100 updates in a row"):
        paceline.train({**TINY, **FIXED, "total_steps": 1000}, tmp_path)


@pytest.mark.cuda
@pytest.mark.parametrize("algorithm", CASES)
def test_updates_on_a_gpu_agree_with_the_cpu(tmp_path, monkeypatch, algorithm):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    weights = []
    for device in ("cpu", "cuda"):
        config = {**CASES[algorithm], **FIXED, "algorithm": algorithm, "device": device}
        weights.append(saved_weights(paceline.train(config, tmp_path / device).path))
    for name, on_cpu in weights[0].items():
        # Adam turns a gradient that is all rounding into a full step, so a few may differ.
        assert np.isclose(weights[1][name], on_cpu, atol=3e-5).mean() > 0.98, name
