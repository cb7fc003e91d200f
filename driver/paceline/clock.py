"""Seconds for which this process has been running, and not suspended."""

import threading
import time

_TICK_S = 0.1
_LONGEST_TICK_S = 1.0


class Clock:
    """A thread of its own looks at the time, so a gap shows that no thread could run.

    That holds for SIGSTOP and for a frozen container alike, which sends no signal.
    """

    def __init__(self, seconds: float) -> None:
        self.pauses = 0
        self._seconds = seconds
        self._seen = time.monotonic(), time.process_time()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._tick, name="clock", daemon=True)
        self._thread.start()

    def read(self) -> float:
        with self._lock:
            before, self._seen = self._seen, (time.monotonic(), time.process_time())
            passed_s, busy_s = self._seen[0] - before[0], self._seen[1] - before[1]
            if passed_s > busy_s + _LONGEST_TICK_S:  # a call that keeps the GIL is no pause
                passed_s, self.pauses = busy_s, self.pauses + 1
            self._seconds += passed_s
            return self._seconds

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _tick(self) -> None:
        while not self._closed.wait(_TICK_S):
            self.read()
