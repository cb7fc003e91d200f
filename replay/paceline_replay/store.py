"""One shard's storage: the newest `capacity` steps, in preallocated columns."""

import numpy as np

from paceline_core.columns import Array, Columns, allocate, put, take
from paceline_core.fragment import NEXT, TERMINATED, Ending, Experience, Schema
from paceline_replay.sizing import slot_layout

_GROWTH = 1.25


class Store:
    """Two rings. Not thread-safe.

    Slices lie whole in a ring of *slots*, one to an observation, so a step's next observation is
    in the next slot and is not stored twice. A ring of *rows* points at the slots that can be
    drawn: not context, nor closing observations. Slots are numbered from the start of the run,
    and wrap only when they index a column.
    """

    def __init__(self, schema: Schema, capacity: int, slots: int) -> None:
        self._schema = schema
        self._columns = allocate(slot_layout(schema), slots)
        self._slots = slots
        self._slots_written = 0
        self._rows = np.zeros(capacity, np.int64)
        self.rows_added = 0

    def __len__(self) -> int:
        return min(self.rows_added, len(self._rows))

    def add(self, experience: Experience) -> None:
        slices = experience.slices
        if not len(slices.length):
            return
        step_slots = self._slots_written + slices.observation_rows()
        end = int(step_slots[-1]) + 2
        self._add_rows(step_slots[slices.own_steps()])
        self._make_room(end)

        terminated = np.zeros(len(step_slots), bool)
        terminated[np.cumsum(slices.step_rows) - 1] = slices.ending == Ending.TERMINATED
        observation_slots = np.arange(self._slots_written, end)
        put(self._columns, observation_slots % self._slots, experience.observations)
        put(self._columns, step_slots % self._slots, {**experience.steps, TERMINATED: terminated})
        self._slots_written = end

    def draw(self, count: int, rng: np.random.Generator) -> Columns:
        """`count` transitions, uniformly and with replacement."""
        return self.transitions(rng.integers(len(self), size=count))

    def transitions(self, rows: Array) -> Columns:
        """The transitions in these places, each below `len(self)`."""
        slots = self._rows[rows] % self._slots
        following = (slots + 1) % self._slots
        drawn = {name: column.take(slots, axis=0) for name, column in self._columns.items()}
        for name in self._schema.observations:
            drawn[NEXT + name] = self._columns[name].take(following, axis=0)
        return drawn

    def _add_rows(self, slots: Array) -> None:
        self.rows_added += len(slots)
        kept = slots[-len(self._rows) :]
        self._rows[np.arange(self.rows_added - len(kept), self.rows_added) % len(self._rows)] = kept

    def _make_room(self, end: int) -> None:
        """Grows the slot ring if writing up to slot `end` would reach one that a row still needs.

        Short slices take more slots for the same steps, and capacity is promised in steps.
        """
        oldest_row = (self.rows_added - len(self)) % len(self._rows)
        first = min(int(self._rows[oldest_row]), self._slots_written)
        if end - first <= self._slots:
            return
        slots = max(end - first, int(self._slots * _GROWTH))
        live = np.arange(first, self._slots_written)
        grown = allocate(slot_layout(self._schema), slots)
        put(grown, live % slots, take(self._columns, live % self._slots))
        self._columns, self._slots = grown, slots
