"""Measures what an update and its collectives cost, and works out what eight GPUs would give.

The figures of docs/learners.md. With `--device cuda` it measures on two GPUs.
"""

import argparse
import functools
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from gymnasium.spaces import Box
from torch.utils.flop_counter import FlopCounterMode

from paceline.launchers.host import keep_freed_memory
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.rpc.transport import LOOPBACK
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_core.torch_internals import Tracer, call_back
from paceline_learner.parallel.group import Group
from paceline_learner.policy_learner import build_replica
from paceline_learner.training.batches import Batch
from paceline_learner.training.devices import choose_device, prepare

OBSERVATION, ACTION = 17, 6
TIMED_ROWS = (128, 256, 512, 1024)
# What is assumed of a GPU that runs the update as a CUDA graph.
GPUS, FLOP_PER_S, KERNEL_S, COLLECTIVE_S = 8, 100e12, 3e-6, 30e-6
LINKS = {"NVLink": 200e9, "PCIe": 20e9}  # bytes a second, each way
BATCHES = (1024, 8192, 65_536, 262_144)


class Census(Tracer):
    """An update's kernels, and the bytes of each of its collectives."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels = 0
        self.collectives: list[int] = []

    def trace(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if op is call_back:
            self.collectives.append(args[0].nbytes)
        else:
            self.kernels += not op.is_view


def updater(sizes: list[int], rows: int, group: Group) -> Callable[[], object]:
    """An eager update of SAC, with `rows` for each learner."""
    own = {"hidden_sizes": sizes, "train_batch_size": rows * group.size, "num_learners": group.size}
    settings = resolve({"algorithm": "sac", "env": "any", "seed": 0, "compile": False} | own)
    spaces = Spaces.of(Box(-1, 1, (OBSERVATION,)), Box(-1, 1, (ACTION,)))
    algorithm: Any = build_replica(settings, spaces, group, print, [])[0]
    draw = functools.partial(torch.rand, rows, device=group.device)
    obs, next_obs = {"obs": draw(OBSERVATION)}, {"obs": draw(OBSERVATION)}
    batch = Batch(obs, draw(ACTION), draw(), draw(), next_obs, draw())
    return lambda: algorithm.update(batch, 0)


def seconds(work: Callable[[], object], device: torch.device, times: int) -> float:
    """The least of that many calls, after a first. Other programs only ever add to it."""
    spans = []
    for _ in range(times + 1):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        spans.append(time.perf_counter() - began)
    return min(spans[1:])


def prepared(name: str, rank: int) -> torch.device:
    keep_freed_memory()
    torch.set_num_threads(1)
    prepare(device := choose_device(name, learners=2, rank=rank))
    return device


def collectives(rank: int, name: str, sizes: list[int], file: str) -> tuple[Census, list[float]]:
    """Those of an update, and the seconds that each takes between two learners."""
    with closing(Group(rank, 2, device := prepared(name, rank), Heartbeat())) as group:
        group.join(dist.FileStore(file, 2), LOOPBACK)
        update = updater(sizes, 8, group)
        with Census() as census:
            update()
        tensors = (torch.zeros(size // 4, device=device) for size in census.collectives)
        return census, [seconds(functools.partial(group.sum_, t), device, 51) for t in tensors]


def predict(flop_per_row: float, census: Census) -> None:
    print(f"\n| Rows | 1 GPU | {' | '.join(f'{GPUS} GPUs, {link}' for link in LINKS)} |")
    print("| --- " * (2 + len(LINKS)) + "|")
    fixed_s, moved = census.kernels * KERNEL_S, 2 * (GPUS - 1) / GPUS * sum(census.collectives)
    for rows in BATCHES:
        rows_s = rows * flop_per_row / FLOP_PER_S
        shared_s = fixed_s + rows_s / GPUS + len(census.collectives) * COLLECTIVE_S
        one_s, several = fixed_s + rows_s, [shared_s + moved / rate for rate in LINKS.values()]
        cells = " | ".join(f"{1e3 * s:.1f} ms ({one_s / s:.1f}x)" for s in several)
        print(f"| {rows:,} | {1e3 * one_s:.1f} ms | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--hidden-sizes", type=int, nargs="+", default=[1024, 1024])
    arguments = parser.parse_args()
    sizes, device = arguments.hidden_sizes, prepared(arguments.device, 0)

    alone = Group(0, 1, device, Heartbeat())
    for rows in TIMED_ROWS:
        taken_s = seconds(updater(sizes, rows, alone), device, 9)
        print(f"An update on {rows:,} rows: {1e3 * taken_s:.1f} ms")
    with FlopCounterMode(display=False) as counter:
        updater(sizes, TIMED_ROWS[0], alone)()
    flop_per_row = counter.get_total_flops() / TIMED_ROWS[0]

    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(2) as pool,
    ):
        each = [(rank, arguments.device, sizes, str(Path(folder, "store"))) for rank in (0, 1)]
        (census, spans), _ = pool.starmap(collectives, each, chunksize=1)
    print(f"It has {census.kernels} kernels, and {flop_per_row / 1e6:.1f} MFLOP for each row")
    for size, taken_s in zip(census.collectives, spans, strict=True):
        print(f"Its all-reduce of {size:,} bytes: {1e3 * taken_s:.2f} ms")
    predict(flop_per_row, census)


if __name__ == "__main__":
    main()
