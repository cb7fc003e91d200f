"""Medians, ranges and ratios, as a Markdown table; and the targets that they miss."""

import math
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from harness.case import Case, Outcome, Row

Results = list[tuple[Case, Mapping[str, Outcome]]]


class Line(NamedTuple):
    case: str
    paceline: str
    beside: str = ""
    theirs: str = ""
    ratio: str = ""
    missed: str = ""  # its target, unless the ratio meets that


def markdown(results: Results) -> str:
    header = ["Case", "Paceline", "Beside", "Its figure", "Ratio"]
    cells = [header, ["---"] * len(header), *(line[: len(header)] for line in _lines(results))]
    notes = [
        f"- {name} was not run in `{case.name}`: {outcome.not_run}"
        for case, outcomes in results
        for name, outcome in outcomes.items()
        if outcome.not_run
    ]
    table = [f"| {' | '.join(line)} |" for line in cells]
    legend = "Each figure is the median of the runs, with their range."
    return "\n".join([*table, "", legend, *([""] if notes else []), *notes]) + "\n"


def misses(results: Results) -> Iterator[str]:
    """A target that lacks a figure is missed, and so is any case in which Paceline has failed."""
    for case, outcomes in results:
        if outcomes[ours := case.contestants[0].name].not_run:
            yield f"`{case.name}`: {ours} was not run"
        for line in _lines([(case, outcomes)]):
            if line.missed:
                found = line.ratio or "not measured"
                yield f"`{case.name}`: the ratio to {line.beside} is {found}; wanted {line.missed}"


def _lines(results: Results) -> Iterator[Line]:
    for case, outcomes in results:
        for row in case.rows:
            ours, *others = (each.name for each in case.contestants if each.name not in row.without)
            own = _values(outcomes[ours], row)
            start = (row.title, _spread(own))
            if not others:
                yield Line(*start)
            for name in others:
                theirs = _values(outcomes[name], row)
                yield Line(*start, name, _spread(theirs), *_compare(row, name, own, theirs))
                start = ("", "")


def _compare(row: Row, name: str, own: list[float], theirs: list[float]) -> tuple[str, str]:
    """The ratio, and its target if that is missed."""
    ratio = None
    if own and theirs and 0 < (divisor := statistics.median(theirs)) < math.inf:
        ratio = statistics.median(own) / divisor
    shown = "" if ratio is None else _number(ratio) if ratio >= 100 else f"{ratio:#.3g}"
    least, most = row.at_least.get(name, 0), row.at_most.get(name, math.inf)
    if name not in {*row.at_least, *row.at_most} or (ratio is not None and least <= ratio <= most):
        return shown, ""
    return shown, f"at least {least:g}" if least else f"at most {most:g}"


def _values(outcome: Outcome, row: Row) -> list[float]:
    """None at all from a contestant that failed, since the runs before that are no fair sample."""
    return [] if outcome.not_run else [run[row.figure] for run in outcome.runs]


def _spread(values: list[float]) -> str:
    if not values:
        return "not run"
    if len(values) == 1:
        return _number(values[0])
    median, low, high = map(_number, (statistics.median(values), min(values), max(values)))
    return f"{median} ({low} to {high})"


def _number(value: float) -> str:
    return "never" if math.isinf(value) else f"{value:,.{0 if value >= 100 else 1}f}"
