"""The runs of a sweep: one for each combination of values, all checked before the first starts."""

import itertools
import math
import re
import reprlib
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from paceline.launchers.requirements import faults_before_start, machine_faults
from paceline.planning.plan import Plan
from paceline.planning.planner import plan_from
from paceline.results.curves import INCIDENTAL
from paceline.storage.changes import as_typed
from paceline.storage.config import settings_from, split_arguments
from paceline.storage.config_text import PARSE_ERRORS, describe, read_values
from paceline.storage.files import write_whole
from paceline.storage.reports import Report
from paceline.storage.run_directory import RunDirectory
from paceline_core.errors import InputError, fault
from paceline_core.settings.groups import LaunchSettings, RecoverySettings
from paceline_core.settings.resolved import Settings

MAX_RUNS = 1000

_LONGEST_NAME = 120

Point = dict[str, Any]

OWN = ".sweep"

_STOPS = ("total_steps", "stop_return", "max_time_s")
# A change to any other would put runs of different settings under one label.
MAY_CHANGE = {*_STOPS, *RecoverySettings.model_fields, *LaunchSettings.model_fields}


# From `--grid key=a,b` to combinations of values, each with a name for its directory.


def read_grid(axes: Sequence[str]) -> list[Point]:
    """The first axis changes slowest, but seeds slower still: an unfinished sweep has all else."""
    values: dict[str, list[Any]] = {}
    faults = []
    for axis in axes:
        key, _, text = (part.strip() for part in axis.partition("="))
        try:
            own, problems = read_values(key, text)
        except PARSE_ERRORS as error:
            own, problems = [], [f"expected key=a,b,...: {describe(error)}"]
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
    if (count := math.prod(map(len, values.values()))) > MAX_RUNS:
        raise InputError(f"--grid: makes {count:,} runs, and a sweep has {MAX_RUNS:,} at most")
    order = sorted(values, key=lambda key: key != "seed")
    combinations = itertools.product(*(values[key] for key in order))
    points = (dict(zip(order, each, strict=True)) for each in combinations)
    return [{key: point[key] for key in values} for point in points]


def label_of(point: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={as_text(value)}" for key, value in point.items())


def as_text(value: Any) -> str:
    """The same for 1000, 1000.0 and 1e3."""
    whole = isinstance(value, float) and value.is_integer()
    return as_typed(int(value) if whole else value)


def directory_name(point: Mapping[str, Any]) -> str:
    """Whatever the order of the axes. A checksum stands in for what a name cannot hold."""
    label = label_of(dict(sorted(point.items())))
    safe = re.sub(r"[^\w.,=+-]+", "_", label, flags=re.ASCII)[:_LONGEST_NAME]
    return safe if safe == label else f"{safe}-{zlib.crc32(ascii(label).encode()):08x}"


# A sweep's own directory: its runs, their logs and the results.


class SweepHome(RunDirectory):
    _LOCK_FILE = f"{OWN}/.lock"
    _WORK = "sweep"
    _WAY_ON = "give its new place as --out"

    def write(self, name: str, data: bytes) -> None:
        self.check_in_place()  # so the runs, which are read by name, were its own
        try:
            write_whole(self.root / name, data)
        except OSError as error:
            raise InputError(f"{self.path / name}: cannot be written: {error.strerror}") from error


# The runs of a sweep, all checked before the first one starts.


MAY_CHANGE |= {"device", "compile", "num_threads", *INCIDENTAL} - {"seed"}


@dataclass
class Trial:
    point: Point
    home: SweepHome
    directory: RunDirectory
    plan: Plan | None  # None if it has finished
    setback: str | None = None  # its status, if this sweep has not brought it to its end

    @property
    def label(self) -> str:
        return label_of(self.point)

    @property
    def summary(self) -> Report:
        """The one on disk may be missing, or be of an earlier sweep with other stop conditions."""
        summary = self.directory.read_summary()
        return summary | {"status": self.setback, "stopped_by": None} if self.setback else summary

    @property
    def has_finished(self) -> bool:
        return self.summary.get("status") == "finished"


def plan_trials(arguments: Sequence[str], points: Sequence[Point], home: SweepHome) -> list[Trial]:
    """Raises one `InputError` for all of them. It changes nothing on disk."""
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
            faults.append(f"--grid: {label_of(point)} is there twice")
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
    flat = wanted.flat()
    if all(flat[key] is None for key in _STOPS):
        raise InputError(f"a sweep's runs must end by themselves; give one of {', '.join(_STOPS)}")
    if saved is None:
        return plan_from(lambda: wanted, faults_before_start)
    before, advice = saved.flat(), "keep that, or sweep into another directory"
    if changed := [key for key in flat if key not in MAY_CHANGE and flat[key] != before.get(key)]:
        was = f"{directory.path.name} was run with {before.get(key := changed[0])!r}"
        raise InputError(fault(key, flat[key], f"{was}; {advice}"))
    if directory.read_summary().get("status") == "finished" and wanted.stop == saved.stop:
        return None
    return plan_from(lambda: wanted, machine_faults)


def _named(settings: Settings, point: Point) -> Settings:
    """So that the runs can be told apart in their metrics."""
    name = " ".join(filter(None, [(settings.report.name or "")[:500], directory_name(point)]))
    return replace(settings, report=settings.report.model_copy(update={"name": name}))
