"""How long a worker waits for simulators. Both limits follow the pace of the others."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SLOW = 4  # times the usual answer time
_LEAST_WAIT_S = 0.05  # a busy machine delays a prompt simulator by about this much
_LEAST_HOLD_S, _USUAL_HOLD_S, _MOST_HOLD_S = 0.005, 0.25, 30.0


class AnswerTime:
    """How long simulators usually take for a step. Those that take most steps count most."""

    def __init__(self) -> None:
        self._usual_s = 0.0

    def note(self, own_s: float, took_s: float) -> float:
        """Takes one step's time, and its simulator's recent mean. Returns that mean anew."""
        usual_s = self._usual_s or took_s
        # One that was frozen for a minute must not make a minute look usual.
        self._usual_s = usual_s + (min(took_s, 2 * _SLOW * usual_s) - usual_s) / 16
        return own_s + (took_s - own_s) / 4 if own_s else took_s

    def awaited_until(self, asked_at: float, own_s: float) -> float:
        """A simulator that is known to be slow is not waited for at all."""
        most_s = _SLOW * self._usual_s
        return asked_at if own_s > most_s else asked_at + max(most_s, _LEAST_WAIT_S)


class PermitTime:
    """How long a worker may keep a permit: as long as it needs, unless others overtake it."""

    def __init__(self) -> None:
        self._hold_s = _USUAL_HOLD_S
        self._took_s = 0.0
        self._serial: int | None = None

    @contextmanager
    def holding(self, serial: int, workers: int) -> Iterator[float]:
        """Yields the time at which the fragment is to be sent as it is."""
        # Serials count all workers' permits, so they rise by `workers` if all keep one pace.
        if self._serial is not None and serial - self._serial > workers:
            self._hold_s = max(self._hold_s / 2, _LEAST_HOLD_S)
        else:
            recovered_s = min(2 * self._hold_s, _USUAL_HOLD_S)
            self._hold_s = min(max(2 * self._took_s, recovered_s), _MOST_HOLD_S)
        self._serial, began = serial, time.monotonic()
        yield began + self._hold_s
        self._took_s = time.monotonic() - began
