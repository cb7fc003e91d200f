"""Using the policy that a run saved. Torch is imported only when one is loaded."""

from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.run_directory import PathLike, RunDirectory
from paceline_actors.envs import Env, EnvSource
from paceline_core.columns import allocate, put
from paceline_core.history import History
from paceline_core.masks import observation_columns
from paceline_core.spaces import MASK

if TYPE_CHECKING:
    from paceline_core.policy import Policy


class TrainedPolicy:
    """A policy on the CPU, as `load_policy` returns it."""

    def __init__(self, policy: "Policy") -> None:
        self._policy = policy
        self._history = History(policy.spec, envs=1)
        self._first = True

    def act(self, obs: Any, action_mask: Any = None) -> Any:
        """One raw observation -> one greedy action, ready for `env.step`.

        If the env's info has an `action_mask`, give the one that came with this observation.
        """
        spaces = self._policy.spec.spaces
        if (action_mask is not None) != (spaces.mask_source == "info"):
            how = "needs" if action_mask is None else "was trained without"
            raise ValueError(f"this policy {how} the second argument, info[{MASK!r}]")
        spaces.observation.check(obs)
        batch = allocate(spaces.observation_layout, 1)
        info = {} if action_mask is None else {MASK: action_mask}
        put(batch, 0, observation_columns(spaces, obs, info))
        chosen = self._history.choose(self._policy.act, batch, np.array([self._first]))
        self._first = False
        (action,) = spaces.each_action(chosen)
        return action

    def reset(self) -> None:
        """Call this between episodes. It clears the policy's memory and frames, if it has any."""
        self._first = True


def load_policy(run: PathLike, checkpoint: PathLike = "latest") -> TrainedPolicy:
    """The policy of a run directory. `checkpoint` is `latest`, `best`, or a checkpoint's path."""
    return TrainedPolicy(saved_policy(RunDirectory(run), checkpoint))


def make_env(run: PathLike) -> Env:
    """One env as the run's evaluations have it, with any Atari preprocessing."""
    return EnvSource(RunDirectory(run).read_settings().evaluation_env).make()


def saved_policy(directory: RunDirectory, checkpoint: PathLike) -> "Policy":
    path = directory.checkpoints.policy_path(checkpoint)

    from paceline_core.weights import read_policy

    return read_policy(path)
