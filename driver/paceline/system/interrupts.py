"""Turns the signals to stop into a flag, so that a run ends at a moment of its own choosing."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

_ECHO_S = 1.0


@dataclass
class Interrupts:
    """The signals to stop that have come so far."""

    first: int | None = None  # the number of the first signal
    repeated: bool = False  # whoever sent it will not wait for a checkpoint
    _first_at: float = 0.0

    def note(self, number: int, _frame: FrameType | None = None) -> None:
        # `timeout` and some schedulers send one signal twice at once.
        if self.first is None:
            self.first, self._first_at = number, time.monotonic()
        self.repeated |= time.monotonic() > self._first_at + _ECHO_S


_caught: ContextVar[Interrupts] = ContextVar("interrupts")


def current_interrupts() -> Interrupts:
    """The flags of the enclosing `caught_interrupts`; outside one, flags that are never set."""
    return _caught.get(Interrupts())


def follow_interrupts(interrupts: Interrupts) -> None:
    """Makes these the current flags for the rest of this thread."""
    _caught.set(interrupts)


@contextmanager
def caught_interrupts(interrupts: Interrupts | None = None) -> Iterator[Interrupts]:
    """Off the main thread, where Python delivers no signals, the flag is never set."""
    main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if main else []
    if main and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    interrupts = interrupts or Interrupts()
    before = {number: signal.signal(number, interrupts.note) for number in numbers}
    token = _caught.set(interrupts)
    try:
        yield interrupts
    finally:
        _caught.reset(token)
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
