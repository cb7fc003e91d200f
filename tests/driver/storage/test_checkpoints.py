"""What is loaded from a checkpoint is what was saved, and a crash or a full disk harms none."""

import errno
import itertools
import signal
from collections import deque
from contextlib import nullcontext
from dataclasses import is_dataclass, replace

import numpy as np
import pytest
import torch

import paceline
from paceline.storage import checkpoints
from paceline.storage.rewind import find_resume_point
from paceline.storage.run_directory import RunDirectory
from paceline.system.interrupts import Interrupts
from paceline_learner.learner import Learner
from paceline_learner.pacing.policy_pacer import PolicyPacer
from paceline_learner.training.capture.captured import Captured
from paceline_learner.training.optimiser import Schedules
from paceline_learner.training.saving import restored
from paceline_replay.server.buffer import Buffer
from running import TINY, TINY_ROUNDS, contents, read_json, saved_weights, slow, wait_for

FILTERED = {"observation_filter": "MeanStdFilter", "num_workers": 2, "num_replay_shards": 2}
OFF_POLICY = TINY | FILTERED | {"env": "Pendulum-v1", "replay_capacity": 50}
ON_POLICY = TINY_ROUNDS | FILTERED | {"env": "Pendulum-v1", "reward_scale": "auto"}
CARTPOLE = {"env": "CartPole-v1"}

# What a checkpoint leaves out, and why nothing is lost by that.
LEFT_OUT = {
    *(
        "open_permits",
        "queue",
        "_permitted",
        "_generations",
        "_has_begun",
        "_settling",
    ),  # of workers
    "_unfinished",  # the returns of their episodes
    *("shard", "shard_rows", "shard_fragments", "waiting_steps"),  # follow the shards that it gets
    *("_round_fetched", "_kl_coeff"),  # the next update sets them
    *("_updates_to_kl", "bootstrapped"),  # when a figure is next measured, and a method
    *("_half_trained", "_recent", "_absent"),  # which begin with the restore
    *("_settings", "terms", "spec"),  # from config.yaml
}


pytestmark = pytest.mark.usefixtures("threads")


@pytest.fixture
def interrupt_at(monkeypatch):
    def arrange(update):
        """The next run is interrupted just after that update, whatever the timing."""
        interrupts, finish = [Interrupts()], PolicyPacer.finish_update
        first = interrupts[0]

        def finish_and_wait(pacer, *arguments, **keywords):
            finish(pacer, *arguments, **keywords)
            if pacer.updates == update and not first.first:
                first.first = signal.SIGWINCH  # which is harmless when it takes its course
                wait_for(lambda: pacer._pacer.end_reason)

        monkeypatch.setattr(PolicyPacer, "finish_update", finish_and_wait)
        monkeypatch.setattr(
            "paceline.runtime.starting.caught_interrupts",
            lambda: nullcontext(interrupts.pop() if interrupts else Interrupts()),
        )

    return arrange


def fields(value, path=""):
    """Every number that can be reached from an object, by path. It knows nothing of `SAVED`."""
    match value:
        case torch.Tensor():
            yield path, (value.dtype, value.tolist())
        case np.ndarray():
            yield path, (value.dtype, value.tolist())
        case torch.nn.Module() | torch.optim.Optimizer():
            own = value.state_dict()
            yield from fields(own.get("state", own), path)
        case torch.Generator():
            yield path, value.get_state().tolist()
        case np.random.Generator():
            yield path, value.bit_generator.state
        case Captured() | Schedules():
            pass  # each update sets them anew
        case dict():
            for key, each in value.items():
                if key not in LEFT_OUT:
                    yield from fields(each, f"{path}.{key}")
        case list() | tuple() | deque():
            yield from fields(dict(enumerate(value)), path)
        case _ if is_dataclass(value) or type(value).__module__.startswith("paceline_"):
            yield from fields(vars(value), path)
        case _:
            yield path, value


def everything(learner):
    (policy,) = learner._policies
    account, loop = policy.account, policy.loop
    of_rounds = ("_work", "_in_hand", "_lag")
    found = {
        "algorithm": loop._algorithm,
        "ledger": account.ledger,
        "stats": vars(account.stats),
        "version": account.weights.version,
        "figures": policy.trainer.figures(),
        "random": loop._source.rng if hasattr(loop, "_source") else loop._rng,
        "scale": hasattr(loop, "_scale") and loop._scale.state(),
        **{name: getattr(loop, name, None) for name in of_rounds},
    }
    return dict(fields(found))


def replay_of(buffer):
    store = buffer.store
    inventory = replace(buffer.inventory(), overwritten=0)  # which counts from a shard's start
    return dict(fields([inventory, store.transitions(store.places)]))


@pytest.mark.parametrize(
    "settings",
    [
        OFF_POLICY | {"algorithm": "sac", "prioritized_replay": True},
        OFF_POLICY | {"algorithm": "td3", "reproducible": True},
        slow(OFF_POLICY | {"algorithm": "apex_ddpg"}),
        slow(OFF_POLICY | {"algorithm": "flash_sac"}),
        OFF_POLICY | CARTPOLE | {"algorithm": "dqn", "target_network_update_freq": 30},
        ON_POLICY | {"algorithm": "ppo", "training_intensity": 2.5},
        ON_POLICY | CARTPOLE | {"algorithm": "appo", "target_network_update_freq": 10},
        slow(ON_POLICY | CARTPOLE | {"algorithm": "pqn", "training_intensity": 2.5}),
    ],
    ids=lambda settings: settings["algorithm"],
)
def test_what_is_loaded_equals_what_was_saved(tmp_path, monkeypatch, spy, interrupt_at, settings):
    wait_for_updates = PolicyPacer.wait_for_updates

    def up_to_27(pacer, fetched, most):
        if fetched == 27:
            wait_for(lambda: pacer._pacer.end_reason)
        return wait_for_updates(pacer, fetched, min(most, 27 - fetched))

    # With no call for batches ahead of their turn, nothing moves once the run is interrupted.
    monkeypatch.setattr(PolicyPacer, "wait_for_updates", up_to_27)
    saved = spy(Learner, "checkpoint", lambda _, learner: everything(learner))
    loaded = spy(Learner, "restore", lambda _, learner, *rest: everything(learner))
    buffers = spy(Buffer, "__init__", lambda _, buffer, *given: (given[2], buffer))
    replays = []

    def note_replay(*_):
        replays.append({seed: replay_of(buffer) for seed, buffer in buffers})

    interrupt_at(update=27)
    assert paceline.train(settings, tmp_path).summary["updates"] == 27
    note_replay()
    spy(Learner, "restore", note_replay)
    monkeypatch.setattr(PolicyPacer, "wait_for_updates", wait_for_updates)
    steps = read_json(tmp_path / "summary.json")["steps_sampled"]
    assert paceline.resume(tmp_path, total_steps=steps + 9).summary["status"] == "finished"

    assert len(saved[0]) > 60
    assert loaded[0] == saved[0]
    assert replays[1] == replays[0]


@pytest.mark.parametrize("algorithm", ["ppo", "appo"])
def test_a_round_that_is_interrupted_ends_as_if_it_had_not_been(tmp_path, interrupt_at, algorithm):
    settings = ON_POLICY | {"algorithm": algorithm, "num_workers": 0, "training_intensity": 9}
    settings |= {"total_steps": 8, "minibatch_size": 3, "lr": 0.01}
    paceline.train(settings, tmp_path / "whole")
    interrupt_at(update=10)
    assert paceline.train(settings, tmp_path / "parts").summary["status"] == "interrupted"
    assert paceline.resume(tmp_path / "parts").summary["updates"] == 24
    np.testing.assert_equal(saved_weights(tmp_path / "parts"), saved_weights(tmp_path / "whole"))


def test_no_worker_gets_the_weights_of_half_a_round(tmp_path, interrupt_at):
    """The round is a short last one, so a later total leaves room for more steps."""
    settings = {"num_workers": 0, "train_batch_size": 40, "total_steps": 8}
    interrupt_at(update=1)
    paceline.train(TINY_ROUNDS | settings, tmp_path)
    summary = paceline.resume(tmp_path, total_steps=48).summary
    assert (summary["policy_lag_max"], summary["training_rounds"]) == (0, 2)


def test_a_generator_from_another_kind_of_device_is_taken_in():
    noises = [torch.Generator().manual_seed(0) for _ in range(2)]
    for noise, data in zip(noises, (b"one state", b"another"), strict=True):
        restored(noise, {"device": "cuda", "state": np.frombuffer(data, np.uint8)})
    assert torch.rand(1, generator=noises[0]) != torch.rand(1, generator=noises[1])


@pytest.mark.cuda
@pytest.mark.parametrize("settings", [OFF_POLICY, ON_POLICY])
def test_a_run_moves_between_gpu_and_cpu(tmp_path, settings):
    paceline.train(settings | {"device": "cuda", "total_steps": 40}, tmp_path)
    for total, device in ((80, "cpu"), (120, "cuda")):
        summary = paceline.resume(tmp_path, total_steps=total, device=device).summary
        earning = summary["steps_sampled"] - settings.get("learning_starts", 0)
        assert summary["steps_trained"] == 2 * earning >= 2 * total - 16


def test_a_checkpoint_costs_what_is_new_and_the_log_stays_small(tmp_path):
    def log():
        return {path.name: path.stat().st_size for path in (tmp_path / "fragments").iterdir()}

    settings = {"num_workers": 0, "replay_capacity": 200, "training_intensity": 0.1}
    paceline.train(TINY | settings | {"total_steps": 100}, tmp_path)
    logs = [log()]
    for total in range(200, 701, 100):
        assert paceline.resume(tmp_path, total_steps=total).summary["replay_size"] == 200
        logs.append(log())
    assert [len(each) for each in logs] == [1, 2, 3, 3, 3, 3, 3]  # as the two checkpoints need
    assert len(logs[-1].items() & logs[-2].items()) == 2
    kept = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert kept == ["step-000000000600", "step-000000000700"]


@pytest.mark.parametrize("failing_file", [slow(0), 3])
def test_a_full_disk_stops_the_run_clearly_and_harms_no_checkpoint(run, monkeypatch, failing_file):
    before, calls, write = (
        contents(run / "checkpoints"),
        itertools.count(),
        checkpoints.write_and_sync,
    )

    def until_full(path, pieces):
        if next(calls) >= failing_file:
            write(path, [b"half"])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, pieces)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_and_sync", until_full)
        with pytest.raises(paceline.RunError, match=r"No space left on device.*paceline resume"):
            paceline.resume(
                run, total_steps=None, checkpoint_interval_s=0.01, evaluation_interval_steps=10**9
            )
    after = contents(run / "checkpoints")
    assert all(after[path] == data for path, data in before.items() if "best" not in path.parts)
    assert not any(b"half" in data for data in after.values())
    assert paceline.resume(run, total_steps=300).summary["status"] == "finished"


@pytest.mark.parametrize("renames", range(3))
def test_a_crash_while_one_checkpoint_replaces_another_leaves_one_whole(run, monkeypatch, renames):
    directory = RunDirectory(run)
    whole = find_resume_point(directory, directory.read_settings()).checkpoint
    calls, rename = itertools.count(), checkpoints.rename
    files = {name: [data] for name, data in whole.files.items()}
    with monkeypatch.context() as patch:
        patch.setattr(
            checkpoints, "rename", lambda *a: rename(*a) if next(calls) < renames else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            directory.checkpoints.write(whole.info, files)
    found = find_resume_point(directory, directory.read_settings()).checkpoint
    assert (found.info, found.files) == (whole.info, whole.files)
    directory.checkpoints.write(whole.info, files)
    assert [path.suffix for path in directory.checkpoints.newest_first()] == ["", ""]


def test_a_newer_format_is_refused_and_not_passed_over(run):
    directory = RunDirectory(run)
    whole = find_resume_point(directory, directory.read_settings()).checkpoint
    newer = whole.info.model_copy(update={"paceline_checkpoint_format": 2})
    directory.checkpoints.write(newer, {name: [data] for name, data in whole.files.items()})
    with pytest.raises(paceline.InputError, match=r"format is 2.*upgrade"):
        paceline.resume(run, total_steps=999)
