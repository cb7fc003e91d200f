"""A shard's side of each way of drawing: what it sends for a row, and what it can look up.

`client/samplers.py` says how the two sides work together.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from paceline_core.data.fragment import MEMORY, Slices
from paceline_core.data.wire import decode_table, encode_columns
from paceline_core.spaces.columns import Array, Columns, places_within
from paceline_protos.v1.replay_pb2 import LookUpRequest, LookUpResponse
from paceline_replay.client.samplers import EPISODE_ID, STEP, STEP_NAME, STEPS
from paceline_replay.client.sequences import LENGTH, OFFSET, QUESTION, STRETCH
from paceline_replay.server.episodes import EpisodeIndex
from paceline_replay.server.store import Store, Windows


class Sampler(Protocol):
    """Reads a store's rows for the learner."""

    store: Store

    def note(self, slices: Slices, windows: Windows) -> None:
        """Is told of the rows that the store has just been given."""

    def read(self, places: Array) -> Columns:
        """What is sent for the rows in these places of the row ring."""

    def look_up(self, request: LookUpRequest, rng: np.random.Generator) -> LookUpResponse:
        """Answers the learner's questions about the episodes of rows that any shard has drawn."""


class Steps:
    """Sends whole n-step transitions, which need nothing from another shard."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def note(self, slices: Slices, windows: Windows) -> None:
        pass

    def read(self, places: Array) -> Columns:
        return self.store.transitions(places)

    def look_up(self, request: LookUpRequest, rng: np.random.Generator) -> LookUpResponse:
        return LookUpResponse()


class _Indexed:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._index = EpisodeIndex(store.capacity)

    def note(self, slices: Slices, windows: Windows) -> None:
        owner = windows.observation_row - windows.step_row
        first_rows = np.cumsum(slices.step_rows) - slices.step_rows
        step = (slices.first_step - slices.context - first_rows)[owner] + windows.step_row
        self._index.add(slices.episode_id[owner], step)


class Futures(_Indexed):
    """For hindsight: looks up a goal that an episode achieved at a given step or later."""

    def __init__(self, store: Store, achieved: Sequence[str]) -> None:
        """`achieved` are the leaves of that goal."""
        super().__init__(store)
        self._achieved = achieved

    def read(self, places: Array) -> Columns:
        return self.store.transitions(places) | self._index.names(places)

    def look_up(self, request: LookUpRequest, rng: np.random.Generator) -> LookUpResponse:
        """How many such steps this shard has; and, if any, the goal after a random one."""
        asked = decode_table(request.questions, STEP_NAME)
        first, count = self._index.find(asked[EPISODE_ID], asked[STEP], None)
        held = count > 0
        places = self._index.places(first[held] + rng.integers(count[held]))
        goals = self.store.following(places, self._achieved)
        return LookUpResponse(answers=encode_columns({STEPS: count}), found=encode_columns(goals))


class Stretches(_Indexed):
    """For memory: looks up the steps of a stretch of an episode."""

    def read(self, places: Array) -> Columns:
        return self._index.names(places) | {MEMORY: self.store.steps(places, MEMORY)}

    def look_up(self, request: LookUpRequest, rng: np.random.Generator) -> LookUpResponse:
        """The steps that this shard has, and the memory before each stretch that begins here."""
        asked = decode_table(request.questions, STRETCH)
        first, count = self._index.find(asked[EPISODE_ID], asked[STEP], asked[STEPS])
        question, within = _spread(count)
        places = self._index.places(first[question] + within)
        offset = self._index.names(places)[STEP] - asked[STEP][question]

        stored = self.store.steps(places[offset == 0], MEMORY)
        memory = np.zeros((len(count), *stored.shape[1:]), stored.dtype)
        memory[question[offset == 0]] = stored

        # Where the shard's steps break off, the observations that the last window covers follow.
        length = self.store.lengths(places)
        is_last = (np.diff(question, append=-1) != 0) | (np.diff(offset, append=0) != 1)
        row, later = _spread(1 + length * is_last)
        found = self.store.sequence_steps(places[row], later)
        found |= {QUESTION: question[row], OFFSET: offset[row] + later}
        found[LENGTH] = length[row] * (later == 0)
        return LookUpResponse(answers=encode_columns({MEMORY: memory}), found=encode_columns(found))


def _spread(counts: Array) -> tuple[Array, Array]:
    """For counts [2, 1], the owners [0, 0, 1] and the places within each, [0, 1, 0]."""
    return np.repeat(np.arange(len(counts)), counts), places_within(counts)
