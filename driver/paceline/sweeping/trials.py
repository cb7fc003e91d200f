"""The runs of a sweep, all checked before the first one starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from paceline.config import settings_from, split_arguments
from paceline.curves import INCIDENTAL
from paceline.machine import machine_faults
from paceline.plan import Plan
from paceline.planning import plan_from
from paceline.preflight import faults_before_start
from paceline.reports import Report
from paceline.run_directory import RunDirectory
from paceline.sweeping.grid import Point, directory_name, label_of
from paceline.sweeping.home import SweepHome
from paceline_core.errors import InputError
from paceline_core.settings.faults import fault
from paceline_core.settings.groups import RecoverySettings
from paceline_core.settings.launch import LaunchSettings
from paceline_core.settings.resolved import Settings

_STOPS = ("total_steps", "stop_return", "max_time_s")
# A change to any other would put runs of different settings under one label.
MAY_CHANGE = {*_STOPS, *RecoverySettings.model_fields, *LaunchSettings.model_fields}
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
