"""A GPU trains as a CPU does. What a GPU learner does differently is also run without one."""

import itertools

import numpy as np
import pytest
import torch

import paceline
from paceline_core.settings.resolve import resolve
from paceline_learner.algorithms.dqn import Dqn
from paceline_learner.training.optimiser import Optimiser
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


def test_weights_that_fail_on_their_way_out_fail_the_run(tmp_path, monkeypatch, as_on_a_gpu, built):
    def poisoning(dqn, batch, step, update=Dqn.update):
        found = update(dqn, batch, step)
        dqn.network.biases[0].data.fill_(-torch.inf)  # which a ReLU hides from every loss
        return found

    as_on_a_gpu()
    monkeypatch.setattr(Dqn, "update", poisoning)
    with pytest.raises(paceline.RunError, match=r"learner failed: .*weights are no longer finite"):
        paceline.train({**CASES["dqn"], **FIXED, "algorithm": "dqn"}, tmp_path)
    assert len(built) == 1


def test_the_optimiser_equals_torchs_adam_with_clipping_and_mixed_dtypes():
    def start():
        dtypes = [torch.float32, torch.float64, torch.float32]
        return [torch.linspace(-1, 2, 5, dtype=each).requires_grad_() for each in dtypes]

    def loss(weights, step):
        return sum((each**4).sum() for each in weights[: 2 + step % 2]) / (1 + step) ** 3

    ours, theirs = start(), start()
    optimiser = Optimiser(ours, resolve({**TINY, "lr": 0.1, "grad_clip": 2}).training)
    reference = torch.optim.Adam(theirs, lr=0.1)
    for step in range(8):
        optimiser.minimise(loss(ours, step), step)
        reference.zero_grad()
        loss(theirs, step).backward()
        torch.nn.utils.clip_grad_norm_(theirs, 2)
        reference.step()
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
