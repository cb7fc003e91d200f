"""The learner's status and the evaluations as reports, such as the lines of progress.jsonl."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from paceline_core.roles.custom_numbers import PREFIX
from paceline_core.settings.agents import RANDOM, SCRIPTED
from paceline_core.settings.axis import STEPS, UPDATES, Axis
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.agents import Agents
from paceline_protos.v1.learner_pb2 import Outcomes, Status, Waits

Report = dict[str, Any]

BY_POLICY = "by_policy"
WORKERS = "workers"  # those that are wanted, under `num_workers: auto` alone
# Under self-play, training plays the pool, and evaluation plays the others.
POOL = "pool"
OPPONENTS = (SCRIPTED, RANDOM, POOL)  # from the one whose games say most
_EVALUATED_RATES = (
    "win_rate_random",
    "loss_rate_random",
    "win_rate_scripted",
    "loss_rate_scripted",
)
_MOST_NAMED = 3

NO_EPISODE_YET = (
    "No episode has ended yet, and under batch_mode=complete_episodes no step counts until its "
    "episode has. If the env's never end, give it a time limit, or use truncate_episodes."
)


def axis_of(report: Report) -> Axis:
    return UPDATES if UPDATES.total_key in report else STEPS


def several_policies(report: Report) -> dict[str, Report]:
    """The fields of each policy, by name. Empty if the run has one, whose numbers are the run's."""
    return policies if len(policies := report.get(BY_POLICY, {})) > 1 else {}


def field_of_policy(name: str, field: str) -> str:
    """Its name where fields cannot be nested."""
    return f"{BY_POLICY}.{name}.{field}"


def opponents_played(report: Report) -> list[str]:
    """Those against which it has a rate of wins."""
    return [name for name in OPPONENTS if report.get(f"win_rate_{name}") is not None]


def is_of_self_play(report: Report) -> bool:
    return f"win_rate_{POOL}" in report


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
        best_step, best = (step, return_mean) if beaten else (self.best_step, self.best_return_mean)
        of_agents = {name: line[name] for name in _EVALUATED_RATES if name in line}
        if policies := line.get(BY_POLICY):
            of_agents[BY_POLICY] = {
                name: {"evaluation_return_mean": own["return_mean"]}
                for name, own in policies.items()
            }
        return EvaluationScores(self.evaluations + 1, step, return_mean, best_step, best, of_agents)

    def return_of(self, policy: str) -> float | None:
        """In the latest evaluation."""
        own: dict[str, float] = self.of_agents.get(BY_POLICY, {}).get(policy, {})
        return own.get("evaluation_return_mean")


class Reporter:
    """Decides when a report is due, and works out rates since the one before."""

    def __init__(self, settings: Settings, agents: Agents | None = None) -> None:
        self._settings = settings.report
        self._policies = agents.policies if agents else {}
        scripted = settings.agents.self_play_opponent != RANDOM
        fixed = [RANDOM] * settings.agents.self_play + [SCRIPTED] * scripted
        self._evaluated_rates = [name for name in _EVALUATED_RATES if name.endswith((*fixed,))]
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
        report = {
            **_counts_and_means(status, last),
            **{name: value for name, value in asdict(scores).items() if name != "of_agents"},
            **{name: scores.of_agents.get(name) for name in self._evaluated_rates},
            "evaluations_skipped": status.evaluations_skipped,
            "restarts": status.restarts,
            "device": status.device or None,
            "compiled": status.compiled,
            "bottleneck": status.bottleneck or None,
            **_shares(status.recent_waits),
            "wall_s": wall_s,
            "steps_per_s": _ratio(status.steps_sampled - timed.steps_sampled, wall_s - timed_at),
            "updates_per_s": _ratio(status.updates - timed.updates, wall_s - timed_at),
        }
        by_policy = self._by_policy(status, last, scores)
        return _with_figures(report, status) | ({BY_POLICY: by_policy} if by_policy else {})

    def _by_policy(self, status: Status, last: Status, scores: EvaluationScores) -> Report:
        earlier, by_policy = {own.policy: own for own in last.policies}, {}
        for own in status.policies:
            fields = {
                "agents": len(self._policies[own.policy].agents),
                **_counts_and_means(own, earlier.get(own.policy, Status())),
                "evaluation_return_mean": scores.return_of(own.policy),
            }
            del fields["total_steps"]  # which counts the steps of all
            by_policy[own.policy] = _with_figures(fields, own)
        return by_policy


def _counts_and_means(status: Status, last: Status) -> Report:
    """Of the run, or of one policy. `last` is its status at the report before."""
    steps = status.steps_sampled - last.steps_sampled
    return {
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
        **rates_against_pool(status),
        "step_reward_mean": _ratio(status.reward_sum - last.reward_sum, steps),
        "training_intensity": optional(status, "training_intensity"),
        "target_intensity": optional(status, "target_intensity"),
        "replay_size": sum(status.shard_sizes),
        "training_rounds": status.training_rounds,
        **policy_lag(status),
        "priorities_refused": status.priorities_refused,
    }


def _with_figures(fields: Report, status: Status) -> Report:
    fields = {name: _finite_or_null(value) for name, value in (fields | figures(status)).items()}
    return fields | custom_fields(custom_numbers(status))


def figures(status: Status) -> dict[str, float]:
    """The algorithm's own losses and schedules."""
    return {name: v for name, v in sorted(status.losses.items()) if not name.startswith(PREFIX)}


def rates_against_pool(status: Status) -> dict[str, float | None]:
    """Empty without self-play."""
    if not status.HasField("against_pool"):
        return {}
    games = (ends := status.against_pool).wins + ends.draws + ends.losses
    return {"win_rate_pool": _ratio(ends.wins, games), "loss_rate_pool": _ratio(ends.losses, games)}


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
    if len(status.policies) > 1:  # then only they have losses
        yield from (notice for own in status.policies for notice in shared_key_notices(own, {}))


def _logged(status: Status) -> dict[str, float]:
    return {n.removeprefix(PREFIX): v for n, v in status.losses.items() if n.startswith(PREFIX)}


def custom_fields(numbers: Mapping[str, float]) -> Report:
    return {PREFIX + key: _finite_or_null(value) for key, value in sorted(numbers.items())}


def settings_by_policy(settings: Settings, agents: Agents | None) -> dict[str, Settings]:
    """Empty in a single-agent run."""
    policies = enumerate(agents.policies.items() if agents else ())
    return {name: settings.of_policy(number, spaces) for number, (name, spaces) in policies}


def status_at_start(settings: Settings, agents: Agents | None = None) -> Status:
    status = Status(
        target_intensity=None if settings.intensity is None else float(settings.intensity),
        worker_steps=[0] * settings.rollout.worker_count,
        shard_sizes=[0] * settings.shards.num_replay_shards,
        policy_lag_bound=settings.lag_bound,
        total_steps=settings.stop.total_steps,
        offline=bool(settings.dataset),
        total_updates=settings.total if settings.dataset else None,
        info_means=dict.fromkeys(settings.env.info_keys, math.nan),
        against_pool=Outcomes() if settings.agents.self_play else None,
    )
    for name, own in settings_by_policy(settings, agents).items():
        status.policies.add(policy=name).MergeFrom(status_at_start(own))
    if status.policies and settings.on_policy:
        status.policy_lag_bound = max(own.policy_lag_bound for own in status.policies)
    return status


def report_at_start(settings: Settings) -> Report:
    return Reporter(settings).report(status_at_start(settings), EvaluationScores(), 0)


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
    named = ("best_step", "best_return_mean", *_EVALUATED_RATES)
    return field.startswith("evaluation_") or field in named


class EvaluationPoints:
    """Turns the lines of evaluations.jsonl, given in order, into points of curves.

    The reports would not do for that, since each has only the latest evaluation, and has it late.
    """

    def __init__(self) -> None:
        self.scores = EvaluationScores()

    def of(self, line: Mapping[str, Any], axis: Axis) -> Report:
        """The line's fields under their names in reports, and the best return so far."""
        self.scores = scores = self.scores.after(line)
        return {
            axis.field: line["step"],
            **_as_in_reports(line),
            "best_step": scores.best_step,
            "best_return_mean": scores.best_return_mean,
            BY_POLICY: {name: _as_in_reports(own) for name, own in line.get(BY_POLICY, {}).items()},
        }


def _as_in_reports(line: Mapping[str, Any]) -> Report:
    low, high = line.get("return_ci95") or (None, None)
    fields = {**line, "return_ci95_low": low, "return_ci95_high": high}
    return {"evaluation_" * (name not in _EVALUATED_RATES) + name: v for name, v in fields.items()}


def why_untrained(last: Report, settings: Settings) -> str | None:
    """Why a run that has ended made no update, or none of some policy. None if all made one."""
    if not (policies := several_policies(last)):
        steps = last["steps_sampled"]
        got = f"it ended at step {steps:,}" if steps else "it ended before any step was counted"
        why = _why_no_update(last, settings, got)
        return why and f"The run has made no update: {why}."
    whys = {
        name: _why_no_update(own, settings, f"its agents got to step {own['steps_sampled']:,}")
        for name, own in policies.items()
    }
    if not (idle := [name for name, why in whys.items() if why]):
        return None
    first, *others = idle
    nor = f" Nor {'have' if others[1:] else 'has'} {_some_of(others)}." if others else ""
    return f"The policy {first!r} has made no update: {whys[first]}.{nor}"


def _some_of(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(map(repr, names[:_MOST_NAMED])) + f" and {more} more" * (more > 0)


def _why_no_update(fields: Report, settings: Settings, how_far: str) -> str | None:
    steps, warmup = fields["steps_sampled"], settings.pacing.warmup_steps
    if fields["updates"] > fields["updates_skipped"]:
        return None
    if fields["updates"]:
        return "all that were due have been skipped"
    if settings.dataset:
        return "it ended before the first"
    if not steps:
        return how_far
    if steps <= warmup:
        setting = "num_steps_sampled_before_learning_starts"
        return f"{how_far}, within its warm-up of {warmup:,} steps ({setting})"
    return f"{how_far}, before the first"
