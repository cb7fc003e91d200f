"""SAC on Pendulum, 256-256, batch 256, one update a step: updates per second beside its peers.

Names every layout that misses a target, and exits with status 1 if the default one does.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path

from turns import Contender

HERE = Path(__file__).parent
CASE = {
    "algorithm": "sac",
    "env": "Pendulum-v1",
    "hidden_sizes": [256, 256],
    "train_batch_size": 256,
    "training_intensity": 256,
    "learning_starts": 256,
    "min_time_s_per_iteration": 0.25,
    "device": "cpu",
    "seed": 0,
}
# Torch threads, and steps between bouts of training. The first is Paceline's default on two cores.
LAYOUTS = [(1, 25), (2, 25), (1, 1)]
TARGETS = {"sb3": 1.2, "bare": 0.85}
TURN_S = 2.0


def start(system: str, threads: int, length: int, sb3_python: str, scratch: Path) -> Contender:
    case = CASE | {"num_threads": threads, "rollout_fragment_length": length}
    out = scratch / f"{system}-{threads}-{length}"
    stdout = out.with_suffix(".txt")
    if system == "paceline":
        settings = [f"{key}={json.dumps(value)}" for key, value in case.items()]
        command = [sys.executable, "-m", "paceline", "train", *settings, "--out", str(out)]
        return Contender(command, out / "progress.jsonl", stdout)
    python = sb3_python if system == "sb3" else sys.executable
    return Contender([python, str(HERE / f"{system}_sac.py"), json.dumps(case)], stdout, stdout)


def measure(sb3_python: str, turns: int) -> dict[tuple[str, int, int], list[float]]:
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        contenders = {}
        for layout in LAYOUTS:
            for system in ("paceline", "sb3", "bare"):
                contender = start(system, *layout, sb3_python, scratch)
                stack.callback(contender.close)
                contender.warm_up()
                contenders[system, *layout] = contender
        rates = {name: [] for name in contenders}
        for turn in range(turns):
            print(f"turn {turn + 1} of {turns}", file=sys.stderr)
            for name, contender in contenders.items():
                rates[name].append(contender.take_turn(TURN_S))
        return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sb3-python", required=True)
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()
    rates = measure(arguments.sb3_python, arguments.turns)

    print("| Threads | Fragment | Paceline | SB3 | Bare loop | Paceline / SB3 | Paceline / bare |")
    print("| --- " * 7 + "|")
    missed = {}
    for threads, length in LAYOUTS:
        row = {system: rates[system, threads, length] for system in ("paceline", "sb3", "bare")}
        median = {system: statistics.median(turns) for system, turns in row.items()}
        ratios = {peer: median["paceline"] / median[peer] for peer in TARGETS}
        cells = [f"{median[name]:.0f} ({min(row[name]):.0f}-{max(row[name]):.0f})" for name in row]
        cells += [f"{ratio:.2f}" for ratio in ratios.values()]
        print(f"| {threads} | {length} | {' | '.join(cells)} |")
        if short := [peer for peer, target in TARGETS.items() if ratios[peer] < target]:
            missed[threads, length] = " and ".join(f"{TARGETS[peer]} x {peer}" for peer in short)
    for (threads, length), targets in missed.items():
        print(f"Threads {threads}, fragment {length}: below {targets}.")
    sys.exit(LAYOUTS[0] in missed)


if __name__ == "__main__":
    main()
