"""`paceline.start`, and `train` and `resume`, which follow such a run to its end."""

import contextlib
import signal
from collections.abc import Iterator, Mapping
from typing import Any

from paceline.datasets.progress import showing_progress
from paceline.planning.code.location import preserving_cwd
from paceline.runtime.starting import Prepared, prepare, prepared_resume
from paceline.scripting.live_run import LiveRun, Result
from paceline.storage.config import Config, settings_from
from paceline.storage.run_directory import PathLike
from paceline.system.interrupts import caught_interrupts
from paceline.system.run_thread import exit_on_termination


def start(
    config: Config, out: PathLike | None = None, resume: bool = False, *, progress: bool = False
) -> LiveRun:
    """Starts a run that trains in the background, and returns once its roles are at work.

    Use it in a `with` block, which ends the run when it is left. Without one, the run goes on until
    a stop condition or `stop()`, and is interrupted if the script ends first.

    While the run is live, SIGTERM and SIGHUP interrupt it and raise `SystemExit`, unless your
    script handles them itself.

    Args:
        config: A mapping of settings, the name of a preset, or the path of a YAML or JSON file.
        out: The run directory, as in `train`.
        resume: If `out` already holds a run, continue that run, as in `train`.
        progress: Shows a progress bar, in a notebook or on standard error.

    Returns:
        The live run, to iterate over, steer, read a policy from, and stop.

    Raises:
        InputError: A setting or an argument is wrong, or `out` already holds a run and `resume`
            is false. Nothing was started.
        RunError: A role could not be started.
    """
    prepared = _prepared(config, out, resume, progress)
    early_signal = prepared.interrupts.first
    with contextlib.ExitStack() as on_failure:
        run = on_failure.enter_context(LiveRun(prepared, progress))
        exit_on_termination()
        run._await_training()
        on_failure.pop_all()
    if early_signal:
        signal.raise_signal(early_signal)
    return run


def train(
    config: Config, out: PathLike | None = None, resume: bool = False, *, progress: bool = False
) -> Result:
    """Trains a policy until a stop condition, such as `total_steps`, is met.

    A script that calls it needs no `__main__` guard. On SIGINT, SIGTERM or SIGHUP it makes a
    checkpoint and ends the run. The signal is then raised again, so Ctrl-C still ends in
    `KeyboardInterrupt`.

    Args:
        config: A mapping of settings, the name of a preset, or the path of a YAML or JSON file.
        out: The run directory. By default it is a new one under `runs/`. A run that is already
            there is never overwritten.
        resume: If `out` already holds a run, continue that run; otherwise start a new one. This
            suits jobs that are started again after they are pre-empted. It needs `out`.
        progress: Shows a progress bar, in a notebook or on standard error.

    Returns:
        The run directory and the run's summary.

    Raises:
        InputError: A setting or an argument is wrong, or `out` already holds a run and `resume`
            is false. Nothing was started.
        RunError: The run started, and then failed.
    """
    return _to_the_end(_prepared(config, out, resume, progress), progress)


def resume(
    run: PathLike,
    overrides: Mapping[str, Any] | None = None,
    /,
    *,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Continues a run from its newest undamaged checkpoint, and ends as `train` does.

    What the run recorded after that checkpoint is dropped. A run that was killed before its first
    checkpoint starts again from step 0. A run that met a stop condition is left as it is unless
    those change, as in `resume("runs/first", total_steps=100_000)`.

    Args:
        run: The run directory.
        overrides: Settings to change. Only some may, such as `total_steps` and `num_workers`.
        progress: Shows a progress bar, as in `train`.
        **settings: The same as `overrides`, as keywords. They take precedence.

    Returns:
        The run directory and the run's summary.

    Raises:
        InputError: `run` is not a run directory, is in use, or has lost all its checkpoints; or a
            setting is wrong or cannot change. Nothing was started.
        RunError: The run started, and then failed.
    """
    changes = {**(overrides or {}), **settings}
    with showing_progress(progress), prepared_resume(run, changes) as prepared:
        return _to_the_end(prepared, progress)


@contextlib.contextmanager
def in_foreground(prepared: Prepared, progress: bool = False) -> Iterator[LiveRun]:
    """A live run for a block that only follows it. Signals go to `prepared.interrupts` alone."""
    with (
        preserving_cwd(),
        caught_interrupts(prepared.interrupts),
        LiveRun(prepared, progress) as run,
    ):
        yield run


def _prepared(config: Config, out: PathLike | None, resume: bool, progress: bool) -> Prepared:
    with showing_progress(progress):
        return prepare(lambda seed: settings_from(config, seed=seed), out, resume)


def _to_the_end(prepared: Prepared, progress: bool) -> Result:
    with in_foreground(prepared, progress) as run:
        for _ in run:  # or the reports would be kept
            pass
    if prepared.interrupts.first:
        signal.raise_signal(prepared.interrupts.first)
    return run.result
