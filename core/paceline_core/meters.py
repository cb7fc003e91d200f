"""What a role measures of its own work. The driver adds up the readings of all roles."""

import bisect
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

import numpy as np

from paceline_core.columns import Array


class Meter(Enum):
    RPC_S = auto()  # by method
    UPDATE_S = auto()
    SAMPLE_AGE = auto()  # by shard
    STORED_STEPS = auto()  # by shard


_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
BOUNDS: dict[Meter, tuple[float, ...]] = {
    Meter.RPC_S: _SECONDS,
    Meter.UPDATE_S: _SECONDS,
    Meter.SAMPLE_AGE: tuple(digit * 10**power for power in range(1, 8) for digit in (1, 3)),
    Meter.STORED_STEPS: (),
}

# By meter and label: how many values fell up to each bound and past the last, and then their sum.
Readings = dict[tuple[Meter, str], Array]


class Meters:
    """Thread-safe. Each value is in one reading, so totals outlast the role and never fall."""

    def __init__(self) -> None:
        self._readings: Readings = {}
        self._lock = threading.Lock()

    def observe(self, meter: Meter, label: str, value: float) -> None:
        with self._lock:
            reading = self._reading(meter, label)
            reading[bisect.bisect_left(BOUNDS[meter], value)] += 1
            reading[-1] += value

    def observe_all(self, meter: Meter, label: str, values: Array) -> None:
        bounds = BOUNDS[meter]
        counts = np.bincount(np.searchsorted(bounds, values), minlength=len(bounds) + 1)
        with self._lock:
            reading = self._reading(meter, label)
            reading[:-1] += counts
            reading[-1] += values.sum()

    @contextmanager
    def timing(self, meter: Meter, label: str = "") -> Iterator[None]:
        """Work that fails is not observed."""
        began = time.perf_counter()
        yield
        self.observe(meter, label, time.perf_counter() - began)

    def drain(self) -> Readings:
        with self._lock:
            readings, self._readings = self._readings, {}
        return readings

    def _reading(self, meter: Meter, label: str) -> Array:
        if (key := (meter, label)) not in self._readings:
            self._readings[key] = blank_reading(meter)
        return self._readings[key]


def blank_reading(meter: Meter) -> Array:
    return np.zeros(len(BOUNDS[meter]) + 2)
