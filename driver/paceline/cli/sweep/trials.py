"""The runs of a sweep: one for each combination of values, all checked before the first starts."""

import itertools
import math
import re
import reprlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paceline.launchers.requirements import faults_before_start, machine_faults
from paceline.planning.plan import Plan
from paceline.planning.planner import plan_from
from paceline.results.curves import INCIDENTAL
from paceline.storage.changes import as_typed
from paceline.storage.config import settings_from, split_arguments
from paceline.storage.config_text import read_values
from paceline.storage.files import write_atomically
from paceline.storage.reports import Report
from paceline.storage.run_directory import RunDirectory
from paceline.system.directory import AnyPath
from paceline_core.errors import InputError, fault
from paceline_core.settings.groups import LaunchSettings, RecoverySettings
from paceline_core.settings.resolved import Settings

_MAX_RUNS = 1000
_LONGEST_NAME = 120
_MARKER = ".sweep"  # the folder that shows a directory to be a sweep's
_STOPS = ("total_steps", "total_updates", "stop_return", "max_time_s")
# What may differ when a sweep is run again. A change to any other setting would put runs of
# different settings under one label.
MAY_CHANGE = {*_STOPS, *RecoverySettings.model_fields, *LaunchSettings.model_fields}
MAY_CHANGE |= {"device", "compile", "num_threads", *INCIDENTAL} - {"seed"}

Point = dict[str, Any]  # one value for each axis of the grid


class SweepDirectory(RunDirectory):
    """Holds a sweep's runs, their logs and the results. It is locked as a run's directory is."""

    _LOCK_FILE = f"{_MARKER}/.lock"
    _WORK = "sweep"
    _IF_MOVED = "give its new place as --out"

    @property
    def marker(self) -> Path:
        return self.path / _MARKER

    def write(self, name: str, data: bytes) -> None:
        self.check_in_place()  # so the runs, which are read by name, were its own
        try:
            write_atomically(self.root / name, data)
        except OSError as error:
            raise InputError(f"{self.path / name}: cannot be written: {error.strerror}") from error


@dataclass
class Trial:
    """One run of a sweep."""

    point: Point
    home: SweepDirectory
    directory: RunDirectory
    plan: Plan | None  # None if it has finished
    unfinished: str | None = None  # its status, if this sweep has not brought it to its end

    @property
    def label(self) -> str:
        return _label_of(self.point)

    @property
    def log(self) -> AnyPath:
        return self.home.root / f"{self.directory.path.name}.log"

    @property
    def summary(self) -> Report:
        """The one on disk may be missing, or be of an earlier sweep with other stop conditions."""
        override = {"status": self.unfinished, "stopped_by": None} if self.unfinished else {}
        return self.directory.read_summary() | override

    @property
    def has_finished(self) -> bool:
        return self.summary.get("status") == "finished"


def read_grid(axes: Sequence[str]) -> list[Point]:
    """Every combination of the values of `--grid key=a,b ...`.

    The seed changes slowest, so that an unfinished sweep has tried every setting. The other axes
    follow in their order.
    """
    values: dict[str, list[Any]] = {}
    faults = []
    for axis in axes:
        key, _, text = (part.strip() for part in axis.partition("="))
        own, problems = read_values(key, text)
        if key == "name":
            problems = ["each run is named for its values"]
        elif not (problems or (key and own)):
            problems = ["expected key=a,b,..."]
        if problems:
            faults += [f"--grid {reprlib.repr(axis)}: {why}" for why in problems]
        elif key in values:
            faults.append(f"--grid {key}: is given twice; list all its values once")
        else:
            values[key] = own
    if faults:
        raise InputError(*faults)
    if (count := math.prod(map(len, values.values()))) > _MAX_RUNS:
        raise InputError(f"--grid: makes {count:,} runs, and a sweep has {_MAX_RUNS:,} at most")
    order = sorted(values, key=lambda key: key != "seed")
    combinations = itertools.product(*(values[key] for key in order))
    points = (dict(zip(order, each, strict=True)) for each in combinations)
    return [{key: point[key] for key in values} for point in points]


def _label_of(point: Point) -> str:
    return ",".join(f"{key}={as_text(value)}" for key, value in point.items())


def as_text(value: Any) -> str:
    """A value of the grid as text, which is the same for 1000, 1000.0 and 1e3."""
    whole = isinstance(value, float) and value.is_integer()
    return as_typed(int(value) if whole else value)


def directory_name(point: Point) -> str:
    """The same for any order of the axes. A checksum stands in for what a name cannot hold."""
    label = _label_of(dict(sorted(point.items())))
    safe = re.sub(r"[^\w.,=+-]+", "_", label, flags=re.ASCII)[:_LONGEST_NAME]
    return safe if safe == label else f"{safe}-{zlib.crc32(ascii(label).encode()):08x}"


def plan_trials(arguments: Sequence[str], points: list[Point], home: SweepDirectory) -> list[Trial]:
    """Raises one `InputError` with the faults of all of them. It changes nothing on disk."""
    config, overrides, faults = split_arguments(arguments)
    faults += [
        fault(key, overrides[key], "is on the grid too; keep one of them")
        for key in points[0]
        if key in overrides
    ]
    trials: dict[str, Trial] = {}
    for point in points:
        directory = RunDirectory(home.path / (name := directory_name(point)))
        if name in trials:
            faults.append(f"--grid: {_label_of(point)} is there twice")
        try:
            saved = directory.read_settings() if directory.holds_a_run else None
            seed = saved.compute.seed if saved else None
            wanted = settings_from(config, overrides | point, seed=seed)
            plan = _plan(_named(wanted, point), saved, directory)
            trials[name] = Trial(point, home, directory, plan)
        except InputError as error:
            faults += error.faults
    if faults:
        raise InputError(*dict.fromkeys(faults))
    return list(trials.values())


def _plan(wanted: Settings, saved: Settings | None, directory: RunDirectory) -> Plan | None:
    """The plan holds no dataset, since each run reads its own."""
    flat = wanted.flat()
    stops = [key for key in _STOPS if key in flat]
    if all(flat[key] is None for key in stops):
        raise InputError(f"a sweep's runs must end by themselves; give one of {', '.join(stops)}")
    if saved is None:
        return replace(plan_from(lambda: wanted, faults_before_start), dataset=None)
    before, advice = saved.flat(), "keep that, or sweep into another directory"
    if changed := [key for key in flat if key not in MAY_CHANGE and flat[key] != before.get(key)]:
        was = f"{directory.path.name} was run with {before.get(key := changed[0])!r}"
        raise InputError(fault(key, flat[key], f"{was}; {advice}"))
    if directory.read_summary().get("status") == "finished" and wanted.stop == saved.stop:
        return None
    return replace(plan_from(lambda: wanted, machine_faults, run=directory), dataset=None)


def _named(settings: Settings, point: Point) -> Settings:
    """Adds the point to the run's name, so that the runs can be told apart in their metrics."""
    name = " ".join(filter(None, [(settings.report.name or "")[:500], directory_name(point)]))
    return replace(settings, report=settings.report.model_copy(update={"name": name}))
