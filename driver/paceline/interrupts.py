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
    main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if main else []
    if main and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has its way
        numbers.append(signal.SIGHUP)
    interrupts = Interrupts()
    before = {number: signal.signal(number, interrupts._note) for number in numbers}
    try:
        yield interrupts
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
