"""Learning curves: runs grouped by their settings, and drawn with a band over each group."""

import difflib
import io
import json
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from paceline.storage.changes import as_typed
from paceline.storage.files import output_file
from paceline.storage.reports import (
    BY_POLICY,
    OPPONENTS,
    POOL,
    EvaluationPoints,
    Report,
    axis_of,
    field_of_policy,
    is_of_evaluations,
    is_of_self_play,
    opponents_played,
    several_policies,
)
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline.system.machine import require
from paceline.system.printable import on_one_line, printable
from paceline_core.errors import InputError, fault
from paceline_core.settings.axis import UPDATES
from paceline_core.settings.groups import ReportSettings, TlsSettings
from paceline_core.spaces.columns import Array
from paceline_core.user_code import without_instance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STEPS, RETURN, GREEDY = "steps_sampled", "episode_return_mean", "evaluation_return_mean"
OF_ALL = "all."  # before a field: the run's own number, and not that of each policy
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
    **{f"win_rate_{name}": f"Share of games won vs {name}" for name in OPPONENTS},
    **{f"loss_rate_{name}": f"Share of games lost vs {name}" for name in OPPONENTS},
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
    of_agents: bool = False  # then a step is one agent's action

    def band(self) -> Array:
        """[4, points]: x, and the lowest, mean and highest y. Only where every run has a value."""
        start, end = max(x[0] for x, _ in self.runs), min(x[-1] for x, _ in self.runs)
        grid = np.unique(np.concatenate([x[(start <= x) & (x <= end)] for x, _ in self.runs]))
        if len(grid) > _MOST_BAND_POINTS:
            grid = np.linspace(start, end, _MOST_BAND_POINTS)
        values = np.array([np.interp(grid, x, y) for x, y in self.runs])
        return np.array([grid, values.min(axis=0), values.mean(axis=0), values.max(axis=0)])


class _Number(NamedTuple):
    """A field of the run's, or of one policy's."""

    field: str
    policy: str | None = None

    @classmethod
    def named(cls, text: str, policies: Iterable[str]) -> "_Number":
        for name in sorted(policies, key=len, reverse=True):  # a name may hold a dot
            if text.startswith(prefix := field_of_policy(name, "")):
                return cls(text.removeprefix(prefix), name)
        return cls(text.removeprefix(OF_ALL))

    def within(self, line: Mapping[str, Any]) -> float:
        """NaN if it has none."""
        fields = line if self.policy is None else line.get(BY_POLICY, {}).get(self.policy, {})
        return value if isinstance(value := fields.get(self.field), int | float) else math.nan


_Table = dict[_Number, Array]  # with a value for each line of a file


def plot(
    runs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    x: str | None = None,
    y: str | None = None,
) -> Path:
    """Draws learning curves, as `paceline plot` does. It needs the `plot` extra.

    Runs that differ only in their seed become a mean, with a band from the lowest to the highest.
    A run that has no point yet is left out, with a warning. Each of several policies gets a curve.

    Args:
        runs: A run directory or a directory of runs, or a list of them. Runs may be live.
        out: The `.png`, `.svg` or `.pdf` file to write.
        x: A field of the reports, such as `wall_s`. By default `steps_sampled`, or `updates` if a
            run is offline.
        y: Likewise, or a number of the evaluations, such as `evaluation_return_mean`. By default
            `episode_return_mean`. If a run is offline, that greedy return, or without one a loss.
            Under self-play, the rate of wins. `by_policy.NAME.FIELD` is one policy's number alone,
            and `all.FIELD` is that of the run as a whole.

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
    if any(last) and all(map(is_of_self_play, filter(None, last))):
        played = list(filter(None, map(opponents_played, last))) or [[POOL]]
        common = (name for name in played[0] if all(name in own for own in played))
        return STEPS, f"win_rate_{next(common, POOL)}"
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
    """A curve for each setting and policy; and the runs that have no point yet."""
    groups: defaultdict[str, dict[RunDirectory, dict[str | None, Array]]] = defaultdict(dict)
    empty = []
    for run in runs:
        if series := _series(run, x, y):
            flat = run.read_settings().flat()
            flat["callbacks"] = list(map(without_instance, flat["callbacks"]))
            flat = {key: value for key, value in flat.items() if key not in incidental}
            groups[json.dumps(_comparable(flat))][run] = series
        else:
            empty.append(run.path)
    if not groups:
        raise InputError(*_why_empty(runs, {"x": x, "y": y}))
    labels = _labels(list(map(json.loads, groups)), [next(iter(own)) for own in groups.values()])
    curves = []
    for label, own in zip(labels, groups.values(), strict=True):
        of_agents = BY_POLICY in next(iter(own)).read_reports().last()
        for policy in dict.fromkeys(chain(*own.values())):
            whole = label if policy is None else f"{label}: {on_one_line(policy)}"
            seeds = [each[policy] for each in own.values() if policy in each]
            curves.append(Curve(whole, seeds, of_agents))
    return sorted(curves, key=_numbers_in_order), empty


def _numbers_in_order(curve: Curve) -> list[Any]:
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)", curve.label)
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def _comparable(value: Any) -> Any:
    if not isinstance(value, dict):
        return json.loads(json.dumps(value, default=str))
    return {str(key): _comparable(value[key]) for key in sorted(value, key=str)}


def _series(run: RunDirectory, x: str, y: str) -> dict[str | None, Array]:
    """The points of each policy that has some; or failing that, the run's under None."""
    last = run.read_reports().last()
    position = _Number(axis_of(last).field)
    along, up = (_Number.named(text, last.get(BY_POLICY, {})) for text in (x, y))
    each = [_Number(y, name) for name in several_policies(last) if up.field == y]
    numbers = [position, along, up, *each]
    reports = cache(lambda: _table(run.read_reports(), numbers))
    evaluations = cache(lambda: _table(_evaluations(run), numbers))
    for wanted in (each, [up]):
        series = {n.policy: _points(reports, evaluations, position, along, n) for n in wanted}
        if series := {policy: points for policy, points in series.items() if points.size}:
            return series
    return {}


def _points(
    reports: Callable[[], _Table],
    evaluations: Callable[[], _Table],
    position: _Number,
    x: _Number,
    y: _Number,
) -> Array:
    if not (is_of_evaluations(x.field) or is_of_evaluations(y.field)):
        return _pairs(reports(), x, y)
    if all(is_of_evaluations(number.field) or number == position for number in (x, y)):
        return _pairs(evaluations(), x, y)
    # A field of the reports is taken at each evaluation's step.
    own, other = (x, y) if is_of_evaluations(x.field) else (y, x)
    steps, values = _pairs(evaluations(), position, own)
    known = _pairs(reports(), position, other)
    if other.field in _RISING:
        known = np.hstack([np.zeros((2, 1)), known])
    if not known.size:
        return known
    columns = {own: values, other: np.interp(steps, *known)}
    return _by_x(np.array([columns[x], columns[y]]))


def _evaluations(run: RunDirectory) -> Iterator[Report]:
    points, axis = EvaluationPoints(), axis_of(run.read_reports().last())
    return (points.of(line, axis) for line in run.read_evaluations())


def _table(lines: Iterable[Mapping[str, Any]], numbers: Sequence[_Number]) -> _Table:
    """No line is kept in memory, since a long run has millions."""
    rows = ([number.within(line) for number in numbers] for line in lines)
    return dict(zip(numbers, np.fromiter(rows, np.dtype((float, len(numbers)))).T, strict=True))


def _pairs(table: _Table, x: _Number, y: _Number) -> Array:
    """[2, points], sorted by x."""
    points = np.array([table[x], table[y]])
    return _by_x(points[:, ~np.isnan(points).any(axis=0)])


def _by_x(points: Array) -> Array:
    return points[:, np.argsort(points[0], kind="stable")]


def _fields(runs: Iterable[RunDirectory]) -> set[str]:
    lines = (line for run in runs for line in chain(run.read_reports(), _evaluations(run)))
    parts = (part for line in lines for part in (line, *line.get(BY_POLICY, {}).values()))
    return {k for part in parts for k, v in part.items() if not isinstance(v, str | list | dict)}


def _why_empty(runs: Sequence[RunDirectory], chosen: Mapping[str, str]) -> Iterator[str]:
    policies = {name for run in runs for name in run.read_reports().last().get(BY_POLICY, {})}
    fields = _fields(runs)
    named = {axis: _Number.named(text, policies).field for axis, text in chosen.items()}
    unknown = {axis: field for axis, field in named.items() if fields and field not in fields}
    for axis, field in unknown.items():
        if policies and field.startswith(f"{BY_POLICY}."):
            yield fault(axis, field, f"no such policy; choose from: {', '.join(sorted(policies))}")
            continue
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
    x, y = x.removeprefix(OF_ALL), y.removeprefix(OF_ALL)
    titles = _TITLES | ({STEPS: "Agent steps"} if all(each.of_agents for each in curves) else {})
    axes.set(xlabel=titles.get(x, printable(x)), ylabel=titles.get(y, printable(y)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure
