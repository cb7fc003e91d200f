"""Turns the signals to stop into a flag, so that a run ends at a moment of its own choosing."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


@dataclass
class Interrupts:
    first: int | None = None  # the number of the first signal

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self.first = self.first or number


@contextmanager
def caught_interrupts() -> Iterator[Interrupts]:
    """Off the main thread, where Python delivers no signals, the flag is never set."""
    interrupts = Interrupts()
    with restored_handlers() as numbers:
        for number in numbers:
            signal.signal(number, interrupts._note)
        yield interrupts


@contextmanager
def restored_handlers() -> Iterator[list[signal.Signals]]:
    """Puts the present handlers back afterwards. Yields the signals that this thread may handle."""
    main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if main else []
    if main and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has its way
        numbers.append(signal.SIGHUP)
    before = [signal.getsignal(number) or signal.SIG_DFL for number in numbers]
    try:
        yield numbers
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
