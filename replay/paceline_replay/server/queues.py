"""Whole fragments that wait in a shard: for an on-policy learner, or for the driver."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paceline_core.data.fragment import Fragment
from paceline_core.data.wire import parts_of
from paceline_core.spaces.columns import Array
from paceline_protos.v1 import fragment_pb2
from paceline_protos.v1.replay_pb2 import CountedFragment, TakeResponse

_MOST_BYTES_PER_CALL = 64 << 20
_OUTBOX_BYTES = 32 << 20
_OUTBOX_FRAGMENTS = 16  # few, so that slow callbacks have little to catch up on at the end


class _Waiting(NamedTuple):
    message: fragment_pb2.Fragment
    size: int  # in bytes, once it is decoded
    steps: int
    last_step: int  # the steps that had been added once it was


class FragmentQueue:
    """An on-policy shard's fragments, until the learner takes them. Not thread-safe.

    The ledger bounds its length, and chooses the order.
    """

    def __init__(self, note_ages: Callable[[Array], None] = lambda _: None) -> None:
        """`note_ages` is told, for each taken step, how many steps were stored after it."""
        self._note_ages = note_ages
        self._steps_added = 0
        self._waiting: dict[int, _Waiting] = {}  # by serial
        self.taken: Mapping[int, int] = {}  # by worker, the last serial that reached the learner

    def rows_in(self, fragment: Fragment) -> int:
        return fragment.experience.num_steps

    def add(self, fragment: Fragment, message: fragment_pb2.Fragment) -> None:
        """Keeps the message that the fragment came in, so that it is not encoded again."""
        if fragment.agents:  # a part would keep its whole fragment in memory
            message = copy.deepcopy(message)
        self._steps_added += (steps := self.rows_in(fragment))
        size = fragment.experience.nbytes
        self._waiting[fragment.serial] = _Waiting(message, size, steps, self._steps_added)

    def note_taken(self, taken: Mapping[int, int]) -> None:
        """Drops what a worker has offered again, though the learner had it from a lost shard."""
        self.taken = taken
        self._waiting = {
            serial: each
            for serial, each in self._waiting.items()
            if serial > taken.get(each.message.worker, 0)
        }

    def holds(self, serials: Sequence[int]) -> bool:
        return all(serial in self._waiting for serial in serials)

    def take(self, serials: Sequence[int]) -> TakeResponse:
        """The first of these fragments, and as many more as keep the message small."""
        response, size = TakeResponse(), 0
        for serial in serials:
            size += self._waiting[serial].size
            if response.fragments and size > _MOST_BYTES_PER_CALL:
                break
            taken = self._waiting.pop(serial)
            response.fragments.append(taken.message)
            self._note_ages(self._steps_added - taken.last_step + np.arange(taken.steps))
        return response


class Outbox:
    """Counted fragments on their way to the driver.

    While it is full the shard accepts no fragment, so a slow driver only slows the run.
    """

    def __init__(self, whole: bool) -> None:
        """Unless `whole`, it passes on only the slice tables, which describe the episodes."""
        self.logged = 0  # the driver has passed on all fragments up to this number
        self._whole = whole
        self._waiting: deque[tuple[int, bytes]] = deque()
        self._bytes = 0
        self._changed = threading.Condition()

    def wait_for_room(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: self._bytes < _OUTBOX_BYTES and len(self._waiting) < _OUTBOX_FRAGMENTS,
                timeout_s,
            )

    def put(self, number: int, fragment: fragment_pb2.Fragment) -> None:
        if not self._whole:
            fragment = fragment_pb2.Fragment(parts=map(_slices_alone, parts_of(fragment)))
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
            while self._waiting:
                if taken and size + len(self._waiting[0][1]) > _MOST_BYTES_PER_CALL:
                    break
                number, data = self._waiting.popleft()
                taken.append(CountedFragment(number=number, fragment=data))
                size += len(data)
            self._bytes -= size
            self._changed.notify_all()
        return taken


def _slices_alone(part: fragment_pb2.Fragment) -> fragment_pb2.Fragment:
    return fragment_pb2.Fragment(
        worker=part.worker, policy=part.policy, agents=part.agents, slices=part.slices
    )
