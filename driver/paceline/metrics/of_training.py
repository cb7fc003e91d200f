"""The metrics that follow from the learner's status, and from the run's settings."""

import math
import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import InfoMetricFamily

from paceline.metrics.families import counter, gauge
from paceline.reports import Scores, optional, policy_lag, status_at_start
from paceline_core.settings.resolved import Settings
from paceline_protos.v1.learner_pb2 import Status

_PLAIN_COUNTERS = {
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
# Each with its meaning, and then its labels.
_COUNTERS = {
    **{name: (meaning,) for name, meaning in _PLAIN_COUNTERS.items()},
    "evaluations": ("Evaluations finished.",),
    "worker_steps": ("Env steps counted, by worker.", "worker"),
    "wait_seconds": (
        "Time that one side waited for another; for workers, the mean over them.",
        "role",
        "waiting_for",
    ),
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
_SIDES = ("workers", "replay", "learner")

_Counts = dict[tuple[Any, ...], float]  # by the counter's name, and then its labels' values


class TrainingMetrics:
    """Counters hold the work that this driver has seen.

    A run's own totals fall when it goes back to a checkpoint, which `rate()` would read as a leap.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._restarts = 0
        self._shown = status_at_start(settings), Scores()
        self._last = self._counts = _counts_of(*self._shown)
        self._started_at = self._progressed_at = time.time()
        self._checkpointed_at: float | None = None

    def show(self, status: Status, scores: Scores) -> None:
        now = _counts_of(status, scores)
        if any(now[key] > self._last[key] for key in [("steps_sampled",), ("updates",)]):
            self._progressed_at = time.time()
        # A restored learner may not know a total at first.
        risen = {key: count for key, count in now.items() if count >= self._last.get(key, 0)}
        gains = {key: risen[key] - self._last.get(key, 0) for key in risen}
        self._counts = self._counts | {key: self._counts.get(key, 0) + gains[key] for key in gains}
        self._shown, self._last = (status, scores), self._last | risen

    def go_back_to(self, status: Status, scores: Scores) -> None:
        self._shown, self._last = (status, scores), _counts_of(status, scores)

    def note_recovery(self) -> None:
        self._restarts += 1

    def note_checkpoint(self) -> None:
        self._checkpointed_at = time.time()

    def collect(self) -> Iterator[Metric]:
        yield from _of_settings(self.settings)
        yield from _of_status(*self._shown)
        counts = self._counts
        for name, (meaning, *labels) in _COUNTERS.items():
            own = {key[1:]: count for key, count in counts.items() if key[0] == name}
            yield counter(name, meaning, own, *labels)
        yield counter("restarts", "Failures that the run has recovered from.", self._restarts)
        for name, event, moment in (
            ("start", "this driver started", self._started_at),
            ("last_progress", "the latest step or update was seen", self._progressed_at),
            ("last_checkpoint", "this driver made its latest checkpoint", self._checkpointed_at),
        ):
            yield gauge(f"{name}_timestamp_seconds", f"When {event}, in Unix time.", moment)


def _counts_of(status: Status, scores: Scores) -> _Counts:
    return {
        **{(name,): getattr(status, name) for name in _PLAIN_COUNTERS},
        ("evaluations",): scores.evaluations,
        **{("worker_steps", index): steps for index, steps in enumerate(status.worker_steps)},
        ("wait_seconds", "learner", "workers"): status.waits.learner_for_workers_s,
        ("wait_seconds", "learner", "replay"): status.waits.learner_for_replay_s,
        ("wait_seconds", "workers", "learner"): status.waits.workers_for_learner_s,
    }


def _of_settings(settings: Settings) -> Iterator[Metric]:
    name, env = settings.report.name or "", settings.env.env
    info = {"name": name, "algorithm": settings.algorithm_class or settings.algorithm, "env": env}
    yield InfoMetricFamily("paceline_run", "What is being trained.", info)
    yield gauge("goal_steps", "The setting total_steps.", settings.stop.total_steps)
    yield gauge("workers_wanted", "The setting num_workers.", settings.rollout.worker_count)
    yield gauge("batch_rows", "Rows in one update.", settings.pacing.update_rows)
    interval_s = settings.recovery.checkpoint_interval_s
    yield gauge("checkpoint_interval_seconds", "The setting checkpoint_interval_s.", interval_s)
    held = settings.pacing.train_batch_size + settings.lead_steps
    shards = settings.shards.num_replay_shards
    capacities = [held] * shards if settings.on_policy else settings.shard_capacities
    meaning = "The steps that each shard can hold; on-policy, the most that wait in all."
    yield gauge("replay_capacity_steps", meaning, dict(enumerate(capacities)), "shard")


def _of_status(status: Status, scores: Scores) -> Iterator[Metric]:
    yield gauge("progress_steps", "Env steps in the run's history.", status.steps_sampled)
    yield gauge("progress_updates", "Updates in the run's history.", status.updates)
    yield gauge("credit_rows", "Rows earned and not yet trained on.", status.credit_rows)
    for name, meaning in _OPTIONAL_GAUGES.items():
        yield gauge(name, meaning, optional(status, name))
    for name, rounds in policy_lag(status).items():
        yield gauge(f"{name}_rounds", _LAGS[name], rounds)
    sides = {side: status.bottleneck == side for side in _SIDES}
    yield gauge("bottleneck", "1 for the side that has limited the run lately.", sides, "side")
    sizes = dict(enumerate(status.shard_sizes))
    yield gauge("replay_steps", "Steps in replay, by shard.", sizes, "shard")
    meaning = "The algorithm's losses and other figures at its latest update."
    yield gauge("algorithm_value", meaning, dict(sorted(status.losses.items())), "name")
    known = {key: mean for key, mean in sorted(status.info_means.items()) if not math.isnan(mean)}
    yield gauge("episode_info_mean", "Each of info_keys, over the latest episodes.", known, "key")
    meaning = "The mean greedy return in the {} evaluation."
    yield gauge("evaluation_return_mean", meaning.format("latest"), scores.evaluation_return_mean)
    yield gauge("best_return_mean", meaning.format("best"), scores.best_return_mean)
