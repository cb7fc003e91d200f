"""Steps envs into a rollout buffer, and cuts that into episode slices.

There is one collector for each `batch_mode`. They differ only in where a fragment ends.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from paceline_actors.envs.batch import EnvBatch, StepResult
from paceline_core.data.fragment import (
    LIFE_LOST,
    REWARD,
    Ending,
    Experience,
    Schema,
    Slices,
    find_not_finite,
    is_finite,
)
from paceline_core.errors import DivergedError, EnvError, RunError
from paceline_core.rpc.transport import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES
from paceline_core.spaces.columns import Array, Columns, allocate, concatenate, put, take

_HUGE_OBS = 1e15  # its square is near the end of float32, so sound weights may overflow on it

# Maps observations, and whether each begins an episode, to actions and the columns kept with them.
Choose = Callable[[Columns, Array], Columns]


class FixedLengthCollector:
    """Ends a fragment when the buffer is full, for `truncate_episodes`."""

    def __init__(self, envs: EnvBatch, buffer: RolloutBuffer) -> None:
        self._envs = envs
        self._buffer = buffer

    def collect(self, choose: Choose, stopped: Callable[[], bool]) -> Experience | None:
        """One fragment's experience, with at least one step; or None once `stopped`."""
        while not stopped():
            _step(self._envs, self._buffer, choose)
            # With a native vector env, a short buffer may hold nothing but resets.
            if self._buffer.full and (experience := self._buffer.cut()).num_steps:
                return experience
        return None


class WholeEpisodeCollector:
    """Pauses each env at its first episode end from `min_steps` on, for `complete_episodes`.

    The buffer is cut whenever it fills, so paused envs take no memory while the others go on.
    """

    def __init__(
        self, envs: EnvBatch, buffer: RolloutBuffer, min_steps: int, schema: Schema
    ) -> None:
        """`schema` has the columns that are sent, which give the size of a fragment."""
        self._envs = envs
        self._buffer = buffer
        self._min_steps = min_steps
        self._schema = schema

    def collect(self, choose: Choose, stopped: Callable[[], bool]) -> Experience | None:
        pieces: list[Experience] = []
        paused: Array | None = None
        calls = steps = episodes = 0
        while not stopped():
            result = _step(self._envs, self._buffer, choose, paused)
            if (calls := calls + 1) >= self._min_steps:
                paused = result.between_episodes
            done = paused is not None and paused.all()
            if done or self._buffer.full:
                pieces.append(piece := self._buffer.cut())
                steps += piece.num_steps
                episodes += int(np.count_nonzero(piece.slices.ending))
                refuse_oversized(self._schema.experience_bytes(steps, episodes))
            if done:
                return _join_episodes(pieces)
        return None


def refuse_oversized(nbytes: int) -> None:
    if nbytes > MAX_PAYLOAD_BYTES:
        raise RunError(
            "under batch_mode=complete_episodes, a fragment has outgrown the "
            f"{MAX_MESSAGE_BYTES >> 20:,} MiB that a message holds; use truncate_episodes, "
            "a lower num_envs_per_worker, or a time limit on the env"
        )


def _step(
    envs: EnvBatch, buffer: RolloutBuffer, choose: Choose, paused: Array | None = None
) -> StepResult:
    """Chooses actions, steps the envs with them, and records both."""
    # Each side's numbers are checked at once, so that the policy is not blamed for the env's.
    obs = buffer.obs
    if not all(map(is_finite, obs.values())):
        refuse_not_finite(buffer.cut())
        raise EnvError(f"obs is not finite at step 0 of episode {buffer.next_episode_id}")
    actions = choose(obs, buffer.first)
    refuse_diverged_actions(actions, obs)
    buffer.record_actions(actions)
    buffer.record_result(result := envs.step(actions, paused))
    return result


def refuse_diverged_actions(actions: Columns, obs: Columns) -> None:
    if not all(map(is_finite, actions.values())):
        largest = max(float(np.abs(each).max(initial=0)) for each in obs.values())
        if largest > _HUGE_OBS:
            raise EnvError(f"an obs of {largest:g} overflows in the policy")
        raise DivergedError("the policy's actions are no longer finite")


class RolloutBuffer:
    """Records the steps of N envs in time-major arrays, [context + length, N, ...].

    The first `context` rows keep the last steps from before the previous cut.
    """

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
        self._terminated, self._truncated, self._stepped = np.zeros((3, rows, envs), bool)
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

    def record_result(self, result: StepResult) -> None:
        row = self._row
        self._steps[REWARD][row] = result.reward
        if result.life_lost is not None:
            self._steps[LIFE_LOST][row] = result.life_lost
        self._terminated[row], self._truncated[row] = result.terminated, result.truncated
        self._stepped[row] = result.stepped
        self.first = result.between_episodes
        if np.count_nonzero(self.first):
            put(self._final_obs, row, result.final_obs)  # read only where an episode ended
        put(self._obs, row + 1, result.obs)
        self._row += 1

    def cut(self) -> Experience:
        """Empties the buffer into slices, ordered by env and then by time."""
        # Find the cells that hold steps, context included, and the last one of each slice.
        context = np.minimum(self._episode_steps, self._context)
        stepped = self._stepped[: self._row]
        stepped[: self._context] = np.arange(self._context, 0, -1)[:, None] <= context
        env, row = np.nonzero(stepped.T)
        cells = row * len(self.first) + env
        endings = self._terminated.take(cells) * np.uint8(Ending.TERMINATED)
        endings |= self._truncated.take(cells) * np.uint8(Ending.TRUNCATED)
        last = np.flatnonzero((endings != 0) | (row == self._row - 1))
        steps = _gather(self._steps, cells)
        slices = self._slices(env, row, last, steps[REWARD], context, endings[last])

        # A slice's closing observation is its env's next one, or its episode's final one.
        closing, ended = last + np.arange(1, len(last) + 1), slices.ending != Ending.UNFINISHED
        places = np.empty(len(row) + len(last), np.int64)
        places[slices.observation_rows()], places[closing] = cells, cells[last] + len(self.first)
        observations = _gather(self._obs, places)
        put(observations, closing[ended], _gather(self._final_obs, cells[last[ended]]))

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
        continues = (row[first] <= self._context) & (self._episode_steps[owner] > 0)
        slice_context = np.where(continues, context[owner], 0)

        episode_id = np.where(
            continues, self._episode_id[owner], self.next_episode_id + np.cumsum(~continues) - 1
        )
        own_reward = np.add.reduceat(np.where(row >= self._context, reward, 0.0), first)
        return Slices(
            episode_id=episode_id,
            first_step=np.where(continues, self._episode_steps[owner], 0),
            length=step_rows - slice_context,
            context=slice_context,
            ending=ending,
            episode_return=np.where(continues, self._episode_return[owner], 0.0) + own_reward,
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


def refuse_not_finite(experience: Experience) -> None:
    if found := find_not_finite(experience):
        raise EnvError(str(found[0]))


def _gather(buffers: Columns, cells: Array) -> Columns:
    """Copies cells out of [rows, N, ...] arrays. Cells are numbered row by row."""
    return {
        name: buffer.reshape(buffer.shape[0] * buffer.shape[1], *buffer.shape[2:]).take(cells, 0)
        for name, buffer in buffers.items()
    }


def _join_episodes(pieces: Sequence[Experience]) -> Experience:
    """Joins consecutive cuts, which have no context, into one slice for each episode."""
    parts = Slices(**concatenate([vars(piece.slices) for piece in pieces]))
    step_order = np.argsort(np.repeat(parts.episode_id, parts.length), kind="stable")
    # Where an episode goes on, a part's closing observation is the next part's first.
    repeats = (np.cumsum(parts.length + 1) - 1)[parts.ending == 0]
    observation_order = np.argsort(np.repeat(parts.episode_id, parts.length + 1), kind="stable")
    observation_order = observation_order[~np.isin(observation_order, repeats)]

    finals = np.flatnonzero(parts.ending)
    last = Slices(**take(vars(parts), finals[np.argsort(parts.episode_id[finals])]))
    return Experience(
        replace(last, first_step=0 * last.first_step, length=last.first_step + last.length),
        take(concatenate([piece.observations for piece in pieces]), observation_order),
        take(concatenate([piece.steps for piece in pieces]), step_order),
    )
