"""Records the turns of one policy's agents, and cuts their lives into episode slices."""

from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from paceline_actors.envs.games import Turn
from paceline_core.data.fragment import REWARD, SLICE_LAYOUT, Ending, Experience, Schema, Slices
from paceline_core.spaces.columns import Columns, allocate, put, take

_FIRST_ROWS = 64


@dataclass(slots=True, eq=False)
class Life:
    """One agent, from when it joins a game until it ends: an episode."""

    agent: str
    env: int
    slot: int  # its place among all of its policy's agents in all of the worker's envs
    episode_id: int
    trained: bool  # False for a frozen opponent, of which only the latest turn is kept
    rows: list[int] = field(default_factory=list)  # its turns that the table holds
    steps: int = 0  # those that a later turn has closed
    steps_sent: int = 0
    episode_return: float = 0.0
    ending: Ending = Ending.UNFINISHED


class TurnTable:
    """A row for each turn: what the agent saw, what it did, and the reward until its next turn.

    So a life's last row is a step that is still open, or its final observation.
    """

    def __init__(self, schema: Schema, context: int) -> None:
        self.obs = allocate(schema.observations, _FIRST_ROWS)
        self.steps = allocate(schema.steps, _FIRST_ROWS)
        self.closed_steps = 0  # of trained agents, since the last cut
        self.lives: list[Life] = []
        self._context = context
        self._used = 0

    def add(self, life: Life, turn: Turn) -> int:
        """Closes the life's open step. Gives the row in which to put the turn's observation."""
        rows = life.rows
        if turn.terminated or turn.truncated:
            life.ending = Ending(turn.terminated | turn.truncated << 1)
        if not rows:
            self.lives.append(life)  # a reward from before its first action belongs to no step
        else:
            life.steps += 1
            if not life.trained:
                return rows[0]
            self.steps[REWARD][rows[-1]] = turn.reward
            life.episode_return += turn.reward
            self.closed_steps += 1
        row = self._used
        if row == len(self.steps[REWARD]):
            self.obs, self.steps = _doubled(self.obs), _doubled(self.steps)
        self._used += 1
        rows.append(row)
        return row

    def cut(self) -> tuple[Experience, list[str]]:
        """The steps closed since the last cut, and the agent of each slice."""
        lives = [life for life in self.lives if life.trained and life.steps > life.steps_sent]
        table = np.array([*map(_slice_of, lives)], _SLICE)
        slices = Slices(**{name: table[name].copy() for name in SLICE_LAYOUT})
        rows = np.fromiter(chain.from_iterable(life.rows for life in lives), np.int64)
        steps = take(self.steps, rows[slices.observation_rows()])
        experience = Experience(slices, take(self.obs, rows), steps)
        self._carry_over()
        return experience, [life.agent for life in lives]

    def _carry_over(self) -> None:
        """Moves each open step to the front, with the steps that will be its context."""
        self.lives = [life for life in self.lives if not life.ending]
        kept: list[int] = []
        for life in self.lives:
            first = len(kept)
            kept += life.rows[-1 - self._context :]
            life.rows, life.steps_sent = [*range(first, len(kept))], life.steps
        for columns in self.obs, self.steps:
            put(columns, slice(len(kept)), take(columns, np.array(kept, np.int64)))
        self._used, self.closed_steps = len(kept), 0


_SLICE = np.dtype([(name, kind.dtype) for name, kind in SLICE_LAYOUT.items()])


def _slice_of(life: Life) -> tuple[int, int, int, int, int, float]:
    """In the order of `SLICE_LAYOUT`."""
    length = life.steps - life.steps_sent
    context = len(life.rows) - 1 - length
    return life.episode_id, life.steps_sent, length, context, life.ending, life.episode_return


def _doubled(columns: Columns) -> Columns:
    return {name: np.concatenate([each, np.zeros_like(each)]) for name, each in columns.items()}
