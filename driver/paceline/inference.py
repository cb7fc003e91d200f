"""Using the policy that a run saved. Torch is imported only when one is loaded."""

import contextlib
import os
from typing import TYPE_CHECKING, Any

from paceline.evaluations import describe_episodes
from paceline.plan import read_spaces
from paceline.run_directory import RunDirectory
from paceline_actors.envs import EnvSource
from paceline_core.columns import allocate, put, take
from paceline_core.errors import InputError, RunError, cause_of
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.resolve import fault

if TYPE_CHECKING:
    from paceline_core.policy import Policy

PathLike = str | os.PathLike[str]


class TrainedPolicy:
    """A policy on the CPU, as `load_policy` returns it."""

    def __init__(self, policy: "Policy") -> None:
        self._policy = policy

    def act(self, obs: Any) -> Any:
        """One raw observation -> one greedy action, ready for `env.step`."""
        spaces = self._policy.spec.spaces
        spaces.observation.check(obs)
        batch = allocate(spaces.observation.layout, 1)
        put(batch, 0, spaces.observation.flatten(obs))
        return spaces.action.unflatten(take(self._policy.act(batch), 0))

    def reset(self) -> None:
        """Call this between episodes. It clears the policy's memory, if it has any."""


def load_policy(run: PathLike, checkpoint: PathLike = "latest") -> TrainedPolicy:
    """The policy of a run directory. `checkpoint` is `latest`, `best`, or a checkpoint's path."""
    return TrainedPolicy(_read(RunDirectory(run), checkpoint))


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
    return describe_episodes(returns, lengths, sum(each.capped for each in played))


def _read(directory: RunDirectory, checkpoint: PathLike) -> "Policy":
    path = directory.checkpoints.policy_path(checkpoint)

    from paceline_core.weights import read_policy

    return read_policy(path)
