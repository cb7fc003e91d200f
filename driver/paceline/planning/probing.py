"""Tries the user's env before a run, in a process of its own, where it cannot change the driver."""

import contextlib
import copy
import logging
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from paceline.planning.agents import Cast
from paceline.planning.code.packed import PackedCode, pack_code
from paceline.system.isolation import run_isolated
from paceline_actors.envs.batch import EnvBatch, NativeEnvs, PlainEnvs, open_envs
from paceline_actors.envs.games import Game, Turn, of_agent
from paceline_actors.envs.goals import check_goal_contract
from paceline_actors.envs.layers import Env, mask_method_of, normalisers_of, spaces_of
from paceline_actors.envs.source import EnvSource, OptionsError, describe_failure
from paceline_actors.envs.vector import declared_mode, vector_or_self
from paceline_actors.envs.wrapping import WrapperError
from paceline_core.errors import BadValueError, InputError, RunError, fault
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.settings.env import EnvSettings
from paceline_core.spaces.agents import Agents
from paceline_core.spaces.codec import MASK, Spaces, observation_columns
from paceline_core.spaces.columns import concatenate, take

logger = logging.getLogger("paceline")

_MOST_STEPS_TO_MEET_AGENTS = 200
_PETTINGZOO_MODULE = re.compile(r"((?:[\w.]+\.|mpe2:|pettingzoo[\w.]*:)\w+_v\d+)(\.\w*env)?")
_PETTINGZOO_ID = re.compile(r"(\w+/)?[a-z_]+_v\d+")  # gymnasium's have a hyphen there


class VectorForm(NamedTuple):
    kind: str  # the name of its class
    autoreset: str  # the name of its mode


@dataclass(frozen=True)
class EnvProperties:
    """What a probe has found out about an env."""

    spaces: Spaces  # of a PettingZoo env, only the first agent's
    is_vector_only: bool  # whether a single env is a vector env of one
    has_native_form: bool  # whether it has a vector form of its own
    masks_by_method: bool
    normalisers: dict[str, str]  # by what they scale, the wrappers that keep running statistics
    vector_form: VectorForm | None  # that workers can step; only a probe that steps looks for one
    cast: Cast | None = None  # of a PettingZoo env

    def why_incompatible(self, earlier: Spaces | Agents) -> str | None:
        """Why the env does not suit the policies for those, which need not ask for masks."""
        if isinstance(earlier, Agents):
            return self.cast.why_incompatible(earlier) if self.cast else "it has only one agent"
        if self.cast:
            return "it is a PettingZoo env"
        unasked = self.masks_by_method and not earlier.mask_source
        return (
            self.spaces.declared_difference(earlier)
            if unasked
            else self.spaces.env_difference(earlier)
        )


@dataclass(frozen=True)
class Probe:
    """Builds one env, to find its spaces and its faults."""

    apart: bool = True  # whether in a subprocess; a run without workers has its env here anyway
    timeout_s: float = 120.0
    worker_index: int = 0
    steps: bool = False  # whether it is reset and stepped, which a worker would soon do anyway
    count: int = 1  # of envs, in a vector form that is stepped
    hindsight: bool = False  # whether it must follow the contract for goals
    state: bool = False  # whether a PettingZoo env's `state()` is wanted

    def properties_of(self, env: EnvSettings, options_key: str = "env_options") -> EnvProperties:
        """Raises `InputError` for whatever is wrong with the env."""
        return (self._tried_in_subprocess if self.apart else self._tried)(env, options_key)

    def _tried_in_subprocess(self, env: EnvSettings, options_key: str) -> EnvProperties:
        paths = [str(Path(path).absolute()) for path in sys.path]
        work = partial(self._tried_with, pack_code(env), paths, env, options_key)
        try:
            return run_isolated(work, self.timeout_s)
        except TimeoutError:
            problem = f"it did not start within env_timeout_s={self.timeout_s:g}"
        except ChildProcessError as error:
            problem = f"it ended the process that tried it: {error}"
        raise InputError(fault("env", env.env, problem))

    def _tried_with(
        self, packed_code: PackedCode, paths: list[str], env: EnvSettings, options_key: str
    ) -> EnvProperties:
        sys.path.extend(path for path in paths if path not in sys.path)
        with blaming_env(env, "cannot be imported"):
            packed_code.unpack("env")
        return self._tried(env, options_key)

    def _tried(self, env: EnvSettings, options_key: str) -> EnvProperties:
        with blaming_env(env, "cannot be built"), _advising_on_pettingzoo(env.env):
            source = EnvSource(env)
            made = source.make_any(self.worker_index)
        if isinstance(made, Game):
            with closing_env(made, quietly=not self.steps):
                cast = self._cast_of(made, env, options_key)
            first = next(iter(cast.spaces.values()))
            return EnvProperties(first, False, False, False, {}, None, cast)
        with closing_env(made, quietly=not self.steps):
            inner = vector_or_self(made)
            with blaming_env(env, "cannot be built"):
                _refuse_rllibs(made)
                spaces, normalisers = spaces_of(inner), normalisers_of(inner)
            spaces = spaces.model_copy(update={"marks_lost_lives": source.marks_lost_lives})
            by_method = False
            if spaces.can_be_masked or env.env_options or self.steps:
                spaces, by_method = _with_masks(made, spaces, source, env, options_key)
            if self.steps:
                with blaming_env(env, "its first step fails"):
                    _step_once(PlainEnvs([made], source, spaces, Heartbeat()), spaces, 1)
            if self.hindsight:
                _check_goals(made, source, spaces, env)
        if isinstance(inner, VectorEnv):
            with blaming_env(env, "its first step fails"):
                _check_last_steps_arrive(inner, source, env)
        form = None
        if self.steps and source.has_native_form:
            with blaming_env(env, "its vector form fails"):
                form = self._vector_form(source, spaces)
        forms = source.is_vector_only, source.has_native_form
        return EnvProperties(spaces, *forms, by_method, normalisers, form)

    def _cast_of(self, game: Game, env: EnvSettings, options_key: str) -> Cast:
        """Plays on until each agent that could have a mask in its info has shown one info."""
        with blaming_env(env, "cannot be built"):
            spaces = {agent: game.spaces_of(agent) for agent in game.agents}
        unmet = {a for a, own in spaces.items() if own.can_be_masked and not own.mask_source}
        in_info = dict[str, bool]()  # by agent
        with blaming_env(env, "its reset fails", options_key):
            turns = game.reset(seed=0)
        with blaming_env(env, "its state() fails"):
            state = game.state() if self.state else None
            if state is not None and state.dtype.kind not in "biuf":
                wanted = "for central_critic, its state() must give an array of numbers"
                raise InputError(f"{wanted}, and it gives {state.tolist()!r:.80}")
        with blaming_env(env, "its first steps fail"):
            for step in range(_MOST_STEPS_TO_MEET_AGENTS):
                acting = [turn for turn in turns if not turn.ended]
                for turn in (turn for turn in acting if turn.agent in unmet):
                    unmet.remove(turn.agent)
                    in_info[turn.agent] = MASK in turn.info
                    spaces[turn.agent] = spaces[turn.agent].given(turn.info)
                actions = {turn.agent: _some_action(spaces[turn.agent], turn) for turn in acting}
                if game.over or not (unmet or (self.steps and not step)):
                    break
                turns = game.step(actions)
        for agent in unmet:
            spaces[agent] = _like_those_met(spaces[agent], spaces, in_info)
        return Cast(spaces, game.turn_based, None if state is None else state.size)

    def _vector_form(self, source: EnvSource, spaces: Spaces) -> VectorForm | None:
        """Opens and steps the envs as a worker would."""
        envs = open_envs(source, spaces, range(self.count), self.worker_index)
        with closing_env(envs):
            if not isinstance(envs, NativeEnvs):
                return None
            _step_once(envs, spaces, self.count)
            return VectorForm(type(envs.env.unwrapped).__name__, declared_mode(envs.env).name)


@contextlib.contextmanager
def blaming_env(env: EnvSettings, failure: str, options_key: str = "env_options") -> Iterator[None]:
    """As `errors.as_fault_of`, but it picks the setting at fault and shows where the env raised."""
    try:
        yield
    except OptionsError as error:
        raise InputError(fault(options_key, env.env_options, error.problem)) from error
    except WrapperError as error:
        raise InputError(*error.faults) from error
    except (InputError, RunError) as error:
        raise InputError(fault("env", env.env, str(error))) from error
    except (Exception, SystemExit) as error:  # the user's own code, which may do anything
        problem = f"{failure}: {describe_failure(error)}"
        if "MuJoCo is not installed" in problem:
            problem = "MuJoCo is an extra: pip install 'paceline[mujoco]'"
        elif "AssertionError" in problem and "in set_joint_qpos" in problem:
            problem = (
                "gymnasium-robotics needs MuJoCo before 3.12: pip install 'paceline[robotics]'"
            )
        elif env.env_config:
            problem = f"with {fault('env_config', env.env_config, problem)}"
        raise InputError(fault("env", env.env, problem)) from error


@contextlib.contextmanager
def _advising_on_pettingzoo(name: str) -> Iterator[None]:
    """Rewords a failure that comes from a missing module, or from naming a module alone."""
    try:
        yield
    except Exception as error:
        causes = (error, error.__cause__)
        missing = next((e.name for e in causes if isinstance(e, ModuleNotFoundError)), None)
        if advice := _pettingzoo_advice(name, missing or ""):
            raise InputError(advice) from error
        raise


def _pettingzoo_advice(name: str, missing: str) -> str | None:
    """`missing` is the module that could not be found, if any."""
    if missing in ("pettingzoo", "mpe2"):
        return "PettingZoo is an extra: pip install 'paceline[pettingzoo]'"
    if versioned := re.fullmatch(r"(.+)\.(\w+_v)\d+", missing):
        package, stem = versioned.groups()
        modules = pkgutil.iter_modules(getattr(sys.modules.get(package), "__path__", []))
        if other := max((each.name for each in modules if each.name.startswith(stem)), default=""):
            return f"cannot import {missing}; the version that is installed is {package}.{other}"
    if parts := _PETTINGZOO_MODULE.fullmatch(name):
        module = parts[1].replace(":", ".")
        return (
            f"name a PettingZoo env by its function: {module}:parallel_env, or {module}:env if its "
            "agents take turns"
        )
    if _PETTINGZOO_ID.fullmatch(name) and name not in gymnasium.registry:
        if name.startswith(("atari/", "butterfly/", "classic/", "sisl/")):  # it registers no others
            config = f"{{env_type: aec, id: {name}}}"
            return f"for an id of PettingZoo's, give env=pettingzoo:make env_config='{config}'"
        return (
            "no such gymnasium id; name a PettingZoo env by its module and function, as in "
            "mpe2.simple_spread_v4:parallel_env"
        )
    return None


def _refuse_rllibs(env: Env) -> None:
    """RLlib's multi-agent envs pass for gymnasium ones, until their dicts break something."""
    kinds = type(env.unwrapped).__mro__
    if any(k.__name__ == "MultiAgentEnv" and k.__module__.startswith("ray.") for k in kinds):
        raise InputError(
            "it is RLlib's MultiAgentEnv; name the PettingZoo env that it wraps, or subclass "
            "pettingzoo.ParallelEnv or AECEnv in its place"
        )


@contextlib.contextmanager
def closing_env(envs: Any, quietly: bool = False) -> Iterator[None]:
    """Only warns if `close` raises, as training does. It often raises for an env never reset."""
    try:
        yield
    finally:
        try:
            envs.close()
        except Exception as error:
            if not quietly:
                logger.warning("The env's close() raised %s", describe_failure(error))


def _with_masks(
    made: Env, declared: Spaces, source: EnvSource, env: EnvSettings, options_key: str
) -> tuple[Spaces, bool]:
    """Resets the env. Gives its spaces with the source of its masks, and if that is a method."""
    with blaming_env(env, "its reset fails", options_key):
        obs, info = source.reset(made, seed=0)
        spaces = declared.given(info)
    with blaming_env(env, "its action_masks() fails"):
        method = mask_method_of(made) if spaces.can_be_masked and not spaces.mask_source else None
        if method is not None and method() is not None:
            return declared.given({MASK: None}), True
        observation_columns(spaces, obs, info)  # to refuse a bad one
    return spaces, False


def _some_action(spaces: Spaces, turn: Turn) -> Any:
    """It also refuses a bad observation or mask."""
    try:
        obs = observation_columns(spaces, turn.obs, turn.info)
    except BadValueError as error:
        raise BadValueError(of_agent(turn.agent, error)) from error
    (action,) = spaces.each_action(spaces.some_action({n: c[None] for n, c in obs.items()}))
    return action


def _like_those_met(own: Spaces, all_: Mapping[str, Spaces], in_info: Mapping[str, bool]) -> Spaces:
    """An agent that never acted has masks if those with its spaces do, or else if all others do."""
    alike = [masked for agent, masked in in_info.items() if all_[agent].declared_alike(own)]
    evidence = alike or list(in_info.values())
    return own.given({MASK: None}) if evidence and all(evidence) else own


def _check_goals(made: Env, source: EnvSource, spaces: Spaces, env: EnvSettings) -> None:
    try:
        with blaming_env(env, "its first steps fail"):
            check_goal_contract(made, source, spaces)
    except InputError as error:
        raise InputError(fault("hindsight", True, f"does not suit {error}")) from error


def _check_last_steps_arrive(
    vector: VectorEnv[Any, Any, Any], source: EnvSource, env: EnvSettings
) -> None:
    """Under SAME_STEP, `AsyncVectorEnv` resets an env before it sends what the last step gave."""
    inner, mode = vector.unwrapped, declared_mode(vector)
    if not isinstance(inner, AsyncVectorEnv) or mode is not AutoresetMode.SAME_STEP:
        return
    with closing_env(one := _NoticesReuse(inner.env_fns[0]()), quietly=True):
        spaces, _ = _with_masks(one, spaces_of(one), source, env, "env_options")
        _step_once(batch := PlainEnvs([one], source, spaces, Heartbeat()), spaces, 1)
        batch.reset([1])
    if one.has_overwritten or (one.has_one_info and (env.info_keys or spaces.mask_source)):
        raise InputError(
            "its reset writes over what its last step returned, so AsyncVectorEnv loses each "
            "episode's end under SAME_STEP; use NEXT_STEP or DISABLED autoreset, or return copies"
        )


class _NoticesReuse(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Notices if a reset changes the observation or mask of the step before it, or its info."""

    has_overwritten = has_one_info = False
    _last: tuple[Any, Any, Any] | None = None

    def step(self, action: Any) -> Any:
        obs, *_, info = result = self.env.step(action)
        shown = [obs, (info or {}).get(MASK)]
        self._last = info, shown, copy.deepcopy(shown)
        return result

    def reset(self, **arguments: Any) -> Any:
        result = self.env.reset(**arguments)
        if self._last:
            info, shown, kept = self._last
            self.has_one_info |= bool(info) and info is result[1]
            self.has_overwritten |= not data_equivalence(shown, kept, exact=True)
        return result


def _step_once(envs: EnvBatch, spaces: Spaces, count: int) -> None:
    obs = envs.reset(range(count))
    rows = [take(obs, slice(index, index + 1)) for index in range(count)]
    envs.step(concatenate([spaces.some_action(row) for row in rows]))
