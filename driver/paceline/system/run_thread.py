"""The thread that drives a run, and how it is brought to an end before its process ends."""

import concurrent.futures.thread  # noqa: F401  (so that its exit handler comes after ours)
import contextlib
import logging
import signal
import threading
from collections.abc import Callable
from types import FrameType

from paceline.system.forks import keep_directory
from paceline.system.interrupts import Interrupts, follow_interrupts

POLL_S = 0.1  # a signal that another thread receives would not end a longer wait

_TERMINATIONS = signal.SIGTERM, signal.SIGHUP

logger = logging.getLogger("paceline")


class RunThread(threading.Thread):
    """Does work that looks at `interrupts`, and ends soon after one has come."""

    def __init__(self, work: Callable[[], None], interrupts: Interrupts) -> None:
        super().__init__(name="driver", daemon=False)
        self.interrupts = interrupts
        self.ended = threading.Event()  # a `join` that Ctrl-C cuts short takes it for ended
        self._work = work

    def run(self) -> None:
        follow_interrupts(self.interrupts)
        keep_directory()
        try:
            self._work()
        finally:
            self.ended.set()

    def wait(self) -> None:
        while not self.ended.wait(POLL_S):
            pass
        self.join()
        if threading.current_thread() is threading.main_thread() and not _at_work():
            _replace_handler(_exit, signal.SIG_DFL)

    def interrupt(self) -> None:
        """Ends the work as Ctrl-C does, and waits. A signal meanwhile hurries it, and passes on."""
        if not self.interrupts.first:
            self.interrupts.note(signal.SIGINT)
        try:
            self.wait()
        except (KeyboardInterrupt, SystemExit):
            self.interrupts.note(signal.SIGINT)
            self.interrupt()
            raise


def exit_on_termination() -> None:
    """While a run is live, SIGTERM and SIGHUP raise `SystemExit` if they would have killed."""
    if threading.current_thread() is threading.main_thread():
        _replace_handler(signal.SIG_DFL, _exit)


def _replace_handler(old: object, new: Callable[[int, FrameType | None], None] | int) -> None:
    for number in _TERMINATIONS:
        if signal.getsignal(number) == old:
            signal.signal(number, new)


def _exit(number: int, _frame: FrameType | None) -> None:
    if not (threads := _at_work()):  # as in a process that the user's script has forked
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    for thread in threads:
        thread.interrupts.note(number)
    raise SystemExit(128 + number)


def _at_work() -> list[RunThread]:
    return [each for each in threading.enumerate() if isinstance(each, RunThread)]


def _interrupt_all() -> None:
    threads = [each for each in _at_work() if not each.ended.is_set()]
    for thread in threads:
        if not thread.interrupts.first:
            logger.warning("The script has ended, so its run is interrupted; `wait()` prevents it.")
            thread.interrupts.note(signal.SIGINT)
    for thread in threads:
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            thread.interrupt()


# `atexit` would be too late: by then Python has waited for this thread, and its pools take no work.
threading._register_atexit(_interrupt_all)  # type: ignore[attr-defined]
