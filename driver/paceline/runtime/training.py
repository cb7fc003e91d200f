"""`paceline.train` and `paceline.resume`, and the part of them that the command line shares."""

import contextlib
import logging
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paceline.launchers.requirements import faults_before_start, machine_faults
from paceline.metrics.server import MetricsServer
from paceline.metrics.tensorboard import TensorBoardWriter
from paceline.planning.code_location import (
    changed_code_faults,
    preserving_cwd,
    save_code_location,
    using_code_of,
)
from paceline.planning.plan import Plan
from paceline.planning.planner import Check, plan_from
from paceline.planning.resuming import resumed_settings, zero_lr_fault
from paceline.runtime.run import Run, Watcher
from paceline.storage.changes import RESUME, changes_between, with_live_changes
from paceline.storage.checkpoints import CheckpointInfo
from paceline.storage.config import Config, settings_from
from paceline.storage.rewind import find_resume_point
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline.system.forks import prestarted_fork_server
from paceline.system.interrupts import caught_interrupts
from paceline.system.machine import require
from paceline_core.errors import InputError, fault
from paceline_core.settings.resolved import Settings, live_values
from paceline_core.spaces.codec import Spaces

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class Result:
    """What `train` and `resume` return.

    Attributes:
        path: The run directory, as an absolute path. `load_policy`, `read_progress` and `resume`
            take it.
        summary: The contents of `summary.json`: the run's last report, with fields such as
            `steps_sampled` and `episode_return_mean`; its `status`; and for a finished run
            `stopped_by`, the setting that ended it.
    """

    path: Path
    summary: dict[str, Any]


class Outcome(NamedTuple):
    """A result, and the signal that came during the run, which is left for the caller to act on."""

    result: Result
    interrupt: int | None


def train(config: Config, out: PathLike | None = None, resume: bool = False) -> Result:
    """Trains a policy until a stop condition, such as `total_steps`, is met.

    It prints no progress, and a script that calls it needs no `__main__` guard. On SIGINT, SIGTERM
    or SIGHUP it makes a checkpoint and ends the run. The signal is then raised again, so Ctrl-C
    still ends in `KeyboardInterrupt`.

    Args:
        config: A mapping of settings, the name of a preset, or the path of a YAML or JSON file.
        out: The run directory. By default it is a new one under `runs/`. A run that is already
            there is never overwritten.
        resume: If `out` already holds a run, continue that run; otherwise start a new one. This
            suits jobs that are started again after they are pre-empted. It needs `out`.

    Returns:
        The run directory and the run's summary.

    Raises:
        InputError: A setting or an argument is wrong, or `out` already holds a run and `resume`
            is false. Nothing was started.
        RunError: The run started, and then failed.
    """
    return _result(start(lambda seed: settings_from(config, seed=seed), out, resume, watcher=None))


def resume(run: PathLike, overrides: Mapping[str, Any] | None = None, /, **settings: Any) -> Result:
    """Continues a run from its newest undamaged checkpoint, and ends as `train` does.

    What the run recorded after that checkpoint is dropped. A run that was killed before its first
    checkpoint starts again from step 0. A finished run is left as it is unless its stop conditions
    change, as in `resume("runs/first", total_steps=100_000)`.

    Args:
        run: The run directory.
        overrides: Settings to change. Only some may, such as `total_steps` and `num_workers`.
        **settings: The same, as keywords. They take precedence over `overrides`.

    Returns:
        The run directory and the run's summary.

    Raises:
        InputError: `run` is not a run directory, is in use, or has lost all its checkpoints; or a
            setting is wrong or cannot change. Nothing was started.
        RunError: The run started, and then failed.
    """
    return _result(resume_run(run, {**(overrides or {}), **settings}, watcher=None))


def start(
    read: Callable[[int | None], Settings],
    out: PathLike | None,
    resume: bool,
    watcher: Watcher | None,
) -> Outcome:
    """The work of `train`. `read` is given the seed to use if the settings name none."""
    if resume and out is None:
        raise InputError("--resume needs --out, to know which run to carry on")
    if resume and out is not None and (directory := RunDirectory(out)).holds_a_run:
        given: dict[str, Any] = {}

        def repeated(saved: Settings) -> Settings:
            given.update(live_values(command := read(saved.compute.seed)))
            if faults := list(changed_code_faults(directory, command.flat())):
                raise InputError(*faults)
            return with_live_changes(command, saved, directory.read_command())

        return _continue(directory, repeated, watcher, lambda: directory.write_command(given))
    with (
        _planned(lambda: read(None), faults_before_start) as plan,
        caught_interrupts() as interrupts,
        contextlib.closing(MetricsServer(plan.settings)) as metrics,
        RunDirectory.created(out, plan.settings) as directory,
    ):
        directory.write_command(live_values(plan.settings))
        save_code_location(directory, plan.settings.flat())
        run = Run(plan, directory, metrics, interrupts, watcher)
        return Outcome(Result(directory.path, run.execute()), interrupts.first)


def resume_run(
    run: PathLike, overrides: Mapping[str, Any], watcher: Watcher | None, faults: Sequence[str] = ()
) -> Outcome:
    """The work of `resume`. `faults` are those that were found in reading the overrides."""
    directory = RunDirectory(run)
    config = directory.read_config()
    if overrides.get("launcher") == "local":
        config.pop("ray_address", None)
    with using_code_of(directory, config, overrides) as changes:
        return _continue(
            directory, lambda _: settings_from(config, changes, faults=faults), watcher, moves=True
        )


def _continue(
    directory: RunDirectory,
    read: Callable[[Settings], Settings],
    watcher: Watcher | None,
    on_prepared: Callable[[], None] = lambda: None,
    moves: bool = False,
) -> Outcome:
    """`read` is given the saved settings. With `moves`, it may say where the run's code is now."""
    with directory.locked(), contextlib.ExitStack() as stack:
        saved, summary = directory.read_settings(), directory.read_summary()
        wanted = partial(resumed_settings, saved, lambda: read(saved), moves)
        # Before the plan, since doing nothing needs no env, memory or device.
        with contextlib.suppress(InputError):  # which the plan raises again, with its own faults
            if summary.get("status") == "finished" and wanted().stop == saved.stop:
                _leave_finished(directory, wanted())
                return Outcome(Result(directory.path, summary), None)
        plan = stack.enter_context(_planned(wanted, machine_faults))
        resume_point = find_resume_point(directory, plan.settings)
        info = resume_point.checkpoint.info if resume_point else None
        plan = _plan_for_checkpoint(info, plan) if info else plan
        interrupts = stack.enter_context(caught_interrupts())
        metrics = stack.enter_context(contextlib.closing(MetricsServer(plan.settings)))
        run = Run(plan, directory, metrics, interrupts, watcher)
        try:
            run.go_back_to(resume_point)
            directory.prepare(plan.settings)
            save_code_location(directory, plan.settings.flat())
            step = info.status.steps_sampled if info else 0
            directory.append_changes(changes_between(saved, plan.settings, step, RESUME))
            on_prepared()
        except OSError as error:
            raise InputError(f"{directory.path}: cannot be written to: {error.strerror}") from error
        return Outcome(Result(directory.path, run.execute()), interrupts.first)


@contextlib.contextmanager
def _planned(read: Callable[[], Settings], check: Check) -> Iterator[Plan]:
    """Makes the plan, and keeps the current directory and a fork server while it is run."""
    with preserving_cwd(), contextlib.ExitStack() as stack:

        def read_ahead() -> Settings:
            if (settings := read()).rollout.num_workers:  # one serves the env's trial and the roles
                stack.enter_context(prestarted_fork_server())
            return settings

        yield plan_from(read_ahead, check)


def _plan_for_checkpoint(info: CheckpointInfo, plan: Plan) -> Plan:
    """The plan, with the spaces that the run began with, whatever the env's bounds are now."""
    spaces = Spaces.model_validate_json(info.spaces)
    if change := plan.env.why_incompatible(spaces):
        problem = f"its spaces are not those of the run: {change}"
        raise InputError(fault("env", plan.settings.env.env, problem))
    if idle := zero_lr_fault(plan.settings, info.status.steps_sampled):
        raise InputError(idle)
    if plan.env.masks_by_method and not spaces.mask_source:
        logger.warning("This run began without the env's action_masks(); a new one obeys them.")
    return replace(plan, spaces=spaces)


def _leave_finished(directory: RunDirectory, wanted: Settings) -> None:
    logger.warning("The run has already finished. To train on, change when it stops.")
    if wanted.report.tensorboard and not directory.tensorboard.exists():
        require("tensorboard", "tensorboard=true")  # whose fault the plan then names
        TensorBoardWriter(directory.tensorboard, directory.read_reports())


def _result(outcome: Outcome) -> Result:
    if outcome.interrupt:
        signal.raise_signal(outcome.interrupt)
    return outcome.result
