"""Records the steps of N envs side by side, and cuts them into episode slices."""

import numpy as np

from paceline_actors.env_batch import Outcome
from paceline_core.columns import Array, Columns, allocate, put, take
from paceline_core.fragment import REWARD, Ending, Experience, Schema, Slices


class Tape:
    """Time-major buffers, [context + length, N]. The leading rows keep the steps before a cut."""

    def __init__(
        self, schema: Schema, first_obs: Columns, length: int, context: int, first_episode_id: int
    ) -> None:
        envs = len(next(iter(first_obs.values())))
        rows = context + length
        self._schema = schema
        self._context = context
        self._row = context
        self._obs = allocate(schema.observations, rows + 1, envs)
        self._final_obs = allocate(schema.observations, rows, envs)
        self._steps = allocate(schema.steps, rows, envs)
        self._terminated, self._truncated, self._real = np.zeros((3, rows, envs), bool)
        put(self._obs, context, first_obs)

        # The episode under way in each env, as of the last cut. An id is given with its first step.
        self._episode_id = np.zeros(envs, np.int64)
        self._episode_steps = np.zeros(envs, np.int64)
        self._episode_return = np.zeros(envs)
        self.next_episode_id = first_episode_id
        self.first = np.ones(envs, bool)  # whether each env's `obs` begins an episode

    @property
    def full(self) -> bool:
        return self._row == len(self._steps[REWARD])

    @property
    def obs(self) -> Columns:
        """What the envs show now, [N, ...]."""
        return take(self._obs, self._row)

    def record_actions(self, actions: Columns) -> None:
        """Call this before the envs step, since an env may change the array that it is given."""
        put(self._steps, self._row, actions)

    def record_outcome(self, outcome: Outcome) -> None:
        row = self._row
        self._steps[REWARD][row] = outcome.reward
        self._terminated[row], self._truncated[row] = outcome.terminated, outcome.truncated
        self._real[row] = outcome.real
        self.first = outcome.between_episodes
        if np.count_nonzero(self.first):
            put(self._final_obs, row, outcome.final_obs)  # of which only the ended are ever read
        put(self._obs, row + 1, outcome.obs)
        self._row += 1

    def cut(self) -> Experience:
        """Empties the tape into slices, ordered by env and then by time."""
        context = np.minimum(self._episode_steps, self._context)
        real = self._real[: self._row]
        real[: self._context] = np.arange(self._context, 0, -1)[:, None] <= context
        env, row = np.nonzero(real.T)
        cells = row * len(self.first) + env
        endings = self._terminated.take(cells) * np.uint8(Ending.TERMINATED)
        endings |= self._truncated.take(cells) * np.uint8(Ending.TRUNCATED)
        last = np.flatnonzero((endings != 0) | (row == self._row - 1))
        steps = _gathered(self._steps, cells)
        slices = self._slices(env, row, last, steps[REWARD], context, endings[last])

        # Each slice closes with what its env showed next, or with its episode's true last.
        closing, ended = last + np.arange(1, len(last) + 1), slices.ending != Ending.UNFINISHED
        places = np.empty(len(row) + len(last), np.int64)
        places[slices.observation_rows()], places[closing] = cells, cells[last] + len(self.first)
        observations = _gathered(self._obs, places)
        put(observations, closing[ended], _gathered(self._final_obs, cells[last[ended]]))

        self._carry_over(slices, env[last], ~ended)
        return Experience(slices, observations, steps)

    def _slices(
        self, env: Array, row: Array, last: Array, reward: Array, context: Array, ending: Array
    ) -> Slices:
        """The slice table. `env`, `row` and `reward` have one entry for each recorded step.

        `last` indexes the step that ends each slice, `ending` says how, and `context` is by env.
        """
        step_rows = np.diff(last, prepend=-1)
        first = last - step_rows + 1
        owner = env[first]
        # Only an env's first slice can go on with an episode from before the last cut.
        goes_on = (row[first] <= self._context) & (self._episode_steps[owner] > 0)
        slice_context = np.where(goes_on, context[owner], 0)

        episode_id = np.where(
            goes_on, self._episode_id[owner], self.next_episode_id + np.cumsum(~goes_on) - 1
        )
        own_reward = np.add.reduceat(np.where(row >= self._context, reward, 0.0), first)
        return Slices(
            episode_id=episode_id,
            first_step=np.where(goes_on, self._episode_steps[owner], 0),
            length=step_rows - slice_context,
            context=slice_context,
            ending=ending,
            episode_return=np.where(goes_on, self._episode_return[owner], 0.0) + own_reward,
        )

    def _carry_over(self, slices: Slices, owner: Array, unfinished: Array) -> None:
        """Remembers unfinished episodes, and moves the newest rows to the front as context."""
        self.next_episode_id += int(np.count_nonzero(slices.first_step == 0))
        self._episode_steps[:] = 0
        envs = owner[unfinished]
        self._episode_id[envs] = slices.episode_id[unfinished]
        self._episode_steps[envs] = (slices.first_step + slices.length)[unfinished]
        self._episode_return[envs] = slices.episode_return[unfinished]

        first = self._row - self._context
        put(self._obs, slice(self._context + 1), take(self._obs, slice(first, self._row + 1)))
        put(self._steps, slice(self._context), take(self._steps, slice(first, self._row)))
        self._row = self._context


def _gathered(buffers: Columns, cells: Array) -> Columns:
    """Of [rows, N, ...], in one copy. Cells are numbered row by row."""
    return {
        name: buffer.reshape(buffer.shape[0] * buffer.shape[1], *buffer.shape[2:]).take(cells, 0)
        for name, buffer in buffers.items()
    }
