"""Using the policy that a run saved. Torch is imported only when one is loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.planning.code_location import CODE_DIR, preserving_cwd, using_code_of
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline_actors.envs.source import Env, EnvSource
from paceline_core.data.state import POLICY_FILE
from paceline_core.errors import InputError, fault
from paceline_core.policy.history import History
from paceline_core.settings.values import is_code_name, read_code
from paceline_core.spaces.codec import MASK, observation_columns
from paceline_core.spaces.columns import allocate, put

if TYPE_CHECKING:
    from paceline_core.policy.policy import Policy

_MASKS = f"info[{MASK!r}] or env.action_masks()"


class TrainedPolicy:
    """A saved policy, which acts greedily in one env, on the CPU. `load_policy` makes one.

    It applies the run's observation filter, frame stack and memory by itself.
    """

    def __init__(self, policy: "Policy") -> None:
        self._policy = policy
        self._history = History(policy.spec, envs=1)
        self._first = True

    def act(self, obs: Any, action_mask: Any = None) -> Any:
        """Chooses the action for one observation.

        Args:
            obs: The observation, as the env gave it.
            action_mask: The `info["action_mask"]` that came with it, or what the env's
                `action_masks()` returns. Leave it out if the env has neither.

        Returns:
            An action of the env's action space, ready for `env.step`.

        Raises:
            ValueError: If `obs` or the mask does not fit the env's spaces, or if the mask is left
                out where training had one, or given where it had none.
        """
        spaces = self._policy.spec.spaces
        if (action_mask is not None) != (spaces.mask_source == "info"):
            how = "needs" if action_mask is None else "was trained without"
            raise ValueError(f"this policy {how} the second argument, {_MASKS}")
        batch = allocate(spaces.observation_layout, 1)
        info = {} if action_mask is None else {MASK: action_mask}
        put(batch, 0, observation_columns(spaces, obs, info))
        spaces.observation.check_choices(batch)
        chosen = self._history.choose(self._policy.act, batch, np.array([self._first]))
        self._first = False
        (action,) = spaces.each_action(chosen)
        return action

    def reset(self) -> None:
        """Call this between episodes. It clears the policy's memory and frames, if it has any."""
        self._first = True


def load_policy(
    run: PathLike,
    checkpoint: PathLike = "latest",
    *,
    encoder: Any = None,
    code_dir: PathLike | None = None,
) -> TrainedPolicy:
    """Loads a policy that a run has saved. The run may still be training.

    Args:
        run: A run directory, a checkpoint's directory, or a `policy.safetensors` file.
        checkpoint: `latest`, `best` (which needs evaluation during training), or the path of a
            checkpoint.
        encoder: Your own encoder, as a class or `module:Class`, if it has been renamed.
        code_dir: The directory of your encoder's module, if that has moved.

    Returns:
        The policy, ready for the first observation of an episode.

    Raises:
        InputError: If there is no such policy, it is damaged, or its encoder cannot be imported.
    """
    return TrainedPolicy(saved_policy(run, checkpoint, {"encoder": encoder, CODE_DIR: code_dir}))


def make_env(run: PathLike, *, env: Any = None, code_dir: PathLike | None = None) -> Env:
    """Builds one env as the run's evaluations have it, with any Atari preprocessing.

    Args:
        run: The run directory.
        env: Your own env, as a class, a function or `module:Name`, if it has been renamed.
        code_dir: The directory of your env's module, if that has moved.

    Returns:
        A gymnasium env, built with `env_config` and `evaluation_env_config`, and not yet reset.

    Raises:
        InputError: If `run` is not a run directory, or the env cannot be found or has only a
            vector form.
    """
    directory = RunDirectory(run)
    config, settings = directory.read_config(), directory.read_settings().evaluation_env
    name = read_code(env or settings.env)
    with using_code_of(directory, {"env": config["env"]}, {"env": env or name, CODE_DIR: code_dir}):
        source = EnvSource(settings.model_copy(update={"env": name}))
        if not source.has_plain_form:
            raise InputError(f"{name} has only a vector form")
        return source.make()


def saved_policy(run: PathLike, checkpoint: PathLike, overrides: Mapping[str, Any]) -> "Policy":
    """The torch module behind `load_policy`. `overrides` may hold `encoder` and `code_dir`."""
    directory = RunDirectory(run)
    if checkpoint == "latest" and _is_policy(directory.path):
        checkpoint = directory.path
    path = directory.checkpoints.policy_path(checkpoint).absolute()
    # Its run knows where the encoder is, also if that has moved since the file was written.
    home = next((each for each in map(RunDirectory, path.parents[:3]) if each.holds_a_run), None)
    stored = home.read_config().get("encoder") if home else None
    given = read_code(overrides.get("encoder"))
    if given is not None and not is_code_name(given):
        raise InputError(fault("encoder", given, "must say where your own is, as module:Class"))
    encoder = given or (stored if is_code_name(stored) else None)
    from paceline_core.policy.weights import read_policy

    place = {CODE_DIR: overrides.get(CODE_DIR)}
    with preserving_cwd(), using_code_of(home or directory, {"encoder": encoder}, place):
        policy = read_policy(path, encoder)
    if given and policy.spec.encoder != given:
        problem = "has no effect, since the policy has none of yours"
        raise InputError(fault("encoder", given, problem))
    return policy


def _is_policy(path: Path) -> bool:
    return path.is_file() or (path / POLICY_FILE).is_file()
