"""What an on-policy shard holds: whole fragments, each until the learner takes it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from paceline_core.columns import Array
from paceline_core.fragment import Fragment
from paceline_protos.v1 import fragment_pb2
from paceline_protos.v1.replay_pb2 import TakeResponse

_MOST_BYTES_PER_CALL = 64 << 20


class _Waiting(NamedTuple):
    message: fragment_pb2.Fragment
    size: int  # in bytes, once it is decoded
    steps: int
    last_step: int  # the steps that had been added once it was


class FragmentQueue:
    """The ledger bounds its length, and chooses the order. Not thread-safe."""

    def __init__(self, note_ages: Callable[[Array], None] = lambda _: None) -> None:
        """The age of a step that is taken is how many were stored after it."""
        self._note_ages = note_ages
        self._steps_added = 0
        self._waiting: dict[int, _Waiting] = {}  # by serial

    def rows_in(self, fragment: Fragment) -> int:
        return fragment.experience.num_steps

    def add(self, fragment: Fragment, message: fragment_pb2.Fragment) -> None:
        """It is kept as the message that it came in, and leaves as that."""
        self._steps_added += (steps := self.rows_in(fragment))
        size = fragment.experience.nbytes
        self._waiting[fragment.serial] = _Waiting(message, size, steps, self._steps_added)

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
