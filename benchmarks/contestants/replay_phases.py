"""The replay case, the same for every buffer: inserts alone, then samples with new priorities."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from reporting import Reporter

Work = Callable[[], int]  # does a little, and says on how many rows
Settings = dict[str, Any]

_WARM_UP_S = 1.0


def random_rows(settings: Settings) -> dict[str, np.ndarray]:
    """One fragment's worth of transitions."""
    rng, count = np.random.default_rng(0), settings["envs"] * settings["fragment_length"]
    sizes = {"obs": settings["observation_size"], "action": settings["action_size"]}
    sizes |= {"next_obs": sizes["obs"], "reward": 1, "discount": 1}
    return {name: rng.standard_normal((count, size), np.float32) for name, size in sizes.items()}


def run_phases(settings: Settings, insert: Work, sample: Work) -> None:
    phase_s = settings["window_s"] / 2
    held, _ = _repeat(insert, _WARM_UP_S)
    inserted, inserting_s = _repeat(insert, phase_s)
    held += inserted
    while held < settings["capacity"]:  # so that all draw from a full buffer
        held += insert()
    _repeat(sample, _WARM_UP_S)
    sampled, sampling_s = _repeat(sample, phase_s)
    Reporter().report(inserts_per_s=inserted / inserting_s, samples_per_s=sampled / sampling_s)


def _repeat(work: Work, seconds: float) -> tuple[int, float]:
    rows, start = 0, time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        rows += work()
    return rows, elapsed
