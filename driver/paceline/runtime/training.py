"""`paceline.train` and `paceline.resume`, and the part of them that the command line shares."""

import contextlib
import logging
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from paceline.launchers.requirements import faults_before_start, machine_faults
from paceline.metrics.server import MetricsServer
from paceline.metrics.tensorboard import TensorBoardWriter
from paceline.planning.code_location import (
    code_of,
    current_directory_kept,
    note_location,
    other_code_faults,
    remember_code,
)
from paceline.planning.plan import Plan
from paceline.planning.planner import Check, plan_from
from paceline.planning.resuming import going_on, idle_rate_fault
from paceline.runtime.run import Run
from paceline.storage.changes import RESUME, changes_between, keeping_changes
from paceline.storage.checkpoints import CheckpointInfo
from paceline.storage.config import Config, settings_from
from paceline.storage.reports import Report
from paceline.storage.rewind import find_resume_point
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline.system.forks import fork_server_ahead
from paceline.system.interrupts import Interrupts, caught_interrupts
from paceline.system.machine import require
from paceline_core.errors import InputError, fault
from paceline_core.settings.resolved import Settings, live_values
from paceline_core.spaces.codec import Spaces

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class Result:
    path: Path  # the run directory
    summary: dict[str, Any]  # the fields of summary.json


class Outcome(NamedTuple):
    result: Result
    interrupt: int | None  # the number of the signal that came during the run


class Watcher(Protocol):
    def begin(self, plan: Plan, path: Path, metrics_url: str) -> None: ...

    def show(self, report: Report) -> None: ...


def train(config: Config, out: PathLike | None = None, resume: bool = False) -> Result:
    """Trains until a stop condition is met.

    `config` is a mapping of settings, a preset's name, or a YAML or JSON file. `out` is the run
    directory; by default, a new one under runs/. With `resume`, a run that is there goes on.

    Raises `InputError` before anything starts, and `RunError` if the run fails. On SIGINT,
    SIGTERM or SIGHUP it makes a checkpoint and ends the roles; then the signal takes its course.
    """
    return _result(start(lambda seed: settings_from(config, seed=seed), out, resume, watcher=None))


def resume(run: PathLike, overrides: Mapping[str, Any] | None = None, /, **settings: Any) -> Result:
    """Carries on from a run's newest whole checkpoint, and ends as `train` does.

    Settings to change may be given as a mapping or as keywords. A finished run is left as it is,
    unless its stop conditions change.
    """
    return _result(carry_on(run, {**(overrides or {}), **settings}, watcher=None))


def start(
    read: Callable[[int | None], Settings],
    out: PathLike | None,
    resume: bool,
    watcher: Watcher | None,
) -> Outcome:
    """`read` is given the seed to use if the settings name none."""
    if resume and out is None:
        raise InputError("--resume needs --out, to know which run to carry on")
    if resume and out is not None and (directory := RunDirectory(out)).holds_a_run:
        given: dict[str, Any] = {}

        def repeated(saved: Settings) -> Settings:
            given.update(live_values(command := read(saved.compute.seed)))
            if faults := list(other_code_faults(directory, command.flat())):
                raise InputError(*faults)
            return keeping_changes(command, saved, directory.read_command())

        return _go_on(directory, repeated, watcher, lambda: directory.write_command(given))
    with (
        _planned(lambda: read(None), faults_before_start) as plan,
        caught_interrupts() as interrupts,
        contextlib.closing(MetricsServer(plan.settings)) as metrics,
        RunDirectory.created(out, plan.settings) as directory,
    ):
        directory.write_command(live_values(plan.settings))
        note_location(directory, plan.settings.flat())
        run = _make_run(plan, directory, metrics, interrupts, watcher)
        return Outcome(_executed(run, plan, directory), interrupts.first)


def carry_on(
    run: PathLike, overrides: Mapping[str, Any], watcher: Watcher | None, faults: Sequence[str] = ()
) -> Outcome:
    """`faults` are those that were found in reading the overrides."""
    directory = RunDirectory(run)
    config = directory.read_config()
    if overrides.get("launcher") == "local":
        config.pop("ray_address", None)
    with code_of(directory, config, overrides) as changes:
        return _go_on(
            directory, lambda _: settings_from(config, changes, faults=faults), watcher, moves=True
        )


def _go_on(
    directory: RunDirectory,
    read: Callable[[Settings], Settings],
    watcher: Watcher | None,
    on_prepared: Callable[[], None] = lambda: None,
    moves: bool = False,
) -> Outcome:
    """`read` is given the saved settings. With `moves`, it may say where the run's code is now."""
    with directory.locked(), contextlib.ExitStack() as stack:
        saved, summary = directory.read_settings(), directory.read_summary()
        wanted = partial(going_on, saved, lambda: read(saved), moves)
        # Before the plan, since doing nothing needs no env, memory or device.
        with contextlib.suppress(InputError):  # which the plan raises again, with its own faults
            if summary.get("status") == "finished" and wanted().stop == saved.stop:
                _leave_finished(directory, wanted())
                return Outcome(Result(directory.path, summary), None)
        plan = stack.enter_context(_planned(wanted, machine_faults))
        resume_point = find_resume_point(directory, plan.settings)
        if resume_point is None and "checkpoint_interval_s" not in directory.read_config():
            why = "it was made by a Paceline that saved policies alone"
            raise InputError(f"{directory.path}: cannot be resumed: {why}")
        plan = _going_on_from(resume_point.checkpoint.cut, plan) if resume_point else plan
        interrupts = stack.enter_context(caught_interrupts())
        metrics = stack.enter_context(contextlib.closing(MetricsServer(plan.settings)))
        run = _make_run(plan, directory, metrics, interrupts, watcher)
        try:
            run.go_back_to(resume_point)
            directory.prepare(plan.settings)
            note_location(directory, plan.settings.flat())
            step = resume_point.checkpoint.cut.status.steps_sampled if resume_point else 0
            directory.append_changes(changes_between(saved, plan.settings, step, RESUME))
            on_prepared()
        except OSError as error:
            raise InputError(f"{directory.path}: cannot be written to: {error.strerror}") from error
        return Outcome(_executed(run, plan, directory), interrupts.first)


@contextlib.contextmanager
def _planned(read: Callable[[], Settings], check: Check) -> Iterator[Plan]:
    """For as long as the plan is run."""
    with current_directory_kept(), contextlib.ExitStack() as stack:

        def read_ahead() -> Settings:
            if (settings := read()).rollout.num_workers:  # one serves the env's trial and the roles
                stack.enter_context(fork_server_ahead())
            return settings

        yield plan_from(read_ahead, check)


def _going_on_from(cut: CheckpointInfo, plan: Plan) -> Plan:
    """With the spaces that the run's policy and steps have, whatever the env's bounds are now."""
    spaces = Spaces.model_validate_json(cut.spaces)
    if change := plan.env.misfit(spaces):
        problem = f"its spaces are not those of the run: {change}"
        raise InputError(fault("env", plan.settings.env.env, problem))
    if idle := idle_rate_fault(plan.settings, cut.status.steps_sampled):
        raise InputError(idle)
    if plan.env.masks_by_method and not spaces.mask_source:
        logger.warning("This run began without the env's action_masks(); a new one obeys them.")
    return replace(plan, spaces=spaces)


def _leave_finished(directory: RunDirectory, wanted: Settings) -> None:
    logger.warning("The run has already finished. To train on, change when it stops.")
    if wanted.report.tensorboard and not directory.tensorboard.exists():
        require("tensorboard", "tensorboard=true")  # whose fault the plan then names
        TensorBoardWriter(directory.tensorboard, directory.read_reports())


def _make_run(
    plan: Plan,
    directory: RunDirectory,
    metrics: MetricsServer,
    interrupts: Interrupts,
    watcher: Watcher | None,
) -> Run:
    if watcher:
        watcher.begin(plan, directory.path, metrics.url)
    return Run(plan, directory, metrics, watcher.show if watcher else lambda _: None, interrupts)


def _executed(run: Run, plan: Plan, directory: RunDirectory) -> Result:
    try:
        return Result(directory.path, run.execute())
    finally:
        remember_code(directory, plan.settings.flat())


def _result(outcome: Outcome) -> Result:
    if outcome.interrupt:
        signal.raise_signal(outcome.interrupt)
    return outcome.result
