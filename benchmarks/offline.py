"""Records random and half-trained play of Pendulum, and trains the offline examples on it.

Scores each run's final policy, since choosing the best takes an env, which offline users may lack.
Writes the rows into docs/, and exits with status 1 if a seed misses its target.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from long_presets import paceline
from results_page import USUAL_SEEDS, seeds_parser, write_row

from paceline import read_transitions

EXAMPLES = Path(__file__).parent.parent / "examples" / "offline"
EPISODES = 30
TARGET = -250
CONTROL, CEILING = "bc", -500  # cloning must stay below this, or the data would be too good
ALGORITHMS = ["iql", "td3_bc", CONTROL]
# The recording's episodes before the first update, and after the last that changed a weight.
PARTS = {"all": slice(None), "random": slice(150), "half-trained": slice(163, None)}


def score(returns: np.ndarray) -> str:
    return f"{returns.mean():,.0f} ± {returns.std():,.0f}"


def recording_rows(dataset: str) -> list[str]:
    steps = read_transitions(dataset)
    returns = np.bincount(steps["episode_id"], steps["reward"])
    return [
        f"| The recording, {name} | {len(returns[part])} episodes | {score(returns[part])} | |"
        for name, part in PARTS.items()
    ]


def trial(algorithm: str, dataset: str, seed: int) -> tuple[int, np.ndarray]:
    """The run's updates, and its final policy's returns on fresh episodes."""
    with tempfile.TemporaryDirectory() as out:
        settings = [f"dataset={dataset}", f"seed={seed}"]
        paceline("train", EXAMPLES / f"{algorithm}.yaml", *settings, "--out", out)
        options = ["--checkpoint=latest", f"--episodes={EPISODES}", f"--seed={seed}", "--json"]
        returns = np.array(json.loads(paceline("evaluate", out, *options))["returns"])
        updates = json.loads(Path(out, "summary.json").read_text())["updates"]
    print(f"{algorithm}, seed {seed}: {score(returns)}", flush=True)
    return updates, returns


def main() -> None:
    seeds, missed = seeds_parser(__doc__).parse_args().seeds, []
    with tempfile.TemporaryDirectory() as dataset:
        paceline("train", EXAMPLES / "record.yaml", "--out", dataset)
        print(*(rows := recording_rows(dataset)), sep="\n", flush=True)
        for name in ALGORITHMS:
            updates, played = zip(*(trial(name, dataset, seed) for seed in seeds), strict=True)
            for seed, returns in zip(seeds, played, strict=True):
                if returns.mean() >= CEILING if name == CONTROL else returns.mean() < TARGET:
                    missed.append(f"Missed: {name} has {score(returns)} on seed {seed}")
            target = f"under {CEILING}" if name == CONTROL else TARGET
            scores = "; ".join(map(score, played))
            rows.append(f"| `{name}` | {updates[0]:,} updates | {scores} | {target} |")
    if seeds == USUAL_SEEDS:
        for row in rows:
            write_row("Offline", row)
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
