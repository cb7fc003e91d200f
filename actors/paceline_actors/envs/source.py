"""Makes the gymnasium envs that the `env` setting names, and inspects them."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit

from paceline_actors.envs import atari
from paceline_actors.envs.wrapping import Wrappers, how_to_drop_parts
from paceline_core.errors import EnvError, InputError, RunError, fault, where_raised
from paceline_core.seeds import seed_globals
from paceline_core.settings.algorithms import is_atari
from paceline_core.settings.env import EnvSettings
from paceline_core.spaces.codec import Spaces
from paceline_core.user_code import look_up, why_missing

Env = gymnasium.Env[Any, Any]
NativeEnv = VectorEnv[Any, Any, Any]

RESET_RULE = "the env's reset must take seed and options, and return (obs, info)"
STEP_RULE = "the env's step must return (obs, reward, terminated, truncated, info)"
# What a wrapper, or Python, says of an env with old gym's API.
_OLD_API = {
    r"values to unpack \(expected 5": STEP_RULE,
    r"values to unpack \(expected 2|unexpected keyword argument '(seed|options)'": RESET_RULE,
}
_INFO_TYPES = dict, Mapping, type(None)
_LIMIT, _NO_LIMIT = "max_episode_steps", -1
_LONGEST_EPISODE = (1 << 31) - 1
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
        self.options = settings.env_options  # for `reset`; `paceline set` can replace them
        self.info_keys = settings.info_keys
        self._seed = seed
        self._seed_globals(seed)
        self._is_atari = is_atari(settings.env)
        if self._is_atari:
            atari.register_games()
        factory = look_up(name := with_its_module(settings.env))
        self._spec = spec = None if factory else find_spec(name)
        self._factory = _creator(spec.entry_point) if spec else factory
        self._config = _with_plain_limit(settings.env_config) if spec else settings.env_config
        self._wrappers = Wrappers(settings.env_wrappers)

    @property
    def has_plain_form(self) -> bool:
        return self._factory is not None

    @property
    def has_native_form(self) -> bool:
        """Atari's vector form does not count, since it stacks frames and clips rewards."""
        if self._wrappers and self.has_plain_form:  # they are then for single envs
            return False
        return not self._is_atari and bool(self._spec and self._spec.vector_entry_point)

    def reset(self, env: Env | NativeEnv, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        """The first observation and info. `options` is passed only if there are any."""
        given: dict[str, Any] = {"options": copy.deepcopy(self.options)} if self.options else {}
        self._seed_globals(seed)
        try:
            result: Any = env.reset(**given) if seed is None else env.reset(seed=seed, **given)
        except Exception as error:
            if not given:
                raise
            raise OptionsError(self.options, error) from error
        is_pair = isinstance(result, (tuple, list)) and len(result) == 2
        if not (is_pair and isinstance(result[1], _INFO_TYPES)):  # an obs may be a pair itself
            raise RunError(f"{RESET_RULE}, and it returns {result!r:.80}")
        info: Any = result[1]
        return result[0], info or {}

    def make(self, worker_index: int = 0, env_index: int = 0) -> Env:
        return self._wrappers.around(self._make_bare(worker_index, env_index))

    def _make_bare(self, worker_index: int, env_index: int) -> Env:
        assert self._factory is not None
        self._seed_globals(self._seed, env_index)
        config = copy.deepcopy(self._config)  # envs may keep, and change, what they are given
        if (spec := self._spec) is not None:
            if self._is_atari:
                return atari.make_game(spec.id, config)
            config = arguments_for(self._factory, config, worker_index, env_index, spec.kwargs)
            return gymnasium.make(spec.id, **{"disable_env_checker": True, **config})
        env = self._factory(**arguments_for(self._factory, config, worker_index, env_index))
        if not isinstance(env, gymnasium.Env):
            old = any(kind.__module__.startswith("gym.") for kind in type(env).__mro__)
            advice = f"; subclass that in place of gym.Env: {RESET_RULE}, and {STEP_RULE}" * old
            raise InputError(f"it gives a {type(env).__name__}, not a gymnasium.Env{advice}")
        return env

    def make_native(self, count: int, worker_index: int = 0) -> NativeEnv | None:
        """The env's own vector form, if it has one that takes this config and resets next-step."""
        spec = self._spec
        if spec is None or not self.has_native_form or spec.additional_wrappers:
            return None
        config = copy.deepcopy(self._config)
        if config.get(_LIMIT) == _NO_LIMIT:  # only `gymnasium.make` knows what that means
            config[_LIMIT] = _LONGEST_EPISODE
        creators = filter(None, [self._factory, _creator(spec.vector_entry_point)])
        if any("worker_index" in inspect.signature(each).parameters for each in creators):
            config.setdefault("worker_index", worker_index)
        try:
            self._seed_globals(self._seed, 0)
            env = gymnasium.make_vec(spec.id, count, "vector_entry_point", **config)
        except TypeError:
            if not self.has_plain_form:
                raise
            return None  # vector forms often take fewer arguments than their plain ones
        # The attribute comes first, since several envs may share one metadata dict.
        mode = getattr(env, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if AutoresetMode(mode or AutoresetMode.NEXT_STEP) is AutoresetMode.NEXT_STEP:
            return self._wrappers.around(env)
        env.close()
        if not self.has_plain_form:
            raise InputError("it has only a vector form, and that must use NEXT_STEP autoreset")
        return None

    def _seed_globals(self, seed: int | None, *place: int) -> None:
        if seed is not None and self._seed is not None:
            seed_globals(seed, *place)


def describe_failure(error: BaseException) -> str:
    """What an env raised, and where."""
    rules = [f"; {rule}" for sign, rule in _OLD_API.items() if re.search(sign, str(error))]
    return f"{type(error).__name__}: {error}{''.join(rules)}{where_raised(error)}"


def layers_of(env: Env | NativeEnv) -> Iterator[Any]:
    """Its wrappers from the outside in, and then the env itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers_of(env.env)


def has_time_limit(env: Env | NativeEnv) -> bool:
    if isinstance(env, VectorEnv):
        return bool(env.spec and env.spec.kwargs.get(_LIMIT, _LONGEST_EPISODE) < _LONGEST_EPISODE)
    return any(isinstance(layer, TimeLimit) for layer in layers_of(env))


def mask_method_of(env: Env | NativeEnv) -> Callable[[], Any] | None:
    """`action_masks`, as sb3-contrib has envs give their masks; or a property of that name."""
    for layer in layers_of(env):
        if isinstance(getattr(type(layer), "action_masks", None), property):
            return partial(getattr, layer, "action_masks")
        if callable(method := getattr(layer, "action_masks", None)):
            return cast(Callable[[], Any], method)
    return None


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
) -> dict[str, Any]:
    """The keywords to call an env's factory with, beside those that it was `registered` with.

    The config is spread into keywords, or passed as one dict if the factory takes one as in RLlib.
    """
    declared = inspect.signature(factory).parameters
    place = {"worker_index": worker_index, "env_index": env_index}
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
