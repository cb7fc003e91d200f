"""Trains the Atari and MuJoCo presets, and evaluates each best policy on fresh episodes.

The runs stay under runs/long, so the same command carries on where it was stopped. At its own
length and seeds, a preset's row and curves go into docs/. Exits with status 1 if a mean over the
seeds misses its target.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from results_page import Panel, Point, draw_curves, write_row

from paceline.storage.config import presets

EPISODES = 30


class Goal(NamedTuple):
    """The least mean return over the seeds, and a score that others have published."""

    target: float
    published: Point
    seeds: Sequence[int] = (0,)


# docs/benchmarks.md gives the sources.
PONG = Goal(15, (10_000_000, 20.5))
GOALS = {
    "flash_sac-halfcheetah": Goal(8000, (100_000, 9815), (0, 1, 2)),
    "flash_sac-walker2d": Goal(2500, (100_000, 3299), (0, 1, 2)),
    "flash_sac-hopper": Goal(2000, (100_000, 2121), (0, 1, 2)),
    "ppo-halfcheetah": Goal(4000, (1_000_000, 5819)),
    "td3-hopper": Goal(3000, (1_000_000, 3606), (1,)),  # its settings were chosen on seed 0
    "sac-halfcheetah": Goal(8000, (1_000_000, 9535)),
    **dict.fromkeys(["dqn-pong", "apex_dqn-pong", "impala-pong", "ppo-pong"], PONG),
}


class Trial(NamedTuple):
    summary: dict
    curve: list[Point]
    played: dict


def long_presets() -> list[str]:
    return [name for name, path in presets().items() if path.read_text().startswith("# Long")]


def paceline(*arguments: object) -> str:
    command = [sys.executable, "-m", "paceline", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def judged(out: Path, seed: int, episodes: int) -> Trial:
    """A finished run, with its best policy's returns on episodes that it has not seen."""
    lines = map(json.loads, (out / "evaluations.jsonl").read_text().splitlines())
    options = ["--checkpoint=best", f"--episodes={episodes}", f"--seed={seed}", "--json"]
    return Trial(
        json.loads((out / "summary.json").read_text()),
        [(line["step"], line["return_mean"]) for line in lines],
        json.loads(paceline("evaluate", out, *options)),
    )


def run_trial(preset: str, seed: int, steps: int | None) -> Trial:
    out, limit = Path("runs", "long", f"{preset}-{seed}"), [f"total_steps={steps}"] if steps else []
    paceline("train", preset, f"seed={seed}", *limit, "--out", out, "--resume")
    return judged(out, seed, EPISODES)


def mean_return(trials: Sequence[Trial]) -> float:
    return statistics.mean(trial.played["return_mean"] for trial in trials)


def row_of(preset: str, trials: Sequence[Trial]) -> str:
    def score(value: float) -> str:
        return f"{value:,.{1 if goal.target < 100 else 0}f}"

    goal, played = GOALS[preset], [trial.played for trial in trials]
    cells = [
        f"`{preset}`",
        f"{trials[0].summary['total_steps']:,}",
        ", ".join(f"{trial.summary['wall_s'] / 60:.0f}" for trial in trials),
        "; ".join(f"{score(each['return_mean'])} ± {score(each['return_std'])}" for each in played),
        score(mean_return(trials)),
        score(statistics.mean(trial.curve[-1][1] for trial in trials)),
        f"{goal.target:,}",
        f"{score(goal.published[1])} at {goal.published[0]:,}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=long_presets(), default=list(GOALS))
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of each preset's")
    parser.add_argument("--steps", type=int, help="in place of each preset's total_steps")
    arguments, missed = parser.parse_args(), []
    for preset in arguments.presets:
        goal = GOALS[preset]
        seeds = arguments.seeds or goal.seeds
        trials = [run_trial(preset, seed, arguments.steps) for seed in seeds]
        print(row := row_of(preset, trials), flush=True)
        if not (arguments.seeds or arguments.steps):
            write_row("Atari and MuJoCo", row)
            curves = {seed: trial.curve for seed, trial in zip(seeds, trials, strict=True)}
            draw_curves([Panel(preset, curves, goal.target, [goal.published])], preset)
        if mean_return(trials) < goal.target and not arguments.steps:
            missed.append(f"{preset} missed {goal.target:,}")
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
