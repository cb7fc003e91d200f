"""Envs that break, and numbers that are not finite."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch

import paceline
from chaos import adam_steps
from paceline.runtime.progress import Progress
from paceline.storage.checkpoints import Checkpoints
from paceline_actors.collector import FixedLengthCollector, RolloutBuffer
from paceline_actors.envs.batch import open_envs
from paceline_actors.envs.layers import spaces_of
from paceline_actors.envs.source import EnvSource
from paceline_core.data.fragment import Schema
from paceline_core.errors import DivergedError, EnvError
from paceline_core.rpc import transport as rpc
from paceline_core.settings.env import EnvSettings
from paceline_learner.algorithms.sac import Sac
from paceline_learner.off_policy.loop import ReplayLoop
from paceline_learner.pacing.pacer import Pacer
from paceline_learner.training.devices import prepare
from paceline_learner.training.optimiser import Optimiser
from paceline_replay.client.connection import ShardClient
from paceline_replay.server.buffer import Buffer
from running import (
    TINY,
    TINY_ROUNDS,
    contents,
    read_json,
    read_reports,
    saved_state,
    saved_weights,
    slow,
    start_training,
    wait_for,
)
from toy_envs import Counter

pytestmark = pytest.mark.usefixtures("threads")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flaky(fault, **config):
    return {"env": "toy_envs:Flaky", "env_config": {"fault": fault, **config}, "total_steps": 200}


def seeds(directory):
    return (directory / "seeds").read_text().split()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("reset raises", "ZeroDivisionError: the simulator broke"),
        ("grpc", "the simulator's own server"),
        ("nan obs", "obs is not finite at step 2 of episode 2"),
        slow("nan reset", "obs is not finite at step 0 of episode 2"),
        slow("infinite reward", "reward is not finite at step 1 of episode 2"),
        ("huge reward", "reward is not finite at step 1 of episode 2: 1e+300 overflows float32"),
    ],
)
def test_a_broken_env_is_replaced_with_a_fresh_seed(tmp_path, caplog, fault, cause):
    settings = {"record_transitions": True, "observation_filter": "MeanStdFilter", "num_workers": 2}
    # In turn, so that the sound worker cannot take every permit.
    settings |= flaky(fault, lives=4) | {"reproducible": True, "rollout_fragment_length": 3}
    summary = paceline.train(TINY | settings | {"total_steps": 120}, "run").summary
    assert (summary["restarts"], summary["updates"]) == (4, (summary["steps_sampled"] - 8) // 4)
    assert len(set(seeds(tmp_path))) == 5
    assert caplog.text.count("worker-0 failed, so it is replaced") == 4
    assert cause in caplog.text
    assert caplog.text.count("Traceback") == ("finite" not in cause)
    steps = paceline.read_transitions("run")
    assert all(np.isfinite(column).all() for column in steps.values())
    assert saved_weights(tmp_path / "run")["features.filter.count"] == len(steps["t"])


@pytest.mark.slow
def test_an_env_that_blocks_is_replaced_on_policy_too(caplog):
    settings = flaky("reset blocks") | {"num_workers": 2, "env_timeout_s": 1, "max_failures": 99}
    summary = paceline.train(TINY_ROUNDS | settings | {"reproducible": True}, "run").summary
    assert (summary["updates"], summary["restarts"] >= 1) == (100, True)
    assert (
        "in one call to an env, policy or callback, for over 1 s; see env_timeout_s" in caplog.text
    )


@pytest.mark.slow
def test_an_env_that_blocks_with_the_gil_is_replaced_too(tmp_path):
    settings = flaky("reset holds the GIL") | {"env_timeout_s": 2, "max_failures": 99}
    with start_training(TINY | settings, tmp_path) as driver:
        assert driver.wait() == 0, driver.stderr
        assert "see env_timeout_s" in driver.stderr
        wait_for(lambda: not driver.family())
    assert read_json(tmp_path / "run/summary.json")["updates"] == 48


@pytest.mark.slow
def test_a_slow_env_is_left_alone_though_its_fragment_and_each_pass_outlast_the_timeout():
    settings = {"env_config": {"sleep_s": 0.25}, "num_envs_per_worker": 16, "env_timeout_s": 2.5}
    settings |= {"rollout_fragment_length": 1, "total_steps": 16, "role_timeout_s": 2.5}
    summary = paceline.train(TINY | settings, "run").summary
    assert (summary["restarts"], summary["updates"]) == (0, 2)


@pytest.mark.parametrize(("settings", "updates"), [(TINY, 4), slow(TINY_ROUNDS, 12)])
@pytest.mark.slow
def test_a_fragment_may_outlast_the_deadline_of_calls(monkeypatch, spy, settings, updates):
    """Meanwhile the learner waits for steps, and the other worker for a permit."""
    deadline_s = 2
    longest_s = 2 * deadline_s  # which a call over a stream may get
    monkeypatch.setattr(rpc, "_LOCAL_DEADLINE_S", deadline_s)  # as between machines
    clock = spy(Progress, "take", lambda _, progress, status: progress.wall_s)
    calls, step = itertools.count(), Counter.step

    def slow_once(env, action):
        if next(calls) == 13:
            began = clock[-1]
            wait_for(lambda: clock[-1] > began + longest_s + 0.5)
        return step(env, action)

    monkeypatch.setattr(Counter, "step", slow_once)
    layout = {"num_workers": 2, "max_lead_steps": 0, "total_steps": 24}
    summary = paceline.train(settings | layout, "run").summary
    assert summary["wall_s"] > longest_s
    assert (summary["restarts"], summary["steps_sampled"], summary["updates"]) == (0, 24, updates)


def test_failures_in_a_row_end_the_run_with_the_cause_and_a_checkpoint(tmp_path):
    settings = flaky("grpc", at=1, lives=4) | {"max_failures": 4}
    with pytest.raises(
        paceline.RunError, match=r"(?s)worker-0 failed.*own server.*4 failures in a row"
    ):
        paceline.train(TINY | settings, "run")
    assert (len(seeds(tmp_path)), read_json(tmp_path / "run/summary.json")["restarts"]) == (4, 3)
    summary = paceline.resume("run").summary
    assert (summary["updates"], summary["restarts"], len(set(seeds(tmp_path)))) == (48, 3, 5)


def test_a_broken_evaluator_is_replaced_and_plays_the_same_policy_again(tmp_path):
    settings = {"env": "toy_envs:Flaky", "env_config": {"fault": "grpc", "at": 2, "lives": 0}}
    settings |= {"evaluation_env_config": {"lives": 1, "worker_index": 0}, "total_steps": 40}
    settings |= {"evaluation_interval_steps": 20, "evaluation_episodes": 1}
    summary = paceline.train(TINY | settings, "run").summary
    assert (summary["restarts"], summary["evaluations"], summary["evaluations_skipped"]) == (
        1,
        2,
        0,
    )


@pytest.mark.parametrize(
    ("owner", "method", "more"), [(Sac, "update", {}), (Buffer, "add", {"reproducible": True})]
)
def test_a_broken_learner_or_a_shard_that_must_repeat_restarts_the_run_from_its_checkpoint(
    tmp_path, monkeypatch, caplog, owner, method, more
):
    original, broken = getattr(owner, method), threading.Event()
    step = Counter.step

    def checkpointed():
        return any(int(path.stem[5:]) for path in tmp_path.glob("run/checkpoints/step-*"))

    def waits_for_the_disk(env, action):
        if env.obs[1] == 20:
            wait_for(checkpointed)
        return step(env, action)

    def breaks_once(*arguments):
        if not broken.is_set() and checkpointed():
            broken.set()
            raise MemoryError("once")
        return original(*arguments)

    monkeypatch.setattr(owner, method, breaks_once)
    settings = {"checkpoint_interval_s": 0.01, "record_transitions": True, "total_steps": 400}
    monkeypatch.setattr(Counter, "step", waits_for_the_disk)
    monkeypatch.setattr("paceline.runtime.supervisor._CAUSE_DEADLINE_S", 0.2)
    result = paceline.train(TINY | settings | more, "run")
    assert ("the run restarts" in caplog.text, "Going on from step" in caplog.text) == (True, True)
    assert (result.summary["restarts"], result.summary["updates"]) == (1, 98)
    assert paceline.read_transitions("run")["unroll_id"].tolist() == [t // 4 for t in range(400)]
    counts = [report["updates"] for report in read_reports(result.path)]
    assert counts == sorted(counts)


def test_a_worker_whose_call_fails_is_replaced_alone(monkeypatch, caplog):
    calls, insert = itertools.count(), ShardClient.insert

    def cut_off_once(client, fragment):
        if next(calls) == 5:
            raise grpc.RpcError("the connection was reset")
        return insert(client, fragment)

    monkeypatch.setattr(ShardClient, "insert", cut_off_once)
    summary = paceline.train(TINY | {"total_steps": 48}, "run").summary
    assert (summary["restarts"], summary["updates"]) == (1, 10)
    assert "worker-0 failed, so it is replaced" in caplog.text


def test_a_run_in_the_users_process_leaves_torch_as_it_was(monkeypatch):
    def settings():
        flushes = (torch.tensor(1e-40) * 1).item() == 0
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        flags = matmul.allow_tf32, matmul.fp32_precision, cudnn.allow_tf32, cudnn.benchmark
        return torch.get_num_threads(), flushes, flags, torch.get_float32_matmul_precision()

    monkeypatch.setattr("torch.cuda.set_device", lambda _: None)
    monkeypatch.setattr("paceline_learner.learner.prepare", lambda _: prepare(torch.device("cuda")))
    before = settings()
    paceline.train(
        TINY | {"num_workers": 0, "total_steps": 24, "num_threads": before[0] + 1}, "run"
    )
    with ThreadPoolExecutor(1) as fresh:  # a thread takes the process's number at its first use
        assert settings() == fresh.submit(settings).result() == before


def test_an_evaluator_that_cannot_be_called_fails_the_run(monkeypatch):
    monkeypatch.setattr("paceline.runtime.background.evaluations._MARGIN_S", -999)
    monkeypatch.setattr("paceline_actors.evaluator.Evaluator.Evaluate", lambda *_: 1 / 0)
    settings = {"evaluation_interval_steps": 20, "total_steps": 40}
    with pytest.raises(paceline.RunError, match="the evaluator lives, but calls to it"):
        paceline.train(TINY | settings, "run")


def test_an_obs_that_overflows_in_the_policy_is_blamed_on_the_env():
    envs = open_envs(EnvSource(EnvSettings(env="toy_envs:Counter")), spaces_of(Counter()), range(1))
    rollout_buffer = RolloutBuffer(
        Schema.of(spaces_of(Counter())), envs.reset([0]), 4, 0, first_episode_id=0
    )
    for obs, error in ((1e3, DivergedError), (1e30, EnvError)):
        rollout_buffer.obs["obs"][:] = obs
        with pytest.raises(error):
            FixedLengthCollector(envs, rollout_buffer).collect(
                lambda *_: {"action": np.full((1, 1), np.nan)}, bool
            )


def test_checkpoints_of_no_new_work_do_not_end_a_series_of_failures(tmp_path, monkeypatch, spy):
    saves, lives = spy(Checkpoints, "prune"), itertools.count()

    def breaks_after_a_checkpoint(*_):
        if next(lives) == 2:
            raise paceline.RunError("one life too many")
        seen = len(saves)
        wait_for(lambda: len(saves) > seen + 1)
        raise MemoryError

    monkeypatch.setattr(ReplayLoop, "run", breaks_after_a_checkpoint)
    monkeypatch.setattr(Pacer, "_answer_requests", lambda _: None)
    with pytest.raises(paceline.RunError, match=r"(?s)MemoryError.*2 failures in a row"):
        paceline.train(TINY | {"checkpoint_interval_s": 0.01, "max_failures": 2}, "run")


@pytest.mark.slow
def test_a_learner_that_always_breaks_at_one_point_fails_the_run(monkeypatch):
    update = Sac.update
    monkeypatch.setattr(Sac, "update", lambda *given: update(*given) if given[2] < 40 else 1 / 0)
    with pytest.raises(paceline.RunError, match=r"(?s)learner failed.*ZeroDivision.*3 failures"):
        paceline.train(TINY | {"max_lead_steps": 0}, "run")


@pytest.mark.parametrize(
    ("settings", "spoil"),
    [
        (TINY | {"algorithm": "ddpg", "prioritized_replay": True}, lambda loss: loss + torch.inf),
        (TINY_ROUNDS, lambda loss: loss + (0 * loss).sqrt()),  # finite, unlike its gradient
    ],
)
def test_a_loss_or_gradient_that_is_not_finite_skips_its_update(
    tmp_path, monkeypatch, settings, spoil
):
    calls, minimise = itertools.count(), Optimiser.minimise
    monkeypatch.setattr(
        Optimiser,
        "minimise",
        lambda o, loss, *rest: minimise(o, spoil(loss) if next(calls) == 4 else loss, *rest),
    )
    summary = paceline.train(settings | {"total_steps": 48}, "run").summary
    assert (summary["updates_skipped"], summary["steps_trained"]) == (
        1,
        80 if settings is not TINY_ROUNDS else 96,
    )
    assert all(np.isfinite(weights).all() for weights in saved_weights(tmp_path / "run").values())
    assert set(adam_steps(saved_state(tmp_path / "run"))) == {summary["updates"] - 1}


@pytest.mark.parametrize(
    ("total_steps", "count"),
    [slow(2000, "100 of the last 150"), (128, "20 of")],
)
def test_a_run_that_skips_most_updates_fails(monkeypatch, spy, total_steps, count):
    calls, update = itertools.count(), Sac.update
    monkeypatch.setattr(
        Sac,
        "update",
        lambda *given: update(*given)._replace(kept=torch.tensor(next(calls) % 3 == 0)),
    )
    seen = spy(Progress, "take", lambda _, progress, status: status.updates_not_finite)
    with pytest.raises(paceline.RunError, match=f"diverged: {count}.* updates were skipped"):
        paceline.train(TINY | {"total_steps": total_steps}, "run")
    assert seen[-1] == int(count.split()[0])


def test_when_every_loss_is_not_finite_the_run_fails_and_keeps_its_last_good_checkpoint(
    run, monkeypatch
):
    before, minimise = contents(run / "checkpoints"), Optimiser.minimise
    monkeypatch.setattr(Optimiser, "minimise", lambda o, loss, *rest: minimise(o, loss / 0, *rest))
    with pytest.raises(paceline.RunError, match="diverged: the loss of 100 updates in a row"):
        paceline.resume(run, total_steps=None, evaluation_interval_steps=None)
    assert contents(run / "checkpoints") == before
