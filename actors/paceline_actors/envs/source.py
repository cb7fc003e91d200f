"""Makes the gymnasium or PettingZoo envs that the `env` setting names."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from paceline_actors.envs import atari
from paceline_actors.envs.games import Game, game_of, is_pettingzoo
from paceline_actors.envs.layers import LONGEST_EPISODE, Env, NativeEnv
from paceline_actors.envs.vector import (
    STEP_RULE,
    MaskedOptions,
    OneEnv,
    declared_mode,
    guard_its_envs,
)
from paceline_actors.envs.wrapping import Wrappers
from paceline_core.errors import EnvError, InputError, RunError, fault, where_raised
from paceline_core.seeds import seed_globals
from paceline_core.settings.algorithms.variants import is_atari
from paceline_core.settings.env import EnvSettings
from paceline_core.spaces.columns import Array
from paceline_core.user_code import look_up, why_missing

RESET_RULE = "the env's reset must take seed and options, and return (obs, info)"
# What a wrapper, or Python, says of an env with old gym's API.
_OLD_API = {
    r"values to unpack \(expected 5": STEP_RULE,
    r"values to unpack \(expected 2|unexpected keyword argument '(seed|options)'": RESET_RULE,
}
_COUNT = "num_envs"
_INFO_TYPES = dict, Mapping, type(None)
_LIMIT, _NO_LIMIT = "max_episode_steps", -1
_VARIADIC = inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL
_CONFIG_NAME = re.compile(r"(env_)?(config|conf|cfg|context|ctx)|_")


class OptionsError(EnvError):
    """An env's `reset` was given options, and raised."""

    def __init__(self, options: Mapping[str, Any], error: Exception) -> None:
        self.problem = f"the env's reset fails with them: {describe_failure(error)}"
        super().__init__(fault("options", options, self.problem))


class EnvSource:
    """Makes the envs that the settings name. Raises `InputError` if they name none."""

    def __init__(self, settings: EnvSettings, seed: int | None = None) -> None:
        """With a seed, it also seeds the process's global generators, which envs may draw from.

        It does so before each import, build and seeded reset, since any of those may seed them.
        """
        if settings.is_external:
            raise InputError("a run that simulators connect to has no env to build; name one")
        self.options = settings.env_options  # for `reset`; `paceline set` can replace them
        self.info_keys = settings.info_keys
        self._seed = seed
        self._seed_globals(seed)
        self._is_atari = is_atari(settings.env)
        if self._is_atari:
            atari.register_games()
        self.marks_lost_lives = self._is_atari and atari.marks_lost_lives(settings.env_config)
        factory = look_up(name := with_its_module(settings.env))
        self._spec = spec = None if factory else find_spec(name)
        self._factory = _creator(spec.entry_point) if spec else factory
        self._config = _with_plain_limit(settings.env_config) if spec else settings.env_config
        self._wrappers = Wrappers(settings.env_wrappers)
        self.is_vector_only = (
            _wants_a_count(factory, self._config) if factory else not self._factory
        )

    @property
    def has_native_form(self) -> bool:
        """Atari's vector form does not count, since it starts games and lives differently."""
        is_registered = bool(self._spec and self._spec.vector_entry_point) and not self._is_atari
        return self.is_vector_only or (is_registered and not self._wrappers)

    def reset(
        self, env: Env | NativeEnv, seed: Any = None, only: Array | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """The first observation and info. `options` is passed only if there are any.

        A vector env may be given a list of seeds, or be told which envs `only` to reset.
        """
        result = self._call_reset(env, seed, only)
        is_pair = isinstance(result, (tuple, list)) and len(result) == 2
        if not (is_pair and isinstance(result[1], _INFO_TYPES)):  # an obs may be a pair itself
            raise RunError(f"{RESET_RULE}, and it returns {result!r:.80}")
        info: Any = result[1]
        return result[0], info or {}

    def make(self, worker_index: int = 0, env_index: int = 0) -> Env:
        """One env of one agent."""
        if isinstance(env := self.make_any(worker_index, env_index), Game):
            env.close()
            raise InputError("it gives a PettingZoo env, where one of a single agent is needed")
        return env

    def make_game(self, worker_index: int = 0, env_index: int = 0) -> Game:
        if not isinstance(game := self.make_any(worker_index, env_index), Game):
            game.close()
            raise InputError("it gives an env of a single agent, where a PettingZoo one is needed")
        return game

    def make_any(self, worker_index: int = 0, env_index: int = 0) -> Env | Game:
        """One env. If there is only a vector form, that is made for one and acts as plain."""
        if self.is_vector_only and (vector := self.make_native(1, worker_index, env_index)):
            return OneEnv(vector)
        env = self._wrappers.around(self._make_plain(worker_index, env_index))
        if not is_pettingzoo(env):
            return env
        with ExitStack() as unless_it_fits:
            unless_it_fits.callback(env.close)
            game = game_of(env, self._call_reset)
            unless_it_fits.pop_all()
        return game

    def make_native(
        self, count: int, worker_index: int = 0, env_index: int = 0
    ) -> NativeEnv | None:
        """The env's vector form, if it has one that can be used with these settings."""
        # A registered one resets by itself, and so without the options.
        if not self.has_native_form or (self.options and not self.is_vector_only):
            return None
        self._seed_globals(self._seed, env_index)
        if self._spec:
            env = self._make_registered_vector(self._spec, count, worker_index)
        else:
            env = self._make_vector(count, worker_index, env_index)
        if env is None:
            return None
        if (made := getattr(env, "num_envs", None)) != count:
            env.close()
            raise InputError(f"it was asked for num_envs={count}, and its num_envs is {made}")
        guard_its_envs(env)
        return self._wrappers.around(env)

    def _call_reset(self, env: Any, seed: Any, only: Array | None = None) -> Any:
        given: dict[str, Any] = {"options": copy.deepcopy(self.options)} if self.options else {}
        if only is not None:
            given["options"] = MaskedOptions(given.get("options", {}), only)
        self._seed_globals(seed[-1] if isinstance(seed, list) else seed)
        try:
            return env.reset(**given) if seed is None else env.reset(seed=seed, **given)
        except Exception as error:
            if not self.options:
                raise
            raise OptionsError(self.options, error) from error

    def _make_plain(self, worker_index: int, env_index: int) -> Env:
        """Or a PettingZoo env, whose types are not imported."""
        assert self._factory is not None
        self._seed_globals(self._seed, env_index)
        config = copy.deepcopy(self._config)  # envs may keep, and change, what they are given
        if (spec := self._spec) is not None:
            if self._is_atari:
                return atari.make_game(spec.id, config)
            config = arguments_for(self._factory, config, worker_index, env_index, spec.kwargs)
            return gymnasium.make(spec.id, **{"disable_env_checker": True, **config})
        env: Env = self._factory(**arguments_for(self._factory, config, worker_index, env_index))
        if isinstance(env, VectorEnv):
            env.close()
            way = "leave that out of env_config" if _COUNT in config else "declare that argument"
            raise InputError(f"it gives a vector env, so Paceline must set its num_envs; {way}")
        if not (isinstance(env, gymnasium.Env) or is_pettingzoo(env)):
            old = any(kind.__module__.startswith("gym.") for kind in type(env).__mro__)
            advice = f"; subclass that in place of gym.Env: {RESET_RULE}, and {STEP_RULE}" * old
            wanted = "a gymnasium.Env" + " or a PettingZoo env" * (not old)
            raise InputError(f"it gives a {type(env).__name__}, not {wanted}{advice}")
        return env

    def _make_vector(self, count: int, worker_index: int, env_index: int) -> NativeEnv | None:
        """None if the factory turns out to make plain envs, and to mean something else by it."""
        assert self._factory is not None
        config = copy.deepcopy(self._config)
        arguments = arguments_for(self._factory, config, worker_index, env_index, count=count)
        if isinstance(env := self._factory(**arguments), VectorEnv):
            return env
        if isinstance(env, gymnasium.Env):
            env.close()
            declared = inspect.signature(self._factory).parameters[_COUNT]
            if declared.default is not declared.empty:
                self.is_vector_only = False
                return None
        found = type(env).__name__
        raise InputError(f"it declares num_envs, and gives a {found}, not a gymnasium VectorEnv")

    def _make_registered_vector(
        self, spec: EnvSpec, count: int, worker_index: int
    ) -> NativeEnv | None:
        """None where plain envs are safer: if it refuses the config, or is not NEXT_STEP."""
        if spec.additional_wrappers and not self.is_vector_only:
            return None
        config = copy.deepcopy(self._config)
        if config.get(_LIMIT) == _NO_LIMIT:  # only `gymnasium.make` knows what that means
            config[_LIMIT] = LONGEST_EPISODE
        creators = filter(None, [self._factory, _creator(spec.vector_entry_point)])
        if any("worker_index" in inspect.signature(each).parameters for each in creators):
            config.setdefault("worker_index", worker_index)
        try:
            env = gymnasium.make_vec(spec.id, count, "vector_entry_point", **config)
        except TypeError:
            if self.is_vector_only:
                raise
            return None  # vector forms often take fewer arguments than their plain ones
        if self.is_vector_only or declared_mode(env) is AutoresetMode.NEXT_STEP:
            return env
        env.close()
        return None

    def _seed_globals(self, seed: int | None, *place: int) -> None:
        if seed is not None and self._seed is not None:
            seed_globals(seed, *place)


def describe_failure(error: BaseException) -> str:
    """What an env raised, and where."""
    rules = [f"; {rule}" for sign, rule in _OLD_API.items() if re.search(sign, str(error))]
    return f"{type(error).__name__}: {error}{''.join(rules)}{where_raised(error)}"


def _wants_a_count(factory: Callable[..., Any], config: Mapping[str, Any]) -> bool:
    if _COUNT in config or (inspect.isclass(factory) and issubclass(factory, gymnasium.Env)):
        return False
    return _COUNT in inspect.signature(factory).parameters


def _creator(entry: Any) -> Callable[..., Any] | None:
    return load_env_creator(entry) if isinstance(entry, str) else entry


def _with_plain_limit(config: dict[str, Any]) -> dict[str, Any]:
    """`max_episode_steps` as `gymnasium.make` reads it, since a vector form takes it unread."""
    limit, others = config.get(_LIMIT), {k: v for k, v in config.items() if k != _LIMIT}
    if limit is None:
        return others
    if type(limit) not in (int, float) or limit % 1 or (limit < 1 and limit != _NO_LIMIT):
        wanted = "a number of steps, -1 for no limit, or null for the env's own"
        raise InputError(f"{_LIMIT}={limit!r:.80} in its config must be {wanted}")
    return others | {_LIMIT: int(limit)}


def with_its_module(name: str) -> str:
    """MiniGrid's ids need no `minigrid:` before them, since nobody writes them so."""
    is_minigrid = name.startswith(("MiniGrid-", "BabyAI-")) and name not in gymnasium.registry
    return f"minigrid:{name}" if is_minigrid else name


def find_spec(name: str) -> EnvSpec:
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


class EnvContext(dict[str, Any]):
    """`env_config`, with the env's place in the run as attributes."""

    worker_index: int
    env_index: int
    vector_index: int  # RLlib's name for `env_index`


def arguments_for(
    factory: Callable[..., Any],
    config: dict[str, Any],
    worker_index: int,
    env_index: int,
    registered: Collection[str] = (),
    count: int | None = None,
) -> dict[str, Any]:
    """The keywords to call an env's factory with, beside those that it was `registered` with.

    The config is spread into keywords, or passed as one dict if the factory takes one as in RLlib.
    A factory of vector envs is told their `count`.
    """
    declared = inspect.signature(factory).parameters
    place = {"worker_index": worker_index, "env_index": env_index}
    place |= {_COUNT: count} if count else {}
    wanted = {key: index for key, index in place.items() if key in declared}
    first = next((name for name in declared if name not in place), "")
    takes_a_dict = _CONFIG_NAME.fullmatch(first) and declared[first].kind not in _VARIADIC
    if not takes_a_dict or first in registered:
        return wanted | config
    needs_it = declared[first].default is inspect.Parameter.empty and first not in config
    if config and config.keys() <= declared.keys() and not needs_it:
        return wanted | config
    context = EnvContext(config)
    vars(context).update(place, vector_index=env_index)
    return wanted | {first: context}
