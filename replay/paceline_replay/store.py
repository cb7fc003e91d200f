"""One shard's storage: the newest `capacity` steps, raw, in preallocated columns."""

import numpy as np

from paceline_core.columns import Array, Columns, allocate, put, take
from paceline_core.fragment import DISCOUNT, NEXT, REWARD, Experience, Schema
from paceline_core.spaces import MASK
from paceline_core.stacks import NEW_FRAMES, stack_rows
from paceline_replay.sizing import ROW_LAYOUT, slot_layout
from paceline_replay.windows import Horizon, Windows

_GROWTH = 1.125
_SLOTS_MOVED_AT_ONCE = 4096


class Store:
    """Two rings. Not thread-safe.

    Slices lie whole in a ring of *slots*, one to an observation, so the steps of a window, the
    frames before it and the observation that it ends in are neighbours. A ring of *rows* lists the
    windows, which are what is drawn. Slots and rows are numbered from the start, and wrap only
    when they index a column.
    """

    def __init__(self, schema: Schema, capacity: int, slots: int, horizon: Horizon) -> None:
        self.capacity = capacity
        self.horizon = horizon
        self.rows_added = 0
        self._schema = schema
        self._columns = allocate(slot_layout(schema), slots)
        self._slots = slots
        self._slots_written = 0
        self._rows = allocate(ROW_LAYOUT, capacity)

    def __len__(self) -> int:
        return min(self.rows_added, self.capacity)

    def add(self, experience: Experience, windows: Windows, first_origin: int = 0) -> None:
        """Keeps the columns of its schema. `windows` are consecutive ones of its horizon."""
        if not len(windows.length):
            return  # these steps will come again, as context
        first = int(windows.observation_row[0] - windows.earlier[0])
        stop = int(windows.observation_row[-1] + windows.length[-1]) + 1
        shift = self._slots_written - first  # from a row of the observation columns to its slot
        self._add_rows(windows, shift, first_origin)
        self._make_room(shift + stop)

        observation_slots = (shift + np.arange(first, stop)) % self._slots
        for name in self._schema.observations:
            self._columns[name][observation_slots] = experience.observations[name][first:stop]
        acted_on = experience.slices.observation_rows()
        steps = slice(*np.searchsorted(acted_on, [first, stop]))
        step_slots = (shift + acted_on[steps]) % self._slots
        for name in self._schema.steps:
            self._columns[name][step_slots] = experience.steps[name][steps]
        self._slots_written = shift + stop

    @property
    def places(self) -> Array:
        """Of all rows in the row ring, oldest first."""
        return np.arange(self.rows_added - len(self), self.rows_added) % self.capacity

    def origins(self, places: Array) -> Array:
        origins: Array = self._rows["origin"][places]
        return origins

    def transitions(self, places: Array) -> Columns:
        """The n-step transitions in these places of the row ring, each below `len(self)`."""
        rows = {name: self._rows[name].take(places) for name in ROW_LAYOUT if name != "origin"}
        first, length = rows["slot"] % self._slots, rows["length"]
        last = (first + length) % self._slots
        drawn = {name: self._columns[name].take(first, axis=0) for name in self._schema.steps}
        stacks = first, last
        if (frames := self.horizon.frame_stack) > 1:
            drawn[NEW_FRAMES] = new = np.minimum(length, frames).astype(np.int64)
            ahead = np.minimum(np.arange(min(frames, self.horizon.n_step)) + 1 - new[:, None], 0)
            behind = stack_rows(first, first - rows["earlier"], frames)
            stacks = behind % self._slots, (last[:, None] + ahead) % self._slots
        for name in self._schema.observations:
            slots = (first, last) if name == MASK else stacks
            drawn[name], drawn[NEXT + name] = (self._columns[name].take(s, axis=0) for s in slots)
        drawn[REWARD] = self.horizon.reward(self._columns[REWARD], first, length)
        drawn[DISCOUNT] = self.horizon.discount(length, rows["terminated"])
        return drawn

    def _add_rows(self, windows: Windows, shift: int, first_origin: int) -> None:
        rows = {
            "slot": shift + windows.observation_row,
            "length": windows.length,
            "earlier": windows.earlier,
            "terminated": windows.terminated,
            "origin": first_origin + np.arange(len(windows.length)),
        }
        places = np.arange(self.rows_added, self.rows_added + len(windows.length)) % self.capacity
        kept = slice(-self.capacity, None)
        put(self._rows, places[kept], take(rows, kept))
        self.rows_added += len(places)

    def _make_room(self, end: int) -> None:
        """Grows the slot ring if writing up to slot `end` would reach one that a row still needs.

        Short slices take more slots for the same steps, and capacity is promised in steps.
        """
        oldest = take(self._rows, (self.rows_added - len(self)) % self.capacity)
        first = min(int(oldest["slot"]) - int(oldest["earlier"]), self._slots_written)
        if end - first <= self._slots:
            return
        slots = max(end - first, int(self._slots * _GROWTH))
        grown = allocate(slot_layout(self._schema), slots)
        for start in range(first, self._slots_written, _SLOTS_MOVED_AT_ONCE):
            live = np.arange(start, min(start + _SLOTS_MOVED_AT_ONCE, self._slots_written))
            put(grown, live % slots, take(self._columns, live % self._slots))
        self._columns, self._slots = grown, slots
