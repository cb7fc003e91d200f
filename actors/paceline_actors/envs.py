"""From the `env` setting to gymnasium envs."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from paceline_core.errors import InputError
from paceline_core.settings.groups import EnvSettings
from paceline_core.spaces import Spaces
from paceline_core.user_modules import import_from_here

Env = gymnasium.Env[Any, Any]
NativeEnv = VectorEnv[Any, Any, Any]


class EnvSource:
    """Makes the envs that the settings name. Raises `InputError` if they name none."""

    def __init__(self, settings: EnvSettings) -> None:
        self.options = settings.env_options  # for `reset`, and replaced when the run's change
        self._config = settings.env_config
        module_name, _, name = settings.env.rpartition(":")
        module = import_from_here(module_name) if module_name else None
        self._factory: Callable[..., Any] | None = getattr(module, name, None)
        self._spec = None if self._factory else _find_spec(name, module)

    @property
    def has_plain_form(self) -> bool:
        return self._spec is None or self._spec.entry_point is not None

    @property
    def has_native_form(self) -> bool:
        return self._spec is not None and self._spec.vector_entry_point is not None

    def reset(self, env: Env, seed: int | None = None) -> Any:
        """The first observation. An env that knows no options is given none."""
        given: dict[str, Any] = {"options": copy.deepcopy(self.options)} if self.options else {}
        obs, _ = env.reset(**given) if seed is None else env.reset(seed=seed, **given)
        return obs

    def make(self, worker_index: int = 0, env_index: int = 0) -> Env:
        config = copy.deepcopy(self._config)  # envs may keep, and change, what they are given
        if self._factory is None:
            assert self._spec is not None
            return gymnasium.make(self._spec.id, **{"disable_env_checker": True, **config})
        declared = inspect.signature(self._factory).parameters
        place = {"worker_index": worker_index, "env_index": env_index}
        env = self._factory(**{key: place[key] for key in place if key in declared} | config)
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"it gives a {type(env).__name__}, not a gymnasium.Env")
        return env

    def make_native(self, count: int) -> NativeEnv | None:
        """The env's own vector form, if it has one that takes this config and resets next-step."""
        spec = self._spec
        if spec is None or spec.vector_entry_point is None or spec.additional_wrappers:
            return None
        try:
            config = copy.deepcopy(self._config)
            env = gymnasium.make_vec(spec.id, count, "vector_entry_point", **config)
        except TypeError:
            if not self.has_plain_form:
                raise
            return None  # vector forms often take fewer arguments than their plain ones
        # The attribute comes first, since several envs may share one metadata dict.
        mode = getattr(env, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if AutoresetMode(mode or AutoresetMode.NEXT_STEP) is AutoresetMode.NEXT_STEP:
            return env
        env.close()
        if not self.has_plain_form:
            raise InputError("it has only a vector form, and that must use NEXT_STEP autoreset")
        return None

    def spaces(self) -> Spaces:
        """Makes one env, to ask it."""
        if not self.has_plain_form and (native := self.make_native(1)):
            with contextlib.closing(native):
                return spaces_of(native)
        with contextlib.closing(self.make()) as env:
            return spaces_of(env)


def spaces_of(env: Env | NativeEnv) -> Spaces:
    if isinstance(env, VectorEnv):
        return Spaces.of(env.single_observation_space, env.single_action_space)
    return Spaces.of(env.observation_space, env.action_space)


def _find_spec(env_id: str, module: ModuleType | None) -> gymnasium.envs.registration.EnvSpec:
    try:
        return gymnasium.spec(env_id)
    except gymnasium.error.Error as error:
        if module is not None:
            problem = f"{module.__name__} neither defines nor registers {env_id}"
            if module.__name__ == "__main__":
                problem = "workers do not run your script; move the env into a module of its own"
            raise InputError(problem) from error
        raise InputError(
            f"{str(error).rstrip('.')}. Ids have a version, as in Pendulum-v1. Each worker must be "
            "able to find the env, so name your own as module:Id-v0, "
            "where importing the module registers it, or as module:ClassOrFactory."
        ) from error
