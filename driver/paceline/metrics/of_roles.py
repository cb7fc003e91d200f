"""The metrics that roles measure themselves, and send with their beats."""

import threading
from collections.abc import Iterator, Sequence

from prometheus_client import Metric, ProcessCollector

from paceline.launchers.protocol import Beat
from paceline.metrics.families import counter, gauge, histogram
from paceline.roles import RoleSpec
from paceline_core.columns import Array
from paceline_core.meters import BOUNDS, Meter, Readings, blank_reading


class RoleMetrics:
    def __init__(self, shards: int) -> None:
        by_shard = (Meter.SAMPLE_AGE, Meter.STORED_STEPS)
        keys = [(Meter.UPDATE_S, ""), *((m, str(s)) for m in by_shard for s in range(shards))]
        self._totals: Readings = {key: blank_reading(key[0]) for key in keys}
        self._usage: dict[str, dict[str, float]] = {}  # by role
        self._workers_up = 0
        self._driver = ProcessCollector(registry=None)
        self._lock = threading.Lock()

    def hear(self, beat: Beat) -> None:
        with self._lock:
            self._usage[beat.name] = beat.usage
            for key, reading in beat.readings.items():
                self._totals[key] = reading + self._totals.get(key, 0)

    def show(self, up: Sequence[RoleSpec]) -> None:
        with self._lock:
            self._usage = {s.name: self._usage[s.name] for s in up if s.name in self._usage}
            self._workers_up = sum(spec.kind == "worker" for spec in up)

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            totals, usage = dict(self._totals), dict(self._usage)
        usage["driver"] = {s.name: s.value for f in self._driver.collect() for s in f.samples}

        def of_processes(name: str) -> dict[str, float]:
            return {role: own[name] for role, own in usage.items() if name in own}

        def of(meter: Meter) -> dict[str, Array]:
            return {label: reading for (kind, label), reading in totals.items() if kind is meter}

        yield gauge("workers_up", "Workers that are at work.", self._workers_up)
        memory = of_processes("process_resident_memory_bytes")
        yield gauge("memory_bytes", "The resident memory of each role's process.", memory, "role")
        cpu = of_processes("process_cpu_seconds_total")
        yield counter("cpu_seconds", "The CPU time of each role's process.", cpu, "role")

        ages, stored = of(Meter.SAMPLE_AGE), of(Meter.STORED_STEPS)
        steps = {shard: reading[-1] for shard, reading in stored.items()}
        yield counter("replay_stored_steps", "Steps that each shard has stored.", steps, "shard")
        rows = {shard: reading[:-1].sum() for shard, reading in ages.items()}
        yield counter("replay_served_rows", "Rows that each shard has handed out.", rows, "shard")
        yield histogram(
            "sample_age_steps",
            "About how many steps were sampled between a row and its leaving a shard.",
            BOUNDS[Meter.SAMPLE_AGE],
            {"": sum(ages.values(), blank_reading(Meter.SAMPLE_AGE))},
        )
        yield histogram(
            "update_duration_seconds",
            "The time of one update, without any wait for its batch.",
            BOUNDS[Meter.UPDATE_S],
            of(Meter.UPDATE_S),
        )
        yield histogram(
            "rpc_duration_seconds",
            "The time of a call between roles, as the caller sees it.",
            BOUNDS[Meter.RPC_S],
            of(Meter.RPC_S),
            "method",
        )
