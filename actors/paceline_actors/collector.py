"""Steps envs into a rollout buffer, and cuts that into episode slices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from paceline_actors.envs.batch import EnvBatch, Outcome
from paceline_core.data.fragment import (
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

# From observations, and whether each begins an episode, to actions and what is kept with them.
Choose = Callable[[Columns, Array], Columns]


# Records the steps of N envs side by side, and cuts them into episode slices.


class RolloutBuffer:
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
        """Empties the rollout buffer into slices, ordered by env and then by time."""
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


# Steps envs onto a rollout buffer. The two batch modes are two rules for where a fragment ends.


class Collector(Protocol):
    def collect(self, choose: Choose, stopped: Callable[[], bool]) -> Experience | None:
        """One fragment's experience, with at least one step; or None once `stopped`."""


class FixedLength:
    """A fragment is one full rollout buffer."""

    def __init__(self, envs: EnvBatch, rollout_buffer: RolloutBuffer) -> None:
        self._envs = envs
        self._rollout_buffer = rollout_buffer

    def collect(self, choose: Choose, stopped: Callable[[], bool]) -> Experience | None:
        while not stopped():
            _step(self._envs, self._rollout_buffer, choose, paused=None)
            # A short rollout buffer of a native vector env may hold nothing but resets.
            if self._rollout_buffer.full and (experience := self._rollout_buffer.cut()).num_steps:
                return experience
        return None


class WholeEpisodes:
    """Each env pauses at its first episode end at or past `quota` steps.

    The rollout buffer is cut whenever it fills, so that envs which pause take no memory meanwhile.
    """

    def __init__(
        self, envs: EnvBatch, rollout_buffer: RolloutBuffer, quota: int, sent: Schema
    ) -> None:
        """`sent` is the columns that a fragment will have on the wire."""
        self._envs = envs
        self._rollout_buffer = rollout_buffer
        self._quota = quota
        self._sent = sent

    def collect(self, choose: Choose, stopped: Callable[[], bool]) -> Experience | None:
        pieces: list[Experience] = []
        paused: Array | None = None
        ticks = steps = episodes = 0
        while not stopped():
            outcome = _step(self._envs, self._rollout_buffer, choose, paused)
            if (ticks := ticks + 1) >= self._quota:
                paused = outcome.between_episodes
            done = paused is not None and paused.all()
            if done or self._rollout_buffer.full:
                pieces.append(piece := self._rollout_buffer.cut())
                steps += piece.num_steps
                episodes += int(np.count_nonzero(piece.slices.ending))
                self._check_size(steps, episodes)
            if done:
                return _joined(pieces)
        return None

    def _check_size(self, steps: int, episodes: int) -> None:
        if self._sent.experience_bytes(steps, episodes) > MAX_PAYLOAD_BYTES:
            raise RunError(
                "under batch_mode=complete_episodes, a fragment has outgrown the "
                f"{MAX_MESSAGE_BYTES >> 20:,} MiB that a message holds; use truncate_episodes, "
                "a lower num_envs_per_worker, or a time limit on the env"
            )


def refuse_not_finite(experience: Experience) -> None:
    if found := find_not_finite(experience):
        raise EnvError(str(found[0]))


def _step(
    envs: EnvBatch, rollout_buffer: RolloutBuffer, choose: Choose, paused: Array | None
) -> Outcome:
    # Checked at once, so that neither the policy nor the env is blamed for the other's numbers.
    if not all(map(is_finite, (obs := rollout_buffer.obs).values())):
        refuse_not_finite(rollout_buffer.cut())
        raise EnvError(f"obs is not finite at step 0 of episode {rollout_buffer.next_episode_id}")
    if not all(map(is_finite, (actions := choose(obs, rollout_buffer.first)).values())):
        if (
            largest := max(float(np.abs(each).max(initial=0)) for each in obs.values())
        ) > _HUGE_OBS:
            raise EnvError(f"an obs of {largest:g} overflows in the policy")
        raise DivergedError("the policy's actions are no longer finite")
    rollout_buffer.record_actions(actions)
    rollout_buffer.record_outcome(outcome := envs.step(actions, paused))
    return outcome


def _joined(pieces: Sequence[Experience]) -> Experience:
    """One slice for each episode, from consecutive cuts that hold all of it and no context."""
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
