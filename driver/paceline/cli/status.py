"""`paceline status`: how a run is doing, and what would make it faster."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from paceline.cli.display import report_rows, why_finished
from paceline.storage.changes import describe_change
from paceline.storage.reports import (
    BY_POLICY,
    NO_EPISODE_YET,
    WORKERS,
    axis_of,
    report_at_start,
    why_untrained,
)
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline_core.errors import InputError
from paceline_core.settings.axis import STEPS
from paceline_core.settings.resolved import Settings

_STALE_S = 10.0
_CHANGES_SHOWN = 5
_OFFLINE_ADVICE = {
    "learner": "The learner's updates take most of the time. Use a GPU or more cores.",
    "replay": "The learner waits for its batches. Raise num_replay_shards.",
    None: "The learner has made no update yet.",
}


def read_status(run: PathLike) -> dict[str, Any]:
    """What `--json` prints. It reads the run directory alone, and changes nothing."""
    directory = RunDirectory(run)
    settings = directory.read_settings()
    try:
        # In this order, so that a run which ends meanwhile is not taken for a killed one.
        live, status = directory.is_live, directory.read_summary()
        if not status:
            report, age_s = directory.read_last_report()
            status = report or report_at_start(settings)
            status |= {"status": "running" if live else "killed", "report_age_s": age_s}
        if status["status"] == "running":
            status |= {"metrics_url": None, "roles": []} | directory.read_live()
        changes = directory.read_changes()
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from error
    status |= {"num_workers": settings.rollout.num_workers or 0, "changes": changes}
    return status | {"advice": " ".join(_advice(status, settings))}


def describe_status(status: dict[str, Any]) -> Iterator[str]:
    axis = axis_of(status)
    rows = {"status": _headline(status), **report_rows(status, status[axis.total_key])}
    if axis is not STEPS and status["waited_for_replay"] is not None:
        rows["waiting"] = f"the learner {status['waited_for_replay']:.0%} of the time for replay"
    elif status["waited_for_workers"] is not None:
        rows["waiting"] = (
            f"the learner {status['waited_for_workers']:.0%} of the time for workers and "
            f"{status['waited_for_replay']:.0%} for replay; "
            f"workers {status['waited_for_learner']:.0%} for the learner"
        )
    rows["restarts"] = str(status["restarts"])
    if status.get("metrics_url"):
        if axis is STEPS:
            rows["workers"] = f"{_workers_up(status)} of {_workers_wanted(status)} up"
            rows["workers"] += " (auto)" * (status["num_workers"] == "auto")
        if addresses := status.get("external_addresses"):
            rows["simulators"] = f"connect to {', '.join(addresses)}"
        rows["metrics"] = status["metrics_url"]
    width = max(10, *map(len, rows))
    yield from (f"{label:{width}} {value}" for label, value in rows.items())
    yield from (
        f"{'changed':{width}} {describe_change(c, axis)}"
        for c in status["changes"][-_CHANGES_SHOWN:]
    )
    yield f"\n{status['advice']}"


def _headline(status: dict[str, Any]) -> str:
    match status["status"]:
        case "running" if not status["roles"]:
            return "running; its roles are starting"
        case "running" if status["report_age_s"] > _STALE_S:
            return f"running; its last report is {status['report_age_s']:,.0f} s old"
        case "running":
            return "running"
        case "finished":
            return f"finished: {why_finished(status)}"
        case ending:
            error = f": {status['error']}" if "error" in status else ""
            return f"{ending}{error}; `paceline resume` carries it on"


def _workers_up(status: dict[str, Any]) -> int:
    return sum(role["role"] == "worker" for role in status["roles"])


def _workers_wanted(status: dict[str, Any]) -> int:
    chosen = status["num_workers"]
    return int(status.get(WORKERS, 1) if chosen == "auto" else max(1, chosen))


def _advice(status: dict[str, Any], settings: Settings) -> Iterator[str]:
    if status["status"] != "running" and (untrained := why_untrained(status, settings)):
        yield untrained
    elif settings.rollout.whole_episodes and not status["steps_sampled"]:
        yield NO_EPISODE_YET
    elif "external_addresses" in status and not status["steps_sampled"]:
        yield "No simulator has sent a step yet."
    elif status["status"] == "failed":
        yield "Its roles' logs may say more."
    elif status["bottleneck"] == "learner" and status["updates_per_s"] == 0 and "roles" in status:
        yield "No update has ended since the report before. One that hangs restarts the run"
        yield f"after {10 * settings.recovery.role_timeout_s:g} s or more; see role_timeout_s."
    elif settings.dataset:
        yield _OFFLINE_ADVICE[status["bottleneck"]]
    elif settings.intensity is None:
        yield "Under training_intensity=free, neither side waits for the other."
    else:
        # The policy with most agents is the first to hold the workers back.
        agents = max((own["agents"] for own in status.get(BY_POLICY, {}).values()), default=1)
        yield from _bottleneck_advice(status, _with_agents_as_envs(settings, agents))


def _with_agents_as_envs(settings: Settings, agents: int) -> Settings:
    envs = {"num_envs_per_worker": agents * settings.rollout.num_envs_per_worker}
    return replace(settings, rollout=settings.rollout.model_copy(update=envs))


def _bottleneck_advice(status: dict[str, Any], settings: Settings) -> Iterator[str]:
    limits = "limits" if status["status"] == "running" else "limited"
    match status["bottleneck"]:
        case "workers":
            yield from _worker_advice(status, settings)
        case "learner":
            yield f"The learner {limits} this run, so more workers will not help."
            yield "Use a GPU or more cores, or lower training_intensity."
        case "replay" if settings.on_policy:
            yield "Fetching fragments takes longer than training on them. Raise num_replay_shards."
        case "replay":
            yield "The learner waits for its batches. Raise num_replay_shards, or raise"
            yield "rollout_fragment_length so that one call fetches more of them."
        case _:
            yield "Neither side has had to wait yet."
    if settings.lag_bound == 0 and status["bottleneck"]:
        yield f"Under {settings.algorithm} the sides take turns, so shortening either turn helps."


def _worker_advice(status: dict[str, Any], settings: Settings) -> Iterator[str]:
    rollout, policies = settings.rollout, status.get(BY_POLICY, {}).values() or [status]
    if all(own["steps_sampled"] <= settings.pacing.warmup_steps for own in policies):
        yield "The run is in its warm-up, when the learner has nothing to do."
        return
    yield f"The workers {'limit' if status['status'] == 'running' else 'limited'} this run."
    at_once = rollout.in_fragments(settings.pacing.train_batch_size + settings.lead_steps)
    steps_per_round = _workers_wanted(status) * rollout.steps_per_fragment
    if status.get("roles") and _workers_up(status) < _workers_wanted(status):
        yield "Not all of them are up: they are starting, or the cluster needs another node."
    elif settings.env.is_external:
        yield "Connect more simulators; and raise num_workers if the workers' cores are busy."
    elif not settings.on_policy and settings.lead_steps < steps_per_round:
        yield "They cannot all sample while the learner trains. Raise max_lead_steps."
    elif rollout.autoscales:
        yield _autoscaling_advice(_workers_wanted(status), settings)
    elif settings.lag_bound == 0 and at_once <= steps_per_round:
        yield "A training round has no fragment for another one. Lower rollout_fragment_length"
        yield "or raise train_batch_size, and then raise num_workers."
    else:
        yield "Raise num_workers if there are cores for them, or num_envs_per_worker."
    if settings.lag_bound != 0:
        yield "The learner has time to spare for a higher training_intensity."


def _autoscaling_advice(workers: int, settings: Settings) -> str:
    if workers >= settings.rollout.max_workers:
        return "Raise max_workers if there are cores for more, or num_envs_per_worker."
    if workers >= settings.useful_workers:
        other = "train_batch_size" if settings.lag_bound == 0 else "max_lead_steps"
        return f"No more can sample at a time. Lower rollout_fragment_length, or raise {other}."
    return "It adds workers for as long as they help. Add cores, or raise num_envs_per_worker."
