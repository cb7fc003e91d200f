"""The learner's status and the evaluations as reports, such as the lines of progress.jsonl."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from paceline_core.roles.custom_numbers import PREFIX
from paceline_core.settings.axis import STEPS, UPDATES, Axis
from paceline_core.settings.groups import ReportSettings
from paceline_core.settings.resolved import Settings
from paceline_protos.v1.learner_pb2 import Status, Waits

Report = dict[str, Any]

BY_POLICY = "by_policy"
# Under self-play: the fixed opponents that evaluation plays, and its rates against them.
FIXED_OPPONENTS = ("random", "scripted")
_EVALUATED_RATES = [f"{end}_rate_{name}" for name in FIXED_OPPONENTS for end in ("win", "loss")]

NO_EPISODE_YET = (
    "No episode has ended yet, and under batch_mode=complete_episodes no step counts until its "
    "episode has. If the env's never end, give it a time limit, or use truncate_episodes."
)


def axis_of(report: Report) -> Axis:
    return UPDATES if UPDATES.total_key in report else STEPS


def position_of(status: Status) -> int:
    """How far the run is, along its axis."""
    return status.updates if status.offline else status.steps_sampled


@dataclass(frozen=True)
class EvaluationScores:
    """What evaluation during training has found so far."""

    evaluations: int = 0
    evaluation_step: int | None = None
    evaluation_return_mean: float | None = None
    best_step: int | None = None
    best_return_mean: float | None = None
    of_agents: dict[str, Any] = field(default_factory=dict)  # the latest, as fields of a report

    def after(self, line: Mapping[str, Any]) -> "EvaluationScores":
        """Takes a line of evaluations.jsonl. A tie goes to the later, more trained policy."""
        step, return_mean = line["step"], line["return_mean"]
        beaten = self.best_return_mean is None or return_mean >= self.best_return_mean
        best = (step, return_mean) if beaten else (self.best_step, self.best_return_mean)
        of_agents = {name: line[name] for name in _EVALUATED_RATES if name in line}
        if policies := line.get(BY_POLICY):
            of_agents[BY_POLICY] = {
                name: {"evaluation_return_mean": own["return_mean"]}
                for name, own in policies.items()
            }
        return EvaluationScores(self.evaluations + 1, step, return_mean, *best, of_agents)


class Reporter:
    """Decides when a report is due, and works out rates since the one before."""

    def __init__(self, settings: ReportSettings) -> None:
        self._settings = settings
        self.go_back_to(Status(), 0.0)

    def go_back_to(self, status: Status, wall_s: float) -> None:
        self._last, self._last_wall_s = status, wall_s
        self.take_rates_from(status, wall_s)

    def take_rates_from(self, status: Status, wall_s: float) -> None:
        self._rates_from = status, wall_s

    def is_due(self, status: Status, wall_s: float) -> bool:
        steps = status.steps_sampled - self._last.steps_sampled
        return (
            wall_s - self._last_wall_s >= self._settings.min_time_s_per_iteration
            and steps >= self._settings.min_sample_timesteps_per_iteration
        )

    def report(self, status: Status, scores: EvaluationScores, wall_s: float) -> Report:
        last, (timed, timed_at) = self._last, self._rates_from
        self.go_back_to(status, wall_s)
        steps, losses = status.steps_sampled - last.steps_sampled, sorted(status.losses.items())
        report = {
            "steps_sampled": status.steps_sampled,
            "total_steps": optional(status, "total_steps"),
            "steps_trained": status.steps_trained,
            "rows_earned": status.rows_earned,
            "updates": status.updates,
            **({"total_updates": optional(status, "total_updates")} if status.offline else {}),
            "updates_skipped": status.updates_skipped,
            "episodes": status.episodes,
            "episode_return_mean": optional(status, "episode_return_mean"),
            "episode_length_mean": optional(status, "episode_length_mean"),
            **{f"info_{key}_mean": mean for key, mean in sorted(status.info_means.items())},
            "step_reward_mean": _ratio(status.reward_sum - last.reward_sum, steps),
            "training_intensity": optional(status, "training_intensity"),
            "target_intensity": optional(status, "target_intensity"),
            "replay_size": sum(status.shard_sizes),
            "training_rounds": status.training_rounds,
            **policy_lag(status),
            "priorities_refused": status.priorities_refused,
            **{name: value for name, value in asdict(scores).items() if name != "of_agents"},
            "evaluations_skipped": status.evaluations_skipped,
            "restarts": status.restarts,
            "device": status.device or None,
            "compiled": status.compiled,
            "bottleneck": status.bottleneck or None,
            **_shares(status.recent_waits),
            "wall_s": wall_s,
            "steps_per_s": _ratio(status.steps_sampled - timed.steps_sampled, wall_s - timed_at),
            "updates_per_s": _ratio(status.updates - timed.updates, wall_s - timed_at),
            **{name: value for name, value in losses if not name.startswith(PREFIX)},
        }
        report = {name: _finite_or_null(value) for name, value in report.items()}
        return report | custom_fields(custom_numbers(status))


def custom_numbers(status: Status) -> dict[str, float]:
    """By the user's key: what on_sample_end has returned, and what the loss has logged."""
    return dict(status.custom_means) | _logged(status)


def shared_key_notices(status: Status, of_driver: Mapping[str, float]) -> Iterator[str]:
    """No role knows another's keys. Of those that give the same one, the last here is reported."""
    sources = {
        "on_sample_end": status.custom_means.keys(),
        "the loss": _logged(status).keys(),
        "a callback in the driver": of_driver.keys(),
    }
    for key in sorted(set[str]().union(*sources.values())):
        *hidden, shown = (name for name, keys in sources.items() if key in keys)
        if hidden:
            yield (
                f"{PREFIX}{key} leaves out the number from {' and '.join(hidden)}, since {shown} "
                "gives that key too. Give each number a key of its own."
            )


def _logged(status: Status) -> dict[str, float]:
    return {n.removeprefix(PREFIX): v for n, v in status.losses.items() if n.startswith(PREFIX)}


def custom_fields(numbers: Mapping[str, float]) -> Report:
    return {PREFIX + key: _finite_or_null(value) for key, value in sorted(numbers.items())}


def status_at_start(settings: Settings) -> Status:
    return Status(
        target_intensity=None if settings.intensity is None else float(settings.intensity),
        worker_steps=[0] * settings.rollout.worker_count,
        shard_sizes=[0] * settings.shards.num_replay_shards,
        policy_lag_bound=settings.lag_bound,
        total_steps=settings.stop.total_steps,
        offline=bool(settings.dataset),
        total_updates=settings.total if settings.dataset else None,
        info_means=dict.fromkeys(settings.env.info_keys, math.nan),
    )


def report_at_start(settings: Settings) -> Report:
    return Reporter(settings.report).report(status_at_start(settings), EvaluationScores(), 0)


def policy_lag(status: Status) -> dict[str, float | None]:
    measured = status.HasField("policy_lag")
    return {
        "policy_lag_mean": status.policy_lag.mean if measured else None,
        "policy_lag_max": status.policy_lag.max if measured else None,
        "policy_lag_bound": optional(status, "policy_lag_bound"),
    }


def optional(status: Status, field: Any) -> float | None:
    """An optional field of the status; None, and not 0, while it is unset."""
    return getattr(status, field) if status.HasField(field) else None


def _shares(waits: Waits) -> dict[str, float | None]:
    seconds = waits.learner_updating_s + waits.learner_for_workers_s + waits.learner_for_replay_s
    return {
        "waited_for_workers": _ratio(waits.learner_for_workers_s, seconds),
        "waited_for_replay": _ratio(waits.learner_for_replay_s, seconds),
        "waited_for_learner": _ratio(waits.workers_for_learner_s, seconds),
    }


def _ratio(amount: float, per: float) -> float | None:
    return amount / per if per else None


def _finite_or_null(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def is_of_evaluations(field: str) -> bool:
    return field.startswith("evaluation_") or field in ("best_step", "best_return_mean")


class EvaluationPoints:
    """Turns the lines of evaluations.jsonl, given in order, into points of curves.

    The reports would not do for that, since each has only the latest evaluation, and has it late.
    """

    def __init__(self) -> None:
        self.scores = EvaluationScores()

    def of(self, line: Mapping[str, Any], axis: Axis) -> Report:
        """The line's fields with the prefix `evaluation_`, and the best return so far."""
        self.scores = scores = self.scores.after(line)
        low, high = line.get("return_ci95") or (None, None)
        fields = {**line, "return_ci95_low": low, "return_ci95_high": high}
        return {
            axis.field: line["step"],
            **{f"evaluation_{field}": value for field, value in fields.items()},
            "best_step": scores.best_step,
            "best_return_mean": scores.best_return_mean,
        }


def why_untrained(last: Report, settings: Settings) -> str | None:
    """Why a run that has ended made no update, or None if it made one."""
    steps, warmup = last["steps_sampled"], settings.pacing.warmup_steps
    if last["updates"] > last["updates_skipped"]:
        return None
    if last["updates"]:
        why = "all that were due have been skipped"
    elif settings.dataset:
        why = "it ended before the first"
    elif not steps:
        why = "it ended before any step was counted"
    elif steps <= warmup:
        why = f"it ended at step {steps:,}, within its warm-up of {warmup:,} steps"
        why += " (num_steps_sampled_before_learning_starts)"
    else:
        why = f"it ended at step {steps:,}, before the first"
    return f"The run has made no update: {why}."
