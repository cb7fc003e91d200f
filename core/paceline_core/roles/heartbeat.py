"""What a role shows the driver: that it makes progress, and what it has measured."""

import bisect
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, TypeVar

import numpy as np

from paceline_core.spaces.columns import Array

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

T = TypeVar("T")


class Meter(Enum):
    """What roles measure for `/metrics`. The driver adds up the readings of all roles."""

    RPC_S = auto()  # by method
    UPDATE_S = auto()
    ALL_REDUCE_S = auto()
    SAMPLE_AGE = auto()  # by shard
    STORED_STEPS = auto()  # by shard
    SIMULATORS = auto()  # by event: connected, dropped, refused, left
    STALE_STEPS = auto()  # of simulators, which were left out on-policy


BOUNDS: dict[Meter, tuple[float, ...]] = {
    Meter.RPC_S: _SECONDS,
    Meter.UPDATE_S: _SECONDS,
    Meter.ALL_REDUCE_S: _SECONDS,
    Meter.SAMPLE_AGE: tuple(digit * 10**power for power in range(1, 8) for digit in (1, 3)),
    Meter.STORED_STEPS: (),
    Meter.SIMULATORS: (),
    Meter.STALE_STEPS: (),
}

# A histogram for each meter and label: the count in each bucket of `BOUNDS`, and then the sum.
Readings = dict[tuple[Meter, str], Array]


class Heartbeat:
    """A role notes its progress here, and a watching thread reads it to find hangs."""

    def __init__(self, on_first_delivery: Callable[[], None] = lambda: None) -> None:
        self.meters = Meters()
        self.in_env = False  # stays set if the env raises
        self.env_index = 0  # set in place of a call to `enter_env`, by a loop over envs
        self.updating_thread = 0  # the id of the thread that is in an update, or 0
        self.has_updated = False
        self.longest_update_beats = 0  # the most beats that an earlier update has lasted
        self._updates = self._updates_seen = self._beats = 0
        self._env_calls = 0
        self._seen = 0, 0
        self._delivered = False
        self._on_first_delivery = on_first_delivery

    def enter_env(self) -> None:
        """Call this before each call to an env, so that each gets its own time-out."""
        self._env_calls += 1
        self.in_env = True

    def leave_env(self) -> None:
        self.in_env = False

    def watched(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls what may be the user's own code, which may hang as an env may."""
        self.enter_env()
        result = function(*arguments)
        self.leave_env()
        return result

    def enter_update(self) -> None:
        """Call this before any work of the learner's that waits for no other role."""
        self._updates += 1
        self.updating_thread = threading.get_ident()

    def leave_update(self) -> None:
        self.updating_thread = 0

    def delivered(self) -> None:
        """The role has finished a piece of work, which ends a series of failures."""
        if not self._delivered:
            self._delivered = True
            self._on_first_delivery()

    def has_moved(self) -> bool:
        """False while the role is in the same call to an env as when this was last asked."""
        return self.has_called_env() or not self.in_env

    def has_called_env(self) -> bool:
        """Whether an env was called since this, or `has_moved`, was last asked."""
        seen, self._seen = self._seen, (self._env_calls, self.env_index)
        return seen != self._seen

    def beats_in_update(self) -> int:
        """Call this once a beat. Gives how many beats the update under way has lasted."""
        seen, self._updates_seen = self._updates_seen, self._updates
        if self.updating_thread and seen == self._updates_seen:
            self._beats += 1
        else:
            self.longest_update_beats, self._beats = max(self.longest_update_beats, self._beats), 0
        return self._beats


class Meters:
    """One role's histograms. Thread-safe.

    `drain` gives each value once, so the driver's totals outlast the role and never fall.
    """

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
