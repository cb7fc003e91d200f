"""Using the policy that a run saved. Torch is imported only when one is loaded."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.planning.code.location import CODE_DIR, preserving_cwd, using_code_of
from paceline.results.observations import many_observations, one_observation
from paceline.storage.config import settings_from
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline_actors.envs.games import Game
from paceline_actors.envs.source import EnvSource
from paceline_core.data.state import POLICY_FILE
from paceline_core.errors import InputError, fault
from paceline_core.policy.history import History
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.values import is_code_name, read_code
from paceline_core.spaces.columns import Array, Columns, allocate

if TYPE_CHECKING:
    from paceline_core.policy.policy import Policy

logger = logging.getLogger("paceline")


class TrainedPolicy:
    """A trained policy, which acts on the CPU. `load_policy` makes one. It is not thread-safe.

    It applies the run's observation filter, frame stack and memory by itself. It draws from a
    random generator of its own, which `reset` can seed.
    """

    def __init__(self, policy: "Policy") -> None:
        self._policy = policy
        self._spaces = policy.spec.spaces
        self._rng = np.random.default_rng()
        self._history: History | None = None  # of the episodes under way
        self._has_drawn = False

    def act(self, obs: Any, action_mask: Any = None, *, deterministic: bool = True) -> Any:
        """Chooses the action for one observation.

        Args:
            obs: The observation, as the env gave it.
            action_mask: The `info["action_mask"]` that came with it, or what the env's
                `action_masks()` returns. Leave it out if the env has neither.
            deterministic: True takes the greedy action, and False draws one from the policy's
                distribution. A policy of DQN, TD3 or DDPG has no distribution, so it stays greedy,
                and warns once.

        Returns:
            An action of the env's action space, ready for `env.step`.

        Raises:
            ValueError: If `obs` holds a NaN or an infinity, if it or the mask does not fit the
                env's spaces, or if the mask is left out where training had one, or given where it
                had none.
        """
        columns = one_observation(self._spaces, obs, action_mask)
        (action,) = self._spaces.each_action(
            self._choose(columns, np.zeros(1, bool), deterministic)
        )
        return action

    def act_batch(
        self,
        observations: Any,
        action_mask: Any = None,
        *,
        deterministic: bool = True,
        episode_starts: Any = None,
    ) -> Any:
        """Chooses the actions for N observations at once.

        If the policy has memory or stacks frames, row i goes on from row i of the last call, as
        the envs of a vector env do. Call `reset` before a batch that has nothing to do with that.

        Args:
            observations: As a vector env gives them, with one more axis in front of each array.
                A list of N observations will also do.
            action_mask: N masks, each as for `act`.
            deterministic: As for `act`.
            episode_starts: N bools, true where an observation is the first of its episode. That
                row's memory and frames are cleared.

        Returns:
            The actions as a vector env takes them, with one more axis in front of each array.

        Raises:
            ValueError: As `act` does; or if the policy has memory or stacks frames, and N has
                changed since `reset`.
        """
        columns = many_observations(self._spaces, observations, action_mask)
        rows = len(next(iter(columns.values())))
        first = np.zeros(rows, bool) if episode_starts is None else np.asarray(episode_starts, bool)
        if first.shape != (rows,):
            raise ValueError(f"episode_starts has shape {first.shape}, and must have ({rows},)")
        none = allocate(self._spaces.action.layout, 0)
        chosen = self._choose(columns, first, deterministic) if rows else none
        return self._spaces.action.unflatten(chosen)

    def reset(self, seed: int | None = None) -> None:
        """Call this between episodes. It clears the policy's memory and frames, if it has any.

        Args:
            seed: Makes the draws from here on repeatable. Without it they go on as they were.
        """
        self._history = None
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def _choose(self, obs: Columns, first: Array, deterministic: bool) -> Columns:
        spec, decide = self._policy.spec, self._policy.act
        if not deterministic:
            decide = partial(self._policy.draw, rng=self._rng)
            if not self._has_drawn:
                warn_if_only_greedy(spec)
            self._has_drawn = True
        if not spec.recurrent and spec.frame_stack == 1:
            return decide(obs)
        if self._history is None:
            self._history, first = History(spec, len(first)), np.ones_like(first)
        if self._history.envs != len(first):
            raise ValueError(
                f"this policy remembers earlier steps, and had a batch of {self._history.envs}; "
                f"call reset() before a batch of {len(first)}"
            )
        return self._history.choose(decide, obs, first)


def warn_if_only_greedy(spec: PolicySpec) -> None:
    if not spec.has_distribution:
        logger.warning("This policy has no distribution to draw from, so its actions stay greedy.")


def load_policy(
    run: PathLike,
    checkpoint: PathLike = "latest",
    *,
    policy: str | int | None = None,
    encoder: Any = None,
    code_dir: PathLike | None = None,
) -> TrainedPolicy:
    """Loads a policy that a run has saved. The run may still be training.

    Args:
        run: A run directory, a checkpoint's directory, or a `policy.safetensors` file.
        checkpoint: `latest`, `best` (which needs evaluation during training), or the path of a
            checkpoint.
        policy: In a multi-agent run, the name of a policy, or of an agent that it serves. It may
            be left out if there is only one. With memory or frame stacks, load one for each agent.
        encoder: Your own encoder, as a class or `module:Class`, if it has been renamed.
        code_dir: The directory of your encoder's module, if that has moved.

    Returns:
        The policy, ready for the first observation of an episode.

    Raises:
        InputError: If there is no such policy, it is damaged, or its encoder cannot be imported.
    """
    places = {"encoder": encoder, CODE_DIR: code_dir}
    return TrainedPolicy(saved_policy(run, checkpoint, places, policy))


def make_env(
    run: PathLike, *, env: Any = None, env_wrappers: Any = None, code_dir: PathLike | None = None
) -> Any:
    """Builds one env as the run's evaluations have it, with its wrappers and Atari preprocessing.

    Args:
        run: The run directory.
        env: Your own env, as a class, a function or `module:Name`, if it has been renamed.
        env_wrappers: Wrappers to use in place of the run's.
        code_dir: The directory of your env's module, if that has moved.

    Returns:
        A gymnasium env, built with `env_config` and `evaluation_env_config`, and not yet reset.
        A vector env is built for one, and acts as a plain env. For a multi-agent run, it is the
        PettingZoo env.

    Raises:
        InputError: If `run` is not a run directory, or the env cannot be found.
    """
    directory = RunDirectory(run)
    saved, named = directory.read_settings(), {"env": env, "env_wrappers": env_wrappers}
    given = {key: value for key, value in named.items() if value is not None}
    with using_code_of(directory, dict(saved.env), given | {CODE_DIR: code_dir}):
        source = EnvSource(settings_from(saved.flat(), given).evaluation_env)
        return made.env if isinstance(made := source.make_any(), Game) else made


def saved_policy(
    run: PathLike, checkpoint: PathLike, overrides: Mapping[str, Any], name: object = None
) -> "Policy":
    """The torch module behind `load_policy`. `overrides` may hold `encoder` and `code_dir`."""
    with _policy_file(run, checkpoint, overrides) as (path, encoder):
        from paceline_core.policy.weights import read_policy

        policy = read_policy(path, encoder, None if name is None else str(name))
    _refuse_unused_encoder(overrides, [policy])
    return policy


def saved_policies(
    run: PathLike, checkpoint: PathLike, overrides: Mapping[str, Any]
) -> dict[str, "Policy"]:
    """As `saved_policy`, but all of them by name."""
    with _policy_file(run, checkpoint, overrides) as (path, encoder):
        from paceline_core.policy.weights import read_policies

        policies = read_policies(path, encoder)
    _refuse_unused_encoder(overrides, policies.values())
    return policies


@contextlib.contextmanager
def _policy_file(
    run: PathLike, checkpoint: PathLike, overrides: Mapping[str, Any]
) -> Iterator[tuple[Path, str | None]]:
    """The file, and the name of any encoder of the user's, which can be imported meanwhile."""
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
    place = {CODE_DIR: overrides.get(CODE_DIR)}
    with preserving_cwd(), using_code_of(home or directory, {"encoder": encoder}, place):
        yield path, encoder


def _refuse_unused_encoder(overrides: Mapping[str, Any], policies: Iterable["Policy"]) -> None:
    given = read_code(overrides.get("encoder"))
    if given and all(policy.spec.encoder != given for policy in policies):
        problem = "has no effect, since the policy has none of yours"
        raise InputError(fault("encoder", given, problem))


def _is_policy(path: Path) -> bool:
    return path.is_file() or (path / POLICY_FILE).is_file()
