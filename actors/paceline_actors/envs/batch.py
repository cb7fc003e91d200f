"""Steps many envs as one, whether they are plain envs or a native vector env.

Every step begins here: `PlainEnvs.step` calls `env.step`, and the collector records the result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import Wrapper

from paceline_actors.envs.infos import EpisodeInfo, info_of_one
from paceline_actors.envs.source import (
    STEP_RULE,
    Env,
    EnvSource,
    NativeEnv,
    has_time_limit,
    mask_method_of,
    spaces_of,
)
from paceline_core.errors import BadValueError, RunError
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
    """Makes an env for each index; with `native`, as one vector env if that is the same env."""
    heartbeat = heartbeat or Heartbeat()
    heartbeat.enter_env()
    # A vector env resets by itself, and so without the options.
    native = (native and not source.options) or not source.has_plain_form
    if native and (vector := source.make_native(len(indices), worker_index)):
        if not source.has_plain_form or _is_the_same_env(vector, source, spaces):
            _check_spaces(vector, spaces)
            heartbeat.leave_env()
            return NativeEnvs(vector, source, spaces, heartbeat)
        vector.close()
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
        self._envs = [_with_masks(env) for env in envs] if spaces.mask_source == "info" else envs
        self._spaces = spaces
        self._choices = spaces.observation.choices
        count = len(envs)
        self._result = StepResult(
            obs=allocate(spaces.observation_layout, count),
            final_obs=allocate(spaces.observation_layout, count),
            reward=np.zeros(count),
            terminated=np.zeros(count, bool),
            truncated=np.zeros(count, bool),
            stepped=np.ones(count, bool),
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
                raise _bad_step_error(returned) from None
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
        return has_time_limit(self._envs[0])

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
    """An env's own vector form, which spends the step after an episode's end on the reset."""

    def __init__(
        self, env: NativeEnv, source: EnvSource, spaces: Spaces, heartbeat: Heartbeat
    ) -> None:
        self.episode_info = EpisodeInfo(source.info_keys)
        self._source = source
        self._mask_method = mask_method_of(env)
        self._heartbeat = heartbeat
        self._env = env
        self._spaces = spaces
        self._obs = allocate(spaces.observation_layout, env.num_envs)
        self._resetting = np.zeros(env.num_envs, bool)

    def reset(self, seeds: Sequence[int]) -> Columns:
        self._heartbeat.enter_env()
        obs, info = self._source.reset(self._env, seeds[0])  # native forms take one seed for all
        self._heartbeat.leave_env()
        self._resetting[:] = False
        self._store_obs(obs, info)
        return self._obs

    def step(self, actions: Columns, paused: Array | None = None) -> StepResult:
        assert paused is None, "the envs of a vector env cannot pause"
        self._heartbeat.enter_env()
        result = self._env.step(self._spaces.action.unflatten(actions))
        self._heartbeat.leave_env()
        if len(result) != 5:
            raise _bad_step_error(result)
        obs, info = result[0], result[4]
        reward, terminated, truncated = map(np.asarray, result[1:4])
        if not reward.shape == terminated.shape == truncated.shape == self._resetting.shape:
            raise BadValueError("reward, terminated and truncated must have one entry for each env")
        stepped = ~self._resetting
        self._resetting = np.logical_or(terminated, truncated) & stepped
        self._store_obs(obs, info)
        if keys := self.episode_info.outer_keys:
            for index in np.flatnonzero(self._resetting).tolist():
                self.episode_info.note(info_of_one(info, index, keys))
        return StepResult(self._obs, self._obs, reward, terminated, truncated, stepped)

    @property
    def has_time_limit(self) -> bool:
        return has_time_limit(self._env)

    def close(self) -> None:
        self._env.close()

    def _store_obs(self, obs: Any, info: Mapping[str, Any]) -> None:
        spaces = self._spaces
        put(self._obs, ..., leaves := spaces.observation.arrays(obs, self._env.num_envs))
        spaces.observation.check_choices(leaves)
        if spaces.mask_source is not None:
            if self._mask_method and MASK not in info:
                info = {MASK: self._mask_method()}
            for index, final in enumerate(self._resetting):
                one = spaces.observation.unflatten(take(leaves, index))
                own_info = info_of_one(info, index, [MASK])
                self._obs[MASK][index] = observation_columns(spaces, one, own_info, final)[MASK]


class _MasksInInfo(Wrapper[Any, Any, Any, Any]):
    """Puts what the env's `action_masks` gives into its info, except in a terminal state."""

    def __init__(self, env: Env, method: Callable[[], Any]) -> None:
        super().__init__(env)
        self._method = method

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**arguments)
        return obs, self._with_mask(info)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        # A truncated episode's last mask is used to bootstrap. Envs do not expect that call.
        with suppress(Exception) if truncated else nullcontext():
            info = info if terminated else self._with_mask(info)
        return obs, reward, terminated, truncated, info

    def _with_mask(self, info: dict[str, Any] | None) -> dict[str, Any]:
        return info if info and MASK in info else {**(info or {}), MASK: self._method()}


def _with_masks(env: Env) -> Env:
    return _MasksInInfo(env, method) if (method := mask_method_of(env)) else env


def _is_the_same_env(vector: NativeEnv, source: EnvSource, spaces: Spaces) -> bool:
    """Some vector forms add preprocessing, which shows in their spaces, or leave out the masks."""
    if not spaces_of(vector).declared_alike(spaces):
        return False
    if spaces.mask_source != "info" or mask_method_of(vector):
        return True
    return MASK in source.reset(vector, seed=0)[1]


def _check_spaces(env: Env | NativeEnv, spaces: Spaces) -> None:
    if change := spaces_of(env).declared_difference(spaces):
        raise RunError(f"the env's spaces are not those of the policy: {change}")


def _bad_step_error(result: object) -> RunError:
    found = f"{len(result)} values" if isinstance(result, tuple | list) else f"{result!r:.80}"
    return RunError(f"{STEP_RULE}, and it returns {found}")
