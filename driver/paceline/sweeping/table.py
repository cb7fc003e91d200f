"""A sweep's results: a row for each setting to read, and a row for each run to compute with."""

import csv
import io
import statistics
from collections import defaultdict
from collections.abc import Sequence

from rich.table import Table

from paceline.reports import Report
from paceline.sweeping.grid import as_text
from paceline.sweeping.trials import Trial

_SKIPPED = "updates_skipped"
_COLUMNS = {
    "steps_sampled": ("steps", ",.0f"),
    "updates": ("updates", ",.0f"),
    _SKIPPED: ("skipped", ",.0f"),
    "wall_s": ("seconds", ",.1f"),
    "episode_return_mean": ("return", ",.2f"),
    "best_return_mean": ("best greedy", ",.2f"),
}
_FIELDS = ("status", "stopped_by", *_COLUMNS, "evaluation_return_mean")


def results_csv(trials: Sequence[Trial]) -> bytes:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["run", *trials[0].point, *_FIELDS])
    for trial in trials:
        values = map(as_text, trial.point.values())
        writer.writerow([trial.directory.path.name, *values, *map(trial.summary.get, _FIELDS)])
    return text.getvalue().encode(errors="backslashreplace")


def results_table(trials: Sequence[Trial]) -> Table:
    """Over the finished seeds of each setting: the mean, and the range."""
    keys = [key for key in trials[0].point if key != "seed"]
    groups: defaultdict[tuple[str, ...], list[Report]] = defaultdict(list)
    for trial in trials:
        values = tuple(as_text(trial.point[key]) for key in keys)
        groups[values].append(trial.summary)
    every = [summary for summaries in groups.values() for summary in summaries]
    columns = {f: how for f, how in _COLUMNS.items() if any(s.get(f) is not None for s in every)}
    if not any(summary.get(_SKIPPED) for summary in every):
        columns.pop(_SKIPPED, None)
    titles = [title for title, _ in columns.values()]
    table = Table(*keys, "finished", "stopped by", *titles, box=None, pad_edge=False)
    for values, summaries in groups.items():
        done = [each for each in summaries if each.get("status") == "finished"]
        reasons = ", ".join(sorted({each["stopped_by"] for each in done})) or "-"
        figures = [_spread(done, field, style) for field, (_, style) in columns.items()]
        table.add_row(*values, f"{len(done)} of {len(summaries)}", reasons, *figures)
    for column in table.columns:
        column.overflow = "fold"
    return table


def _spread(summaries: Sequence[Report], field: str, style: str) -> str:
    if not (values := [each[field] for each in summaries if each.get(field) is not None]):
        return "-"
    mean, low, high = (format(of(values), style) for of in (statistics.mean, min, max))
    return mean if low == high else f"{mean} ({low} to {high})"
