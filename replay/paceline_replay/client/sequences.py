"""Sequences of steps, for a policy with memory (Kapturowski et al. 2019, R2D2).

A draw stands for exactly L trained steps: those from the drawn row on. Where its episode ends
sooner, the rest come from that episode's start, as a second sequence. So no row is padding, and
every step is trained on equally often, an episode's first and last too.

In shapes, N is the draws, b the burn-in, n the steps of a return, and C = L + 2n.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paceline_core.data.fragment import DISCOUNT, MEMORY, REWARD, Schema
from paceline_core.data.stacks import stacked_layout
from paceline_core.data.wire import decode_columns, decode_table
from paceline_core.spaces.codec import ACTION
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
from paceline_replay.client.samplers import EPISODE_ID, STEP, STEP_NAME, STEPS, Draw, LookUp

# What `SequenceSampler.sample` gives, beside ACTION, REWARD and DISCOUNT as [N, L, ...].
# Each observation column is [N, C, ...]: the cells that memory is unrolled over.
RESTART = "restart"  # [N]; the cell at which a second sequence starts from no memory, or C
CELL = "cell"  # [N, L]; where each trained step's observation is
NEXT_CELL = "next_cell"  # [N, L]; and the one that its return bootstraps from
BURN_IN = "burn_in_"  # before an observation column's name: [N, b, ...], the steps before cell 0
BURN_IN_STEPS = "burn_in_steps"  # [N]; how many of those b, from the first, are real
# MEMORY [N, M] is the worker's, from before the burn-in.

# A question to the shards, and what they say of each observation that they find for one.
STRETCH: Layout = {**STEP_NAME, STEPS: ColumnType("int64")}
QUESTION = "question"
OFFSET = "offset"  # from the stretch's first step
LENGTH = "length"  # of the n-step window that starts there; 0 if the shard holds none


class _Stretches(NamedTuple):
    """What replay holds of N stretches, each in a row of W steps."""

    observations: Columns  # [N, W + n, ...]
    steps: Columns  # [N, W, ...]; LENGTH is 0 where a step is missing
    memory: Array  # [N, M]; before the first step that was asked for


@dataclass(frozen=True)
class SequenceSampler:
    """Makes each drawn row into `length` trained steps, and up to `burn_in` steps before them."""

    schema: Schema
    length: int
    burn_in: int
    n_step: int
    frame_stack: int

    @property
    def layout(self) -> Layout:
        return {**STEP_NAME, MEMORY: self.schema.steps[MEMORY]}

    @property
    def steps_per_draw(self) -> int:
        return self.length

    @property
    def bytes_per_draw(self) -> int:
        cells = self.burn_in + self.length + 2 * self.n_step
        return cells * row_bytes(self._found) + 2 * row_bytes(self.layout)

    def sample(self, draw: Draw, look_up: LookUp) -> Columns:
        drawn, b = draw(), self.burn_in
        episode, step = (drawn.pop(name) for name in STEP_NAME)
        before = np.minimum(step, b)
        around = self._read(look_up, episode, step - before, before + self.length, b - before)
        held = around.steps[LENGTH] > 0

        drawn[BURN_IN_STEPS] = before = before * (held[:, :b].sum(axis=1) == before)
        drawn[MEMORY] = np.where(before[:, None] > 0, around.memory, drawn[MEMORY])
        columns = np.minimum(b - before[:, None] + np.arange(b), b)
        for name, values in _gather(around.observations, columns).items():
            drawn[BURN_IN + name] = values

        onwards = np.s_[:, b:]
        own = _Stretches(
            take(around.observations, onwards), take(around.steps, onwards), around.memory
        )
        drawn |= self._trained(own, episode, look_up)
        # A row may have been overwritten since it was drawn. Another then stands in for it.
        if not len(kept := np.flatnonzero(held[:, b])):
            return self.sample(draw, look_up)
        return drawn if len(kept) == len(step) else take(drawn, np.resize(kept, len(step)))

    def _trained(self, own: _Stretches, episode: Array, look_up: LookUp) -> Columns:
        """The trained steps and their cells. `own` begins at the drawn rows."""
        places, cells = np.arange(self.length), np.arange(self.length + 2 * self.n_step)
        count, used = _unbroken(own)
        cell = places % np.maximum(count, 1)[:, None]
        steps = _gather(own.steps, cell)
        observations = _gather(own.observations, np.minimum(cells, used[:, None] - 1))
        restart = np.full(len(count), len(cells))

        if len(short := np.flatnonzero(count < self.length)):
            zeros = np.zeros_like(short)
            start = self._read(look_up, episode[short], zeros, self.length - count[short], zeros)
            # If replay has lost the episode's start, the first sequence goes round again.
            more, more_used = _unbroken(start)
            restart[short[more > 0]] = used[short[more > 0]]

            row, place = np.nonzero((places >= count[short, None]) & (more > 0)[:, None])
            draw, step = short[row], (place - count[short[row]]) % more[row]
            put(steps, (draw, place), take(start.steps, (row, step)))
            cell[draw, place] = restart[draw] + step

            row, step = np.nonzero(cells < (more_used * (more > 0))[:, None])
            target = short[row], restart[short[row]] + step
            put(observations, target, take(start.observations, (row, step)))
        next_cell = cell + steps.pop(LENGTH)
        return observations | steps | {RESTART: restart, CELL: cell, NEXT_CELL: next_cell}

    def _read(
        self, look_up: LookUp, episode: Array, first: Array, count: Array, shift: Array
    ) -> _Stretches:
        """Joins what each shard has of these stretches. Each starts `shift` places into its row."""
        rows, width = len(episode), self.burn_in + self.length
        observations = allocate(self._observations, rows, width + self.n_step)
        steps = allocate(self._steps, rows, width)
        stored = {MEMORY: self.schema.steps[MEMORY]}
        memory = allocate(stored, rows)[MEMORY]
        for response in look_up({EPISODE_ID: episode, STEP: first, STEPS: count}):
            memory += decode_columns(response.answers, stored, rows)[MEMORY]  # 0 from the others
            found = decode_table(response.found, self._found)
            row = found[QUESTION]
            place, held = shift[row] + found[OFFSET], found[LENGTH] > 0
            put(observations, (row, place), {name: found[name] for name in observations})
            put(steps, (row[held], place[held]), {name: found[name][held] for name in steps})
        return _Stretches(observations, steps, memory)

    @property
    def _observations(self) -> Layout:
        return stacked_layout(self.schema.observations, self.frame_stack)

    @property
    def _steps(self) -> Layout:
        returns = dict.fromkeys([REWARD, DISCOUNT], ColumnType("float64"))
        return {ACTION: self.schema.steps[ACTION], **returns, LENGTH: ColumnType("int64")}

    @property
    def _found(self) -> Layout:
        where = dict.fromkeys([QUESTION, OFFSET], ColumnType("int64"))
        return {**self._observations, **self._steps, **where}


def _unbroken(stretches: _Stretches) -> tuple[Array, Array]:
    """How many steps each has before its first gap, and how many observations those cover."""
    length = stretches.steps[LENGTH]
    count = np.logical_and.accumulate(length > 0, axis=1).sum(axis=1)
    return count, count + length[np.arange(len(count)), count - 1]


def _gather(columns: Columns, places: Array) -> Columns:
    """[N, W, ...] and [N, K] -> [N, K, ...]."""
    return take(columns, (np.arange(len(places))[:, None], places))
