"""Tries the user's env before a run, in a process of its own, where it cannot change the driver."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorEnv

from paceline.planning.packed_code import PackedCode, pack_code
from paceline.system.isolation import run_isolated
from paceline_actors.envs.batch import NativeEnvs, PlainEnvs
from paceline_actors.envs.source import (
    Env,
    EnvSource,
    NativeEnv,
    OptionsError,
    describe_failure,
    layers_of,
    mask_method_of,
    spaces_of,
)
from paceline_actors.envs.wrapping import WrapperError
from paceline_core.errors import InputError, RunError, fault
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.settings.env import EnvSettings
from paceline_core.spaces.codec import MASK, Spaces, observation_columns

# gymnasium's wrappers keep their running statistics under these names, and so do copies of them.
_STATISTICS = {"obs_rms": "observations", "return_rms": "rewards", "ret_rms": "rewards"}

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class EnvProperties:
    """What a probe has found out about an env."""

    spaces: Spaces
    has_plain_form: bool  # whether it can be built as a single env
    has_native_form: bool  # whether it has a vector form of its own
    masks_by_method: bool
    normalisers: dict[str, str]  # by what they scale, the wrappers that keep running statistics

    def why_incompatible(self, earlier: Spaces) -> str | None:
        """Why the env does not suit a policy for those spaces, which need not ask for masks."""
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
        source = checked_source(env, EnvSource, options_key)
        with blaming_env(env, "cannot be built"):
            made = self._make(source)
        with closing_env(made, quietly=not self.steps):
            with blaming_env(env, "cannot be built"):
                spaces = declared = spaces_of(made)
            by_method = False
            if spaces.can_be_masked or env.env_options or self.steps:
                with blaming_env(env, "its reset fails", options_key):
                    obs, info = source.reset(made, seed=0)
                    spaces = declared.given(info)
                with blaming_env(env, "its action_masks() fails"):
                    if by_method := _masks_by_method(made, spaces):
                        spaces = declared.given({MASK: None})
                    elif not isinstance(made, VectorEnv):
                        observation_columns(spaces, obs, info)  # to refuse a bad one
            if self.steps:
                with blaming_env(env, "its first step fails"):
                    _step_once(made, source, spaces)
            forms = source.has_plain_form, source.has_native_form
            return EnvProperties(spaces, *forms, by_method, _normalisers(made))

    def _make(self, source: EnvSource) -> Env | NativeEnv:
        if source.has_plain_form:
            return source.make(self.worker_index)
        if native := source.make_native(1, self.worker_index):
            return native
        raise InputError("it has only a vector form, and that cannot have wrappers")


def checked_source(
    env: EnvSettings, build: Callable[[EnvSettings], EnvSource], options_key: str = "env_options"
) -> EnvSource:
    """Finds the env's code, and refuses reset options that it could not take."""
    with blaming_env(env, "cannot be built"):
        source = build(env)
    if env.env_options and not source.has_plain_form:
        problem = f"{env.env} has only a vector form, which resets by itself"
        raise InputError(fault(options_key, env.env_options, problem))
    return source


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
        elif env.env_config:
            problem = f"with {fault('env_config', env.env_config, problem)}"
        raise InputError(fault("env", env.env, problem)) from error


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


def _masks_by_method(env: Env | NativeEnv, spaces: Spaces) -> bool:
    method = mask_method_of(env) if spaces.can_be_masked and not spaces.mask_source else None
    return method is not None and method() is not None


def _normalisers(env: Env | NativeEnv) -> dict[str, str]:
    return {
        scaled: type(layer).__name__
        for layer in layers_of(env)
        for name, scaled in _STATISTICS.items()
        if name in vars(layer) and getattr(layer, "update_running_mean", True)
    }


def _step_once(env: Env | NativeEnv, source: EnvSource, spaces: Spaces) -> None:
    if isinstance(env, VectorEnv):
        batch: NativeEnvs | PlainEnvs = NativeEnvs(env, source, spaces, Heartbeat())
    else:
        batch = PlainEnvs([env], source, spaces, Heartbeat())
    batch.step(spaces.some_action(batch.reset([0])))
