"""Fragments: the one format in which experience travels and is stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from typing import NamedTuple, Self

import numpy as np

from paceline_core.spaces.codec import ACTION, Spaces
from paceline_core.spaces.columns import (
    Array,
    Columns,
    ColumnType,
    Layout,
    places_within,
    row_bytes,
)
from paceline_core.spaces.leaves import Discrete

REWARD = "reward"
DISCOUNT = "discount"
WEIGHT = "weight"
NEXT = "next_"
# Marks a step that ends returns as if it had terminated, though its episode and its slice go on.
LIFE_LOST = "life_lost"
# A worker's own estimates, from which a shard works out first priorities.
VALUE = "value"
ACTION_VALUE = "action_value"
# What an on-policy learner needs of the policy that acted: its distribution's parameters, and the
# draw from it before that was scaled and clipped into an action.
BEHAVIOUR = "behaviour"
SAMPLE = "sample"
# The state of a recurrent policy before a step; and in a batch, the rows that start from theirs.
MEMORY = "memory"
BEGINS = "begins"
# Beside each observation, the whole of a multi-agent env as a central critic sees it.
STATE = "state"

DEMONSTRATION_SERIAL = 0  # those of permits count from 1

SLICE_LAYOUT: Layout = {
    "episode_id": ColumnType("int64"),
    "first_step": ColumnType("int64"),
    "length": ColumnType("int64"),
    "context": ColumnType("int64"),
    "ending": ColumnType("uint8"),
    "episode_return": ColumnType("float64"),
}

_LARGEST = np.finfo(np.float32).max  # networks compute in float32, where more is infinite


class Ending(IntFlag):
    """How a slice ends. An env may set both flags; for learning, that episode has terminated."""

    UNFINISHED = 0
    TERMINATED = 1
    TRUNCATED = 2


@dataclass(frozen=True)
class Slices:
    """The slice table: one row for each stretch of consecutive steps of one episode."""

    episode_id: Array
    first_step: Array  # the place in its episode of the slice's first step after the context
    length: Array  # its own steps, which are counted
    context: Array  # earlier steps repeated in front of them, which are not
    ending: Array
    episode_return: Array  # from the episode's start to the slice's end

    @property
    def step_rows(self) -> Array:
        """The rows that each slice has in a step column; it has one more of observations."""
        rows: Array = self.context + self.length
        return rows

    def ended_by(self, flags: Ending) -> Array:
        """For each slice, whether its last step has any of these flags."""
        ended: Array = self.ending & flags.value != 0
        return ended

    def observation_rows(self) -> Array:
        """For each row of the step columns, the row of the observation it was taken from.

        The observation that it led to is always in the row after that.
        """
        slice_of_row = np.repeat(np.arange(len(self.length)), self.step_rows)
        return np.arange(len(slice_of_row)) + slice_of_row

    def places(self) -> Array:
        """For each of the slices' own steps, how many of them come before it in its slice."""
        return places_within(self.length)

    def own_steps(self) -> Array:
        """For each row of the step columns, True unless it is context."""
        runs = np.stack([self.context, self.length], axis=1).ravel()
        return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


@dataclass(frozen=True)
class Experience:
    """Episode slices, raw: the env's own observations and rewards, and the actions it received."""

    slices: Slices
    observations: Columns
    steps: Columns

    @property
    def num_steps(self) -> int:
        return int(self.slices.length.sum())

    @property
    def nbytes(self) -> int:
        tables = vars(self.slices), self.observations, self.steps
        return sum(column.nbytes for table in tables for column in table.values())


@dataclass(frozen=True)
class Fragment:
    """What one worker collected under one permit; or of several policies, one's part of that."""

    worker: int
    unroll_id: int
    serial: int
    weights_version: int
    experience: Experience
    # For each of `info_keys`, its value at the end of each episode here that gave one.
    episode_info: Mapping[str, Sequence[float]] = field(default_factory=dict)
    custom: Mapping[str, float] = field(default_factory=dict)  # what on_sample_end returned
    policy: int = 0  # its number
    agents: Sequence[str] = ()  # in a multi-agent run, the one whose life each slice is of
    outcomes: Sequence[int] = ()  # of its games against the pool: 1 won, 0 drawn, -1 lost


@dataclass(frozen=True)
class Schema:
    """The columns of every fragment of a run."""

    observations: Layout
    steps: Layout

    @classmethod
    def of(
        cls,
        spaces: Spaces,
        with_values: bool = False,
        with_behaviour: bool = False,
        memory_size: int = 0,
    ) -> Self:
        # float64 holds any reward exactly, whichever type the env gave it.
        steps = {**spaces.action.layout, REWARD: ColumnType("float64")}
        observations = spaces.observation_layout
        if spaces.marks_lost_lives:
            steps[LIFE_LOST] = ColumnType("bool")
        if spaces.state_size:
            observations[STATE] = ColumnType("float32", (spaces.state_size,))
        if with_values:
            observations[VALUE] = steps[ACTION_VALUE] = ColumnType("float32")
        if with_behaviour:
            steps |= _behaviour_layout(spaces)
        if memory_size:
            steps[MEMORY] = ColumnType("float32", (memory_size,))
        return cls(observations, steps)

    @property
    def steps_with_observations(self) -> Layout:
        """The columns of a step, of the observation before it, and of the one after."""
        following = {NEXT + name: kind for name, kind in self.observations.items()}
        return {**self.observations, **following, **self.steps}

    @property
    def transitions(self) -> Layout:
        """The columns of the rows that are drawn from replay, without frame stacks."""
        return {**self.steps_with_observations, DISCOUNT: ColumnType("float64")}

    def experience_bytes(self, steps: int, slices: int) -> int:
        """The size of the columns of this many steps, context included, in this many slices."""
        observation = row_bytes(self.observations)
        per_step = observation + row_bytes(self.steps)
        return steps * per_step + slices * (observation + row_bytes(SLICE_LAYOUT))


def _behaviour_layout(spaces: Spaces) -> Layout:
    """Any logits, then any means and log stds; and the indices drawn, then the point drawn."""
    action = spaces.action
    drawn = len(action.choice_sizes) + action.axes
    shape = () if isinstance(action.leaves.get(ACTION), Discrete) else (drawn,)
    return {
        BEHAVIOUR: ColumnType("float32", (action.options + 2 * action.axes,)),
        SAMPLE: ColumnType("float32" if action.axes else "int64", shape),
    }


class NotFinite(NamedTuple):
    """Where a NaN or an infinity was found."""

    column: str
    step: int
    episode_id: int
    value: float

    def __str__(self) -> str:
        where = f"{self.column} is not finite at step {self.step} of episode {self.episode_id}"
        return f"{where}: {self.value:g} overflows float32" if np.isfinite(self.value) else where


def is_finite(column: Array) -> bool:
    return column.dtype.kind != "f" or np.count_nonzero(finite_mask(column)) == column.size


def find_not_finite(experience: Experience) -> list[NotFinite]:
    """The first NaN or infinity of each column. Workers' estimates are left to `Priorities`."""
    slices, found = experience.slices, []
    for columns, closing_rows in ((experience.observations, 1), (experience.steps, 0)):
        for name, column in columns.items():
            if name in (VALUE, ACTION_VALUE) or is_finite(column):
                continue
            row, *_ = place = tuple(np.argwhere(~finite_mask(column))[0])
            rows = slices.step_rows + closing_rows
            starts = np.cumsum(rows) - rows
            index = np.searchsorted(starts, row, side="right") - 1
            step = slices.first_step[index] - slices.context[index] + row - starts[index]
            episode_id = int(slices.episode_id[index])
            found.append(NotFinite(name, int(step), episode_id, float(column[place])))
    return found


def finite_mask(column: Array) -> Array:
    finite: Array = np.isfinite(column) if column.itemsize <= 4 else np.abs(column) <= _LARGEST
    return finite
