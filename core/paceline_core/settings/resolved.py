"""All the settings of one run, as typed groups, and what follows from several of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from typing import Any

from paceline_core.data.fragment import Schema
from paceline_core.data.stacks import drawn_layout
from paceline_core.policy.spec import PolicySpec
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings import groups
from paceline_core.settings.agents import AgentSettings
from paceline_core.settings.algorithms.base import AlgorithmSettings
from paceline_core.settings.algorithms.off_policy import SequenceSettings
from paceline_core.settings.algorithms.on_policy import ActorCriticSettings, OnPolicySettings
from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_core.settings.axis import STEPS, UPDATES, Axis
from paceline_core.settings.env import EnvSettings
from paceline_core.settings.offline_groups import (
    OFFLINE_GROUPS,
    DatasetSettings,
    DatasetWithoutRewards,
)
from paceline_core.settings.values import is_code_name
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.columns import Layout, equal_shares
from paceline_core.spaces.images import channels_of

_ENV_TIMEOUT_S = 120.0

# The settings that can change while a run trains, each with the group that holds it.
LIVE_KEYS = {
    "training_intensity": "pacing",
    "num_workers": "rollout",
    "max_workers": "rollout",
    "total_steps": "stop",
    "total_updates": "stop",
    "env_options": "env",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every setting of a run. Its groups are in the order of config.yaml and the manual."""

    algorithm: str  # a built-in one, whose settings these are
    env: EnvSettings
    agents: AgentSettings = field(default_factory=AgentSettings)  # which no offline one takes
    stop: groups.StopSettings
    pacing: groups.ReplayPacing | groups.RoundPacing
    rollout: groups.RolloutSettings
    shards: groups.ShardSettings
    # On-policy algorithms take neither of these two, and offline ones not the second. The
    # defaults turn nothing on.
    replay: groups.ReplaySettings = field(default_factory=groups.ReplaySettings)
    priorities: groups.PrioritySettings = field(default_factory=groups.PrioritySettings)
    training: AlgorithmSettings
    origin: groups.OriginSettings
    evaluation: groups.EvaluationSettings
    observers: groups.ObserverSettings
    compute: groups.ComputeSettings
    recovery: groups.RecoverySettings
    tls: groups.TlsSettings
    launch: groups.LaunchSettings
    report: groups.ReportSettings
    algorithm_class: str | None = None  # the user's `module:Class`, which trains in its place
    # Faults that hold only if no policy has several agents, which takes an env to tell.
    faults_unless_shared: tuple[str, ...] = field(default=(), compare=False)

    @property
    def on_policy(self) -> bool:
        return ALGORITHMS[self.algorithm].on_policy

    @property
    def dataset(self) -> str | None:
        """What an offline run trains on. None for a run that takes its own steps."""
        return self.replay.dataset if isinstance(self.replay, DatasetSettings) else None

    @property
    def axis(self) -> Axis:
        return UPDATES if self.dataset else STEPS

    @property
    def total(self) -> int | None:
        """The position at which the run ends."""
        total: int | None = getattr(self.stop, self.axis.total_key)
        return total

    @property
    def evaluation_interval(self) -> int | None:
        """How far the run's position moves between evaluations. None if it makes none."""
        return getattr(self.evaluation, self.axis.interval_key) if self.env.env else None

    @property
    def title(self) -> str:
        """What is trained, in a few words."""
        return f"{self.algorithm} on {self.dataset or self.env.env}"

    @property
    def natural_intensity(self) -> Fraction:
        steps = self.steps_per_training_round or self.rollout.steps_per_round
        return Fraction(self.pacing.update_rows, steps)

    @property
    def steps_per_training_round(self) -> int | None:
        return self.rollout.in_fragments(self.pacing.train_batch_size) if self.on_policy else None

    @property
    def intensity(self) -> Fraction | None:
        """The intensity to hold; None under `free`."""
        chosen = self.pacing.training_intensity
        if isinstance(chosen, Fraction):
            return chosen
        return self.natural_intensity if chosen == "natural" else None

    @property
    def lead_steps(self) -> int:
        if (chosen := self.pacing.max_lead_steps) is not None:
            return chosen
        if isinstance(self.training, OnPolicySettings) and not self.training.allows_policy_lag:
            return 0
        if each := self.lead_steps_per_worker:
            return each * self.rollout.worker_count
        # Two rounds let each worker collect one fragment while its last is trained on. On-policy,
        # the next training round should be complete by the end of this one.
        return max(2 * self.rollout.steps_per_round, self.pacing.train_batch_size * self.on_policy)

    @property
    def lead_steps_per_worker(self) -> int | None:
        """Set if the lead follows the workers that are up; `lead_steps` is then its bound.

        A lead for all that are allowed would make the steps of a few staler than they need be.
        On-policy it stays that of one worker, since it sets the policy lag.
        """
        follows = self.rollout.autoscales and self.pacing.max_lead_steps is None
        return 2 * self.rollout.steps_per_fragment if follows and not self.on_policy else None

    @property
    def useful_workers(self) -> int:
        """The most that may be up and, on-policy, can all hold a permit at one time."""
        rollout, steps = self.rollout, self.pacing.train_batch_size + self.lead_steps
        permits = rollout.in_fragments(steps) // rollout.steps_per_fragment
        return min(permits, rollout.worker_count) if self.on_policy else rollout.worker_count

    @property
    def must_repeat(self) -> bool:
        """Whether the user asks that the seed decide the weights, so timing must not."""
        lockstep = self.pacing.max_lead_steps == 0 and self.rollout.worker_count == 1
        return self.compute.reproducible or lockstep

    @property
    def lag_bound(self) -> int | None:
        """How many training rounds old a step's policy may be when it is trained on."""
        return -(-self.lead_steps // self.pacing.train_batch_size) if self.on_policy else None

    @property
    def shard_capacities(self) -> list[int]:
        """The most steps that each may hold. Offline there is no limit."""
        return equal_shares(self.replay.replay_capacity, self.shards.num_replay_shards)

    @property
    def context_steps(self) -> int:
        """How many earlier steps of its episode a slice must repeat."""
        reach = (self.replay.n_step - 1) + (self.training.frame_stack - 1)
        return 0 if self.rollout.whole_episodes else reach

    @property
    def sequences(self) -> tuple[int, int] | None:
        """The trained steps and the burn-in of each draw, if replay is drawn from in sequences."""
        if isinstance(own := self.training, SequenceSettings) and own.recurrent:
            return min(own.max_seq_len, self.pacing.update_rows), own.burn_in
        return None

    @property
    def has_central_critic(self) -> bool:
        return isinstance(self.training, ActorCriticSettings) and self.training.central_critic

    @property
    def saves_replay(self) -> bool:
        return self.replay.checkpoint_replay and not self.on_policy

    @property
    def why_not_capturable(self) -> str | None:
        """Why one recorded update could not be repeated for all, if the settings show a reason."""
        if self.algorithm_class or is_code_name(self.training.encoder):
            own = "algorithm" if self.algorithm_class else "encoder"
            return f"your own {own} may do something else at each update"
        if isinstance(self.training, OnPolicySettings) and self.training.recurrent:
            return "a recurrent policy's sequences have another shape at each update"
        return None

    @property
    def has_warm_start(self) -> bool:
        return bool(self.origin.init_from or self.replay.demonstrations or self.dataset)

    @property
    def logs_fragments(self) -> bool:
        return self.saves_replay or self.observers.record_transitions

    @property
    def env_timeout_s(self) -> float:
        usual = math.inf if self.rollout.in_one_process else _ENV_TIMEOUT_S
        return self.recovery.env_timeout_s or usual

    @property
    def evaluation_env(self) -> EnvSettings:
        config = self.env.env_config | self.evaluation.evaluation_env_config
        options = self.env.env_options | self.evaluation.evaluation_env_options
        return self.env.model_copy(update={"env_config": config, "env_options": options})

    def of_policy(self, number: int, spaces: Spaces) -> "Settings":
        """As one policy of the run sees them: each of its agents is like an env of its own."""
        if not spaces.agents:
            return self
        envs = self.rollout.num_envs_per_worker * len(spaces.agents)
        seed = derive_seed(self.compute.seed, Stream.POLICIES, number)
        return replace(
            self,
            rollout=self.rollout.model_copy(update={"num_envs_per_worker": envs}),
            compute=self.compute.model_copy(update={"seed": seed}),
            # `natural` would differ between policies.
            pacing=self.pacing.model_copy(update={"training_intensity": self.intensity or "free"}),
        )

    def policy_spec(self, spaces: Spaces) -> PolicySpec:
        spec = self.training.policy_spec(spaces, self.priorities.prioritized_replay)
        channels = channels_of(spaces.observation.leaves, self.env.image_channels)
        return spec.model_copy(update={"image_channels": channels})

    def drawn_layout(self, spaces: Spaces) -> Layout:
        return drawn_layout(Schema.of(spaces), self.training.frame_stack, self.replay.n_step)

    def flat(self) -> dict[str, Any]:
        """Every setting, as a mapping that resolves to these settings again."""
        flat = {"algorithm": self.algorithm}
        if self.algorithm_class:
            flat = {"algorithm": self.algorithm_class, "base_algorithm": self.algorithm}
        for name in groups_of(self.algorithm):
            flat |= getattr(self, name).model_dump()
        return flat


def groups_of(algorithm: str) -> dict[str, type[groups.Group]]:
    """The groups that an algorithm takes, by their attribute of `Settings`."""
    variant = ALGORITHMS[algorithm]
    taken: dict[str, Any] = {each.name: each.type for each in fields(Settings)}
    del taken["algorithm"], taken["algorithm_class"], taken["faults_unless_shared"]
    if variant.on_policy:
        del taken["replay"], taken["priorities"]
    pacing = groups.RoundPacing if variant.on_policy else groups.ReplayPacing
    taken |= {"pacing": pacing, "training": variant.settings}
    if variant.offline:
        taken |= OFFLINE_GROUPS
        del taken["priorities"], taken["agents"]
        if "gamma" not in variant.settings.model_fields:
            taken["replay"] = DatasetWithoutRewards
    return taken


def live_values(settings: Settings) -> dict[str, Any]:
    """The values of those `LIVE_KEYS` that the run has, as JSON can hold them."""
    flat = settings.flat()
    if not settings.rollout.worker_count:
        del flat["num_workers"]
    return {key: flat[key] for key in LIVE_KEYS if key in flat}


def with_live_values(settings: Settings, values: Mapping[str, Any]) -> Settings:
    for key, value in values.items():
        group = getattr(settings, LIVE_KEYS[key])
        changed = type(group)(**dict(group) | {key: value})
        settings = replace(settings, **{LIVE_KEYS[key]: changed})
    return settings
