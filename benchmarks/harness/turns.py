"""Rates that are measured in short turns, while the other contestants are suspended.

A shared machine's speed can drift by half within a minute. This way it treats all alike.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.contestant import NotRunError, Report, Running, running
from harness.measures import Figures

_WARM_UP_S = 2.0
_TURN_S = 1.5


@dataclass(frozen=True)
class InTurns:
    """How fast a report's field grows, by the contestant's own clock."""

    count: str
    per: int = 1  # how much of that makes one unit, as ten rows make a step in ten epochs
    is_slow: bool = False  # so a turn must begin and end as the field grows, or it would be rounded

    def measure(
        self, commands: Mapping[str, tuple[list[str], Path]], window_s: float
    ) -> dict[str, Figures | NotRunError]:
        """`commands` come with their logs."""
        found: dict[str, Figures | NotRunError] = {}
        with contextlib.ExitStack() as stack:
            runs = {}
            for name, (command, log) in commands.items():
                try:
                    run = stack.enter_context(running(command, log))
                    _after(run, run.wait_for(self._is_steady), _WARM_UP_S)
                    run.suspend()
                    runs[name] = run
                except NotRunError as error:
                    found[name] = error
            turns: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
            for _ in range(max(1, round(window_s / _TURN_S))):
                for name in (name for name in runs if name not in found):
                    try:
                        turns[name].append(self._turn(runs[name]))
                    except NotRunError as error:
                        found[name] = error
        for name in turns.keys() - found.keys():
            gained, seconds = map(sum, zip(*turns[name], strict=True))
            found[name] = {f"{self.count}_per_s": gained / self.per / seconds}
        return found

    def _is_steady(self, report: Report) -> bool:
        """Paceline compiles while it trains, and SBX before its first report."""
        return report[self.count] and report.get("compiled", True)

    def _turn(self, run: Running) -> tuple[float, float]:
        """The growth, and the seconds that it took."""
        run.resume()
        run.wait_for(bool)  # which may have been made before it was suspended
        first = self._as_it_grows(run, run.wait_for(bool))
        last = self._as_it_grows(run, _after(run, first, _TURN_S))
        run.suspend()
        return last[self.count] - first[self.count], last["wall_s"] - first["wall_s"]

    def _as_it_grows(self, run: Running, report: Report) -> Report:
        if not self.is_slow:
            return report
        return run.wait_for(lambda later: later[self.count] > report[self.count])


def _after(run: Running, earlier: Report, seconds: float) -> Report:
    return run.wait_for(lambda report: report["wall_s"] >= earlier["wall_s"] + seconds)
