"""Trains each preset on several seeds, and evaluates its best greedy policy on fresh episodes.

A run of all presets writes its table and curves into docs/. Exits with status 1 if any seed
misses its preset's target.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from paceline.config import presets

DOCS = Path(__file__).parent.parent / "docs"
TARGETS = {"pendulum": -200, "cartpole": 475, "acrobot": -100}  # by the end of a preset's name
EPISODES = 30
HEADER = [
    "| Preset | Seed | Steps | Updates | Seconds | Best at step | Greedy return | Target |",
    "| --- " * 8 + "|",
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
    def target(self) -> int:
        return TARGETS[self.preset.rpartition("-")[2]]

    @property
    def missed(self) -> bool:
        return self.played["return_mean"] < self.target

    def row(self) -> str:
        summary, played = self.summary, self.played
        return (
            f"| `{self.preset}` | {self.seed} | {summary['steps_sampled']:,} | "
            f"{summary['updates']:,} | {self.seconds:.0f} | {summary['best_step']:,} | "
            f"{played['return_mean']:.0f} ± {played['return_std']:.0f} | "
            f"{self.target}{', **missed**' if self.missed else ''} |"
        )


def paceline(*arguments: object) -> str:
    command = [sys.executable, "-m", "paceline", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_trial(preset: str, seed: int) -> Trial:
    with tempfile.TemporaryDirectory() as out:
        began = time.monotonic()
        paceline("train", preset, f"seed={seed}", "--out", out)
        seconds = time.monotonic() - began
        summary = json.loads(Path(out, "summary.json").read_text())
        curve = list(map(json.loads, Path(out, "evaluations.jsonl").read_text().splitlines()))
        options = ["--checkpoint=best", f"--episodes={EPISODES}", f"--seed={seed}", "--json"]
        played = json.loads(paceline("evaluate", out, *options))
    return Trial(preset, seed, seconds, summary, curve, played)


def write_table(trials: list[Trial]) -> None:
    page, table = DOCS / "benchmarks.md", "\n".join([*HEADER, *(t.row() for t in trials)]) + "\n"
    text = re.sub(r"^\| Preset \|.*\n(\|.*\n)*", table, page.read_text("utf-8"), flags=re.M)
    page.write_text(text, "utf-8")


def draw_curves(trials: list[Trial]) -> None:
    names = list(dict.fromkeys(trial.preset for trial in trials))
    rows = -(-len(names) // 4)
    figure = Figure(figsize=(12, 2.8 * rows), layout="constrained")
    for place, name in enumerate(names, start=1):
        axes, own = figure.add_subplot(rows, 4, place), [t for t in trials if t.preset == name]
        for trial in own:
            points = [(line["step"] / 1000, line["return_mean"]) for line in trial.curve]
            axes.plot(*zip(*points, strict=True), label=f"seed {trial.seed}")
        axes.axhline(own[0].target, color="grey", linestyle=":", label="target")
        axes.set_title(name)
    figure.axes[0].legend()
    figure.supxlabel("Thousands of env steps")
    figure.supylabel("Greedy return")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "paceline"}):
        figure.savefig(DOCS / "learning-curves.svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--presets", nargs="+", choices=presets())
    arguments = parser.parse_args()
    every = [name for env in TARGETS for name in presets() if name.endswith(f"-{env}")]

    print(*HEADER, sep="\n")
    trials = []
    for preset in arguments.presets or every:
        for seed in arguments.seeds:
            trials.append(run_trial(preset, seed))
            print(trials[-1].row(), flush=True)
    if not arguments.presets:
        write_table(trials)
        draw_curves(trials)
    sys.exit(any(trial.missed for trial in trials))


if __name__ == "__main__":
    main()
