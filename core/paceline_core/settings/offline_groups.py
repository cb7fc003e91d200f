# mypy: disable-error-code="misc, assignment"
"""The groups of an offline run, where they differ from those of a run that takes steps.

Each turns the settings that would have no effect into constants, which turn nothing on. So they are
refused, and the code that reads them needs no second case.
"""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator

from paceline_core.settings import groups
from paceline_core.settings.agents import AgentSettings
from paceline_core.settings.env import EnvSettings
from paceline_core.settings.values import Count, PathText, Text, Whole

_NO_LIMIT = 1 << 62


class OptionalEnv(EnvSettings):
    external_host: ClassVar[str] = ""
    external_port: ClassVar[int] = 0
    external_tls: ClassVar[None] = None

    env: Annotated[
        str,  # empty for none
        Field(max_length=1000),
        BeforeValidator(lambda name: "" if name is None else name),
        PlainSerializer(lambda name: name or None),
    ] = ""
    """An env to evaluate the policy in, named as for any algorithm. Its spaces must fit the
    dataset's. None of its steps is trained on."""


class UpdateLimits(groups.StopSettings):
    total_steps: ClassVar[None] = None
    stop_return: ClassVar[None] = None
    metrics_num_episodes_for_smoothing: ClassVar[int] = 1

    total_updates: Count | None = None
    """Stops after exactly this many updates."""


class BatchSize(groups.ReplayPacing):
    training_intensity: ClassVar[None] = None
    num_steps_sampled_before_learning_starts: ClassVar[int] = 0
    max_lead_steps: ClassVar[int] = 0


class NoRollouts(groups.RolloutSettings):
    max_workers: ClassVar[int] = 0
    num_envs_per_worker: ClassVar[int] = 1
    rollout_fragment_length: ClassVar[int] = 1024  # about that of a dataset's fragments
    batch_mode: ClassVar[str] = "truncate_episodes"

    num_workers: Whole | None = None
    """No worker runs in any case. 0 makes the other roles threads of one process, as for a
    debugger."""

    @field_validator("num_workers", mode="before")
    @classmethod
    def _no_worker(cls, workers: Any) -> Any:
        if workers not in (None, 0, "0"):
            raise ValueError("an offline run takes no steps, so it has no workers; leave this out")
        return workers

    @property
    def worker_count(self) -> int:
        return 0


class DatasetSettings(groups.ReplaySettings):
    replay_capacity: ClassVar[int] = _NO_LIMIT  # the plan sizes the shards to the dataset
    hindsight: ClassVar[bool] = False
    hindsight_ratio: ClassVar[float] = 0.0
    checkpoint_replay: ClassVar[bool] = True
    demonstrations: ClassVar[tuple[str, ...]] = ()

    dataset: PathText
    """What to train on: a recorded run, an `.npz` file, or `minari:ID`. Replay holds all of it, and
    the run directory keeps a copy."""


class DatasetWithoutRewards(DatasetSettings):
    n_step: ClassVar[int] = 1


class EvaluationByUpdates(groups.EvaluationSettings):
    evaluation_interval_steps: ClassVar[None] = None
    evaluation_env_config: ClassVar[dict[str, Any]] = {}
    evaluation_env_options: ClassVar[dict[str, Any]] = {}

    evaluation_interval_updates: Count | None = 1000
    """With an `env`, evaluates the greedy policy every this many updates and at the end, and keeps
    the best one. Null is never."""


class DriverCallbacks(groups.ObserverSettings):
    record_transitions: ClassVar[bool] = False

    callbacks: Annotated[tuple[Text, ...], Field(max_length=100)] = ()
    """Classes, each as `module:Class`, with the method `on_report(report)` or
    `on_evaluation(result)`. From Python, also instances."""


class TimedReports(groups.ReportSettings):
    min_sample_timesteps_per_iteration: ClassVar[int] = 0


# By their attribute of `Settings`.
OFFLINE_GROUPS: dict[str, type[groups.Group]] = {
    "env": OptionalEnv,
    "stop": UpdateLimits,
    "pacing": BatchSize,
    "rollout": NoRollouts,
    "replay": DatasetSettings,
    "evaluation": EvaluationByUpdates,
    "observers": DriverCallbacks,
    "report": TimedReports,
}

# What to say of each setting that an offline algorithm lacks, and the other way round.
ONLINE_KEYS = {
    "total_steps": "use total_updates",
    "evaluation_interval_steps": "use evaluation_interval_updates",
    "min_sample_timesteps_per_iteration": "use min_time_s_per_iteration",
    "training_intensity": "no step earns an update, so use total_updates",
    "num_steps_sampled_before_learning_starts": "it has no warm-up, and trains from the start",
    **dict.fromkeys(
        [
            *("max_workers", "max_lead_steps", "num_envs_per_worker"),
            *("rollout_fragment_length", "batch_mode"),
        ],
        "no worker runs",
    ),
    "stop_return": "it plays no training episodes, so raise paceline.Stop in on_evaluation",
    "metrics_num_episodes_for_smoothing": "it plays no training episodes to smooth",
    "replay_capacity": "replay holds the whole dataset",
    "checkpoint_replay": "the run directory always keeps the dataset, so that the run can resume",
    "demonstrations": "give the steps as dataset",
    "record_transitions": "it takes no steps to record",
    **dict.fromkeys(["external_host", "external_port", "external_tls"], "no simulator connects"),
    "evaluation_env_config": "its env only evaluates, so use env_config",
    "evaluation_env_options": "its env only evaluates, so use env_options",
    **dict.fromkeys(
        groups.PrioritySettings.model_fields,
        "its losses need rows as often as the dataset has them",
    ),
    **dict.fromkeys(
        ["hindsight", "hindsight_ratio"],
        "it imitates the dataset's actions, which pursued the dataset's goals",
    ),
    "n_step": "it reads no rewards",
    **dict.fromkeys(AgentSettings.model_fields, "it trains one policy, and plays no games"),
}
OFFLINE_KEYS = {
    "dataset": "to start from recorded steps use demonstrations, or train iql, td3_bc or bc",
    "total_updates": "use total_steps, whose steps earn the updates",
    "evaluation_interval_updates": "use evaluation_interval_steps",
}
