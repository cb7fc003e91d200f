"""`paceline plot`: draws learning curves."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.curves import GREEDY_RETURN, RETURN, STEPS, Curve, read_curves
from paceline.extras import require
from paceline.outputs import output_file
from paceline.printable import printable
from paceline.run_directory import RunDirectory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES = {
    STEPS: "Env steps",
    "wall_s": "Seconds of training",
    RETURN: "Mean return of the latest training episodes",
    GREEDY_RETURN: "Mean greedy return",
}
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "paceline"}
_DASHES = ("-", "--", ":", "-.")  # for when the colours have run out
_COLOURS = 10


def plot_runs(runs: Sequence[RunDirectory], out: Path, x: str, y: str) -> list[Path]:
    """Returns the runs that it left out, for having no point yet."""
    require("plot", "paceline plot")
    curves, empty = read_curves(runs, x, y)
    with output_file(out, [".png", ".svg", ".pdf"]) as partial:
        partial.write_bytes(picture(curves, x, y, partial.suffix[1:]))
    return empty


def picture(curves: Sequence[Curve], x: str, y: str, file_format: str) -> bytes:
    from matplotlib import rc_context

    with rc_context(_STYLE), io.BytesIO() as file:
        draw(curves, x, y).savefig(file, format=file_format, dpi=120, bbox_inches="tight")
        return file.getvalue()


def draw(curves: Sequence[Curve], x: str, y: str) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import StrMethodFormatter

    figure = Figure(figsize=(7.5, 4))
    axes, lines = figure.add_subplot(), []
    for index, curve in enumerate(curves):
        colour, dashes = f"C{index % _COLOURS}", _DASHES[index // _COLOURS % len(_DASHES)]
        grid, lowest, mean, highest = curve.band()
        marker = "o" if len(grid) == 1 else None
        lines += axes.plot(grid, mean, color=colour, linestyle=dashes, marker=marker)
        if len(curve.runs) > 1:
            axes.fill_between(grid, lowest, highest, color=colour, alpha=0.18, linewidth=0)
            for run in curve.runs:
                axes.plot(*run, color=colour, alpha=0.35, linewidth=0.5, marker=marker)
    counts = [f" ({len(each.runs)} seeds)" if len(each.runs) > 1 else "" for each in curves]
    legend = axes.legend(lines, counts, frameon=False, loc="upper left", bbox_to_anchor=(0, -0.15))
    for text, curve, count in zip(legend.get_texts(), curves, counts, strict=True):
        # Afterwards, since a leading _ would hide a label.
        text.set_text(printable(curve.label) + count)
    axes.set(xlabel=_TITLES.get(x, printable(x)), ylabel=_TITLES.get(y, printable(y)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure
