"""The run's Prometheus metrics. Their names here lack the prefix `paceline_`."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
)
from prometheus_client.utils import floatToGoString

from paceline.launchers.protocol import Beat
from paceline.launchers.roles import RoleSpec
from paceline.storage.reports import (
    OPPONENTS,
    POOL,
    EvaluationScores,
    custom_numbers,
    figures,
    optional,
    policy_lag,
    rates_against_pool,
    settings_by_policy,
    status_at_start,
)
from paceline_core.roles.heartbeat import BOUNDS, Meter, Readings, blank_reading
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.agents import Agents
from paceline_core.spaces.columns import Array
from paceline_protos.v1.learner_pb2 import Status

# One number, or numbers by label value (a tuple for several labels). None gives no sample.
Values = float | Mapping[Any, float | None] | None

_STATUS_COUNTERS = {
    "steps_sampled": "Env steps counted by the ledger.",
    "steps_trained": "Rows trained on. A row counts once, however many networks it updates.",
    "rows_earned": "The sum of the intensity over the steps sampled after warm-up.",
    "updates": "Updates paid for.",
    "updates_skipped": "Updates that were left out, under kl_stop or for not being finite.",
    "updates_not_finite": "Updates that were left out since a loss or gradient was not finite.",
    "training_rounds": "On-policy training rounds finished.",
    "episodes": "Episodes finished.",
    "priorities_refused": "Errors that were refused as priorities, for not being finite.",
    "evaluations_skipped": "Evaluations that were dropped because the evaluator was behind.",
}
_OPTIONAL_GAUGES = {
    "training_intensity": "Rows trained per step sampled since warm-up, or the target's change.",
    "target_intensity": "The training intensity that is being held.",
    "episode_return_mean": "The mean return of the latest episodes.",
    "episode_length_mean": "The mean length of the latest episodes, in steps.",
    "policy_lag_updates": "Updates between the latest fragment's weights and its arrival.",
    "gpu_memory_bytes": "What torch has reserved of the learner's GPU.",
}
_LAGS = {
    "policy_lag_mean": "How far behind the latest training round's steps were, on average.",
    "policy_lag_max": "The furthest behind that any step was when it was trained on.",
    "policy_lag_bound": "The furthest behind that a step may be.",
}
_CREDIT = "Rows earned and not yet trained on."
_FIGURES = "The algorithm's losses and other figures at its latest update."
_CUSTOM = "The numbers that callbacks and losses add."
_INFO = "Each of info_keys, over the latest episodes."
_GREEDY = "The mean greedy return in the {} evaluation."
_OF_THE_RUN_ALONE = ("evaluations_skipped", "gpu_memory_bytes")
_POLICY_COUNTERS = [name for name in _STATUS_COUNTERS if name not in _OF_THE_RUN_ALONE]
_SIDES = ("workers", "replay", "learner")
_ARRIVALS = {(Meter.SIMULATORS, "connected"): 1, (Meter.SIMULATORS, "left"): -1}
_MISHAPS = {
    "dropped": "Simulators whose stream ended in mid-episode.",
    "refused": "Streams that were refused, for their token, spaces or a message, or a full worker.",
}

_Counts = dict[tuple[Any, ...], float]  # by the counter's name, and then its labels' values


class TrainingMetrics:
    """The metrics that follow from the learner's status and the run's settings.

    Counters hold the work that this driver has seen. A run's own totals fall when it goes back to a
    checkpoint, which `rate()` would read as a leap.
    """

    def __init__(self, settings: Settings, agents: Agents | None = None) -> None:
        self.settings = settings
        self._agents = agents
        self.of_callbacks: dict[str, float] = {}  # the numbers of those in the driver
        self.workers_wanted: int | None = None  # if not all that the settings allow
        self._restarts = self._rebuilds = 0
        self._shown = status_at_start(settings, agents), EvaluationScores()
        self._last = self._counts = _counts_of(*self._shown)
        self._started_at = self._progressed_at = time.time()
        self._checkpointed_at: float | None = None

    def show(self, status: Status, scores: EvaluationScores) -> None:
        now = _counts_of(status, scores)
        if any(now[key] > self._last[key] for key in [("steps_sampled",), ("updates",)]):
            self._progressed_at = time.time()
        # A restored learner may not know a total at first.
        risen = {key: count for key, count in now.items() if count >= self._last.get(key, 0)}
        gains = {key: risen[key] - self._last.get(key, 0) for key in risen}
        self._counts = self._counts | {key: self._counts.get(key, 0) + gains[key] for key in gains}
        self._shown, self._last = (status, scores), self._last | risen

    def go_back_to(self, status: Status, scores: EvaluationScores) -> None:
        self._shown, self._last = (status, scores), _counts_of(status, scores)

    def note_recovery(self) -> None:
        self._restarts += 1

    def note_rebuild(self) -> None:
        self._rebuilds += 1

    def note_checkpoint(self) -> None:
        self._checkpointed_at = time.time()

    def collect(self) -> Iterator[Metric]:
        status, scores = self._shown
        yield from _of_settings(self.settings, self._agents, status)
        yield from _of_status(status, scores)
        yield gauge("custom_value", _CUSTOM, _custom(status, self.of_callbacks), "key")
        counts = self._counts
        for name, meaning in _STATUS_COUNTERS.items():
            yield counter(name, meaning, counts[name,])
        yield counter("evaluations", "Evaluations finished.", counts["evaluations",])
        steps = {key[1:]: count for key, count in counts.items() if key[0] == "worker_steps"}
        yield counter("worker_steps", "Env steps counted, by worker.", steps, "worker")
        waits = {key[1:]: count for key, count in counts.items() if key[0] == "wait_seconds"}
        meaning = "Time that one side waited for another; for workers, the mean over them."
        yield counter("wait_seconds", meaning, waits, "role", "waiting_for")
        if status.policies:
            yield from _of_policies(status.policies, scores, counts)
        if status.HasField("against_pool"):
            yield from _of_self_play(status, scores)
        yield counter("restarts", "Failures that the run has recovered from.", self._restarts)
        meaning = "Lost shards that were rebuilt from the fragment log."
        yield counter("shard_rebuilds", meaning, self._rebuilds)
        allowed = self.settings.rollout.worker_count
        yield gauge("workers_allowed", "num_workers, or under auto max_workers.", allowed)
        meaning = "num_workers, or the count that auto has chosen."
        yield gauge("workers_wanted", meaning, self.workers_wanted or allowed)
        for name, event, moment in (
            ("start", "this driver started", self._started_at),
            ("last_progress", "the latest step or update was seen", self._progressed_at),
            ("last_checkpoint", "this driver made its latest checkpoint", self._checkpointed_at),
        ):
            yield gauge(f"{name}_timestamp_seconds", f"When {event}, in Unix time.", moment)


def _counts_of(status: Status, scores: EvaluationScores) -> _Counts:
    return {
        **{(name,): getattr(status, name) for name in _STATUS_COUNTERS},
        **{
            (name, own.policy): getattr(own, name)
            for own in status.policies
            for name in _POLICY_COUNTERS
        },
        ("evaluations",): scores.evaluations,
        **{("worker_steps", index): steps for index, steps in enumerate(status.worker_steps)},
        ("wait_seconds", "learner", "workers"): status.waits.learner_for_workers_s,
        ("wait_seconds", "learner", "replay"): status.waits.learner_for_replay_s,
        ("wait_seconds", "workers", "learner"): status.waits.workers_for_learner_s,
    }


def _of_settings(settings: Settings, agents: Agents | None, status: Status) -> Iterator[Metric]:
    name, env = settings.report.name or "", settings.env.env
    info = {"name": name, "algorithm": settings.algorithm_class or settings.algorithm, "env": env}
    info |= {"dataset": settings.dataset} if settings.dataset else {}
    yield InfoMetricFamily("paceline_run", "What is being trained.", info)
    yield gauge("goal_steps", "The setting total_steps.", settings.stop.total_steps)
    yield gauge("goal_updates", "The setting total_updates.", optional(status, "total_updates"))
    yield gauge("learners_wanted", "The setting num_learners.", settings.compute.num_learners)
    yield gauge("batch_rows", "Rows in one update.", settings.pacing.update_rows)
    interval_s = settings.recovery.checkpoint_interval_s
    yield gauge("checkpoint_interval_seconds", "The setting checkpoint_interval_s.", interval_s)
    policies = settings_by_policy(settings, agents).values() or [settings]
    capacities = list(map(sum, zip(*map(_shard_capacities, policies), strict=True)))
    if settings.dataset:  # which replay holds whole
        capacities = list(status.shard_sizes)
    meaning = "The steps that each shard can hold; on-policy, the most that wait in all."
    yield gauge("replay_capacity_steps", meaning, dict(enumerate(capacities)), "shard")


def _shard_capacities(settings: Settings) -> list[int]:
    held = settings.pacing.train_batch_size + settings.lead_steps
    shards = settings.shards.num_replay_shards
    return [held] * shards if settings.on_policy else settings.shard_capacities


def _of_status(status: Status, scores: EvaluationScores) -> Iterator[Metric]:
    yield gauge("progress_steps", "Env steps in the run's history.", status.steps_sampled)
    yield gauge("progress_updates", "Updates in the run's history.", status.updates)
    yield gauge("credit_rows", _CREDIT, status.credit_rows)
    for name, meaning in _OPTIONAL_GAUGES.items():
        yield gauge(name, meaning, optional(status, name))
    for name, rounds in policy_lag(status).items():
        yield gauge(f"{name}_rounds", _LAGS[name], rounds)
    sides = {side: status.bottleneck == side for side in _SIDES}
    yield gauge("bottleneck", "1 for the side that has limited the run lately.", sides, "side")
    sizes = dict(enumerate(status.shard_sizes))
    yield gauge("replay_steps", "Steps in replay, by shard.", sizes, "shard")
    yield gauge("algorithm_value", _FIGURES, figures(status), "name")
    yield gauge("episode_info_mean", _INFO, _info_means(status), "key")
    yield gauge("evaluation_return_mean", _GREEDY.format("latest"), scores.evaluation_return_mean)
    yield gauge("best_return_mean", _GREEDY.format("best"), scores.best_return_mean)


def _of_policies(
    policies: Sequence[Status], scores: EvaluationScores, counts: _Counts
) -> Iterator[Metric]:
    """These are families of their own, so that a sum over one of the run's counts nothing twice."""

    def each(name: str, meaning: str, read: Callable[[Status], Values], *label: str) -> Metric:
        values = {
            (own.policy, key) if label else own.policy: value
            for own in policies
            for key, value in _by_key(read(own))
        }
        return gauge(f"policy_{name}", meaning, values, "policy", *label)

    for name in _POLICY_COUNTERS:
        totals = {own.policy: counts.get((name, own.policy), 0) for own in policies}
        yield counter(f"policy_{name}", _STATUS_COUNTERS[name], totals, "policy")
    for name, meaning in _OPTIONAL_GAUGES.items():
        if name not in _OF_THE_RUN_ALONE:
            yield each(name, meaning, partial(optional, field=name))
    for name, meaning in _LAGS.items():
        rounds = {own.policy: policy_lag(own)[name] for own in policies}
        yield gauge(f"policy_{name}_rounds", meaning, rounds, "policy")
    yield each("credit_rows", _CREDIT, lambda own: own.credit_rows)
    yield each("replay_steps", "Steps in replay, in all shards.", lambda own: sum(own.shard_sizes))
    yield each("algorithm_value", _FIGURES, figures, "name")
    yield each("custom_value", _CUSTOM, lambda own: _custom(own, {}), "key")
    yield each("episode_info_mean", _INFO, _info_means, "key")
    meaning = _GREEDY.format("latest")
    yield each("evaluation_return_mean", meaning, lambda own: scores.return_of(own.policy))


def _of_self_play(status: Status, scores: EvaluationScores) -> Iterator[Metric]:
    rates = scores.of_agents | rates_against_pool(status)
    for name, verb in (("win_rate", "won"), ("loss_rate", "lost")):
        meaning = f"The share of the latest games against an opponent that were {verb}."
        by_opponent = {opponent: rates.get(f"{name}_{opponent}") for opponent in OPPONENTS}
        yield gauge(name, meaning, by_opponent, "opponent")
        by_policy = {
            (own.policy, POOL): rates_against_pool(own).get(f"{name}_{POOL}")
            for own in status.policies
        }
        yield gauge(f"policy_{name}", meaning, by_policy, "policy", "opponent")


def _custom(status: Status, of_callbacks: Mapping[str, float]) -> dict[str, float]:
    custom = custom_numbers(status) | dict(of_callbacks)
    return {key: value for key, value in sorted(custom.items()) if math.isfinite(value)}


def _info_means(status: Status) -> dict[str, float]:
    return {key: mean for key, mean in sorted(status.info_means.items()) if not math.isnan(mean)}


class RoleMetrics:
    """The metrics that roles measure themselves, and send with their beats."""

    def __init__(self, shards: int, has_simulators: bool) -> None:
        by_shard = (Meter.SAMPLE_AGE, Meter.STORED_STEPS)
        keys = [(Meter.UPDATE_S, ""), *((m, str(s)) for m in by_shard for s in range(shards))]
        if has_simulators:
            keys += [(Meter.STALE_STEPS, ""), *((Meter.SIMULATORS, each) for each in _MISHAPS)]
        self._has_simulators = has_simulators
        self._simulators: dict[str, float] = {}  # by worker: one that dies reports none as leaving
        self._totals: Readings = {key: blank_reading(key[0]) for key in keys}
        self._usage: dict[str, dict[str, float]] = {}  # by role
        self._up: Sequence[RoleSpec] = ()
        self._driver = ProcessCollector(registry=None)
        self._lock = threading.Lock()

    def hear(self, beat: Beat) -> None:
        with self._lock:
            self._usage[beat.name] = beat.usage
            for key, reading in beat.readings.items():
                self._totals[key] = reading + self._totals.get(key, 0)
                if sign := _ARRIVALS.get(key):
                    before = self._simulators.get(beat.name, 0)
                    self._simulators[beat.name] = before + sign * reading[-1]

    def show(self, up: Sequence[RoleSpec]) -> None:
        with self._lock:
            self._usage = {s.name: self._usage[s.name] for s in up if s.name in self._usage}
            still_up = {(spec.name, spec.generation) for spec in up}
            for spec in self._up:
                if (spec.name, spec.generation) not in still_up:
                    self._simulators.pop(spec.name, None)
            self._up = tuple(up)

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            totals, usage, up = dict(self._totals), dict(self._usage), self._up
            connected = sum(self._simulators.values()) if self._has_simulators else None
        usage["driver"] = {s.name: s.value for f in self._driver.collect() for s in f.samples}

        def of_processes(name: str) -> dict[str, float]:
            return {role: own[name] for role, own in usage.items() if name in own}

        def of(meter: Meter) -> dict[str, Array]:
            return {label: reading for (kind, label), reading in totals.items() if kind is meter}

        def total(meter: Meter, label: str = "") -> float | None:
            return totals[meter, label][-1] if (meter, label) in totals else None

        for kind in ("learner", "shard", "worker"):
            count = sum(spec.kind == kind for spec in up)
            yield gauge(f"{kind}s_up", f"{kind.capitalize()}s that are at work.", count)
        encrypted = all(spec.credentials.tls for spec in up) if up else None
        yield gauge("calls_encrypted", "1 if the calls between roles are under TLS.", encrypted)
        memory = of_processes("process_resident_memory_bytes")
        yield gauge("memory_bytes", "The resident memory of each role's process.", memory, "role")
        cpu = of_processes("process_cpu_seconds_total")
        yield counter("cpu_seconds", "The CPU time of each role's process.", cpu, "role")

        yield gauge("simulators_connected", "Simulators that are connected to workers.", connected)
        for event, meaning in _MISHAPS.items():
            yield counter(f"simulators_{event}", meaning, total(Meter.SIMULATORS, event))
        meaning = "On-policy steps that were left out, since their weights had been replaced."
        yield counter("simulator_stale_steps", meaning, total(Meter.STALE_STEPS))

        ages, stored = of(Meter.SAMPLE_AGE), of(Meter.STORED_STEPS)
        steps = {shard: reading[-1] for shard, reading in stored.items()}
        yield counter("replay_stored_steps", "Steps that each shard has stored.", steps, "shard")
        rows = {shard: reading[:-1].sum() for shard, reading in ages.items()}
        yield counter("replay_served_rows", "Rows that each shard has handed out.", rows, "shard")
        meaning = "About how many steps were sampled between a row and its leaving a shard."
        of_all_shards = {"": sum(ages.values(), blank_reading(Meter.SAMPLE_AGE))}
        yield histogram("sample_age_steps", meaning, Meter.SAMPLE_AGE, of_all_shards)
        meaning = "The time of one update, without any wait for its batch."
        yield histogram("update_duration_seconds", meaning, Meter.UPDATE_S, of(Meter.UPDATE_S))
        meaning = "The time of a sum over learners on CPUs, with the first's wait for the slowest."
        sums = of(Meter.ALL_REDUCE_S)
        yield histogram("all_reduce_duration_seconds", meaning, Meter.ALL_REDUCE_S, sums)
        meaning = "The time of a call between roles, as the caller sees it."
        yield histogram("rpc_duration_seconds", meaning, Meter.RPC_S, of(Meter.RPC_S), "method")


def gauge(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"paceline_{name}", meaning, labels=labels), values)


def counter(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"paceline_{name}", meaning, labels=labels), values)


def histogram(
    name: str, meaning: str, meter: Meter, readings: Mapping[str, Array], *labels: str
) -> Metric:
    """`readings` are those of `Meters`, by the value of the label."""
    family = HistogramMetricFamily(f"paceline_{name}", meaning, labels=labels)
    limits = [*map(floatToGoString, BOUNDS[meter]), "+Inf"]
    for label, reading in sorted(readings.items()):
        *counts, total = reading.tolist()
        buckets = list(zip(limits, itertools.accumulate(counts), strict=True))
        family.add_metric([label], buckets, total)
    return family


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> Metric:
    for key, value in _by_key(values):
        if value is not None:
            family.add_metric(list(map(str, key if isinstance(key, tuple) else [key])), value)
    return family


def _by_key(values: Values) -> list[tuple[Any, float | None]]:
    return list(values.items()) if isinstance(values, Mapping) else [((), values)]
