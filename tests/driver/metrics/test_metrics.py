"""Each metric says what its name says."""

import contextlib
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import paceline
from paceline.launchers.protocol import Beat
from paceline.launchers.roles import role_specs
from paceline.metrics.collectors import RoleMetrics, TrainingMetrics, histogram
from paceline.metrics.server import MetricsServer
from paceline.planning.planner import make_plan
from paceline.runtime.attempt import Attempt
from paceline.storage.reports import EvaluationScores
from paceline.system.interrupts import caught_interrupts
from paceline_core.data.fragment import Fragment
from paceline_core.data.wire import decode_columns, encode_fragment
from paceline_core.roles.heartbeat import Meter, Meters
from paceline_core.rpc.transport import Credentials
from paceline_core.settings.resolve import resolve
from paceline_protos.v1.learner_pb2 import Status
from paceline_protos.v1.replay_pb2 import SampleRequest
from paceline_replay.server.buffer import Buffer
from paceline_replay.server.queues import FragmentQueue
from paceline_replay.server.samplers import Steps
from paceline_replay.server.store import NStep, Store
from parts.collecting import COUNTER_SCHEMA, collect
from running import TINY, TINY_ROUNDS, slow, wait_for


def values(families):
    samples = (sample for family in families for sample in family.samples)
    return {(s.name.removeprefix("paceline_"), *s.labels.values()): s.value for s in samples}


@pytest.mark.parametrize(
    ("settings", "fetch"),
    [(TINY, "Sample"), slow(TINY_ROUNDS, "Take")],
)
def test_what_roles_measure_adds_up_to_the_run(tmp_path, threads, spy, settings, fetch):
    servers, found = spy(MetricsServer, "__init__", lambda _, server, *rest: server), {}

    def all_have_been_heard(*_):
        """At the end, while the roles are still up."""
        supervisor = attempts[0]._supervisor

        def heard():
            supervisor.watch(0.01)
            found.update(values(servers[0].collect()))
            return all(found.get(key) == value for key, value in expected.items())

        wait_for(heard)

    updates = 48 if settings is TINY else 100
    expected = {
        ("update_duration_seconds_count",): updates,
        ("rpc_duration_seconds_count", "Insert"): 50,
        ("replay_stored_steps_total", "0"): 100,
        ("replay_stored_steps_total", "1"): 100,
        ("sample_age_steps_count",): 8 * 48 if settings is TINY else 200,
    }
    attempts = spy(Attempt, "__init__", lambda _, attempt, *rest: attempt)
    spy(Attempt, "_finish", all_have_been_heard)
    began = time.time()
    more = {"total_steps": 200, "num_replay_shards": 2, "role_timeout_s": 8, "env_timeout_s": 8}
    paceline.train(settings | more | {"checkpoint_interval_s": 0.01}, tmp_path)

    served = sum(found["replay_served_rows_total", shard] for shard in "01")
    assert served == found["sample_age_steps_count",]
    assert found["rpc_duration_seconds_count", fetch] > 0
    assert found["rpc_duration_seconds_count", "Settle"] >= 50
    assert found["rows_earned_total",] == found["steps_trained_total",] > 0
    assert (found["progress_steps",], found["goal_steps",]) == (200, 200)
    assert (found["workers_up",], found["workers_wanted",]) == (1, 1)
    assert sum(found["bottleneck", side] for side in ("workers", "replay", "learner")) == 1
    assert all(found["memory_bytes", role] > 1e7 for role in ("driver", "learner", "shard-1"))
    assert 0 <= found["policy_lag_updates",] <= 8
    for event in ("last_progress", "last_checkpoint"):
        assert began < found["start_timestamp_seconds",] < found[f"{event}_timestamp_seconds",]


def test_counters_neither_fall_nor_leap_when_the_run_goes_back():
    metrics, seen = TrainingMetrics(resolve(TINY)), []
    moves = [("go_back_to", 900), ("show", 950), ("go_back_to", 920), ("show", 0), ("show", 930)]
    for move, steps in moves:
        getattr(metrics, move)(
            Status(steps_sampled=steps, worker_steps=[steps]), EvaluationScores()
        )
        found = values(metrics.collect())
        assert found["progress_steps",] == steps
        assert found["worker_steps_total", "0"] == found["steps_sampled_total",]
        seen.append(found["steps_sampled_total",])
    assert seen == [0, 50, 50, 50, 60]


def test_only_steps_and_updates_are_progress(monkeypatch):
    metrics, times = TrainingMetrics(resolve(TINY)), []
    for now, status in enumerate([{"updates": 1}, {"updates": 1}, {"steps_sampled": 1}]):
        monkeypatch.setattr(time, "time", lambda now=now: now)
        metrics.show(Status(**status), EvaluationScores())
        times.append(values(metrics.collect())["last_progress_timestamp_seconds",])
    assert times == [0, 0, 2]


def test_a_histogram_counts_what_is_at_most_each_bound():
    meters, ages = Meters(), np.array([0, 10, 11, 30, 999, 10**9])
    for age in ages:
        meters.observe(Meter.SAMPLE_AGE, "singly", age)
    meters.observe_all(Meter.SAMPLE_AGE, "together", ages)
    readings = {label: reading for (_, label), reading in meters.drain().items()}
    found = values([histogram("age", "", Meter.SAMPLE_AGE, readings, "how")])
    buckets = {key[1:]: count for key, count in found.items() if key[0] == "age_bucket"}
    assert len(buckets) == 30
    assert all(count == (ages <= float(bound)).sum() for (_, bound), count in buckets.items())
    assert found["age_sum", "singly"] == found["age_sum", "together"] == ages.sum()
    assert meters.drain() == {}


def test_the_age_of_a_row_is_how_many_came_after_it():
    fragments = [Fragment(0, n, n, 1, e) for n, e in zip(range(5), collect(length=4), strict=False)]
    stored = np.concatenate(
        [
            f.experience.observations["obs"][f.experience.slices.observation_rows()]
            for f in fragments
        ]
    ).tolist()
    ages = []
    buffer = Buffer(Steps(Store(COUNTER_SCHEMA, 7, 7, NStep(1, 0.9))), None, 0, ages.extend)
    queue = FragmentQueue(ages.extend)
    for fragment in fragments:
        buffer.add(fragment, 1)
        queue.add(fragment, encode_fragment(fragment))
    drawn = decode_columns(
        buffer.sample(SampleRequest(rows=50)).columns, COUNTER_SCHEMA.transitions, 50
    )
    assert ages == [len(stored) - 1 - stored.index(obs) for obs in drawn["obs"].tolist()]
    queue.take([1])
    assert ages[50:] == [12, 13, 14, 15]


def has_ended(server, headers):
    request = urllib.request.Request(server.url, headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return {"0.0": False, "1.0": True}[response.read().decode().split()[-1]]


PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "5"}


def test_a_run_that_ends_properly_waits_until_prometheus_has_seen_that():
    server = MetricsServer(resolve(TINY))
    assert not has_ended(server, PROMETHEUS)
    with ThreadPoolExecutor(1) as driver:
        closed = driver.submit(server.close)
        wait_for(lambda: has_ended(server, {}))
        assert not closed.done()
        assert has_ended(server, PROMETHEUS)
        closed.result(timeout=30)


def test_a_signal_ends_the_wait_for_prometheus(monkeypatch):
    with caught_interrupts():
        server = MetricsServer(resolve(TINY))
        assert not has_ended(server, PROMETHEUS)
        wait_for(lambda: server._scrapers._latest)
        naps = []

        def sleep(_):
            assert not naps
            naps.append(signal.raise_signal(signal.SIGTERM))

        clock = SimpleNamespace(monotonic=time.monotonic, sleep=sleep)
        monkeypatch.setattr("paceline.metrics.server.time", clock)
        server.close()
    assert naps


def test_a_failed_run_does_not_say_that_it_has_ended():
    with (
        pytest.raises(ZeroDivisionError),
        contextlib.closing(MetricsServer(resolve(TINY))) as server,
    ):
        _ = 1 / 0
    assert [s.value for f in server.collect() for s in f.samples if "ended" in s.name] == [0]


def test_the_simulators_of_a_worker_that_is_replaced_are_no_longer_connected():
    metrics = RoleMetrics(shards=1, has_simulators=True)
    specs = role_specs(make_plan(resolve(TINY | {"num_workers": 2})), Credentials(""))

    def after(worker, *events):
        meters = Meters()
        for event in events:
            meters.observe(Meter.SIMULATORS, event, 1)
        metrics.hear(Beat(worker, meters.drain(), {}))
        found = values(metrics.collect())
        return [found[f"simulators_{n}",] for n in ("connected", "dropped_total", "refused_total")]

    assert after("worker-0") == [0, 0, 0]
    assert after("worker-0", "connected", "refused") == [1, 0, 1]  # before it is shown as up
    metrics.show(specs)
    assert after("worker-1", *3 * ["connected"], "left", "dropped") == [3, 1, 1]
    metrics.show([*specs[:-1], replace(specs[-1], generation=1)])
    assert after("worker-1", "connected") == [2, 1, 1]
    assert not [key for key in values(RoleMetrics(1, False).collect()) if "simulator" in key[0]]
