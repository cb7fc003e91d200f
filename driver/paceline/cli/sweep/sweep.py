"""`paceline sweep`: one run for each combination of values, then a table and a plot."""

import csv
import io
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from paceline.cli.display import MOST_POLICIES_SHOWN, PlainConsole, short_names
from paceline.cli.sweep.pool import default_parallel, run_all
from paceline.cli.sweep.trials import (
    MAY_CHANGE,
    SweepDirectory,
    Trial,
    as_text,
    plan_trials,
    read_grid,
)
from paceline.results.curves import OF_ALL, RETURN, picture, read_curves, usual_fields
from paceline.storage.reports import (
    OPPONENTS,
    Report,
    field_of_policy,
    is_of_self_play,
    several_policies,
)
from paceline.system.forks import prestarted_fork_server
from paceline.system.machine import require
from paceline_core.errors import InputError, RunError

_TABLE, _PLOT = "results.csv", "curves.png"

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
_OWN = ("info_", "custom_")  # how the fields of `info_keys`, callbacks and own losses begin
_RATES = {
    f"{end}_rate_{opponent}": (f"{title} vs {opponent}", ".1%")
    for opponent in OPPONENTS
    for end, title in (("win", "wins"), ("loss", "losses"))
}
_OF_A_POLICY = ("steps_sampled", "updates", RETURN, "evaluation_return_mean", *_RATES)


def sweep(
    arguments: Sequence[str],
    axes: Sequence[str],
    out: Path,
    parallel: int | None,
    console: PlainConsole,
) -> int | None:
    """Returns the number of the signal that interrupted it, if one did."""
    require("plot", "paceline sweep")
    if (home := SweepDirectory(out)).holds_a_run:
        raise InputError(f"{home.path}: holds a run; give the sweep a directory of its own")
    taken = [name for name in (_TABLE, _PLOT) if (home.path / name).exists()]
    if taken and not home.marker.exists():
        raise InputError(f"{home.path}: already holds a {taken[0]}, and is no sweep's directory")
    with prestarted_fork_server():  # one serves the probes of all their envs
        trials = plan_trials(arguments, read_grid(axes), home)
    try:
        home.marker.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot hold a sweep: {error.strerror}") from error
    with home.locked():
        left = [trial for trial in trials if trial.plan is not None]
        at_once = min(parallel or default_parallel(left), len(left))
        how = f", {at_once} at a time" if left else ""
        console.say(f"{home.path}: {len(left):,} of {len(trials):,} runs to do{how}.")
        interrupt, failed = run_all(left, at_once, console.say)
        home.write(_TABLE, results_csv(trials))
        if not interrupt:
            console.show(results_table(trials))
        console.say(f"Each run: {home.path / _TABLE}")
        if interrupt:
            return interrupt
        _plot(trials, home, console)
    if failed:
        raise RunError(f"{failed:,} of {len(trials):,} runs failed; this command tries them again")
    return None


def _plot(trials: Sequence[Trial], home: SweepDirectory, console: PlainConsole) -> None:
    # As in the table: the finished runs, told apart by their place on the grid.
    if not (runs := [trial.directory for trial in trials if trial.has_finished]):
        return
    incidental = {"seed", "name", *MAY_CHANGE.difference(trials[0].point)}
    x, field = usual_fields(runs)
    if field == RETURN and all(run.read_summary().get(RETURN) is None for run in runs):
        field = "step_reward_mean"
    if any(several_policies(run.read_summary()) for run in runs):
        field = OF_ALL + field  # it is the settings that are compared
    try:
        curves, _ = read_curves(runs, x, field, incidental)
        home.write(_PLOT, picture(curves, x, field, "png"))
        console.say(f"Curves: {home.path / _PLOT}")
    except InputError as error:
        console.say(f"No curves: {error}")


def results_csv(trials: Sequence[Trial]) -> bytes:
    """A row for each run."""
    writer = csv.writer(text := io.StringIO())
    summaries = [trial.summary | _of_policies(trial.summary) for trial in trials]
    rates = [field for field in _RATES if any(field in summary for summary in summaries)]
    of_policies = dict.fromkeys(field for summary in summaries for field in _of_policies(summary))
    fields = [*_FIELDS, *rates, *_own_fields(summaries), *of_policies]
    writer.writerow(["run", *trials[0].point, *fields])
    for trial, summary in zip(trials, summaries, strict=True):
        values = map(as_text, trial.point.values())
        writer.writerow([trial.directory.path.name, *values, *map(summary.get, fields)])
    return text.getvalue().encode(errors="backslashreplace")


def results_table(trials: Sequence[Trial]) -> Table:
    """A row for each setting, with the mean and the range over its finished seeds."""
    keys = [key for key in trials[0].point if key != "seed"]
    groups: defaultdict[tuple[str, ...], list[Report]] = defaultdict(list)
    for trial in trials:
        groups[tuple(as_text(trial.point[key]) for key in keys)].append(_compared(trial.summary))
    every = [summary for summaries in groups.values() for summary in summaries]
    columns = _COLUMNS | _RATES | _policy_columns(every)
    columns |= {field: (field, ",.4g") for field in _own_fields(every)}
    columns = {f: how for f, how in columns.items() if any(s.get(f) is not None for s in every)}
    for count in (_SKIPPED, "steps_sampled"):  # an offline run takes no steps
        if not any(summary.get(count) for summary in every):
            columns.pop(count, None)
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


def _compared(summary: Report) -> Report:
    """Under self-play, a training return says nothing of how good a policy is."""
    return summary | ({RETURN: None} if is_of_self_play(summary) else _of_policies(summary))


def _of_policies(summary: Report) -> Report:
    return {
        field_of_policy(name, field): value
        for name, own in several_policies(summary).items()
        for field, value in own.items()
        if field in _OF_A_POLICY or field.startswith(_OWN)
    }


def _policy_columns(summaries: Sequence[Report]) -> dict[str, tuple[str, str]]:
    """Each policy's return, unless there are too many."""
    names = list(dict.fromkeys(name for each in summaries for name in several_policies(each)))
    return {
        field_of_policy(name, RETURN): (f"return of {short}", ",.2f")
        for name, short in zip(names, short_names(names), strict=True)
        if len(names) <= MOST_POLICIES_SHOWN
    }


def _own_fields(summaries: Sequence[Report]) -> list[str]:
    return sorted({field for summary in summaries for field in summary if field.startswith(_OWN)})


def _spread(summaries: Sequence[Report], field: str, style: str) -> str:
    if not (values := [each[field] for each in summaries if each.get(field) is not None]):
        return "-"
    mean, low, high = (format(of(values), style) for of in (statistics.mean, min, max))
    return mean if low == high else f"{mean} ({low} to {high})"
