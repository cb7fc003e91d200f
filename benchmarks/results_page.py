"""Writes table rows and learning curves into docs/benchmarks.md and its images."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
USUAL_SEEDS = [0, 1, 2]  # those that the page reports

Point = tuple[float, float]  # env steps, and the return there


class Panel(NamedTuple):
    """The curves of one preset."""

    title: str
    curves: Mapping[int, Sequence[Point]]  # by seed
    target: float | None = None
    published: Sequence[Point] = ()


def seeds_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=USUAL_SEEDS, help="others write nothing"
    )
    return parser


def write_row(heading: str, row: str, key_cells: int = 1) -> None:
    """Puts `row` in the first table below that heading, and leaves the other rows alone.

    It replaces the row whose first `key_cells` cells are the same, or else goes last.
    """

    def key(line: str) -> list[str]:
        return line.split("|")[1 : 1 + key_cells]

    def with_row(table: re.Match[str]) -> str:
        rows = {tuple(key(line)): line for line in [*table[0].splitlines(), row]}
        return "\n".join(rows.values()) + "\n"

    page = DOCS / "benchmarks.md"
    above, found, below = page.read_text("utf-8").partition(f"\n### {heading}\n")
    below, tables = re.subn(r"(^\|.*\n)+", with_row, below, count=1, flags=re.M)
    if not tables:
        raise LookupError(f"{page} has no table below '### {heading}' for this row: {row}")
    page.write_text(above + found + below, "utf-8")


def draw_curves(panels: Sequence[Panel], name: str) -> None:
    """Writes docs/images/NAME-curves.svg."""
    columns = 3 if len(panels) % 3 == 0 else min(4, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(min(12, 4 * columns), 2.8 * rows), layout="constrained")
    for place, panel in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, place)
        for seed, curve in panel.curves.items():
            axes.plot(*_in_thousands(curve), label=f"seed {seed}")
        if panel.target is not None:
            axes.axhline(panel.target, color="grey", linestyle=":", label="target")
        if panel.published:
            axes.plot(*_in_thousands(panel.published), "k*", markersize=10, label="published")
            if panel.published[-1][0] > 10 * max(curve[-1][0] for curve in panel.curves.values()):
                axes.set_xscale("log")
        axes.set_title(panel.title)
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.axes[0].legend(lines.values(), lines.keys(), fontsize="small")
    figure.supxlabel("Thousands of steps", fontsize="medium")
    figure.supylabel("Greedy return", fontsize="medium")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "paceline"}):
        figure.savefig(DOCS / "images" / f"{name}-curves.svg", metadata={"Date": None})


def _in_thousands(points: Sequence[Point]) -> tuple[list[float], list[float]]:
    return [steps / 1000 for steps, _ in points], [value for _, value in points]
