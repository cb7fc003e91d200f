"""Steps many envs as one, whether they are plain envs or a native vector env.

Every step begins here: `PlainEnvs.step` calls `env.step`, and the collector records the result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode

from paceline_actors.envs import atari, vector
from paceline_actors.envs.infos import EpisodeInfo, info_of_one
from paceline_actors.envs.layers import (
    Env,
    NativeEnv,
    has_time_limit,
    mask_method_of,
    spaces_of,
    with_masks_in_info,
)
from paceline_actors.envs.source import EnvSource
from paceline_core.errors import RunError
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.spaces.codec import MASK, OBS, Spaces, observation_columns
from paceline_core.spaces.columns import Array, Columns, allocate, put, take


class StepResult(NamedTuple):
    """One step of N envs. Every array is [N, ...], and valid only until the next step."""

    obs: Columns  # what to act on next
    final_obs: Columns  # where an episode ended, its true last observation
    reward: Array
    terminated: Array
    truncated: Array
    stepped: Array  # False where the env ignored its action, because it was paused or resetting
    life_lost: Array | None = None  # under Atari's `terminal_on_life_loss`

    @property
    def between_episodes(self) -> Array:
        """True where the next step that the env really takes is the first of an episode."""
        between: Array = np.logical_or(self.terminated, self.truncated) | ~self.stepped
        return between


class EnvBatch(Protocol):
    """N envs that are stepped together."""

    episode_info: EpisodeInfo

    def reset(self, seeds: Sequence[int]) -> Columns:
        """Starts a new episode in each env, with one seed for each."""

    def step(self, actions: Columns, paused: Array | None = None) -> StepResult:
        """Steps every env but the paused ones. Ended episodes restart by themselves."""

    @property
    def has_time_limit(self) -> bool: ...

    def close(self) -> None: ...


def open_envs(
    source: EnvSource,
    spaces: Spaces,
    indices: range,
    worker_index: int = 0,
    native: bool = True,
    heartbeat: Heartbeat | None = None,
) -> EnvBatch:
    """Makes an env for each index; with `native`, as one vector env if that can stand for them."""
    heartbeat = heartbeat or Heartbeat()
    heartbeat.enter_env()
    if native and (batched := source.make_native(len(indices), worker_index)):
        with ExitStack() as unless_it_is_used:
            unless_it_is_used.callback(batched.close)
            if _can_stand_for_plain_envs(batched, source, spaces):
                _check_spaces(batched, spaces)
                native_envs = NativeEnvs(batched, source, spaces, heartbeat)
                unless_it_is_used.pop_all()
                heartbeat.leave_env()
                return native_envs
    with ExitStack() as unless_all_are_made:
        envs = []
        for index in indices:
            heartbeat.enter_env()
            envs.append(env := source.make(worker_index, index))
            unless_all_are_made.callback(env.close)
            unless_all_are_made.callback(heartbeat.enter_env)
            _check_spaces(env, spaces)
        unless_all_are_made.pop_all()
    heartbeat.leave_env()
    return PlainEnvs(envs, source, spaces, heartbeat)


class PlainEnvs:
    """Ordinary envs, stepped in a loop. Each is reset as soon as its episode ends."""

    def __init__(
        self, envs: Sequence[Env], source: EnvSource, spaces: Spaces, heartbeat: Heartbeat
    ) -> None:
        self.episode_info = EpisodeInfo(source.info_keys)
        self._source = source
        self._heartbeat = heartbeat
        self._envs = [*map(with_masks_in_info, envs)] if spaces.mask_source == "info" else envs
        self._spaces = spaces
        self._choices = spaces.observation.choices
        count = len(envs)
        lost = np.zeros(count, bool) if source.marks_lost_lives else None
        if lost is not None:
            self._envs = [atari.NotesLostLives(env, lost, at) for at, env in enumerate(self._envs)]
        self._result = StepResult(
            obs=allocate(spaces.observation_layout, count),
            final_obs=allocate(spaces.observation_layout, count),
            reward=np.zeros(count),
            terminated=np.zeros(count, bool),
            truncated=np.zeros(count, bool),
            stepped=np.ones(count, bool),
            life_lost=lost,
        )
        self._is_one_array = [*self._result.obs] == [OBS]  # with no other leaf, and no mask
        first_column = next(iter(self._result.obs.values()))
        self._obs_rows = [first_column[index, ...] for index in range(count)]

    def reset(self, seeds: Sequence[int]) -> Columns:
        for index, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            self._heartbeat.enter_env()
            obs, info = self._source.reset(env, seed)
            put(self._result.obs, index, observation_columns(self._spaces, obs, info))
        self._heartbeat.leave_env()
        self._spaces.observation.check_choices(self._result.obs)
        return self._result.obs

    def step(self, actions: Columns, paused: Array | None = None) -> StepResult:
        """This loop can cost more than a small env does, so it avoids calls and look-ups."""
        out, heartbeat, is_one_array = self._result, self._heartbeat, self._is_one_array
        out.stepped[:] = True if paused is None else ~paused
        out.terminated[:] = out.truncated[:] = False
        rewards, ndarray = out.reward, np.ndarray
        dtype, shape = self._obs_rows[0].dtype, self._obs_rows[0].shape
        each_action = self._spaces.each_action(actions)
        turns = zip(range(len(rewards)), self._envs, each_action, self._obs_rows, strict=True)

        heartbeat.enter_env()
        for index, env, action, row in turns if paused is None else compress(turns, out.stepped):
            heartbeat.env_index = index  # shows progress, as `enter_env` would
            returned = env.step(action)
            try:
                obs, reward, terminated, truncated, info = returned
            except (TypeError, ValueError):
                raise vector.bad_step_error(returned) from None
            # Some envs return their reward as an array of one number.
            rewards[index] = reward.item() if type(reward) is ndarray else reward
            if terminated or truncated:
                out.terminated[index], out.truncated[index] = terminated, truncated
                obs, info = self._reset_after_episode(index, obs, info or {})
            if not is_one_array or (info and MASK in info):
                put(out.obs, index, observation_columns(self._spaces, obs, info or {}))
            elif type(obs) is ndarray and obs.dtype is dtype and obs.shape == shape:
                row[...] = obs  # the usual case, which needs no further check
            else:
                row[...] = self._spaces.observation.arrays(obs)[OBS]
        heartbeat.leave_env()

        for name in self._choices:
            self._spaces.observation.check_choice(name, out.obs[name])
        return out

    @property
    def has_time_limit(self) -> bool:
        return has_time_limit(vector.vector_or_self(self._envs[0]))

    def close(self) -> None:
        with ExitStack() as closing:  # all of them, even if one raises
            for env in self._envs:
                closing.callback(env.close)
                closing.callback(self._heartbeat.enter_env)  # each close gets its own time-out

    def _reset_after_episode(
        self, index: int, obs: Any, info: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Copies the last observation first, since the reset may write over the same array."""
        last = observation_columns(self._spaces, obs, info, final=True)
        put(self._result.final_obs, index, last)
        for name in self._choices:
            self._spaces.observation.check_choice(name, last[name])
        self.episode_info.note(info)
        self._heartbeat.enter_env()
        return self._source.reset(self._envs[index])


class NativeEnvs:
    """A vector env, in any of its autoreset modes."""

    def __init__(
        self, env: NativeEnv, source: EnvSource, spaces: Spaces, heartbeat: Heartbeat
    ) -> None:
        self.episode_info = EpisodeInfo(source.info_keys)
        self.env = env
        self._source = source
        self._heartbeat = heartbeat
        self._spaces = spaces
        self._choices = spaces.observation.choices
        self._mode = vector.stepping_mode(env)
        self._mask_method: Callable[[], Any] | None = None
        if spaces.mask_source == "info":
            vector.put_masks_in_info(env)
        self._obs = allocate(spaces.observation_layout, env.num_envs)
        self._final_obs = allocate(spaces.observation_layout, env.num_envs)
        self._all = np.ones(env.num_envs, bool)
        self._resetting = ~self._all  # the envs whose next step is a reset, under NEXT_STEP

    def reset(self, seeds: Sequence[int]) -> Columns:
        self._heartbeat.enter_env()
        obs, info = self._source.reset(self.env, vector.seed_for(self.env, seeds))
        if self._spaces.mask_source == "info" and MASK not in info:
            self._mask_method = mask_method_of(self.env)
        self._resetting = ~self._all
        self._store(obs, info)
        self._heartbeat.leave_env()
        return self._obs

    def step(self, actions: Columns, paused: Array | None = None) -> StepResult:
        assert paused is None, "the envs of a vector env cannot pause"
        self._heartbeat.enter_env()
        returned = self.env.step(self._spaces.action.unflatten(actions))
        obs, reward, terminated, truncated, info = vector.checked_step(returned, len(self._all))
        stepped, final_obs = ~self._resetting, self._final_obs
        ended = (terminated | truncated) & stepped
        if has_ended := np.count_nonzero(ended):
            vector.check_ending(self._mode, info)

        if self._mode is AutoresetMode.SAME_STEP:
            self._store(obs, info)
            for index in np.flatnonzero(ended).tolist():
                self._end_episode(index, *vector.final_step(self.env, info, index))
        else:
            self._store(obs, info, ended=ended, terminated=terminated)
            if keys := self.episode_info.outer_keys:
                for index in np.flatnonzero(ended).tolist():
                    self.episode_info.note(info_of_one(info, index, keys))
            if self._mode is AutoresetMode.NEXT_STEP:
                self._resetting, final_obs = ended, self._obs
            elif has_ended:  # the reset may clear the env's own arrays
                reward, terminated, truncated = reward.copy(), terminated.copy(), truncated.copy()
                put(final_obs, ended, take(self._obs, ended))
                self._heartbeat.enter_env()
                self._store(*self._source.reset(self.env, only=ended), only=ended)
        self._heartbeat.leave_env()
        return StepResult(self._obs, final_obs, reward, terminated, truncated, stepped)

    @property
    def has_time_limit(self) -> bool:
        return has_time_limit(self.env)

    def close(self) -> None:
        self.env.close()

    def _store(
        self,
        obs: Any,
        info: Mapping[str, Any],
        only: Array | None = None,
        ended: Array | None = None,
        terminated: Array | None = None,
    ) -> None:
        """Copies what all envs show, or `only` some. Those that have `ended` need no mask."""
        spaces = self._spaces
        leaves = spaces.observation.arrays(obs, len(self._all))
        kept = leaves if only is None else take(leaves, only)
        put(self._obs, ... if only is None else only, kept)
        for name in self._choices:
            spaces.observation.check_choice(name, kept[name])
        if spaces.mask_source is None:
            return
        if self._mask_method and MASK not in info:
            info = {MASK: self._mask_method()}
            if terminated is not None:  # where plain envs are not asked
                info[f"_{MASK}"] = ~terminated
        for index in np.flatnonzero(self._all if only is None else only).tolist():
            one = spaces.observation.unflatten(take(leaves, index))
            own, final = info_of_one(info, index, [MASK]), ended is not None and ended[index]
            self._obs[MASK][index] = observation_columns(spaces, one, own, final)[MASK]

    def _end_episode(self, index: int, obs: Any, info: Mapping[str, Any]) -> None:
        last = observation_columns(self._spaces, obs, info, final=True)
        self._spaces.observation.check_choices(last)
        put(self._final_obs, index, last)
        self.episode_info.note(info)


def _can_stand_for_plain_envs(env: NativeEnv, source: EnvSource, spaces: Spaces) -> bool:
    if source.options and vector.stepping_mode(env) is not AutoresetMode.DISABLED:
        return False  # it resets by itself, and so without the options
    if source.is_vector_only:
        return True
    # Some vector forms add preprocessing, which shows in their spaces, or leave out the masks.
    if not spaces_of(env).declared_alike(spaces):
        return False
    if spaces.mask_source != "info" or mask_method_of(env):
        return True
    return MASK in source.reset(env, seed=0)[1]


def _check_spaces(env: Env | NativeEnv, spaces: Spaces) -> None:
    if change := spaces_of(env).declared_difference(spaces):
        raise RunError(f"the env's spaces are not those of the policy: {change}")
