"""From the `env` setting to gymnasium envs."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from paceline_actors import atari
from paceline_actors.env_arguments import arguments_for
from paceline_core.errors import InputError
from paceline_core.masks import observation_columns
from paceline_core.settings.atari import is_atari
from paceline_core.settings.groups import EnvSettings
from paceline_core.spaces import Spaces
from paceline_core.user_code import look_up, why_missing

Env = gymnasium.Env[Any, Any]
NativeEnv = VectorEnv[Any, Any, Any]


class EnvSource:
    """Makes the envs that the settings name. Raises `InputError` if they name none."""

    def __init__(self, settings: EnvSettings) -> None:
        self.options = settings.env_options  # for `reset`, and replaced when the run's change
        self._config = settings.env_config
        self.info_keys = settings.info_keys
        self._is_atari = is_atari(settings.env)
        if self._is_atari:
            atari.register_games()
        self._factory: Callable[..., Any] | None = look_up(settings.env)
        self._spec = None if self._factory else _find_spec(settings.env)

    @property
    def registration(self) -> EnvSpec | None:
        return self._spec

    @property
    def has_plain_form(self) -> bool:
        return self._spec is None or self._spec.entry_point is not None

    @property
    def has_native_form(self) -> bool:
        """Atari's is another env: it stacks frames and clips rewards."""
        return not self._is_atari and bool(self._spec and self._spec.vector_entry_point)

    def reset(self, env: Env, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        """The first observation and info. An env that knows no options is given none."""
        given: dict[str, Any] = {"options": copy.deepcopy(self.options)} if self.options else {}
        obs, info = env.reset(**given) if seed is None else env.reset(seed=seed, **given)
        return obs, info or {}

    def make(self, worker_index: int = 0, env_index: int = 0) -> Env:
        config = copy.deepcopy(self._config)  # envs may keep, and change, what they are given
        if (spec := self._spec) is not None:
            if self._is_atari:
                return atari.make_game(spec.id, config)
            entry = spec.entry_point
            if creator := load_env_creator(entry) if isinstance(entry, str) else entry:
                config = arguments_for(creator, config, worker_index, env_index, spec.kwargs)
            return gymnasium.make(spec.id, **{"disable_env_checker": True, **config})
        assert self._factory is not None
        env = self._factory(**arguments_for(self._factory, config, worker_index, env_index))
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"it gives a {type(env).__name__}, not a gymnasium.Env")
        return env

    def make_native(self, count: int) -> NativeEnv | None:
        """The env's own vector form, if it has one that takes this config and resets next-step."""
        spec = self._spec
        if spec is None or not self.has_native_form or spec.additional_wrappers:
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
        """Makes one env, to ask it. Only a reset tells whether its info has action masks."""
        if not self.has_plain_form and (native := self.make_native(1)):
            with contextlib.closing(native):
                spaces = spaces_of(native)
                return spaces.given(native.reset(seed=0)[1]) if spaces.can_be_masked else spaces
        with contextlib.closing(self.make()) as env:
            if not (spaces := spaces_of(env)).can_be_masked:
                return spaces
            obs, info = self.reset(env, seed=0)
            observation_columns(spaces := spaces.given(info), obs, info)  # to refuse a bad mask
            return spaces


def spaces_of(env: Env | NativeEnv) -> Spaces:
    if isinstance(env, VectorEnv):
        return Spaces.of(env.single_observation_space, env.single_action_space)
    return Spaces.of(env.observation_space, env.action_space)


def _find_spec(name: str) -> EnvSpec:
    module, _, env_id = name.rpartition(":")
    try:
        return gymnasium.spec(env_id)
    except gymnasium.error.Error as error:
        if module:
            raise InputError(why_missing(name, "neither defines nor registers")) from error
        raise InputError(
            f"{str(error).rstrip('.')}. Ids have a version, as in Pendulum-v1. Name your own env "
            "as module:Id-v0, where importing the module registers it, or as module:ClassOrFactory."
        ) from error
