"""One shard's store, with the way in which rows are drawn from it."""

import numpy as np

from paceline_core.fragment import VALUE, Fragment
from paceline_core.wire import decode_table, encode_columns
from paceline_protos.v1.replay_pb2 import SampleRequest, SampleResponse
from paceline_replay.client.protocol import ERROR, ERROR_LAYOUT, PRIORITY, ROW_ID
from paceline_replay.priorities import Priorities
from paceline_replay.store import Store


class Buffer:
    """Uniform, unless it has `priorities`. Not thread-safe."""

    def __init__(self, store: Store, priorities: Priorities | None, seed: int) -> None:
        self.store = store
        self._priorities = priorities
        self._rng = np.random.default_rng(seed)

    def rows_in(self, fragment: Fragment) -> int:
        _, counts = self.store.horizon.starts(fragment.experience.slices)
        return int(counts.sum())

    def add(self, fragment: Fragment) -> None:
        experience = fragment.experience
        windows = self.store.horizon.windows(experience.slices)
        self.store.add(experience, windows)
        if self._priorities is not None:
            estimated = VALUE in experience.observations
            errors = self.store.horizon.errors(experience, windows) if estimated else None
            self._priorities.add(len(windows.length), errors)

    def sample(self, request: SampleRequest) -> SampleResponse:
        store, priorities = self.store, self._priorities
        if priorities is None:
            return SampleResponse(columns=encode_columns(store.draw(request.rows, self._rng)))
        priorities.hear_of(request.highest_priority)
        if request.errors:
            errors = decode_table(request.errors, ERROR_LAYOUT)
            priorities.update(errors[ROW_ID], errors[ERROR])
        ids, masses = priorities.draw(request.rows, self._rng)
        drawn = store.transitions(ids % store.capacity) | {ROW_ID: ids, PRIORITY: masses}
        return SampleResponse(columns=encode_columns(drawn), priorities=priorities.summary())
