"""Lost shards are rebuilt. Threads fail at chosen points, and processes wherever they are."""

import contextlib
import itertools
import math
import threading
from collections import defaultdict
from unittest import mock

import grpc
import numpy as np
import psutil
import pytest

import paceline
from paceline.launchers.local.threads import ThreadLauncher
from paceline.launchers.protocol import Waiting
from paceline.runtime.attempt import Attempt
from paceline.runtime.background.tasks import BackgroundTasks
from paceline.runtime.checkpointer import Checkpointer
from paceline.runtime.failures import RoleState
from paceline.storage.fragment_log import LogReader
from paceline.storage.run_directory import RunDirectory
from paceline_core.errors import RunError
from paceline_replay.client.refill import ORIGINS_PER_FRAGMENT, read_inventories
from paceline_replay.client.shards import ReplayWriter, _Copies
from paceline_replay.server.buffer import Buffer
from paceline_replay.server.queues import Outbox
from paceline_replay.server.shard import Shard
from running import (
    PYTHONPATH,
    Process,
    in_threads,
    read_json,
    read_reports,
    record,
    saved_weights,
    slow,
    start_training,
    tiny,
    tiny_offline,
    wait_for,
)

LAYOUT = {"num_workers": 2, "num_replay_shards": 2, "total_steps": 240, "record_transitions": True}
WRAPPED = {"replay_capacity": 50}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Faults:
    """Makes shards that are threads fail. One that has failed answers nothing more."""

    def __init__(self, monkeypatch):
        self.lives = defaultdict(list)  # by index
        self._monkeypatch = monkeypatch
        build = Shard.__init__

        def noted(shard, index, *arguments):
            build(shard, index, *arguments)
            self.lives[index].append(shard)

        monkeypatch.setattr(Shard, "__init__", noted)

    def at(self, method, call=1, lives=((0, 0),), after=True, when=lambda: True):
        """Each of `lives`, an index and a life, fails before or after that call of its method."""
        original, calls = getattr(Shard, method), defaultdict(lambda: itertools.count(1))

        def failing(shard, *arguments):
            life = shard._index, self.lives[shard._index].index(shard)
            if life not in lives or not when() or next(calls[life]) != call:
                return original(shard, *arguments)
            if after:
                original(shard, *arguments)
            self.fail(shard)
            return arguments[-1].abort(grpc.StatusCode.UNAVAILABLE, "lost")

        self._monkeypatch.setattr(Shard, method, failing)

    def fail(self, shard):
        shard._failure = MemoryError("lost")
        shard._server._server.stop(0)
        shard._finished.set()

    def withhold(self, after):
        """What the first shard stores past that many fragments never reaches the driver."""
        put, calls = Outbox.put, itertools.count(1)

        def withheld(outbox, *arguments):
            if outbox is not self.lives[0][0]._outbox or next(calls) <= after:
                put(outbox, *arguments)

        self._monkeypatch.setattr(Outbox, "put", withheld)

    def buffer(self, index, life=-1, policy=0):
        return self.lives[index][life]._holdings[policy].storage


@pytest.fixture
def faults(monkeypatch):
    with in_threads():
        yield Faults(monkeypatch)


def assert_rebuilt(run, output, rebuilds, warmup=8, rows=8):
    """No restart, no count that went back, and exactly the updates that the steps have earned."""
    summary = read_json(run / "summary.json")
    assert (summary["restarts"], "restarts" in output) == (rebuilds, False), output
    for own in (summary.get("by_policy") or {"": summary}).values():
        assert own["updates"] == 2 * (own["steps_sampled"] - warmup) // rows
    for field in ("steps_sampled", "updates"):
        series = [report[field] for report in read_reports(run)]
        assert series == sorted(series)
    return summary


def assert_recorded_once(run, summary):
    steps = paceline.read_transitions(run)
    named = np.column_stack([steps["episode_id"], steps["t"]])
    assert len(np.unique(named, axis=0)) == len(named) == summary["steps_sampled"]
    return steps


def assert_holds_its_newest(faults, run, capacity):
    steps = paceline.read_transitions(run)
    for index in faults.lives:
        own = (steps["worker"] + steps["unroll_id"]) % 2 == index
        store = faults.buffer(index).store
        held = store.transitions(store.places)
        for name in ("obs", "action", "next_obs"):
            assert np.array_equal(held[name], steps[name][own][-capacity:])


@pytest.mark.parametrize(
    ("method", "call", "after", "lives"),
    [
        ("_insert", 14, True, [(0, 0)]),  # counted, and its worker never hears so
        slow("_insert", 14, False, [(0, 0)]),
        slow("_insert", 1, True, [(0, 0)]),
        slow("_sample", 5, True, [(0, 0)]),
        slow("_insert", 9, True, [(0, 0), (1, 0), (0, 1)]),
        slow("Inventory", 1, False, [(0, 0), (1, 0)]),  # the last checkpoint's
    ],
)
def test_a_rebuilt_shard_holds_what_the_lost_one_held(
    faults, tmp_path, caplog, method, call, after, lives
):
    faults.at(method, call, lives, after)
    if method == "_insert":
        faults.withhold(call - 4)
    paceline.train(tiny("sac", **LAYOUT, **WRAPPED), "run")
    summary = assert_rebuilt(tmp_path / "run", caplog.text, len(lives))
    assert_recorded_once(tmp_path / "run", summary)
    assert_holds_its_newest(faults, tmp_path / "run", 25)
    assert "shard-0 failed, so it is rebuilt" in caplog.text
    assert "shard-0 is rebuilt." in caplog.text


@pytest.mark.slow
def test_a_checkpoint_that_waits_for_the_lost_shards_fragments_is_completed(
    faults, tmp_path, monkeypatch, caplog
):
    sync_log = BackgroundTasks.sync_log

    def losing_the_shard(background, fragments):
        if len(faults.lives[0]) == 1 and fragments > 16:
            faults.fail(faults.lives[0][0])
        sync_log(background, fragments)

    def save(*arguments):
        wait_for(lambda: faults.buffer(0).rows_added > 40)
        original(*arguments)

    original = Checkpointer._save
    monkeypatch.setattr(Checkpointer, "_save", save)
    monkeypatch.setattr(BackgroundTasks, "sync_log", losing_the_shard)
    faults.withhold(3)
    paceline.train(tiny("sac", **LAYOUT, **WRAPPED, checkpoint_interval_s=0.01), "run")
    assert_recorded_once(tmp_path / "run", assert_rebuilt(tmp_path / "run", caplog.text, 1))
    assert_holds_its_newest(faults, tmp_path / "run", 25)


@pytest.mark.slow
def test_each_policy_gets_its_part_of_a_fragment_that_is_offered_again(faults, tmp_path, caplog):
    game = {"env": "mpe2.simple_speaker_listener_v4:parallel_env", "policies": "separate"}
    faults.at("_take", 5)
    paceline.train(tiny("appo", **LAYOUT, **game, train_batch_size=16), "run")
    assert_rebuilt(tmp_path / "run", caplog.text, 1, warmup=0, rows=4)


def rows_of(buffer):
    store = buffer.store
    return {"origin": store.origins(store.places), **store.transitions(store.places)}


def lose_at_the_end(faults, settings, resume=False):
    """The shard is lost once it has all its rows, so the two lives must hold the same."""
    halted, save = [], Attempt._save_final_checkpoint
    faults.lives.clear()
    faults.at("Inventory", when=lambda: halted)
    with mock.patch.object(Attempt, save.__name__, lambda own: halted.append(1) or save(own)):
        run = paceline.resume("run", settings) if resume else paceline.train(settings, "run")
    assert (run.summary["restarts"], len(faults.lives[0])) == (1, 2)
    for policy in range(len(faults.lives[0][0]._holdings)):
        lost, rebuilt = faults.buffer(0, 0, policy), faults.buffer(0, 1, policy)
        assert rebuilt.rows_added == lost.rows_added > 0
        np.testing.assert_equal(rows_of(rebuilt), rows_of(lost))


PRUNED = {"checkpoint_interval_s": 0.01, "keep_checkpoints": 1, "record_transitions": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        tiny("sac", n_step=3, prioritized_replay=True),
        tiny("dqn", env="CartPole-v1", recurrent="lstm", max_seq_len=4, burn_in=2),
        tiny("dqn", env="paceline.envs:BitFlipping", hindsight=True),
        tiny("apex_dqn", env="CartPole-v1", frame_stack=2),
        tiny("dqn", env="mpe2.simple_speaker_listener_v4:parallel_env", policies="separate"),
    ],
    ids=["n-step", "sequences", "hindsight", "worker priorities", "policies"],
)
def test_a_ring_that_has_wrapped_comes_back_from_a_pruned_log(
    faults, tmp_path, monkeypatch, settings
):
    first_segment, send = tmp_path / "run/fragments/000000000000.log", ReplayWriter.send

    def waits_for_the_disk(writer, *parts):
        if parts[0].serial >= 10:
            wait_for(lambda: any(tmp_path.glob("run/checkpoints/step-*")))
        if parts[0].serial >= 50:
            wait_for(lambda: not first_segment.exists())
        send(writer, *parts)

    monkeypatch.setattr(ReplayWriter, "send", waits_for_the_disk)
    lose_at_the_end(faults, settings | LAYOUT | WRAPPED | PRUNED | {"total_steps": 480})
    assert not first_segment.exists()


@pytest.mark.slow
@pytest.mark.parametrize("start", ["demonstrations", "dataset", "resume"])
def test_the_rows_that_a_shard_was_set_up_with_come_back(faults, tmp_path, start):
    settings = tiny("sac", **LAYOUT | {"total_steps": 40})
    if start == "resume":
        paceline.train(settings | WRAPPED | {"total_steps": 80, "num_replay_shards": 3}, "run")
        settings = {"num_replay_shards": 2, "total_steps": 100}
    elif start == "dataset":
        settings = tiny_offline("iql", record(tmp_path / "steps"), num_replay_shards=2)
    else:
        settings["demonstrations"] = str(record(tmp_path / "steps"))
    lose_at_the_end(faults, settings, resume=start == "resume")


@pytest.mark.slow
def test_priorities_are_the_checkpoints_and_row_ids_keep_their_rows(faults, tmp_path, monkeypatch):
    named, first_masses, sample = defaultdict(set), [], Buffer.sample

    def noting(buffer, request):
        if any(buffer is life._holdings[0].storage for life in faults.lives[0]):
            if len(faults.lives[0]) > 1 and not first_masses:
                first_masses.extend(buffer.inventory().priorities)
            answer = sample(buffer, request)
            drawn = {column.name: column.data for column in answer.columns}
            obs = np.frombuffer(drawn["obs"], np.float32).reshape(-1, 3)
            for row_id, own in zip(np.frombuffer(drawn["row_id"], np.int64), obs, strict=True):
                named[row_id].add(tuple(own))
            return answer
        return sample(buffer, request)

    settings = tiny("sac", **LAYOUT, **WRAPPED, prioritized_replay=True, checkpoint_interval_s=0.01)
    monkeypatch.setattr(Buffer, "sample", noting)

    def saved_when_wrapped():
        return any(int(path.stem[5:]) > 100 for path in tmp_path.glob("run/checkpoints/step-*"))

    faults.at("_sample", when=saved_when_wrapped)
    settings |= {"total_steps": None, "env_config": {"sleep_s": 0.005}, "replay_capacity": 90}
    settings["num_workers"] = 1  # so that no two rows have the same observation
    with paceline.start(settings, out="run") as run:
        wait_for(lambda: first_masses)
        seen = len(named)
        wait_for(lambda: len(named) > seen + 20)
        run.stop()
    assert faults.buffer(0)._inherited > 0
    assert {len(rows) for rows in named.values()} == {1}
    assert len(set().union(*named.values())) == len(named)
    assert len(set(first_masses)) > 2  # new rows would all have the highest


@pytest.mark.parametrize(
    ("method", "call", "recorded"),
    [
        slow("_insert", 7, True),
        ("_take", 3, False),
        slow("_take", 3, True),
        slow("_insert", 7, False),
    ],
)
def test_on_policy_the_weights_are_those_of_a_run_without_the_loss(
    faults, tmp_path, caplog, method, call, recorded
):
    settings = tiny("ppo", **LAYOUT, train_batch_size=24, reproducible=True)
    settings |= {"total_steps": 120, "record_transitions": recorded}
    paceline.train(settings, "unharmed")
    faults.lives.clear()
    faults.at(method, call)
    if recorded:
        faults.withhold(2)
    paceline.train(settings, "run")
    summary = assert_rebuilt(tmp_path / "run", caplog.text, 1, warmup=0, rows=4)
    np.testing.assert_equal(saved_weights(tmp_path / "run"), saved_weights(tmp_path / "unharmed"))
    assert not faults.buffer(0)._waiting
    if recorded:
        assert_recorded_once(tmp_path / "run", summary)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_workers_keep_only_a_few_fragments(faults, monkeypatch, algorithm):
    kept, note = [], _Copies.note
    monkeypatch.setattr(_Copies, "note", lambda c, *a: note(c, *a) or kept.append(c.in_order()))
    paceline.train(tiny(algorithm, **LAYOUT | {"total_steps": 1000}), "run")
    assert len(kept) == 250
    assert 0 < max(map(len, kept)) < 100  # three outboxes' worth for each shard


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "method", "recorded"),
    [("sac", "_insert", True), ("ppo", "_take", False), ("ppo", "_insert", True)],
)
def test_the_run_restarts_if_no_copy_is_left(
    faults, tmp_path, monkeypatch, caplog, algorithm, method, recorded
):
    monkeypatch.setattr(_Copies, "in_order", lambda _: [])
    monkeypatch.setattr("paceline.runtime.supervisor._CAUSE_DEADLINE_S", 0.2)
    faults.at(method, 6)
    faults.withhold(2)
    settings = tiny(algorithm, **LAYOUT | {"record_transitions": recorded}, role_timeout_s=2)
    summary = paceline.train(settings, "run").summary
    assert ("the run restarts" in caplog.text, summary["steps_sampled"]) == (True, 240)
    if recorded:
        assert_recorded_once(tmp_path / "run", summary)


@pytest.mark.slow
def test_the_run_restarts_if_replay_is_not_logged(faults, caplog):
    faults.at("_insert", 6)
    summary = paceline.train(tiny("sac", total_steps=80, checkpoint_replay=False), "run").summary
    assert "shard-0 failed, so the run restarts" in caplog.text
    assert (summary["restarts"], summary["updates"]) == (1, 18)


@pytest.mark.slow
def test_replacements_that_fail_count_towards_max_failures(faults, tmp_path):
    faults.at("_insert", 6)
    faults.at("Rebuild", lives=[(0, life) for life in range(1, 9)])
    with pytest.raises(RunError, match=r"(?s)shard-0 failed.*3 failures in a row"):
        paceline.train(tiny("sac", total_steps=80), "run")
    assert paceline.load_policy(tmp_path / "run").act([0, 0, 0]).shape == (1,)


@pytest.mark.slow
def test_the_driver_reports_during_a_rebuild(faults, tmp_path, monkeypatch, caplog):
    rebuild, waited = Checkpointer._rebuild, threading.Event()

    def held_up(*arguments):
        seen = len(read_reports(tmp_path / "run"))
        wait_for(lambda: len(read_reports(tmp_path / "run")) > seen + 5)
        waited.set()
        rebuild(*arguments)

    monkeypatch.setattr(Checkpointer, "_rebuild", held_up)
    faults.at("_insert", 6)
    paceline.train(tiny("sac", total_steps=80), "run")
    assert waited.is_set()
    assert_rebuilt(tmp_path / "run", caplog.text, 1)


@pytest.mark.slow
def test_no_worker_is_released_before_it_has_offered_its_copies(
    faults, tmp_path, monkeypatch, caplog
):
    rebuild, begun, asked = Checkpointer._rebuild, threading.Event(), threading.Event()

    def held_up(*arguments):
        begun.set()
        asked.wait()
        seen = len(read_reports(tmp_path / "run"))
        wait_for(lambda: len(read_reports(tmp_path / "run")) > seen + 20)
        rebuild(*arguments)

    monkeypatch.setattr(Checkpointer, "_rebuild", held_up)
    faults.at("_insert", 14)
    faults.withhold(0)
    with paceline.start(tiny("sac", **LAYOUT | {"total_steps": None}), out="run") as run:
        wait_for(begun.is_set)
        asked.set()
        run.set(num_workers=1)
        seen = read_reports(tmp_path / "run")[-1]["steps_sampled"]
        run.set(total_steps=seen + 400)
        run.wait()
    assert_recorded_once(tmp_path / "run", assert_rebuilt(tmp_path / "run", caplog.text, 1))


@pytest.mark.slow
def test_the_run_restarts_if_the_log_is_damaged(faults, tmp_path, monkeypatch, caplog):
    rebuild, segment = Checkpointer._rebuild, tmp_path / "run/fragments/000000000000.log"

    def damaged(*arguments):
        with segment.open("r+b") as file:
            file.seek(segment.stat().st_size // 2)
            file.write(b"damage")
        rebuild(*arguments)

    monkeypatch.setattr("paceline.runtime.supervisor._CAUSE_DEADLINE_S", 0.2)
    monkeypatch.setattr(Checkpointer, "_rebuild", damaged)
    faults.at("_insert", when=lambda: faults.lives[0][0]._outbox.logged > 10)
    summary = paceline.train(tiny("sac", **LAYOUT | {"total_steps": 400}), "run").summary
    assert f"so the run restarts: {segment.relative_to(tmp_path)}" in caplog.text.replace(
        f"{tmp_path}/", ""
    )
    assert (summary["steps_sampled"], summary["updates"]) == (400, 98)
    assert_recorded_once(tmp_path / "run", summary)


@pytest.mark.slow
def test_the_run_restarts_if_there_is_no_room_for_the_new_shard(faults, monkeypatch, caplog):
    start = ThreadLauncher._start

    def without_room(launcher, specs):
        if [spec.kind for spec in specs] == ["shard"]:
            launcher._send_event(specs[0], Waiting(specs[0].name, "no CPU is free"))
        else:
            start(launcher, specs)

    monkeypatch.setattr("paceline.runtime.supervisor._CAUSE_DEADLINE_S", 0.2)
    monkeypatch.setattr(ThreadLauncher, "_start", without_room)
    monkeypatch.setattr(RoleState, "placement_failure", out_of_time)
    faults.at("_insert", 6)
    summary = paceline.train(tiny("sac", total_steps=80), "run").summary
    assert "shard-0 failed, so the run restarts: Ray had no room" in caplog.text
    assert (summary["steps_sampled"], summary["updates"]) == (80, 18)


def out_of_time(role, _needed_s, placement_failure=RoleState.placement_failure):
    return placement_failure(role, math.inf)


# Every process runs this first. Shards then relay for two workers, and each leaves a file.
RELAYING = """
import os
import pathlib

from paceline_core.rpc.relay import Relay
from paceline_learner.serving.relays import Relays

permit = Relay._permit


async def noted(*arguments):
    given = await permit(*arguments)
    pathlib.Path(__file__).with_name(f"relayed-{os.getpid()}").touch()
    return given


Relay._permit, Relays.are_wanted = noted, True
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "launcher", "relayed", "learners"),
    [
        *itertools.product(["sac", "appo"], ["local", "ray"], [False], [1]),
        ("sac", "local", True, 2),
        ("appo", "local", True, 1),
    ],
)
def test_killed_and_frozen_processes_are_rebuilt_and_no_other_restarts(
    tmp_path, algorithm, launcher, relayed, learners
):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(RELAYING)
    variables = {"PYTHONPATH": f"{PYTHONPATH}:{tmp_path / 'site'}"} if relayed else None
    settings = tiny(algorithm, **LAYOUT, launcher=launcher, role_timeout_s=4, num_learners=learners)
    settings |= {"total_steps": None, "checkpoint_interval_s": 0.2, "min_time_s_per_iteration": 0.1}
    run, capacity = tmp_path / "run", 100
    if algorithm == "sac":
        settings["replay_capacity"] = 2 * capacity

    def pids():
        with contextlib.suppress(FileNotFoundError):
            return {(r["role"], r["index"]): r["pid"] for r in read_json(run / "run.json")["roles"]}

    def steps():
        return max((report["steps_sampled"] for report in read_reports(run)), default=0)

    def goes_on(rebuilds):
        driver.wait_for(lambda: driver.stderr.count(" is rebuilt.") == rebuilds)
        seen = steps()
        driver.wait_for(lambda: steps() > seen + 400)
        for pid in [pids()["shard", index] for index in (0, 1) if relayed]:
            driver.wait_for((tmp_path / f"site/relayed-{pid}").exists)

    with start_training(settings, tmp_path, variables) as driver:
        goes_on(0)
        first, lost = pids(), 0
        for fault, victims in [("kill", [0]), ("suspend", [1]), ("kill", [0, 1])]:
            for process in [psutil.Process(pids()["shard", index]) for index in victims]:
                getattr(process, fault)()
            goes_on(lost := lost + len(victims))
        assert {role for role, pid in pids().items() if pid != first[role]} == {
            ("shard", 0),
            ("shard", 1),
        }
        total = f"total_steps={steps() + 2000}"
        with Process("-m", "paceline", "set", "run", total, cwd=tmp_path) as command:
            assert command.wait() == 0, command.stderr
        assert driver.wait() == 0, driver.stderr
        wait_for(lambda: not driver.family())
    warmup, rows = (8, 8) if algorithm == "sac" else (0, 4)
    assert_recorded_once(run, assert_rebuilt(run, driver.stderr, 4, warmup, rows))
    if algorithm == "sac":
        expected = [[], []]
        for number, each in enumerate(LogReader(RunDirectory(run).fragments), start=1):
            origins = number * ORIGINS_PER_FRAGMENT + np.arange(each.experience.num_steps)
            expected[(each.worker + each.unroll_id) % 2] += origins.tolist()
        (held,) = read_inventories(max(run.glob("checkpoints/step-*/replay.*")).read_bytes())
        assert [own.origins.tolist() for own in held] == [own[-capacity:] for own in expected]
