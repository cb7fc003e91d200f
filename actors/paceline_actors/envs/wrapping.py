"""Applies `env_wrappers`, and says which wrapper would make an env usable."""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import gymnasium
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv, VectorWrapper

from paceline_actors.envs.games import is_pettingzoo
from paceline_core.errors import InputError, fault, where_raised
from paceline_core.settings.env import WrapperEntry, wrapper_parts
from paceline_core.spaces.codec import OBS, SpaceCodec
from paceline_core.user_code import find

E = TypeVar("E", gymnasium.Env[Any, Any], VectorEnv[Any, Any, Any])

_FOR_ONE = "it wraps a vector env, and this is a single one; see gymnasium.wrappers"
_FOR_MANY = (
    "it wraps a single env, and this is a vector env; name one of gymnasium.wrappers.vector, or "
    "wrap each env inside your factory"
)
_FOR_GYMNASIUM = (
    "it wraps a gymnasium env, and this is a PettingZoo one; see pettingzoo.utils.wrappers, or "
    "SuperSuit"
)
_FOR_PARALLEL = "it wraps a parallel env, and this one is turn-based (AEC)"
_FOR_TURNS = "it wraps a turn-based (AEC) env, and this one is parallel"


class WrapperError(InputError):
    """An entry of `env_wrappers` is at fault, and the message says so."""


class Wrappers:
    """The entries of `env_wrappers`, imported. Raises `WrapperError` for one that will not do."""

    def __init__(self, entries: Sequence[WrapperEntry]) -> None:
        self._wrappers = []
        for name, keywords in map(wrapper_parts, entries):
            with _blaming(name, "cannot be imported"):
                wrapper = find(name)
                self._wrappers.append((name, wrapper, _checked_keywords(wrapper, keywords)))

    def __len__(self) -> int:
        return len(self._wrappers)

    def around(self, env: E) -> E:
        """The env inside all of them. It is closed if one fails."""
        kind = _kind_of(env)
        with ExitStack() as unless_all_fit:
            unless_all_fit.callback(_close_quietly, env)
            for name, wrapper, keywords in self._wrappers:
                with _blaming(name, "cannot wrap the env"):
                    if inspect.isclass(wrapper) and (problem := _misfit(wrapper, env)):
                        raise InputError(problem)
                    wrapped: Any = wrapper(env, **copy.deepcopy(keywords))
                    if _kind_of(wrapped) != kind:
                        raise InputError(f"it gives a {type(wrapped).__name__}, not a {kind}")
                env = wrapped
            unless_all_fit.pop_all()
        return env


def how_to_drop_parts(space: gymnasium.Space[Any], is_vector: bool) -> str | None:
    """Names a wrapper that drops the parts of a Dict observation that no policy can read."""
    if not isinstance(space, Dict):
        return None
    kept = [key for key, part in space.items() if _is_readable(part)]
    dropped = [key for key in space.keys() if key not in kept]  # noqa: SIM118  (it is no dict)
    if not (kept and dropped):
        return None
    is_minigrid = all(type(space[key]).__module__.startswith("minigrid.") for key in dropped)
    if is_minigrid and "image" in kept and not is_vector:
        setting = "env_wrappers=minigrid.wrappers:ImgObsWrapper"
    else:
        wrapper = f"gymnasium.wrappers{'.vector' * is_vector}:FilterObservation"
        keys = ", ".join(f'"{key}"' if isinstance(key, str) else str(key) for key in kept)
        setting = f"'env_wrappers=[{{{wrapper}: {{filter_keys: [{keys}]}}}}]'"
    parts = " and ".join(f"{OBS}/{key} (a {type(space[key]).__name__})" for key in dropped)
    return f"a policy cannot read its {parts}; to drop that, give {setting}"


def _kind_of(env: object) -> str | None:
    for kind in VectorEnv, gymnasium.Env:
        if isinstance(env, kind):
            return f"gymnasium {kind.__name__}"
    return "PettingZoo env" if is_pettingzoo(env) else None


def _misfit(wrapper: type, env: object) -> str | None:
    """Why a class of wrappers is not for this kind of env."""
    if not is_pettingzoo(env):
        if isinstance(env, VectorEnv):
            return _FOR_MANY if issubclass(wrapper, gymnasium.Wrapper) else None
        return _FOR_ONE if issubclass(wrapper, VectorWrapper) else None
    if issubclass(wrapper, gymnasium.Wrapper | VectorWrapper):
        return _FOR_GYMNASIUM
    zoo = sys.modules["pettingzoo"]
    if isinstance(env, zoo.AECEnv):
        return _FOR_PARALLEL if issubclass(wrapper, zoo.utils.BaseParallelWrapper) else None
    return _FOR_TURNS if issubclass(wrapper, zoo.utils.BaseWrapper) else None


def _is_readable(space: gymnasium.Space[Any]) -> bool:
    with suppress(InputError):
        return bool(SpaceCodec.of(space, OBS))
    return False


def _checked_keywords(wrapper: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """YAML has no tuples, so a list becomes one where the wrapper declares that."""
    if not callable(wrapper):
        raise InputError(f"it is a {type(wrapper).__name__}, not a class or a function")
    # Where a class has a `__new__`, as generic ones may, `signature` would describe that.
    is_class = inspect.isclass(wrapper)
    signature = inspect.signature(wrapper.__init__ if is_class else wrapper)
    leading = [None] * (1 + is_class)
    try:
        signature.bind_partial(*leading, **keywords)  # names a wrong keyword before a missing one
        signature.bind(*leading, **keywords)
    except TypeError as error:
        taken = ", ".join([*signature.parameters][len(leading) :]) or "no keywords"
        raise InputError(f"{error}; it is called with the env, and takes {taken}") from None
    tuples = {
        key: tuple(keywords[key])
        for key, declared in signature.parameters.items()
        if isinstance(keywords.get(key), list) and re.search(r"\b[Tt]uple\b", str(declared))
    }
    return keywords | tuples


@contextmanager
def _blaming(name: str, failure: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise WrapperError(fault("env_wrappers", name, str(error))) from error
    except (Exception, SystemExit) as error:  # the user's own code, which may do anything
        problem = f"{failure}: {type(error).__name__}: {error}{where_raised(error)}"
        raise WrapperError(fault("env_wrappers", name, problem)) from error


def _close_quietly(env: Any) -> None:
    with suppress(Exception):  # which would hide the wrapper's fault
        env.close()
