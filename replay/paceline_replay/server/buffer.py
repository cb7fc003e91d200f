"""One shard's replay buffer. It chooses which rows to draw, and its sampler reads them."""

from collections.abc import Callable

import numpy as np

from paceline_core.data.fragment import VALUE, Experience, Fragment, Schema
from paceline_core.data.state import unpack
from paceline_core.data.wire import decode_fragment, decode_table, encode_columns
from paceline_core.spaces.columns import Array, Columns, take
from paceline_protos.v1.fragment_pb2 import Fragment as FragmentMessage
from paceline_protos.v1.replay_pb2 import (
    LookUpRequest,
    LookUpResponse,
    RefillRequest,
    SampleRequest,
    SampleResponse,
)
from paceline_replay.client.refill import ORIGINS_PER_FRAGMENT, Inventory
from paceline_replay.client.shards import ERROR, ERROR_LAYOUT, PRIORITY, ROW_ID
from paceline_replay.server.priorities import Priorities
from paceline_replay.server.samplers import Sampler
from paceline_replay.server.store import Windows


class Buffer:
    """Draws rows from a store: uniformly, unless it has `priorities`. Not thread-safe."""

    def __init__(
        self,
        sampler: Sampler,
        priorities: Priorities | None,
        seed: int,
        note_ages: Callable[[Array], None] = lambda _: None,
    ) -> None:
        """`note_ages` is told, for each drawn row, how many rows were stored after it."""
        self._note_ages = note_ages
        self._sampler = sampler
        self.store = sampler.store
        self._priorities = priorities
        self._rng = np.random.default_rng(seed)
        self._inherited = 0  # rows that a lost shard had overwritten, and the store never saw

    @property
    def rows_added(self) -> int:
        """As the ledger counts them. Row ids count likewise, so they outlast a rebuild."""
        return self._inherited + self.store.rows_added

    def take_over(self, rows_overwritten: int) -> None:
        """Stands in for a lost buffer, whose draws since its checkpoint it must not repeat."""
        self._inherited = rows_overwritten
        self._rng = np.random.default_rng()

    def rows_in(self, fragment: Fragment) -> int:
        _, counts = self.store.horizon.starts(fragment.experience.slices)
        return int(counts.sum())

    def add(self, fragment: Fragment, number: int) -> None:
        """`number` is the fragment's place in the ledger's count."""
        experience = fragment.experience
        windows = self.store.horizon.windows(experience)
        self._store(experience, windows, number * ORIGINS_PER_FRAGMENT)
        if self._priorities is not None:
            estimated = VALUE in experience.observations
            errors = self.store.horizon.errors(experience, windows) if estimated else None
            self._priorities.add(len(windows.length), errors)

    def sample(self, request: SampleRequest) -> SampleResponse:
        store, priorities = self.store, self._priorities
        if priorities is None:
            places = self._rng.integers(len(store), size=request.rows)
            return SampleResponse(columns=encode_columns(self._read(places)))
        priorities.raise_highest(request.highest_priority)
        if request.errors:
            errors = decode_table(request.errors, ERROR_LAYOUT)
            priorities.update(errors[ROW_ID] - self._inherited, errors[ERROR])
        ids, masses = priorities.draw(request.rows, self._rng)
        drawn = self._read(ids % store.capacity) | {ROW_ID: ids + self._inherited, PRIORITY: masses}
        return SampleResponse(columns=encode_columns(drawn), priorities=priorities.summary())

    def look_up(self, request: LookUpRequest) -> LookUpResponse:
        return self._sampler.look_up(request, self._rng)

    def inventory(self) -> Inventory:
        """What a checkpoint needs to bring these rows back from the fragment log."""
        places, priorities = self.store.places, self._priorities
        origins, overwritten = self.store.origins(places), self.rows_added - len(places)
        extras = {"random": self._rng.bit_generator.state}
        if priorities is None:
            return Inventory(origins, None, extras, overwritten)
        counts = {"highest": priorities.highest, "refused": priorities.refused}
        return Inventory(origins, priorities.masses_at(places), extras | counts, overwritten)

    def refill(self, request: RefillRequest, schema: Schema) -> None:
        """Adds the rows of a checkpoint. `schema` is that of the logged fragments."""
        for piece in request.pieces:
            message = FragmentMessage.FromString(piece.fragment)
            experience = decode_fragment(message, schema).experience
            windows = vars(self.store.horizon.windows(experience))
            own = Windows(**take(windows, slice(piece.first_row, piece.first_row + piece.rows)))
            self._store(experience, own, piece.number * ORIGINS_PER_FRAGMENT + piece.first_row)
        extras = unpack(request.extras) if request.extras else {}
        self._rng.bit_generator.state = extras.get("random", self._rng.bit_generator.state)
        if (priorities := self._priorities) is not None:
            priorities.add_saved(np.frombuffer(request.priorities, "<f8"))
            priorities.raise_highest(extras.get("highest", 0))
            priorities.refused += extras.get("refused", 0)

    def _store(self, experience: Experience, windows: Windows, first_origin: int) -> None:
        self.store.add(experience, windows, first_origin)
        self._sampler.note(experience.slices, windows)

    def _read(self, places: Array) -> Columns:
        self._note_ages((self.store.rows_added - 1 - places) % self.store.capacity)
        return self._sampler.read(places)
