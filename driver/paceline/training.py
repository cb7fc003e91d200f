"""`paceline.train`, and the part of it that the command line shares."""

import contextlib
import importlib.util
import os
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from paceline.config import Config, settings_from
from paceline.interrupts import caught_interrupts
from paceline.metrics import MetricsServer
from paceline.plan import Plan, make_plan
from paceline.reports import Report
from paceline.run import Run
from paceline.run_directory import RunDirectory
from paceline_core.errors import InputError
from paceline_core.settings.resolve import Settings, fault


@dataclass(frozen=True)
class Result:
    path: Path  # the run directory
    summary: dict[str, Any]  # the fields of summary.json


class Watcher(Protocol):
    def begin(self, plan: Plan, path: Path, metrics_url: str) -> None: ...

    def show(self, report: Report) -> None: ...


def train(config: Config, out: str | os.PathLike[str] | None = None) -> Result:
    """Trains until a stop condition is met.

    `config` is a mapping of settings, a preset's name, or a YAML or JSON file. `out` is the run
    directory; by default, a new one under runs/.

    Raises `InputError` before anything starts, and `RunError` if the run fails. On SIGINT,
    SIGTERM or SIGHUP it saves the policy and ends the roles; then the signal takes its course.
    """
    result, interrupt = run_settings(settings_from(config), out, watcher=None)
    if interrupt:
        signal.raise_signal(interrupt)
    return result


def run_settings(
    settings: Settings, out: str | os.PathLike[str] | None, watcher: Watcher | None
) -> tuple[Result, int | None]:
    """The result, and the number of the signal that came during the run, if one did."""
    plan = make_plan(settings)
    _check_machine(settings)
    with contextlib.closing(MetricsServer(settings)) as metrics, caught_interrupts() as interrupts:
        directory = RunDirectory.create(out, settings)
        if watcher:
            watcher.begin(plan, directory.path, metrics.url)
        run = Run(plan, directory, metrics, watcher.show if watcher else lambda _: None)
        return Result(directory.path, run.execute(interrupts)), interrupts.first


def _check_machine(settings: Settings) -> None:
    if settings.launch.launcher == "ray" and importlib.util.find_spec("ray") is None:
        raise InputError(fault("launcher", "ray", "Ray is not installed; pip install ray"))
    if settings.compute.device.startswith("cuda") and settings.launch.ray_address is None:
        from paceline_learner.devices import choose_device  # only this check needs torch

        choose_device(settings.compute.device)
