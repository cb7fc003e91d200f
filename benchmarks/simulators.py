"""Trains the JavaScript cart-pole while its simulators are killed and started, and times a step.

Exits with status 1 if a seed misses a mean return of 450, or its updates are miscounted.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/simulator"
TARGET = 450
SIMULATORS = 4
STEPS_PER_KILL = 2000
TIMED_STEPS = 10_000
# The example, which also prints each round trip in milliseconds when it ends.
TIMED = """
const times = [];
require(process.argv[1]).main(process.argv[2], (ms) => times.push(ms))
  .then(() => console.log(JSON.stringify(times)));
"""


@contextlib.contextmanager
def training(*settings: str) -> Iterator[tuple[subprocess.Popen, Path, list[subprocess.Popen]]]:
    """The driver, its directory, and a list for the simulators, which are ended with it."""
    with tempfile.TemporaryDirectory() as scratch:
        run, simulators = Path(scratch, "run"), []
        command = [sys.executable, "-m", "paceline", "train", EXAMPLE / "cartpole.yaml", *settings]
        with subprocess.Popen([*command, "--out", run], stdout=subprocess.DEVNULL) as driver:
            try:
                yield driver, run, simulators
            finally:
                for process in (driver, *simulators):
                    process.terminate()
                    process.wait()


def steps_so_far(run: Path) -> int:
    path = run / "progress.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return json.loads(lines[-1])["steps_sampled"] if lines else 0


def learn(seed: int) -> bool:
    rng, kills = random.Random(seed), 0
    with training(f"seed={seed}", "min_time_s_per_iteration=0.25") as (driver, run, simulators):
        command = ["node", EXAMPLE / "cartpole.js", run]
        simulators += [subprocess.Popen(command) for _ in range(SIMULATORS)]
        while driver.poll() is None:
            time.sleep(0.25)
            if steps_so_far(run) >= (kills + 1) * STEPS_PER_KILL:
                (victim := simulators.pop(rng.randrange(SIMULATORS))).kill()
                victim.wait()
                simulators.append(subprocess.Popen(command))
                kills += 1
        summary = json.loads((run / "summary.json").read_text())
        steps, mean = summary["steps_sampled"], summary["episode_return_mean"] or 0
        # stop_return ends a run within a round. Going on to a total lets the count be checked.
        for simulator in simulators:
            simulator.kill()
            simulator.wait()
        simulators[:] = [subprocess.Popen(command)]
        resume = ["resume", run, "stop_return=null", f"total_steps={steps + 1000}"]
        subprocess.run([sys.executable, "-m", "paceline", *resume], capture_output=True, check=True)
        last = json.loads((run / "summary.json").read_text())
        earned = int(last["steps_sampled"] * last["target_intensity"]) // 250
    print(
        f"seed {seed}: mean return {mean:.1f} after {steps:,} steps, {summary['wall_s']:.0f} s and "
        f"{kills} kills; {last['updates']:,} updates of the {earned:,} that "
        f"{last['steps_sampled']:,} steps earn; policy lag {last['policy_lag_max']}",
        flush=True,
    )
    return mean >= TARGET and last["updates"] == earned and not last["policy_lag_max"]


def time_round_trips(count: int) -> None:
    """From a step's sending to the next action's arrival, in the simulator. Waits are included."""
    settings = "seed=0", "stop_return=null", f"total_steps={TIMED_STEPS}", "compile=false"
    with training(*settings) as (driver, run, simulators):
        command = ["node", "-e", TIMED, EXAMPLE.absolute() / "cartpole.js", run]
        simulators += [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
        times = [ms for each in simulators for ms in json.loads(each.communicate()[0])]
        driver.wait()
        rate = TIMED_STEPS / json.loads((run / "summary.json").read_text())["wall_s"]
    median, worst = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print(
        f"{count} connected: a round trip takes {median:.2f} ms at the median and {worst:.2f} ms "
        f"at the 99th percentile; {rate:,.0f} steps a second, with training",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--timed", type=int, nargs="*", default=[1, SIMULATORS], metavar="COUNT")
    arguments = parser.parse_args()
    passed = [learn(seed) for seed in arguments.seeds]
    for count in arguments.timed:
        time_round_trips(count)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
