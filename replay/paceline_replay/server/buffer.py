"""One shard's replay buffer: the newest steps, kept raw and drawn as n-step transitions.

`Buffer` chooses which rows to draw, `Store` holds them, and `NStep` has the arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from paceline_core.data.fragment import (
    ACTION_VALUE,
    DISCOUNT,
    LIFE_LOST,
    NEXT,
    REWARD,
    VALUE,
    Ending,
    Experience,
    Fragment,
    Schema,
    Slices,
)
from paceline_core.data.stacks import NEW_FRAMES, stack_rows
from paceline_core.data.state import unpack
from paceline_core.data.wire import decode_fragment, decode_table, encode_columns
from paceline_core.spaces.codec import MASK
from paceline_core.spaces.columns import (
    Array,
    Columns,
    ColumnType,
    Layout,
    allocate,
    put,
    row_bytes,
    take,
)
from paceline_protos.v1.fragment_pb2 import Fragment as FragmentMessage
from paceline_protos.v1.replay_pb2 import RefillRequest, SampleRequest, SampleResponse
from paceline_replay.client.refill import ORIGINS_PER_FRAGMENT, Inventory
from paceline_replay.client.shards import ERROR, ERROR_LAYOUT, PRIORITY, ROW_ID
from paceline_replay.server.priorities import Priorities

# A row is an n-step window: the slot in which it starts, how it ends, and which row it is.
_ROW_LAYOUT: Layout = {
    "slot": ColumnType("int64"),
    "length": ColumnType("uint16"),
    "earlier": ColumnType("uint16"),
    "terminated": ColumnType("bool"),
    "origin": ColumnType("int64"),
}
PRIORITY_BYTES_PER_ROW = 10  # a double, and its share of the tree above it

# Episode ends add a slot each. This covers episodes of fifty steps; shorter ones grow the ring.
_SPARE_SLOTS_PER_STEP = 0.02
_GROWTH = 1.125
_SLOTS_MOVED_AT_ONCE = 4096


class Buffer:
    """Draws rows from a store: uniformly, unless it has `priorities`. Not thread-safe."""

    def __init__(
        self,
        store: Store,
        priorities: Priorities | None,
        seed: int,
        note_ages: Callable[[Array], None] = lambda _: None,
    ) -> None:
        """`note_ages` is told, for each drawn row, how many rows were stored after it."""
        self._note_ages = note_ages
        self.store = store
        self._priorities = priorities
        self._rng = np.random.default_rng(seed)

    def rows_in(self, fragment: Fragment) -> int:
        _, counts = self.store.horizon.starts(fragment.experience.slices)
        return int(counts.sum())

    def add(self, fragment: Fragment, number: int) -> None:
        """`number` is the fragment's place in the ledger's count."""
        experience = fragment.experience
        windows = self.store.horizon.windows(experience)
        self.store.add(experience, windows, number * ORIGINS_PER_FRAGMENT)
        if self._priorities is not None:
            estimated = VALUE in experience.observations
            errors = self.store.horizon.errors(experience, windows) if estimated else None
            self._priorities.add(len(windows.length), errors)

    def sample(self, request: SampleRequest) -> SampleResponse:
        store, priorities = self.store, self._priorities
        if priorities is None:
            places = self._rng.integers(len(store), size=request.rows)
            return SampleResponse(columns=encode_columns(self._transitions(places)))
        priorities.raise_highest(request.highest_priority)
        if request.errors:
            errors = decode_table(request.errors, ERROR_LAYOUT)
            priorities.update(errors[ROW_ID], errors[ERROR])
        ids, masses = priorities.draw(request.rows, self._rng)
        drawn = self._transitions(ids % store.capacity) | {ROW_ID: ids, PRIORITY: masses}
        return SampleResponse(columns=encode_columns(drawn), priorities=priorities.summary())

    def inventory(self) -> Inventory:
        """What a checkpoint needs to bring these rows back from the fragment log."""
        places, priorities = self.store.places, self._priorities
        origins, extras = self.store.origins(places), {"random": self._rng.bit_generator.state}
        if priorities is None:
            return Inventory(origins, None, extras)
        counts = {"highest": priorities.highest, "refused": priorities.refused}
        return Inventory(origins, priorities.masses_at(places), extras | counts)

    def refill(self, request: RefillRequest, schema: Schema) -> None:
        """Adds the rows of a checkpoint. `schema` is that of the logged fragments."""
        for piece in request.pieces:
            message = FragmentMessage.FromString(piece.fragment)
            experience = decode_fragment(message, schema).experience
            windows = vars(self.store.horizon.windows(experience))
            own = Windows(**take(windows, slice(piece.first_row, piece.first_row + piece.rows)))
            self.store.add(experience, own, piece.number * ORIGINS_PER_FRAGMENT + piece.first_row)
        extras = unpack(request.extras) if request.extras else {}
        self._rng.bit_generator.state = extras.get("random", self._rng.bit_generator.state)
        if (priorities := self._priorities) is not None:
            priorities.add_saved(np.frombuffer(request.priorities, "<f8"))
            priorities.raise_highest(extras.get("highest", 0))
            priorities.refused += extras.get("refused", 0)

    def _transitions(self, places: Array) -> Columns:
        self._note_ages((self.store.rows_added - 1 - places) % self.store.capacity)
        return self.store.transitions(places)


class Store:
    """The newest `capacity` steps, in two preallocated rings. Not thread-safe.

    Slices lie whole in a ring of *slots*, one for each observation, so the steps of a window, the
    frames before it and the observation that it ends in are neighbours. A ring of *rows* lists the
    n-step windows, which are what is drawn. Slots and rows are numbered from the start, and wrap
    only when they index a column.
    """

    def __init__(self, schema: Schema, capacity: int, slots: int, horizon: NStep) -> None:
        self.capacity = capacity
        self.horizon = horizon
        self.rows_added = 0
        self._schema = schema
        self._columns = allocate(_slot_layout(schema), slots)
        self._slots = slots
        self._slots_written = 0
        self._rows = allocate(_ROW_LAYOUT, capacity)

    def __len__(self) -> int:
        return min(self.rows_added, self.capacity)

    def add(self, experience: Experience, windows: Windows, first_origin: int = 0) -> None:
        """Stores these consecutive windows, and the steps and observations that they cover."""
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

    def transitions(self, places: Array) -> Columns:
        """The n-step transitions in these places of the row ring, each below `len(self)`."""
        rows = {name: self._rows[name].take(places) for name in _ROW_LAYOUT if name != "origin"}
        first, length = rows["slot"] % self._slots, rows["length"]
        last = (first + length) % self._slots
        drawn = {name: self._columns[name].take(first, axis=0) for name in self._schema.steps}
        stacks = first, last
        if (frames := self.horizon.frame_stack) > 1:
            # Of the next stack, only the frames that the first stack lacks are sent.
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

    @property
    def places(self) -> Array:
        """The places of all rows in the row ring, oldest first."""
        return np.arange(self.rows_added - len(self), self.rows_added) % self.capacity

    def origins(self, places: Array) -> Array:
        origins: Array = self._rows["origin"][places]
        return origins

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
        grown = allocate(_slot_layout(self._schema), slots)
        for start in range(first, self._slots_written, _SLOTS_MOVED_AT_ONCE):
            live = np.arange(start, min(start + _SLOTS_MOVED_AT_ONCE, self._slots_written))
            put(grown, live % slots, take(self._columns, live % self._slots))
        self._columns, self._slots = grown, slots


@dataclass(frozen=True)
class Windows:
    """Stretches of up to n steps of one episode. Every array has one entry for each."""

    step_row: Array  # where it starts in the fragment's step columns
    observation_row: Array  # and in its observation columns
    length: Array
    terminated: Array  # whether its last step terminated the episode, or lost a life
    earlier: Array  # how many observations before its first belong to that one's frame stack


@dataclass(frozen=True)
class NStep:
    """Finds the n-step windows that a fragment completes, and their rewards and discounts."""

    n_step: int
    gamma: float
    frame_stack: int = 1
    clip_rewards: float | None = None

    def windows(self, experience: Experience) -> Windows:
        """The windows whose last step is one of the slices' own, in order. Some start in context.

        So each step starts exactly one window, in whichever fragment completes it.
        """
        slices = experience.slices
        rows, n = slices.step_rows, self.n_step
        first, counts = self.starts(slices)
        owner = np.repeat(np.arange(len(rows)), counts)
        start = np.arange(len(owner)) - (np.cumsum(counts) - counts - first)[owner]
        steps_left = rows[owner] - start
        step_row = (np.cumsum(rows) - rows)[owner] + start
        terminated = slices.ended_by(Ending.TERMINATED)[owner] & (steps_left <= n)
        length = np.minimum(steps_left, n)
        if (life_lost := experience.steps.get(LIFE_LOST)) is not None:
            losses = np.append(np.flatnonzero(life_lost), len(life_lost))  # the last is past all
            life_left = losses[np.searchsorted(losses, step_row)] - step_row + 1
            terminated, length = terminated | (life_left <= length), np.minimum(length, life_left)
        earlier = np.minimum(start, self.frame_stack - 1)
        return Windows(step_row, step_row + owner, length, terminated, earlier)

    def starts(self, slices: Slices) -> tuple[Array, Array]:
        """For each slice, the step row at which its first window starts, and how many it has."""
        rows, n = slices.step_rows, self.n_step
        first = np.maximum(0, slices.context - (n - 1))
        stop = np.where(slices.ending, rows, rows - (n - 1))  # only an ending completes all
        return first, np.maximum(0, stop - first)

    def reward(self, rewards: Array, start: Array, length: Array) -> Array:
        """The discounted sum of `length` rewards from each `start`. `rewards` may be a ring."""
        offsets = np.arange(self.n_step)
        gathered = rewards[(start[:, None] + offsets) % len(rewards)]
        if self.clip_rewards is not None:
            gathered = gathered.clip(-self.clip_rewards, self.clip_rewards)
        sums: Array = (gathered * self.gamma**offsets).sum(1, where=offsets < length[:, None])
        return sums

    def discount(self, length: Array, terminated: Array) -> Array:
        """What the value at a window's end is multiplied by."""
        return np.where(terminated, 0.0, np.power(self.gamma, length, dtype=np.float64))

    def errors(self, experience: Experience, windows: Windows) -> Array:
        """The absolute error of each window, by the estimates that the worker sent along."""
        reward = self.reward(experience.steps[REWARD], windows.step_row, windows.length)
        value = experience.observations[VALUE][windows.observation_row + windows.length]
        target = reward + self.discount(windows.length, windows.terminated) * value
        errors: Array = np.abs(target - experience.steps[ACTION_VALUE][windows.step_row])
        return errors


def expected_slots(capacity: int, fragment_length: int, context: int) -> int:
    """Slots for `capacity` steps: each slice also has its context, and a closing observation."""
    extra = 1 + context
    return math.ceil(capacity * (1 + extra / fragment_length + _SPARE_SLOTS_PER_STEP)) + extra


def expected_bytes(schema: Schema, capacity: int, slots: int) -> int:
    """The memory of a full store, as `paceline plan` predicts it."""
    return slots * row_bytes(_slot_layout(schema)) + capacity * row_bytes(_ROW_LAYOUT)


def _slot_layout(schema: Schema) -> Layout:
    """A slot holds one observation, and the step that was taken from it."""
    return {**schema.observations, **schema.steps}
