"""Looks through an env's wrappers, for its spaces, its time limit and its masks."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, cast

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit

from paceline_actors.envs.wrapping import how_to_drop_parts
from paceline_core.errors import InputError
from paceline_core.spaces.codec import MASK, Spaces

Env = gymnasium.Env[Any, Any]
NativeEnv = VectorEnv[Any, Any, Any]

LONGEST_EPISODE = (1 << 31) - 1  # as a vector form's limit, it stands for none

# gymnasium's wrappers keep their running statistics under these names, and so do copies of them.
_STATISTICS = {"obs_rms": "observations", "return_rms": "rewards", "ret_rms": "rewards"}
_UPDATES, _MASKS = "update_running_mean", "action_masks"


def layers_of(env: Env | NativeEnv) -> Iterator[Any]:
    """Its wrappers from the outside in, and then the env itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers_of(env.env)


def spaces_of(env: Env | NativeEnv) -> Spaces:
    if isinstance(env, VectorEnv):
        observation, action = env.single_observation_space, env.single_action_space
    else:
        observation, action = env.observation_space, env.action_space
    try:
        return Spaces.of(observation, action)
    except InputError as error:
        if advice := how_to_drop_parts(observation, isinstance(env, VectorEnv)):
            raise InputError(advice) from error
        raise


def has_time_limit(env: Env | NativeEnv) -> bool:
    if not isinstance(env, VectorEnv):
        return any(isinstance(layer, TimeLimit) for layer in layers_of(env))
    limit = env.spec and env.spec.kwargs.get("max_episode_steps")
    return 0 < (limit or 0) < LONGEST_EPISODE or _its_envs_have(env, "_max_episode_steps")


def normalisers_of(env: Env | NativeEnv) -> dict[str, str]:
    """By what they scale, the wrappers that keep running statistics."""
    found = {}
    for name, scaled in _STATISTICS.items():
        for layer in layers_of(env):
            if name in vars(layer) and getattr(layer, _UPDATES, True):
                found[scaled] = type(layer).__name__
        if _its_envs_have(env, name) and (
            not _its_envs_have(env, _UPDATES) or any(_ask_its_envs(env, _UPDATES))
        ):
            found[scaled] = "a wrapper around each of its envs"
    return found


def mask_method_of(env: Env | NativeEnv) -> Callable[[], Any] | None:
    """`action_masks`, as sb3-contrib has envs give their masks; or a property of that name."""
    for layer in layers_of(env):
        if isinstance(getattr(type(layer), _MASKS, None), property):
            return partial(getattr, layer, _MASKS)
        if callable(method := getattr(layer, _MASKS, None)):
            return cast(Callable[[], Any], method)
    return partial(_ask_its_envs, env, _MASKS) if _its_envs_have(env, _MASKS) else None


def method_of(env: Env | NativeEnv, name: str) -> Callable[..., Any] | None:
    """The outermost method of that name. Where a vector env has none, that of its first env."""
    for layer in layers_of(env):
        if callable(method := getattr(layer, name, None)):
            return cast(Callable[..., Any], method)
    if _its_envs_have(env, name):
        return lambda *arguments: _ask_its_envs(env, name, *arguments)[0]
    return None


def with_masks_in_info(env: Env) -> Env:
    return _MasksInInfo(env, method) if (method := mask_method_of(env)) else env


def _its_envs_have(env: Env | NativeEnv, name: str) -> bool:
    """Asking a subprocess for an attribute that its env lacks would end it."""
    is_made_of_envs = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    return is_made_of_envs and all(_ask_its_envs(env, "has_wrapper_attr", name))


def _ask_its_envs(env: Any, name: str, *arguments: Any) -> Any:
    return env.unwrapped.call(name, *arguments)


class _MasksInInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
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
