"""Using the policy that a run saved. Torch is imported only when one is loaded."""

import os
import statistics
from typing import TYPE_CHECKING, Any

from paceline.plan import read_spaces
from paceline.run_directory import RunDirectory
from paceline_actors.envs import EnvSource
from paceline_core.columns import allocate, put, take
from paceline_core.errors import InputError, RunError, cause_of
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
    """The policy of a run directory. `checkpoint` is `latest`, or the path of a checkpoint."""
    return TrainedPolicy(_read(RunDirectory(run), checkpoint))


def evaluate_run(run: PathLike, checkpoint: PathLike, episodes: int, seed: int) -> dict[str, Any]:
    """What `paceline evaluate --json` prints."""
    directory = RunDirectory(run)
    settings = directory.read_settings()
    policy = _read(directory, checkpoint)
    if read_spaces(settings) != policy.spec.spaces:
        raise InputError(fault("env", settings.env.env, "its spaces are not those of the policy"))

    from paceline_actors.evaluation import evaluate

    try:
        returns = evaluate(policy, EnvSource(settings.env), episodes, seed)
    except (Exception, SystemExit) as error:  # the user's own code, which may do anything
        raise RunError(f"evaluation failed: {cause_of(error)}") from error
    return {
        "returns": returns,
        "return_mean": statistics.fmean(returns),
        "return_std": statistics.pstdev(returns),
    }


def _read(directory: RunDirectory, checkpoint: PathLike) -> "Policy":
    path = directory.policy_path(checkpoint)

    from paceline_core.weights import read_policy

    return read_policy(path)
