"""The memory and CPU time that loading a large dataset takes, in the driver and in the shard.

Each size is trained on for one update, checkpoint included, and then resumed for another. What a
dataset of 1,000 steps takes is subtracted. It reads /proc, and so needs Linux.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

EPISODE = 200
SETTINGS = ["algorithm=bc", "total_updates=1", "compile=false", "device=cpu", "num_threads=1"]


def write_dataset(path: Path, steps: int) -> int:
    """Steps of Pendulum's size, in D4RL's form. Returns the bytes of the arrays."""
    rng = np.random.default_rng(0)
    seen = rng.random((steps // EPISODE, EPISODE + 1, 3), np.float32)
    arrays = {
        "observations": seen[:, :-1].reshape(-1, 3),
        "next_observations": seen[:, 1:].reshape(-1, 3),
        "actions": rng.random((steps, 1), np.float32),
        "rewards": rng.random(steps, np.float32),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.arange(steps) % EPISODE == EPISODE - 1,
    }
    np.savez(path, **arrays)
    return sum(each.nbytes for each in arrays.values())


def usage(pid: int) -> np.ndarray:
    """The peak of its resident bytes, and its CPU seconds."""
    peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return np.array([1024 * int(peak), sum(psutil.Process(pid).cpu_times()[:2])])


def measure(out: Path, *arguments: str) -> dict[str, np.ndarray]:
    command = [sys.executable, "-m", "paceline", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    pids, found = {"driver": process.pid}, {}
    while process.poll() is None:
        with contextlib.suppress(OSError, ValueError, KeyError):  # until the roles have started
            for role in json.loads((out / "run.json").read_text())["roles"]:
                pids[role["role"]] = role["pid"]
        for name, pid in pids.items():
            with contextlib.suppress(OSError, IndexError, psutil.Error):  # once it has ended
                found[name] = usage(pid)
        time.sleep(0.02)
    if process.returncode:
        sys.exit(process.communicate()[1].decode())
    return found


def case(steps: int) -> tuple[int, dict[str, dict[str, np.ndarray]]]:
    with tempfile.TemporaryDirectory() as directory:
        data, out = Path(directory, "steps.npz"), Path(directory, "run")
        size = write_dataset(data, steps)
        load = measure(out, "train", *SETTINGS, f"dataset={data}", "--out", str(out))
        return size, {"load": load, "resume": measure(out, "resume", str(out), "total_updates=2")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=int, default=[1, 10], help="of steps")
    millions, (_, base) = parser.parse_args().millions, case(1000)
    for count in millions:
        size, phases = case(count * 1_000_000)
        print(f"{count} million steps, {size / 1e6:.0f} MB:")
        for phase, roles in phases.items():
            for name, used in roles.items():
                memory, seconds = used - base[phase][name]
                print(f"  {phase}, {name}: {memory / size:.2f} x the data, {seconds:.1f} CPU s")


if __name__ == "__main__":
    main()
