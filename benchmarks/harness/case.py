"""What a case consists of, and how it is run."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.contestant import Contestant, NotRunError, running
from harness.measures import Figures, Measure
from harness.turns import InTurns


@dataclass(frozen=True)
class Row:
    """One figure of a case. The first contestant's median is divided by each other one's."""

    title: str
    figure: str
    at_least: Mapping[str, float] = field(default_factory=dict)  # ratios, by contestant
    at_most: Mapping[str, float] = field(default_factory=dict)
    without: tuple[str, ...] = ()  # contestants for which the figure means nothing


@dataclass(frozen=True)
class Case:
    name: str
    contestants: Sequence[Contestant]
    measure: Measure | InTurns
    rows: Sequence[Row]
    repeats: int = 3
    times_itself: bool = False  # whether its contestants need to be told the window


@dataclass
class Outcome:
    """All that is known of one contestant in one case."""

    settings: dict[str, Any]
    runs: list[Figures] = field(default_factory=list)  # by seed
    not_run: str | None = None


def run_case(case: Case, window_s: float, logs: Path) -> dict[str, Outcome]:
    outcomes = {each.name: Outcome(dict(each.settings)) for each in case.contestants}
    for seed in range(case.repeats):
        extra = {"seed": seed} | ({"window_s": window_s} if case.times_itself else {})
        commands = {}
        for each in (each for each in case.contestants if not outcomes[each.name].not_run):
            log = logs / (re.sub(r"\W+", "-", f"{case.name} {each.name} {seed}") + ".log")
            try:
                if each.cache == "warm" and not seed:
                    each.warm_cache(log)
                commands[each.name] = each.command(extra), log
            except NotRunError as error:
                outcomes[each.name].not_run = str(error)
        if isinstance(case.measure, InTurns):
            found = case.measure.measure(commands, window_s)
        else:
            found = {n: _alone(case.measure, *own, window_s) for n, own in commands.items()}
        for name, figures in found.items():
            print(f"{case.name}, seed {seed}, {name}: {figures}", file=sys.stderr)
            if isinstance(figures, NotRunError):
                outcomes[name].not_run = str(figures)
            else:
                outcomes[name].runs.append(figures)
    return outcomes


def _alone(
    measure: Measure, command: list[str], log: Path, window_s: float
) -> Figures | NotRunError:
    try:
        with running(command, log) as run:
            return measure(run, window_s)
    except NotRunError as error:
        return error
