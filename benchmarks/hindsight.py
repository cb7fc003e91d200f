"""Trains the presets for goals on three seeds, and counts each final policy's successes.

Writes their rows into docs/, and exits with status 1 if a seed misses its target.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from long_presets import paceline
from results_page import USUAL_SEEDS, seeds_parser, write_row

EPISODES = 200


class Task(NamedTuple):
    preset: str
    hindsight: bool
    target: float  # the least share of successes; without hindsight, it must stay below this

    def is_met(self, success: float) -> bool:
        return success >= self.target if self.hindsight else success < self.target


TASKS = [
    Task("dqn-hindsight-bits", True, 0.9),
    Task("dqn-hindsight-bits", False, 0.2),
    Task("sac-hindsight-fetchreach", True, 0.95),
]


def trial(task: Task, seed: int) -> tuple[int, float]:
    """The run's steps, and the share of fresh episodes that end in success."""
    with tempfile.TemporaryDirectory() as out:
        paceline("train", task.preset, f"seed={seed}", f"hindsight={task.hindsight}", "--out", out)
        options = [f"--episodes={EPISODES}", f"--seed={seed}", "--json"]
        success = json.loads(paceline("evaluate", out, *options))["info_is_success_mean"]
        steps = json.loads(Path(out, "summary.json").read_text())["steps_sampled"]
    print(f"{task}, seed {seed}: {success:.1%}", flush=True)
    return steps, success


def main() -> None:
    seeds, missed = seeds_parser(__doc__).parse_args().seeds, []
    for task in TASKS:
        steps, shares = zip(*(trial(task, seed) for seed in seeds), strict=True)
        missed += [f"Missed: {task} has {share:.1%}" for share in shares if not task.is_met(share)]
        row = (
            f"| `{task.preset}` | {str(task.hindsight).lower()} | {steps[0]:,} | "
            f"{', '.join(f'{share:.1%}' for share in shares)} | "
            f"{'' if task.hindsight else 'under '}{task.target:.0%} |"
        )
        if seeds == USUAL_SEEDS:
            write_row("Hindsight", row, key_cells=2)
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
