"""One shard's store, with the way in which rows are drawn from it."""

from collections.abc import Callable

import numpy as np

from paceline_core.columns import Array, Columns, take
from paceline_core.fragment import VALUE, Fragment, Schema
from paceline_core.state import unpack
from paceline_core.wire import decode_fragment, decode_table, encode_columns
from paceline_protos.v1.fragment_pb2 import Fragment as FragmentMessage
from paceline_protos.v1.replay_pb2 import RefillRequest, SampleRequest, SampleResponse
from paceline_replay.client.inventory import ORIGINS_PER_FRAGMENT, Inventory
from paceline_replay.client.protocol import ERROR, ERROR_LAYOUT, PRIORITY, ROW_ID
from paceline_replay.priorities import Priorities
from paceline_replay.store import Store
from paceline_replay.windows import Windows


class Buffer:
    """Uniform, unless it has `priorities`. Not thread-safe."""

    def __init__(
        self,
        store: Store,
        priorities: Priorities | None,
        seed: int,
        note_ages: Callable[[Array], None] = lambda _: None,
    ) -> None:
        """The age of a row that is drawn is how many were stored after it."""
        self._note_ages = note_ages
        self.store = store
        self._priorities = priorities
        self._rng = np.random.default_rng(seed)

    def rows_in(self, fragment: Fragment) -> int:
        _, counts = self.store.horizon.starts(fragment.experience.slices)
        return int(counts.sum())

    def add(self, fragment: Fragment, number: int) -> None:
        experience = fragment.experience
        windows = self.store.horizon.windows(experience.slices)
        self.store.add(experience, windows, number * ORIGINS_PER_FRAGMENT)
        if self._priorities is not None:
            estimated = VALUE in experience.observations
            errors = self.store.horizon.errors(experience, windows) if estimated else None
            self._priorities.add(len(windows.length), errors)

    def sample(self, request: SampleRequest) -> SampleResponse:
        store, priorities = self.store, self._priorities
        if priorities is None:
            places = self._rng.integers(len(store), size=request.rows)
            return SampleResponse(columns=encode_columns(self._drawn(places)))
        priorities.hear_of(request.highest_priority)
        if request.errors:
            errors = decode_table(request.errors, ERROR_LAYOUT)
            priorities.update(errors[ROW_ID], errors[ERROR])
        ids, masses = priorities.draw(request.rows, self._rng)
        drawn = self._drawn(ids % store.capacity) | {ROW_ID: ids, PRIORITY: masses}
        return SampleResponse(columns=encode_columns(drawn), priorities=priorities.summary())

    def inventory(self) -> Inventory:
        places, priorities = self.store.places, self._priorities
        origins, extras = self.store.origins(places), {"random": self._rng.bit_generator.state}
        if priorities is None:
            return Inventory(origins, None, extras)
        counts = {"highest": priorities.highest, "refused": priorities.refused}
        return Inventory(origins, priorities.masses_at(places), extras | counts)

    def refill(self, request: RefillRequest, schema: Schema) -> None:
        """`schema` is that of the fragments."""
        for piece in request.pieces:
            experience = decode_fragment(
                FragmentMessage.FromString(piece.fragment), schema
            ).experience
            windows = vars(self.store.horizon.windows(experience.slices))
            own = Windows(**take(windows, slice(piece.first_row, piece.first_row + piece.rows)))
            self.store.add(experience, own, piece.number * ORIGINS_PER_FRAGMENT + piece.first_row)
        extras = unpack(request.extras) if request.extras else {}
        self._rng.bit_generator.state = extras.get("random", self._rng.bit_generator.state)
        if (priorities := self._priorities) is not None:
            priorities.add_saved(np.frombuffer(request.priorities, "<f8"))
            priorities.hear_of(extras.get("highest", 0))
            priorities.refused += extras.get("refused", 0)

    def _drawn(self, places: Array) -> Columns:
        self._note_ages((self.store.rows_added - 1 - places) % self.store.capacity)
        return self.store.transitions(places)
