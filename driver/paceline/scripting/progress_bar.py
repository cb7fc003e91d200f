"""`progress=True`: one line that shows how far a run is, in a notebook, a terminal or a log."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.text import Text

from paceline.storage.reports import (
    Report,
    axis_of,
    is_of_self_play,
    opponents_played,
    several_policies,
)

_WIDTH, _LEAST_WIDTH = 20, 5
_REPORTS_FOR_AN_ESTIMATE = 30  # one alone may lie within a training round
_LONGEST_ESTIMATE_S = 1e10  # timedelta has a limit, and a total hardly has
_LOG_INTERVAL_S = 30.0


class Estimate:
    """The time that a run has taken, and how much is left at its recent pace."""

    def __init__(self) -> None:
        self._recent: deque[Report] = deque(maxlen=_REPORTS_FOR_AN_ESTIMATE)

    def after(self, report: Report, total: int | None) -> str:
        self._recent.append(report)
        position = axis_of(report).field
        steps, seconds = (report[f] - self._recent[0][f] for f in (position, "wall_s"))
        left_s = 0.0
        if total and steps > 0:
            left = total - report[position]
            left_s = min(left * seconds / steps, _LONGEST_ESTIMATE_S)
        left_text = f" (about {as_clock(left_s)} left)" if left_s >= 1 else ""
        return as_clock(report["wall_s"]) + left_text


def as_clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class ProgressBar:
    """Redraws its line in a notebook and a terminal. A log gets a new line now and then."""

    def __init__(self) -> None:
        self._estimate = Estimate()
        self._exits = contextlib.ExitStack()
        self._line = "Starting..."
        self._logged_s = -_LOG_INTERVAL_S
        self._unlogged = False
        self._width, self._columns = _WIDTH, sys.maxsize
        console = Console(stderr=True)
        plain = console.options.ascii_only and not console.is_jupyter
        self._blocks = ("#", "-") if plain else ("█", "░")
        self._redraw: Callable[[str], object] | None = None
        if console.is_jupyter:
            self._redraw = _in_notebook(self._line)
        elif console.is_interactive:
            # What the script prints goes above the bar, unless it goes elsewhere.
            live = Live(
                self._line, console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
            )
            self._exits.enter_context(live)
            self._columns = console.width
            self._redraw = lambda line: live.update(Text(line, no_wrap=True), refresh=True)

    def show(self, report: Report) -> None:
        self._line, self._unlogged = self._describe(report), not self._redraw
        with contextlib.suppress(OSError):  # a terminal that has gone must not end the run
            if self._redraw:
                self._redraw(self._line)
            elif report["wall_s"] >= self._logged_s + _LOG_INTERVAL_S:
                self._logged_s = report["wall_s"]
                self._log()

    def close(self) -> None:
        with contextlib.suppress(OSError), self._exits:
            if self._unlogged:
                self._log()

    def _log(self) -> None:
        self._unlogged = False
        print(self._line, file=sys.stderr, flush=True)

    def _describe(self, report: Report) -> str:
        axis = axis_of(report)
        steps, total, units = report[axis.field], report[axis.total_key], f"{axis.unit}s"
        parts = [f"{steps:,}/{total:,} {units}" if total else f"{steps:,} {units}", *_score(report)]
        text = " | ".join([*parts, self._estimate.after(report, total)])
        if not total:
            return text
        steps = min(steps, total)  # the last fragment may reach past it
        percent, (full, empty) = f"{100 * steps // total:3}%", self._blocks
        # It only ever narrows, or it would jitter with the text.
        self._width = max(_LEAST_WIDTH, min(self._width, self._columns - len(f"{percent}  {text}")))
        bar = (full * (self._width * steps // total)).ljust(self._width, empty)
        return f"{percent} {bar} {text}"


def main_win_rate(report: Report) -> str | None:
    """Against the opponent that says most, of those that it has played."""
    for opponent in opponents_played(report):
        return f"wins {report[f'win_rate_{opponent}']:.1%} vs {opponent}"
    return None


def _score(report: Report) -> Iterator[str]:
    """Nothing while there is none yet."""
    if is_of_self_play(report):
        yield from filter(None, [main_win_rate(report)])
    elif (mean := report["episode_return_mean"]) is not None:
        means = [own["episode_return_mean"] for own in several_policies(report).values()]
        known = [each for each in means if each is not None]
        span = f" (policies {min(known):,.2f} to {max(known):,.2f})" if known else ""
        yield f"return {mean:,.2f}{span}"
    elif report.get("evaluation_return_mean") is not None:
        yield f"greedy return {report['evaluation_return_mean']:,.2f}"


def _in_notebook(first: str) -> Callable[[str], object]:
    """Uses a display that is updated in place, which needs no widget extension."""
    from IPython.display import Pretty, display

    handle = display(Pretty(first), display_id=True)  # type: ignore[no-untyped-call]
    return lambda line: handle.update({"text/plain": line}, raw=True)
