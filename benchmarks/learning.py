"""Trains each short preset on several seeds, and evaluates its best policy on fresh episodes.

A run of a whole family writes its table and curves into docs/. Exits with status 1 if any seed
misses its preset's target.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from long_presets import long_presets, paceline
from matplotlib import rc_context
from matplotlib.figure import Figure

from paceline.storage.config import presets, settings_from

DOCS = Path(__file__).parent.parent / "docs"
# By the end of a preset's name.
TARGETS = {
    "off-policy": {"pendulum": -200, "cartpole": 475, "acrobot": -100},
    "on-policy": {
        "pendulum": -250,
        "cartpole": 475,
        "acrobot": -100,
        "frozenlake": 0.65,
        "lunarlander": 200,
        "doorkey": 0.9,
        "golf": -3,  # the best there is
    },
}
USUAL_EPISODES = 30
EPISODES = {"frozenlake": 1000, "doorkey": 100, "golf": 100}
DROP_LAST_SEEDS = range(5)
DROP_LAST_HEADER = [
    "| Preset | `vtrace_drop_last_ts` | Greedy return, by seed | Mean | Mean during training |",
    "| --- " * 5 + "|",
]
HEADER = [
    "| Preset | Steps | Seconds, by seed | Greedy return, by seed | Target |",
    "| --- " * 5 + "|",
]


@dataclass(frozen=True)
class Trial:
    preset: str
    seed: int
    seconds: float
    summary: dict
    curve: list[dict]  # the lines of evaluations.jsonl
    played: dict

    @property
    def target(self) -> float:
        return TARGETS[family_of(self.preset)][env_of(self.preset)]

    @property
    def missed(self) -> bool:
        return self.played["return_mean"] < self.target

    @property
    def score(self) -> str:
        digits = 2 if abs(self.target) < 10 else 0
        return f"{self.played['return_mean']:.{digits}f} ± {self.played['return_std']:.{digits}f}"

    def __str__(self) -> str:
        summary = self.summary
        return (
            f"{self.preset}, seed {self.seed}: {self.score} at step {summary['best_step']:,} of "
            f"{summary['steps_sampled']:,}; {summary['updates']:,} updates in {self.seconds:.0f} s"
        )


def env_of(preset: str) -> str:
    return preset.rpartition("-")[2]


def family_of(preset: str) -> str:
    return "on-policy" if settings_from(preset).on_policy else "off-policy"


def short_presets() -> list[str]:
    return [name for name in presets() if name not in long_presets()]


def presets_of(family: str) -> list[str]:
    names = [name for name in short_presets() if family_of(name) == family]
    return sorted(names, key=lambda name: list(TARGETS[family]).index(env_of(name)))


@cache
def run_trial(preset: str, seed: int, *overrides: str) -> Trial:
    with tempfile.TemporaryDirectory() as out:
        began = time.monotonic()
        paceline("train", preset, f"seed={seed}", *overrides, "--out", out)
        seconds = time.monotonic() - began
        summary = json.loads(Path(out, "summary.json").read_text())
        curve = list(map(json.loads, Path(out, "evaluations.jsonl").read_text().splitlines()))
        episodes = EPISODES.get(env_of(preset), USUAL_EPISODES)
        options = ["--checkpoint=best", f"--episodes={episodes}", f"--seed={seed}", "--json"]
        played = json.loads(paceline("evaluate", out, *options))
    trial = Trial(preset, seed, seconds, summary, curve, played)
    print(trial, *overrides, flush=True)
    return trial


def preset_row(preset: str, seeds: list[int]) -> str:
    trials = [run_trial(preset, seed) for seed in seeds]
    return (
        f"| `{preset}` | {trials[0].summary['total_steps']:,} | "
        f"{', '.join(f'{trial.seconds:.0f}' for trial in trials)} | "
        f"{', '.join(trial.score for trial in trials)} | {trials[0].target} |"
    )


def drop_last_row(preset: str, drop: bool) -> str:
    overrides = ["vtrace_drop_last_ts=true"] if drop else []
    trials = [run_trial(preset, seed, *overrides) for seed in DROP_LAST_SEEDS]
    returns = [trial.played["return_mean"] for trial in trials]
    during = [statistics.mean(line["return_mean"] for line in trial.curve) for trial in trials]
    return (
        f"| `{preset}` | {str(drop).lower()} | {', '.join(f'{each:.2f}' for each in returns)} | "
        f"{statistics.mean(returns):.3f} | "
        f"{statistics.mean(during):.3f} ± {statistics.stdev(during):.3f} |"
    )


def write_table(heading: str, lines: list[str]) -> None:
    """Replaces the first table below that heading."""
    page = DOCS / "benchmarks.md"
    above, found, below = page.read_text("utf-8").partition(f"\n### {heading}\n")
    below = re.sub(r"(^\|.*\n)+", "\n".join(lines) + "\n", below, count=1, flags=re.M)
    page.write_text(above + found + below, "utf-8")


def draw_curves(trials: list[Trial], path: Path) -> None:
    names = list(dict.fromkeys(trial.preset for trial in trials))
    columns = 3 if len(names) % 3 == 0 else 4
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(12, 2.8 * rows), layout="constrained")
    for place, name in enumerate(names, start=1):
        axes = figure.add_subplot(rows, columns, place)
        own = [trial for trial in trials if trial.preset == name]
        for trial in own:
            points = [(line["step"] / 1000, line["return_mean"]) for line in trial.curve]
            axes.plot(*zip(*points, strict=True), label=f"seed {trial.seed}")
        axes.axhline(own[0].target, color="grey", linestyle=":", label="target")
        axes.set_title(name)
    figure.axes[0].legend()
    figure.supxlabel("Thousands of env steps")
    figure.supylabel("Greedy return")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "paceline"}):
        figure.savefig(path, metadata={"Date": None})


def report_family(family: str, seeds: list[int]) -> list[Trial]:
    names = presets_of(family)
    trials = [run_trial(preset, seed) for preset in names for seed in seeds]
    write_table(family.capitalize(), [*HEADER, *(preset_row(name, seeds) for name in names)])
    draw_curves(trials, DOCS / "images" / f"{family}-curves.svg")
    if lakes := [name for name in names if env_of(name) == "frozenlake"]:
        rows = [drop_last_row(preset, drop) for preset in lakes for drop in (False, True)]
        write_table("Dropping the last step", [*DROP_LAST_HEADER, *rows])
    return trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--families", nargs="+", choices=TARGETS, default=list(TARGETS))
    chosen.add_argument("--presets", nargs="+", choices=short_presets())
    arguments = parser.parse_args()

    seeds = arguments.seeds
    if arguments.presets:
        trials = [run_trial(preset, seed) for preset in arguments.presets for seed in seeds]
    else:
        trials = [trial for family in arguments.families for trial in report_family(family, seeds)]
    missed = [f"Missed {trial.target}: {trial}" for trial in trials if trial.missed]
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
