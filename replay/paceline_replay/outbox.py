"""Counted fragments on their way from a shard to the driver."""

import threading
from collections import deque

from paceline_protos.v1 import fragment_pb2
from paceline_protos.v1.replay_pb2 import CountedFragment

_MOST_BYTES = 32 << 20
_MOST_FRAGMENTS = 16  # few, so that slow callbacks have little to catch up on when the run ends


class Outbox:
    """While it is full the shard takes no fragment, so a slow driver only slows the run."""

    def __init__(self, whole: bool) -> None:
        """Unless `whole`, only slice tables are passed on, which tell of the episodes."""
        self._whole = whole
        self._waiting: deque[tuple[int, bytes]] = deque()
        self._bytes = 0
        self._changed = threading.Condition()

    def wait_for_room(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: self._bytes < _MOST_BYTES and len(self._waiting) < _MOST_FRAGMENTS,
                timeout_s,
            )

    def put(self, number: int, fragment: fragment_pb2.Fragment) -> None:
        if not self._whole:
            fragment = fragment_pb2.Fragment(worker=fragment.worker, slices=fragment.slices)
        data = fragment.SerializeToString()
        with self._changed:
            self._waiting.append((number, data))
            self._bytes += len(data)
            self._changed.notify_all()

    def take(self, timeout_s: float) -> list[CountedFragment]:
        """Waits that long for a fragment. Gives all there are, unless that makes a huge message."""
        taken: list[CountedFragment] = []
        size = 0
        with self._changed:
            self._changed.wait_for(lambda: self._waiting, timeout_s)
            while self._waiting and (
                not taken or size + len(self._waiting[0][1]) <= 2 * _MOST_BYTES
            ):
                number, data = self._waiting.popleft()
                taken.append(CountedFragment(number=number, fragment=data))
                size += len(data)
            self._bytes -= size
            self._changed.notify_all()
        return taken
