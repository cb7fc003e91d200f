"""Progress for people: a live panel in a terminal, and plain lines anywhere else."""

import contextlib
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from paceline.planning.explain import summarise_agents
from paceline.planning.plan import Plan
from paceline.runtime.control import BY_CALLBACK, BY_USER
from paceline.scripting.progress_bar import Estimate, as_clock
from paceline.storage.reports import (
    POOL,
    WORKERS,
    Report,
    axis_of,
    is_of_self_play,
    opponents_played,
    several_policies,
)
from paceline.system.printable import on_one_line, printable
from paceline_core.settings.axis import STEPS, UPDATES
from paceline_core.settings.groups import RolloutSettings

_SPARKS = "▁▂▃▄▅▆▇█"
_CURVE_POINTS = 40
MOST_POLICIES_SHOWN = 6
_LONGEST_NAME = 24
# The row that has a curve, and its field.
_CURVES = {STEPS: ("return", "episode_return_mean"), UPDATES: ("greedy", "evaluation_return_mean")}


class PlainConsole(Console):
    """Prints users' text as text, and outlives a terminal or a pipe's reader that has gone."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        """Escapes control characters. Every string passes through here, a table's cells too."""
        return super().render_str(printable(text), **options)

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self.print(text, soft_wrap=True)

    def show(self, table: Table) -> None:
        if not self.is_terminal:
            self.width = 1000  # a line to a row, for grep
        with contextlib.suppress(OSError):
            self.print(table)

    def on_broken_pipe(self) -> None:
        with contextlib.suppress(SystemExit):
            super().on_broken_pipe()  # which also silences all further output


class Display:
    """Shows a run's reports. It ignores the OSError of a closed terminal, so the run goes on."""

    def __init__(self, console: PlainConsole) -> None:
        self._console = console
        self._live = Live(Text("Starting..."), console=console, auto_refresh=False)
        self._rollout: RolloutSettings | None = None  # if all fragments are of one size
        self._curves = defaultdict[str, _Sparkline](_Sparkline)  # by field
        self._estimate = Estimate()

    def begin(self, plan: Plan, path: Path, metrics_url: str) -> None:
        settings = plan.settings
        self._rollout = None if plan.agents else settings.rollout
        name = f"{settings.report.name}: " if settings.report.name else ""
        self.say(f"{name}{settings.title}")
        if plan.agents:
            self.say(summarise_agents(plan.agents))
        self.say(f"Run directory: {path}\nMetrics: {metrics_url}")
        if self._console.is_interactive:
            self._live.start(refresh=True)

    def show(self, report: Report) -> None:
        if (total := report["total_steps"]) and self._rollout:
            total = self._rollout.in_fragments(total)
        total = report.get("total_updates", total)
        rows = report_rows(report, total)
        if self._live.is_started:
            with contextlib.suppress(OSError):
                self._live.update(self._panel(report, rows, total), refresh=True)
        else:
            self.say(" | ".join(f"{label} {value}" for label, value in rows.items()))

    def say(self, text: str) -> None:
        self._console.say(text)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def _panel(self, report: Report, rows: dict[str, str], total: int | None) -> Table:
        label, field = _CURVES[axis := axis_of(report)]
        if is_of_self_play(report):
            opponent = next(iter(opponents_played(report)), POOL)
            label, field = f"vs {opponent}", f"win_rate_{opponent}"
        if report[field] is not None:
            self._curves[field].add(report[field])
            rows[label] += f"  {self._curves[field]}"
        rows["time"] = self._estimate.after(report, total)
        table = Table.grid(padding=(0, 2))
        table.add_column(style="cyan")
        if total:
            table.add_row("progress", ProgressBar(total, report[axis.field], 40))
        for label, value in rows.items():
            table.add_row(label, value)
        return table


def report_rows(report: Report, total: int | None) -> dict[str, str]:
    """A report's main figures as text, by label."""
    shown, self_play = partial(_shown, report), is_of_self_play(report)
    # The last fragment may reach past the total.
    of_total = f" of {max(total, report[axis_of(report).field]):,}" if total else ""
    rows = {"time": as_clock(report["wall_s"])}
    if axis_of(report) is UPDATES:
        rows["updates"] = f"{shown('updates')}{of_total} ({shown('updates_per_s', ',.0f')}/s)"
        rows["dataset"] = f"{shown('replay_size')} steps"
        rows |= {field: shown(field, ",.4g") for field in report if field.endswith("_loss")}
    else:
        target = "free" if report["target_intensity"] is None else shown("target_intensity", ",.6g")
        rows |= {
            "steps": f"{shown('steps_sampled')}{of_total} ({shown('steps_per_s', ',.0f')}/s)",
            "updates": f"{shown('updates')} ({shown('updates_per_s', ',.0f')}/s)",
            "intensity": f"{shown('training_intensity', ',.6g')} (target {target})",
            "episodes": shown("episodes"),
            **({} if self_play else {"return": shown("episode_return_mean", ",.2f")}),
            **rows_of_agents(report),
        }
    if WORKERS in report:
        rows["workers"] = shown(WORKERS)
    rows["bottleneck"] = shown("bottleneck", "")
    if report["updates_skipped"]:
        rows["updates"] += f", {shown('updates_skipped')} of them skipped"
    if device := report.get("device"):
        rows["learner"] = f"{device}, compiled" if report["compiled"] else device
    if report["evaluations"] and not self_play:
        best = shown("best_return_mean", ",.2f")
        rows["greedy"] = f"{shown('evaluation_return_mean', ',.2f')} (best {best})"
    return rows


def rows_of_agents(report: Report) -> dict[str, str]:
    """The rates of wins under self-play, and each of several policies."""
    opponents = dict.fromkeys([*opponents_played(report), *[POOL] * is_of_self_play(report)])
    rows = {f"vs {opponent}": _rates(report, opponent) for opponent in opponents}
    names = list(policies := several_policies(report))
    own_row = names if len(names) <= MOST_POLICIES_SHOWN else names[: MOST_POLICIES_SHOWN - 1]
    for label, name in zip(short_names(own_row), own_row, strict=True):
        rows[f"policy {label}"] = _about_policy(policies[name])
    if others := [policies[name] for name in names[len(own_row) :]]:
        rows["policies"] = _about_others(others)
    return rows


def short_names(names: list[str]) -> list[str]:
    """They are cut in the middle, if that leaves them distinct."""
    whole, half = list(map(on_one_line, names)), _LONGEST_NAME // 2
    short = [n if len(n) <= _LONGEST_NAME else f"{n[: half - 2]}..{n[-half:]}" for n in whole]
    return short if len(set(short)) == len(short) else whole


def _about_policy(own: Report) -> str:
    shown = partial(_shown, own)
    if is_of_self_play(own):
        scores = f"{_rates(own, POOL)} vs pool"
    else:
        scores = f"return {shown('episode_return_mean', ',.2f')}"
        if own["evaluation_return_mean"] is not None:
            scores += f", greedy {shown('evaluation_return_mean', ',.2f')}"
    return f"{scores}, {shown('steps_sampled')} steps, {shown('updates')} updates"


def _about_others(policies: list[Report]) -> str:
    label, field, style = "return", "episode_return_mean", ",.2f"
    if is_of_self_play(policies[0]):
        label, field, style = "wins", "win_rate_pool", ".1%"
    known = [own[field] for own in policies if own[field] is not None]
    span = f", {label} {min(known):{style}} to {max(known):{style}}" if known else ""
    return f"{len(policies)} more{span}"


def _rates(report: Report, opponent: str) -> str:
    wins, losses = (_shown(report, f"{end}_rate_{opponent}", ".1%") for end in ("win", "loss"))
    return f"wins {wins}, losses {losses}"


def _shown(report: Report, field: str, style: str = ",") -> str:
    return "-" if report[field] is None else format(report[field], style)


def why_finished(summary: Report) -> str:
    reason = summary["stopped_by"]
    asked = {BY_USER: "its script stopped it", BY_CALLBACK: "a callback stopped it"}
    return asked.get(reason, f"reached {reason}")


class _Sparkline:
    """The whole history, thinned to a fixed width as it grows."""

    def __init__(self) -> None:
        self._earlier: list[float] = []
        self._latest = 0.0
        self._count, self._stride = 0, 1

    def add(self, value: float) -> None:
        if self._count and (self._count - 1) % self._stride == 0:
            self._earlier.append(self._latest)
        if len(self._earlier) == _CURVE_POINTS:
            self._earlier, self._stride = self._earlier[::2], 2 * self._stride
        self._latest, self._count = value, self._count + 1

    def __str__(self) -> str:
        points = [*self._earlier, self._latest]
        low, span = min(points), max(points) - min(points) or 1.0
        return "".join(_SPARKS[round((each - low) / span * (len(_SPARKS) - 1))] for each in points)
