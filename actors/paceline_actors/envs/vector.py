"""Vector envs in their three autoreset modes, and one of them as a single env.

After an episode's last step, NEXT_STEP resets the env in the next step, which ignores its action.
SAME_STEP has reset it already, and has put the last observation in `info`. DISABLED waits for a
`reset` that has a `reset_mask` among its options.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from paceline_actors.envs.infos import info_of_one
from paceline_actors.envs.layers import (
    Env,
    NativeEnv,
    layers_of,
    mask_method_of,
    with_masks_in_info,
)
from paceline_core.errors import BadValueError, RunError
from paceline_core.spaces.codec import MASK
from paceline_core.spaces.columns import Array

STEP_RULE = "the env's step must return (obs, reward, terminated, truncated, info)"

_FINAL_OBS, _FINAL_INFO = "final_obs", "final_info"
_RESET_MASK = "reset_mask"
_STATISTICS = "episode"  # which the vector RecordEpisodeStatistics puts outside `final_info`


def declared_mode(env: NativeEnv) -> AutoresetMode:
    # The attribute comes first, since several envs may share one metadata dict.
    own = (getattr(layer, "autoreset_mode", None) for layer in layers_of(env))
    mode = next(filter(None, own), None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def stepping_mode(env: NativeEnv) -> AutoresetMode:
    """The mode to step it in.

    gymnasium's own two skip their reset step if they are reset by mask, and then act just as plain
    envs do. Their wrappers may not allow that, and `AsyncVectorEnv` needs its shared memory for it.
    """
    can_skip = type(env) is SyncVectorEnv or (type(env) is AsyncVectorEnv and env.shared_memory)
    mode = declared_mode(env)
    return AutoresetMode.DISABLED if can_skip and mode is AutoresetMode.NEXT_STEP else mode


def seed_for(env: NativeEnv, seeds: Sequence[int]) -> int | list[int]:
    """All vector envs take one seed. gymnasium's own two also take one for each env."""
    return list(seeds) if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv) else seeds[0]


def guard_its_envs(env: NativeEnv) -> None:
    """Keeps a `SyncVectorEnv` from sharing objects that its envs may change."""
    if isinstance(inner := env.unwrapped, SyncVectorEnv):
        inner.envs = [_SharesNothing(each) for each in inner.envs]


def put_masks_in_info(env: NativeEnv) -> None:
    """The envs of a `SyncVectorEnv` can be asked for their masks just when plain ones are."""
    if isinstance(inner := env.unwrapped, SyncVectorEnv):
        inner.envs = [with_masks_in_info(each) for each in inner.envs]


def checked_step(result: Any, count: int) -> tuple[Any, Array, Array, Array, Mapping[str, Any]]:
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        raise bad_step_error(result)
    obs, reward, terminated, truncated, info = result
    reward = np.asarray(reward)
    terminated, truncated = np.asarray(terminated, bool), np.asarray(truncated, bool)
    if not reward.shape == terminated.shape == truncated.shape == (count,):
        raise BadValueError("reward, terminated and truncated must have one entry for each env")
    if not isinstance(info := info or {}, dict):
        raise RunError(f"a vector env's info must be one dict, and it is {info!r:.80}")
    return obs, reward, terminated, truncated, info


def bad_step_error(result: object) -> RunError:
    found = f"{len(result)} values" if isinstance(result, tuple | list) else f"{result!r:.80}"
    return RunError(f"{STEP_RULE}, and it returns {found}")


def check_ending(mode: AutoresetMode, info: Mapping[str, Any]) -> None:
    """At an episode's end. In the wrong mode, steps would join two episodes without a sign."""
    if mode is AutoresetMode.SAME_STEP:
        if _FINAL_OBS not in info:
            raise RunError(f"under SAME_STEP autoreset, an episode's last info needs {_FINAL_OBS}")
    elif _FINAL_OBS in info or "final_observation" in info:
        raise RunError(
            "the vector env resets in the step that ends an episode, so it must give "
            f'info["{_FINAL_OBS}"] and set metadata["autoreset_mode"] to AutoresetMode.SAME_STEP'
        )


def final_step(env: NativeEnv, info: Mapping[str, Any], index: int) -> tuple[Any, dict[str, Any]]:
    """Under SAME_STEP, the last observation and info of the episode that one env has ended."""
    final = info[_FINAL_OBS]  # an entry for each env, or a batch of observations
    obs = final[index] if isinstance(final, np.ndarray | list) else _row_of(env, final, index)
    own = info_of_one(info, index, [_FINAL_INFO, _STATISTICS])
    last = own.pop(_FINAL_INFO, None) or {}
    return obs, own | last


class OneEnv(gymnasium.Env[Any, Any]):
    """A vector env of one, as a plain env: it can be paused, filmed, and reset with any seed."""

    def __init__(self, vector: NativeEnv) -> None:
        self.vector = vector
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata, self.render_mode = vector.metadata, vector.render_mode
        self._mode = stepping_mode(vector)
        self._begun: tuple[Any, Mapping[str, Any]] | None = None  # what SAME_STEP has reset to
        # Without shared memory, `AsyncVectorEnv` takes its reset step even after a `reset`.
        inner = vector.unwrapped
        self._insists = isinstance(inner, AsyncVectorEnv) and not inner.shared_memory
        self._last_actions: Any = None  # kept while it owes that step

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        begun, self._begun = self._begun, None
        if self._last_actions is not None:
            obs, *_, info = checked_step(self.vector.step(self._last_actions), 1)
            begun, self._last_actions = (obs, info), None
        if begun is None or seed is not None or options:
            begun = self.vector.reset(seed=seed, options=options)
        return self._own(*begun)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        empty: Any = create_empty_array(self.action_space, 1)
        actions = concatenate(self.action_space, [action], empty)
        obs, reward, terminated, truncated, info = checked_step(self.vector.step(actions), 1)
        shown = self._own(obs, info)
        if terminated[0] or truncated[0]:
            check_ending(self._mode, info)
            if self._mode is AutoresetMode.SAME_STEP:
                self._begun, shown = (obs, info), copy.deepcopy(final_step(self.vector, info, 0))
            elif self._mode is AutoresetMode.NEXT_STEP and self._insists:
                self._last_actions = actions
        return shown[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), shown[1]

    def action_masks(self) -> Any:
        """None if the env has no such method, or has already left the episode."""
        if self._begun or not self._mask_method:
            return None
        return info_of_one({MASK: self._mask_method()}, 0)[MASK]

    def render(self) -> Any:
        return None if (frames := self.vector.render()) is None else frames[0]

    def close(self) -> None:
        self.vector.close()

    @cached_property
    def _mask_method(self) -> Callable[[], Any] | None:
        return mask_method_of(self.vector)

    def _own(self, obs: Any, info: Mapping[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        own = info_of_one(info or {}, 0)
        for key in (_FINAL_OBS, _FINAL_INFO):
            own.pop(key, None)
        return copy.deepcopy(_row_of(self.vector, obs, 0)), own


def vector_or_self(env: Env) -> Env | NativeEnv:
    """The vector env that `env` stands for, or else `env` itself."""
    return inner.vector if isinstance(inner := env.unwrapped, OneEnv) else env


class _SharesNothing(gymnasium.Wrapper[Any, Any, Any, Any]):
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """All envs are given the same options, which are `{}` where a plain env gets none."""
        given: dict[str, Any] = {"seed": seed, "options": copy.deepcopy(options) or None}
        return self.env.reset(**{key: value for key, value in given.items() if value is not None})

    def step(self, action: Any) -> Any:
        """Under SAME_STEP, the reset may write over the last observation before it is read."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = copy.deepcopy(obs) if terminated or truncated else obs
        return obs, reward, terminated, truncated, info or {}


class MaskedOptions(dict[str, Any]):
    """The options of a `reset` of only some envs.

    gymnasium's vector envs pop the mask, and `RecordEpisodeStatistics` looks for it afterwards.
    It must still find it, or it would clear the episodes of all envs.
    """

    def __init__(self, options: Mapping[str, Any], only: Array) -> None:
        self._mask = only.copy()
        super().__init__({**options, _RESET_MASK: self._mask})

    def __contains__(self, key: object) -> bool:
        return key == _RESET_MASK or super().__contains__(key)

    def __missing__(self, key: str) -> Any:
        return {_RESET_MASK: self._mask}[key]

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, self._mask) if key == _RESET_MASK else super().pop(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        """`AsyncVectorEnv` sends its envs what is left. If that is nothing, None arrives."""
        return (dict, (dict(self),)) if self else (type(None), ())


def _row_of(env: NativeEnv, batch: Any, index: int) -> Any:
    if isinstance(batch, np.ndarray):
        return batch[index]
    return next(islice(iterate(batch_space(env.single_observation_space, 1), batch), index, None))
