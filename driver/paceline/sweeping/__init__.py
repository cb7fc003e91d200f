"""`paceline sweep`: one run for each combination of values, then a table and a plot."""

from collections.abc import Sequence
from pathlib import Path

from paceline.curves import RETURN, STEPS, read_curves
from paceline.display import PlainConsole
from paceline.extras import require
from paceline.launchers.forks import nursery_ahead
from paceline.plotting import picture
from paceline.sweeping.grid import read_grid
from paceline.sweeping.home import OWN, SweepHome
from paceline.sweeping.pool import default_parallel, run_all
from paceline.sweeping.table import results_csv, results_table
from paceline.sweeping.trials import MAY_CHANGE, Trial, plan_trials
from paceline_core.errors import InputError, RunError

_TABLE, _PLOT = "results.csv", "curves.png"


def sweep(
    arguments: Sequence[str],
    axes: Sequence[str],
    out: Path,
    parallel: int | None,
    console: PlainConsole,
) -> int | None:
    """Returns the number of the signal that interrupted it, if one did."""
    require("plot", "paceline sweep")
    if (home := SweepHome(out)).holds_a_run:
        raise InputError(f"{home.path}: holds a run; give the sweep a directory of its own")
    own = home.path / OWN
    if not own.exists() and (taken := [n for n in (_TABLE, _PLOT) if (home.path / n).exists()]):
        raise InputError(f"{home.path}: already holds a {taken[0]}, and is no sweep's directory")
    with nursery_ahead():  # one for the trial of every env
        trials = plan_trials(arguments, read_grid(axes), home)
    try:
        own.mkdir(parents=True, exist_ok=True)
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


def _plot(trials: Sequence[Trial], home: SweepHome, console: PlainConsole) -> None:
    # As in the table: the finished runs, told apart by their place on the grid.
    if not (runs := [trial.directory for trial in trials if trial.has_finished]):
        return
    incidental = {"seed", "name", *MAY_CHANGE.difference(trials[0].point)}
    has_returns = any(run.read_summary().get(RETURN) is not None for run in runs)
    field = RETURN if has_returns else "step_reward_mean"
    try:
        curves, _ = read_curves(runs, STEPS, field, incidental)
        home.write(_PLOT, picture(curves, STEPS, field, "png"))
        console.say(f"Curves: {home.path / _PLOT}")
    except InputError as error:
        console.say(f"No curves: {error}")
