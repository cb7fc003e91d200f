"""Learning curves: runs grouped by their settings, and drawn with a band over each group."""

import difflib
import io
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.storage.changes import as_typed
from paceline.storage.files import output_file
from paceline.storage.reports import EvaluationPoints, Report, axis_of, is_of_evaluations
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline.system.machine import require
from paceline.system.printable import printable
from paceline_core.errors import InputError, fault
from paceline_core.settings.axis import UPDATES
from paceline_core.settings.groups import ReportSettings, TlsSettings
from paceline_core.spaces.columns import Array
from paceline_core.user_code import without_instance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STEPS, RETURN, GREEDY = "steps_sampled", "episode_return_mean", "evaluation_return_mean"
# Runs that differ in nothing else repeat one experiment.
INCIDENTAL = {"seed", *ReportSettings.model_fields, *TlsSettings.model_fields}

# Stable-Baselines3's and RLlib's names, whose spelling is nearest to the reward for one step.
_ELSEWHERE = dict.fromkeys(["ep_rew_mean", "episode_reward_mean", "mean_reward"], RETURN)
_RISING = (STEPS, "wall_s", "updates", "steps_trained", "episodes")  # from 0, with the steps
_SEED = re.compile(r",seed=\d+|^seed=\d+,?")  # in a sweep's names; a band has several
_MOST_KEYS_IN_A_LABEL = 4
_MOST_BAND_POINTS = 1000
_DEEPEST_RUN = 3  # in directories below the one that was given

_TITLES = {
    STEPS: "Env steps",
    UPDATES.field: "Updates",
    "wall_s": "Seconds of training",
    RETURN: "Mean return of the latest training episodes",
    GREEDY: "Mean greedy return",
}
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "paceline"}
_DASHES = ("-", "--", ":", "-.")  # for when the colours have run out
_COLOURS = 10

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class Curve:
    """The runs of one setting, which differ only in their seeds."""

    label: str
    runs: list[Array]  # each [2, points]: rising x, and y

    def band(self) -> Array:
        """[4, points]: x, and the lowest, mean and highest y. Only where every run has a value."""
        start, end = max(x[0] for x, _ in self.runs), min(x[-1] for x, _ in self.runs)
        grid = np.unique(np.concatenate([x[(start <= x) & (x <= end)] for x, _ in self.runs]))
        if len(grid) > _MOST_BAND_POINTS:
            grid = np.linspace(start, end, _MOST_BAND_POINTS)
        values = np.array([np.interp(grid, x, y) for x, y in self.runs])
        return np.array([grid, values.min(axis=0), values.mean(axis=0), values.max(axis=0)])


def plot(
    runs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    x: str | None = None,
    y: str | None = None,
) -> Path:
    """Draws learning curves, as `paceline plot` does. It needs the `plot` extra.

    Runs that differ only in their seed become a mean, with a band from the lowest to the highest.
    A run that has no point yet is left out, with a warning.

    Args:
        runs: A run directory or a directory of runs, or a list of them. Runs may be live.
        out: The `.png`, `.svg` or `.pdf` file to write.
        x: A field of the reports, such as `wall_s`. By default `steps_sampled`, or `updates` if a
            run is offline.
        y: Likewise, or a number of the evaluations, such as `evaluation_return_mean`. By default
            `episode_return_mean`. If a run is offline, that greedy return, or without one a loss.

    Returns:
        The file's absolute path.

    Raises:
        InputError: A path holds no run, no run has those numbers, or `out` cannot be written.
    """
    if not (found := find_runs([runs] if isinstance(runs, str | os.PathLike) else runs)):
        raise InputError("there is no run to plot")
    require("plot", "paceline plot")
    usual_x, usual_y = usual_fields(found)
    x, y = x or usual_x, y or usual_y
    curves, empty = read_curves(found, x, y)
    with output_file(Path(out), [".png", ".svg", ".pdf"]) as partial:
        partial.write_bytes(picture(curves, x, y, partial.suffix[1:]))
    for path in empty:
        logger.warning("%s has no %s yet, and is left out", path, y)
    return Path(os.path.expanduser(out)).absolute()  # noqa: PTH111  (as in `output_file`)


def usual_fields(runs: Iterable[RunDirectory]) -> tuple[str, str]:
    """The x and y that show how these runs learn. An offline run has no steps and no episodes."""
    last = [run.read_reports().last() for run in runs]
    if not (offline := [report for report in last if axis_of(report) is UPDATES]):
        return STEPS, RETURN
    if any(report["evaluations"] for report in offline):
        return UPDATES.field, GREEDY
    return UPDATES.field, next((field for field in offline[0] if field.endswith("_loss")), GREEDY)


def find_runs(paths: Iterable[PathLike]) -> list[RunDirectory]:
    """Each path is a run, or a directory of runs, such as a sweep's. Files are passed over."""
    found, given = {}, [RunDirectory(path) for path in paths]
    for directory in [each for each in given if not each.path.is_file()] or given:
        for run in _runs_in(directory, _DEEPEST_RUN) or [directory]:
            run.read_config()  # which says why it is no run
            found[run.path.resolve()] = run
    return list(found.values())


def _runs_in(directory: RunDirectory, depth: int) -> list[RunDirectory]:
    if directory.holds_a_run:
        return [directory]
    inside = sorted(directory.path.glob("[!.]*/")) if depth else []
    return [run for path in inside for run in _runs_in(RunDirectory(path), depth - 1)]


def read_curves(
    runs: Sequence[RunDirectory], x: str, y: str, incidental: Collection[str] = INCIDENTAL
) -> tuple[list[Curve], list[Path]]:
    """A curve for each setting; and the runs that have no point yet."""
    groups: defaultdict[str, list[tuple[RunDirectory, Array]]] = defaultdict(list)
    empty = []
    for run in runs:
        if (points := _points(run, x, y)).size:
            flat = run.read_settings().flat()
            flat["callbacks"] = list(map(without_instance, flat["callbacks"]))
            flat = {key: value for key, value in flat.items() if key not in incidental}
            groups[json.dumps(_comparable(flat))].append((run, points))
        else:
            empty.append(run.path)
    if not groups:
        raise InputError(*_why_empty(_fields(runs), {"x": x, "y": y}))
    labels = _labels([json.loads(key) for key in groups], [own[0][0] for own in groups.values()])
    lines = ([points for _, points in own] for own in groups.values())
    return sorted(map(Curve, labels, lines), key=_numbers_in_order), empty


def _numbers_in_order(curve: Curve) -> list[Any]:
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)", curve.label)
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def _comparable(value: Any) -> Any:
    if not isinstance(value, dict):
        return json.loads(json.dumps(value, default=str))
    return {str(key): _comparable(value[key]) for key in sorted(value, key=str)}


def _points(run: RunDirectory, x: str, y: str) -> Array:
    if not (is_of_evaluations(x) or is_of_evaluations(y)):
        return _pairs(run.read_reports(), x, y)
    evaluations, position = _evaluations(run), axis_of(run.read_reports().last()).field
    if all(is_of_evaluations(field) or field == position for field in (x, y)):
        return _pairs(evaluations, x, y)
    # A field of the reports is taken at each evaluation's step.
    own, other = (x, y) if is_of_evaluations(x) else (y, x)
    steps, values = _pairs(evaluations, position, own)
    known = _pairs(run.read_reports(), position, other)
    if other in _RISING:
        known = np.hstack([np.zeros((2, 1)), known])
    if not known.size:
        return known
    columns = {own: values, other: np.interp(steps, *known)}
    return _by_x(np.array([columns[x], columns[y]]))


def _evaluations(run: RunDirectory) -> Iterator[Report]:
    points, axis = EvaluationPoints(), axis_of(run.read_reports().last())
    return (points.of(line, axis) for line in run.read_evaluations())


def _pairs(lines: Iterable[Mapping[str, Any]], x: str, y: str) -> Array:
    """[2, points], sorted by x. No line is kept in memory, since a long run has millions."""
    pairs = ((each.get(x), each.get(y)) for each in lines)
    numbers = (pair for pair in pairs if all(isinstance(each, int | float) for each in pair))
    return _by_x(np.fromiter(numbers, np.dtype((float, 2))).T)


def _by_x(points: Array) -> Array:
    return points[:, np.argsort(points[0], kind="stable")]


def _fields(runs: Iterable[RunDirectory]) -> set[str]:
    lines = (line for run in runs for line in chain(run.read_reports(), _evaluations(run)))
    return {k for line in lines for k, v in line.items() if not isinstance(v, str | list)}


def _why_empty(fields: set[str], chosen: Mapping[str, str]) -> Iterator[str]:
    unknown = {axis: field for axis, field in chosen.items() if fields and field not in fields}
    for axis, field in unknown.items():
        wanted = _ELSEWHERE.get(field.rpartition("/")[2], field[:200])
        near = difflib.get_close_matches(wanted, fields, 1)
        advice = f"did you mean {near[0]}?" if near else f"they have {', '.join(sorted(fields))}"
        yield fault(axis, field, f"the reports have no such number; {advice}")
    if not unknown:
        yield f"no report has both {' and '.join(chosen.values())} yet"


def _labels(settings: Sequence[Mapping[str, Any]], runs: Sequence[RunDirectory]) -> list[str]:
    """The settings that differ, if they are few; or the algorithm and env; or the directory."""
    keys = dict.fromkeys(key for each in settings for key in each)
    differing = [key for key in keys if any(s.get(key) != settings[0].get(key) for s in settings)]
    if 0 < len(differing) <= _MOST_KEYS_IN_A_LABEL:
        return [", ".join(f"{k}={as_typed(s[k])}" for k in differing if k in s) for s in settings]
    named = [f"{each['algorithm']} on {each.get('dataset', each['env'])}" for each in settings]
    if len(set(named)) == len(named):
        return named
    short = [_SEED.sub("", run.path.name) or run.path.parent.name for run in runs]
    return short if len(set(short)) == len(short) else [str(run.path) for run in runs]


def picture(curves: Sequence[Curve], x: str, y: str, file_format: str) -> bytes:
    from matplotlib import rc_context

    with rc_context(_STYLE), io.BytesIO() as file:
        draw(curves, x, y).savefig(file, format=file_format, dpi=120, bbox_inches="tight")
        return file.getvalue()


def draw(curves: Sequence[Curve], x: str, y: str) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import StrMethodFormatter

    figure = Figure(figsize=(7.5, 4))
    axes, lines = figure.add_subplot(), []
    for index, curve in enumerate(curves):
        colour, dashes = f"C{index % _COLOURS}", _DASHES[index // _COLOURS % len(_DASHES)]
        grid, lowest, mean, highest = curve.band()
        marker = "o" if len(grid) == 1 else None
        lines += axes.plot(grid, mean, color=colour, linestyle=dashes, marker=marker)
        if len(curve.runs) > 1:
            axes.fill_between(grid, lowest, highest, color=colour, alpha=0.18, linewidth=0)
            for run in curve.runs:
                axes.plot(*run, color=colour, alpha=0.35, linewidth=0.5, marker=marker)
    counts = [f" ({len(each.runs)} seeds)" if len(each.runs) > 1 else "" for each in curves]
    legend = axes.legend(lines, counts, frameon=False, loc="upper left", bbox_to_anchor=(0, -0.15))
    for text, curve, count in zip(legend.get_texts(), curves, counts, strict=True):
        # Afterwards, since a leading _ would hide a label.
        text.set_text(printable(curve.label) + count)
    axes.set(xlabel=_TITLES.get(x, printable(x)), ylabel=_TITLES.get(y, printable(y)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure
