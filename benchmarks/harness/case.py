"""What a case consists of, and how it is run."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.contestant import Contestant, NotRunError, running
from harness.measures import Figures, Measure, steady_rate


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
    measure: Measure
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
    """Contestants take turns, so that a machine whose speed drifts treats them alike."""
    outcomes = {each.name: Outcome(dict(each.settings)) for each in case.contestants}
    for seed in range(case.repeats):
        for contestant in case.contestants:
            if (outcome := outcomes[contestant.name]).not_run:
                continue
            log = logs / (re.sub(r"\W+", "-", f"{case.name} {contestant.name} {seed}") + ".log")
            extra = {"seed": seed} | ({"window_s": window_s} if case.times_itself else {})
            try:
                if contestant.choices and not seed:
                    outcome.settings |= _fastest_choice(contestant, window_s / 2, log)
                with running(contestant.command(outcome.settings | extra), log) as run:
                    outcome.runs.append(figures := case.measure(run, window_s))
                news = ", ".join(f"{name} {value:,.1f}" for name, value in figures.items())
            except NotRunError as error:
                outcome.not_run = news = str(error)
            print(f"{case.name}, seed {seed}, {contestant.name}: {news}", file=sys.stderr)
    return outcomes


def _fastest_choice(contestant: Contestant, window_s: float, log: Path) -> Mapping[str, Any]:
    def rate(choice: Mapping[str, Any]) -> float:
        with running(contestant.command({**choice, "seed": 0}), log) as run:
            return steady_rate("updates")(run, window_s)["updates_per_s"]

    return max(contestant.choices, key=rate)
