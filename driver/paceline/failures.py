"""Counts the failures that a run recovers from, tells of them, and knows when to give up."""

import logging
import re
from collections import Counter, deque
from collections.abc import Callable

from paceline.launchers.protocol import Failed
from paceline_core.errors import RunError

SERVERS = "the learner and shards"  # which restart together, and so have one series of failures
HANGS = "hung updates"  # workers sample on meanwhile, so only a checkpoint ends this series

logger = logging.getLogger("paceline")


class Failures:
    def __init__(self, most_in_a_row: int, on_recovery: Callable[[], None]) -> None:
        self.restarts = 0
        self.generation = 0
        self._on_recovery = on_recovery
        self._most_in_a_row = most_in_a_row
        self._in_a_row: Counter[str] = Counter()
        self._furthest = 0
        self._shown: deque[str] = deque(maxlen=100)

    def count(self, series: str, failure: Failed, remedy: str) -> None:
        """Raises `RunError` if that is one too many."""
        self._in_a_row[series] += 1
        if (count := self._in_a_row[series]) >= self._most_in_a_row:
            why = f"\nThat is {count} failures in a row; see max_failures." if count > 1 else ""
            raise RunError(f"{failure.name} failed: {failure.cause}{why}")
        self.restarts += 1
        self._on_recovery()
        cause, kind = failure.cause, re.sub(r"0x\w+|\d+", "", failure.cause)
        if kind in self._shown:
            cause = cause.strip().rpartition("\n")[2]  # without its traceback
        else:
            self._shown.append(kind)
        logger.warning("%s failed, so %s: %s", failure.name, remedy, cause)

    def end_series(self, series: str) -> None:
        del self._in_a_row[series]
        if series == SERVERS:
            del self._in_a_row[HANGS]

    def note_position(self, steps_and_updates: int) -> None:
        """Only new ground is progress, or a run could fail at the same point for ever."""
        if steps_and_updates > self._furthest:
            self._furthest = steps_and_updates
            del self._in_a_row[SERVERS]

    def next_generation(self) -> int:
        """It gives a worker seeds and episode ids that no other has had."""
        self.generation += 1
        return self.generation
