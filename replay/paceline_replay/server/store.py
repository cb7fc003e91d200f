"""One shard's newest steps, kept raw. `Store` holds them, and `NStep` has the arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
    Schema,
    Slices,
)
from paceline_core.data.stacks import NEW_FRAMES, stack_rows
from paceline_core.spaces.codec import ACTION, MASK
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

# A row is an n-step window: the slot in which it starts, how it ends, and which row it is.
_ROW_LAYOUT: Layout = {
    "slot": ColumnType("int64"),
    "length": ColumnType("uint16"),
    "earlier": ColumnType("uint16"),
    "terminated": ColumnType("bool"),
    "origin": ColumnType("int64"),
}

# Episode ends add a slot each. This covers episodes of fifty steps; shorter ones grow the ring.
_SPARE_SLOTS_PER_STEP = 0.02
_GROWTH = 1.125
_SLOTS_MOVED_AT_ONCE = 4096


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
        rows = self._windows(places)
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
        return drawn | self._returns(rows, first)

    def following(self, places: Array, leaves: Sequence[str]) -> Columns:
        """These leaves of the observation after each row's first step."""
        slots = (self._rows["slot"].take(places) + 1) % self._slots
        return {name: self._columns[name].take(slots, axis=0) for name in leaves}

    def steps(self, places: Array, name: str) -> Array:
        """One column of each row's first step."""
        return self._columns[name].take(self._rows["slot"].take(places) % self._slots, axis=0)

    def lengths(self, places: Array) -> Array:
        """The steps in each row's window."""
        return self._rows["length"].take(places).astype(np.int64)

    def sequence_steps(self, places: Array, later: Array) -> Columns:
        """Each row's action and return, with the observation `later` steps into its window."""
        rows = self._windows(places)
        first = rows["slot"] % self._slots
        stacks = slots = first + later
        if (frames := self.horizon.frame_stack) > 1:
            stacks = stack_rows(slots, first - rows["earlier"], frames)
        found = {
            name: self._columns[name].take(slots if name == MASK else stacks, axis=0, mode="wrap")
            for name in self._schema.observations
        }
        found[ACTION] = self._columns[ACTION].take(first, axis=0)
        return found | self._returns(rows, first)

    @property
    def places(self) -> Array:
        """The places of all rows in the row ring, oldest first."""
        return np.arange(self.rows_added - len(self), self.rows_added) % self.capacity

    def origins(self, places: Array) -> Array:
        origins: Array = self._rows["origin"][places]
        return origins

    def _windows(self, places: Array) -> Columns:
        return {name: self._rows[name].take(places) for name in _ROW_LAYOUT if name != "origin"}

    def _returns(self, rows: Columns, first: Array) -> Columns:
        """The reward and the discount of these windows, which start in the slots `first`."""
        return {
            REWARD: self.horizon.reward(self._columns[REWARD], first, rows["length"]),
            DISCOUNT: self.horizon.discount(rows["length"], rows["terminated"]),
        }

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
