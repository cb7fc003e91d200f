"""Trains the Atari and MuJoCo presets, and prints a table row for each.

The runs stay under runs/long, so the same command carries on where it was stopped.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from paceline.storage.config import presets

EPISODES = 10


def long_presets() -> list[str]:
    return [name for name, path in presets().items() if path.read_text().startswith("# Long:")]


def paceline(*arguments: object) -> str:
    command = [sys.executable, "-m", "paceline", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def trained_row(preset: str, seed: int, steps: int | None) -> str:
    out = Path("runs", "long", f"{preset}-{seed}")
    limit = [f"total_steps={steps}"] if steps else []
    paceline("train", preset, f"seed={seed}", *limit, "--out", out, "--resume")
    summary = json.loads((out / "summary.json").read_text())
    options = ["--checkpoint=best", f"--episodes={EPISODES}", f"--seed={seed}", "--json"]
    played = json.loads(paceline("evaluate", out, *options))
    return (
        f"| `{preset}` | {seed} | {summary['steps_sampled']:,} | {summary['wall_s'] / 60:.0f} | "
        f"{played['return_mean']:,.1f} ± {played['return_std']:,.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=long_presets(), default=long_presets())
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, help="in place of each preset's total_steps")
    arguments = parser.parse_args()
    print("| Preset | Seed | Steps | Minutes | Greedy return |\n" + "| --- " * 5 + "|")
    for preset in arguments.presets:
        for seed in arguments.seeds:
            print(trained_row(preset, seed, arguments.steps), flush=True)


if __name__ == "__main__":
    main()
