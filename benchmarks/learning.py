"""Trains each preset on several seeds, and evaluates its final greedy policy on fresh episodes.

Exits with status 1 if any seed misses its preset's target.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGETS = {"sac-pendulum": -200}
EPISODES = 30


def paceline(*arguments: object) -> str:
    command = [sys.executable, "-m", "paceline", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds

    print("| Preset | Seed | Steps | Updates | Seconds | Greedy return | Target |")
    print("| --- " * 7 + "|")
    missed = False
    for preset, target in TARGETS.items():
        for seed in seeds:
            with tempfile.TemporaryDirectory() as out:
                began = time.monotonic()
                paceline("train", preset, f"seed={seed}", "--out", out)
                seconds = time.monotonic() - began
                summary = json.loads(Path(out, "summary.json").read_text())
                played = paceline("evaluate", out, "--episodes", EPISODES, "--seed", seed, "--json")
            result = json.loads(played)
            missed |= result["return_mean"] <= target
            print(
                f"| `{preset}` | {seed} | {summary['steps_sampled']:,} | {summary['updates']:,} | "
                f"{seconds:.0f} | {result['return_mean']:.0f} ± {result['return_std']:.0f} | "
                f"{target} |",
                flush=True,
            )
    sys.exit(missed)


if __name__ == "__main__":
    main()
