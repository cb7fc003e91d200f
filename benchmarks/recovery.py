"""What checkpoints cost, whether memory stays flat, and whether a resumed run goes on learning.

Exits with status 1 if any case misses its target.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

CHEAP = [
    *("algorithm=dqn", "env=CartPole-v1", "hidden_sizes=[256, 256]", "prioritized_replay=true"),
    *("num_envs_per_worker=10", "rollout_fragment_length=50", "seed=0"),
]
MOST_HOLD_S = 1.0
MOST_GROWTH = 0.03
SLOW_LEARNER = """
import time
from paceline.algorithms import Dqn

class Slow(Dqn):
    def q_loss(self, *arguments):
        time.sleep(1)
        return super().q_loss(*arguments)
"""


class Training:
    def __init__(self, out: Path, *arguments: str, **variables: str) -> None:
        self.out = out
        command = [sys.executable, "-m", "paceline", *arguments]
        self.process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, env=os.environ | variables
        )

    def lines(self, name: str = "progress.jsonl") -> list[dict]:
        path = self.out / name
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def wait_for(self, reached: Callable[[dict], bool]) -> dict:
        while not ((reports := self.lines()) and reached(reports[-1])):
            if self.process.poll() is not None:
                raise RuntimeError("the run has ended")
            time.sleep(0.5)
        return reports[-1]

    def memory(self) -> dict[str, int]:
        roles = json.loads((self.out / "run.json").read_text())["roles"]
        pids = {"driver": self.process.pid} | {role["role"]: role["pid"] for role in roles}
        readings: dict[str, list[int]] = {name: [] for name in pids}
        for _ in range(25):  # over five seconds, since a checkpoint under way adds a few MB
            for name, pid in pids.items():
                # Without libraries' pages, which the system may drop and so hide a leak.
                memory = psutil.Process(pid).memory_info()
                readings[name].append(memory.rss - memory.shared)
            time.sleep(0.2)
        return {name: statistics.median_low(own) for name, own in readings.items()}

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()


@contextlib.contextmanager
def training(*settings: str, **variables: str) -> Iterator[Training]:
    with tempfile.TemporaryDirectory() as directory:
        out = Path(directory, "run")
        arguments = "train", *settings, "--out", str(out)
        with contextlib.closing(Training(out, *arguments, **variables)) as run:
            yield run


def hold() -> bool:
    """The longest that updates stand still, over several checkpoints of a full replay."""
    settings = ["replay_capacity=1e6", "learning_starts=1e6", "training_intensity=4"]
    settings += ["num_envs_per_worker=100", "checkpoint_interval_s=4", "keep_checkpoints=99"]
    with training(*CHEAP, *settings, "min_time_s_per_iteration=0.01") as run:
        began = run.wait_for(lambda report: report["updates"] > 200)
        ended = run.wait_for(lambda report: report["wall_s"] > began["wall_s"] + 45)
        cuts = [json.loads(p.read_text()) for p in run.out.glob("checkpoints/step-*/cut.json")]
        newest = max(run.out.glob("checkpoints/step-*"))
        size = sum(path.stat().st_size for path in newest.iterdir())
        reports = [each for each in run.lines() if each["wall_s"] >= began["wall_s"]]
    moved = [next(same)["wall_s"] for _, same in itertools.groupby(reports, lambda r: r["updates"])]
    longest = max(after - before for before, after in itertools.pairwise(moved))
    count = sum(cut["wall_s"] > began["wall_s"] for cut in cuts)
    print(f"hold: {count} checkpoints of {size / 1e6:.1f} MB, with {ended['replay_size']:,} steps")
    print(f"  in replay; updates stood still for {longest:.2f} s at most")
    return count >= 5 and longest < MOST_HOLD_S


def is_flat(run: Training, early: Callable[[dict], bool], late: Callable[[dict], bool]) -> bool:
    """`early` is after a dozen checkpoints or more, by which the allocator has settled."""
    run.wait_for(lambda report: report["steps_sampled"] >= 20_000)
    filled = run.memory()
    first, before = run.wait_for(early), run.memory()
    last, after = run.wait_for(late), run.memory()
    gained = {key: last[key] - first[key] for key in ("steps_sampled", "updates", "wall_s")}
    print("  over", ", ".join(f"{amount:,.0f} {key}" for key, amount in gained.items()))
    for name in before:
        sizes = (f"{memory[name] / 1e6:.1f}" for memory in (filled, before, after))
        print("  {}: {} MB once replay was full; then from {} to {}".format(name, *sizes))
    log = sum(path.stat().st_size for path in (run.out / "fragments").iterdir())
    print(f"  fragment log: {log / 1e6:.1f} MB")
    return all(after[name] < before[name] * (1 + MOST_GROWTH) for name in before)


def fillings() -> bool:
    """Memory after 20 fillings of replay, and after 80 more."""
    print("fillings:")
    settings = "replay_capacity=2e4", "training_intensity=0.5", "checkpoint_interval_s=1"
    with training(*CHEAP, *settings, "min_time_s_per_iteration=0.2") as run:
        return is_flat(
            run, lambda r: r["steps_sampled"] >= 400_000, lambda r: r["steps_sampled"] >= 2_000_000
        )


def slow_learner() -> bool:
    """Memory over five minutes of one update a second, with nothing to hold sampling back."""
    print("slow_learner:")
    settings = "replay_capacity=2e4", "training_intensity=free", "checkpoint_interval_s=5"
    with tempfile.TemporaryDirectory() as site:
        Path(site, "slow.py").write_text(SLOW_LEARNER)
        with training(*CHEAP, *settings, "algorithm=slow:Slow", PYTHONPATH=site) as run:
            flat = is_flat(run, lambda r: r["wall_s"] >= 75, lambda r: r["wall_s"] >= 377)
            return flat and (last := run.lines()[-1])["updates"] <= last["wall_s"]


def pendulum() -> bool:
    """SAC is killed halfway, and resumed on other numbers of shards and workers."""
    settings = ["seed=0", "total_steps=12000", "checkpoint_interval_s=5", "num_replay_shards=2"]
    with training("sac-pendulum", *settings, "evaluation_interval_steps=500") as run:
        run.wait_for(lambda report: report["steps_sampled"] >= 6300)
        run.process.kill()
        run.process.wait()
        cut = json.loads(max(run.out.glob("checkpoints/step-*/cut.json")).read_text())
        changes = "num_replay_shards=3", "num_workers=2"
        status = Training(run.out, "resume", str(run.out), *changes).process.wait()
        reports, played = run.lines(), run.lines("evaluations.jsonl")
    step = int(cut["learner_status"]["steps_sampled"])
    before = [round(each["return_mean"]) for each in played if each["step"] <= step]
    after = [round(each["return_mean"]) for each in played if each["step"] > step]
    whole = all(report["replay_size"] == report["steps_sampled"] for report in reports)
    print(f"pendulum: resumed at step {step:,}; replay held every step throughout: {whole}")
    print(f"  greedy returns before: {before}\n  and after: {after}")
    # Ten episodes of a policy that no longer improves vary by about this much between evaluations.
    return status == 0 and whole and min(after) > statistics.mean(before[-3:]) - 30


CASES = {case.__name__: case for case in (hold, fillings, slow_learner, pendulum)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    missed = [name for name in parser.parse_args().cases if not CASES[name]()]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
