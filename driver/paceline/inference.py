"""Using the policy that a run saved. Torch is imported only when one is loaded."""

import contextlib
import os
import statistics
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.evaluations import describe_episodes
from paceline.plan import read_spaces
from paceline.run_directory import RunDirectory
from paceline_actors.envs import Env, EnvSource
from paceline_core.columns import allocate, put
from paceline_core.errors import InputError, RunError, cause_of
from paceline_core.history import History
from paceline_core.masks import observation_columns
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.resolve import fault
from paceline_core.spaces import MASK

if TYPE_CHECKING:
    from paceline_core.policy import Policy

PathLike = str | os.PathLike[str]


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
    return TrainedPolicy(_read(RunDirectory(run), checkpoint))


def make_env(run: PathLike) -> Env:
    """One env as the run's evaluations have it, with any Atari preprocessing."""
    settings = RunDirectory(run).read_settings()
    return EnvSource(settings.evaluation.env_settings(settings.env)).make()


def evaluate_run(run: PathLike, checkpoint: PathLike, episodes: int, seed: int) -> dict[str, Any]:
    """What `paceline evaluate --json` prints."""
    directory = RunDirectory(run)
    settings = directory.read_settings()
    policy = _read(directory, checkpoint)
    env, spaces = settings.evaluation.env_settings(settings.env), policy.spec.spaces
    if read_spaces(env) != spaces:
        raise InputError(fault("env", env.env, "its spaces are not those of the policy"))

    from paceline_actors.evaluation import Arena

    seeds = [derive_seed(seed, Stream.EVALUATION, episode) for episode in range(episodes)]
    cap = settings.evaluation.evaluation_max_episode_steps
    try:
        with contextlib.closing(Arena(EnvSource(env), spaces, 1, 0, cap)) as arena:
            played = arena.play(policy, seeds)
    except (Exception, SystemExit) as error:  # the user's own code, which may do anything
        raise RunError(f"evaluation failed: {cause_of(error)}") from error
    returns, lengths = [each.total_reward for each in played], [each.length for each in played]
    described = describe_episodes(returns, lengths, sum(each.capped for each in played))
    for key in env.info_keys:
        values = [each.info[key] for each in played if key in each.info]
        described[f"info_{key}_mean"] = statistics.fmean(values) if values else None
    return described


def _read(directory: RunDirectory, checkpoint: PathLike) -> "Policy":
    path = directory.checkpoints.policy_path(checkpoint)

    from paceline_core.weights import read_policy

    return read_policy(path)
