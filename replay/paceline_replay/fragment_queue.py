"""What an on-policy shard holds: whole fragments, each until the learner takes it."""

from collections.abc import Callable, Sequence

import numpy as np

from paceline_core.columns import Array
from paceline_core.fragment import Fragment
from paceline_core.wire import encode_fragment
from paceline_protos.v1.replay_pb2 import TakeResponse

_MOST_BYTES_PER_CALL = 64 << 20


class FragmentQueue:
    """The ledger bounds its length, and chooses the order. Not thread-safe."""

    def __init__(self, note_ages: Callable[[Array], None] = lambda _: None) -> None:
        """The age of a step that is taken is how many were stored after it."""
        self._note_ages = note_ages
        self._steps_added = 0
        self._last_steps: dict[int, int] = {}  # by serial, that count once it was added
        self._waiting: dict[int, Fragment] = {}  # by serial

    def rows_in(self, fragment: Fragment) -> int:
        return fragment.experience.num_steps

    def add(self, fragment: Fragment, _number: int) -> None:
        self._waiting[fragment.serial] = fragment
        self._steps_added += self.rows_in(fragment)
        self._last_steps[fragment.serial] = self._steps_added

    def holds(self, serials: Sequence[int]) -> bool:
        return all(serial in self._waiting for serial in serials)

    def take(self, serials: Sequence[int]) -> TakeResponse:
        """The first of these fragments, and as many more as keep the message small."""
        response, size = TakeResponse(), 0
        for serial in serials:
            size += self._waiting[serial].experience.nbytes
            if response.fragments and size > _MOST_BYTES_PER_CALL:
                break
            response.fragments.append(encode_fragment(fragment := self._waiting.pop(serial)))
            later = self._steps_added - self._last_steps.pop(serial)
            self._note_ages(later + np.arange(self.rows_in(fragment)))
        return response
