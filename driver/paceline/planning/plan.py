"""What settings mean for a given env, worked out before any role starts."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from rich.filesize import decimal

from paceline.datasets.dataset import Dataset
from paceline.planning.agents import listed
from paceline.planning.packed_code import PackedCode
from paceline.planning.probing import EnvProperties, VectorForm
from paceline.system.machine import memory_bytes
from paceline_core.errors import fault
from paceline_core.policy.spec import PolicySpec
from paceline_core.roles.callbacks import ON_EPISODE_END
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.agents import UNNAMED, Agents
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.columns import equal_shares
from paceline_core.spaces.goals import Goals
from paceline_replay.server.episodes import INDEX_BYTES_PER_ROW
from paceline_replay.server.priorities import PRIORITY_BYTES_PER_ROW
from paceline_replay.server.store import NStep, expected_bytes, expected_slots


@dataclass(frozen=True)
class Plan:
    """A run's settings, with what was learnt from its env, its dataset and its callbacks."""

    settings: Settings
    spaces: Spaces  # with several policies, only the first one's
    hooks: Mapping[str, frozenset[str]]  # by the name of each callback
    env: EnvProperties
    packed_code: PackedCode = field(default_factory=PackedCode)
    dataset: Dataset | None = None  # of an offline run that has no checkpoint yet
    dataset_steps: int = 0
    dataset_episodes: int = 0
    agents: Agents | None = None  # of a multi-agent run as a whole
    policy: str = UNNAMED  # the one that it is for, if it is among a multi-agent run's `policies`

    @property
    def policies(self) -> dict[str, "Plan"]:
        """By name, a plan for each policy, which is that of a single-agent run."""
        if self.agents is None:
            return {self.policy: self}
        of_policy = self.settings.of_policy
        return {
            name: replace(self, settings=of_policy(at, own), spaces=own, agents=None, policy=name)
            for at, (name, own) in enumerate(self.agents.policies.items())
        }

    @property
    def policy_specs(self) -> dict[str, PolicySpec]:
        return {name: own.policy_spec for name, own in self.policies.items()}

    def faults_of_each(self, check: Callable[["Plan"], Iterable[str]]) -> Iterator[str]:
        """The faults that `check` finds with any policy. Of several, each line says with which."""
        found: dict[str, list[str]] = {}
        for name, own in (policies := self.policies).items():
            for line in check(own):
                found.setdefault(line, []).append(name)
        for line, names in found.items():
            first, newline, rest = line.partition("\n")
            whose = f" (for {listed(names, 'policy')})" * (len(policies) > 1)
            yield first + whose + newline + rest

    def faults_of_all(self, check: Callable[["Plan"], Iterable[str]]) -> list[str]:
        """For settings that have no effect: those that `check` finds fault with for all policies."""
        each = [{line.partition("=")[0]: line for line in check(p)} for p in self.policies.values()]
        return [line for key, line in each[0].items() if all(key in own for own in each)]

    @property
    def origin_of_spaces(self) -> str:
        return self.settings.env.env or self.settings.dataset or ""

    def callbacks_with(self, *hooks: str) -> list[str]:
        """The callbacks that have any of these hooks."""
        return [name for name, own in self.hooks.items() if own.intersection(hooks)]

    @property
    def feeds_driver(self) -> bool:
        """Whether shards pass counted fragments on."""
        wanted = self.settings.logs_fragments or self.callbacks_with(ON_EPISODE_END)
        return bool(wanted and self.settings.rollout.worker_count)

    @property
    def vector_form(self) -> VectorForm | None:
        """The vector env that workers step, if the probe has looked. Only plain envs can pause."""
        return None if self.settings.rollout.whole_episodes else self.env.vector_form

    @property
    def policy_spec(self) -> PolicySpec:
        return self.settings.policy_spec(self.spaces)

    @property
    def updates_per_step(self) -> Fraction | None:
        intensity = self.settings.intensity
        return intensity and intensity / self.settings.pacing.update_rows

    @property
    def updates_per_round(self) -> Fraction | None:
        per_step = self.updates_per_step
        return per_step and per_step * self.settings.rollout.steps_per_round

    @property
    def total_steps_sampled(self) -> int | None:
        """`total_steps`, rounded up to whole fragments."""
        total = self.settings.stop.total_steps
        return total and self.settings.rollout.in_fragments(total)

    @property
    def total_updates(self) -> int | None:
        if self.settings.dataset:
            return self.settings.total
        sampled, per_step = self.total_steps_sampled, self.updates_per_step
        if sampled is None or per_step is None:
            return None
        return math.floor(per_step * max(0, sampled - self.settings.pacing.warmup_steps))

    @property
    def why_no_update(self) -> str | None:
        """A sentence, if `total_steps` ends the run before its first update."""
        settings, sampled = self.settings, self.total_steps_sampled
        warmup, per_step = settings.pacing.warmup_steps, self.updates_per_step
        # Under `free`, updates fall between the fragment that ends warm-up and the last one.
        before = settings.rollout.in_fragments(max(warmup, 1))
        needed = warmup + math.ceil(1 / per_step) if per_step else before + 1
        if sampled is None or sampled >= needed:
            return None
        if sampled <= warmup:
            cause = f"it ends within its warm-up of {warmup:,} steps"
            cause += ", of which demonstrations are no part" * bool(settings.replay.demonstrations)
            other = "lower num_steps_sampled_before_learning_starts"
        elif per_step:
            steps = f"{sampled - warmup:,} steps{' after warm-up' * bool(warmup)}"
            cause = f"its {steps} earn less than one of {settings.pacing.update_rows:,} rows"
            other = "raise training_intensity"
        else:
            cause = "a free intensity trains only while sampling goes on"
            other = "give training_intensity a number"
        unless = "Unless its episodes run past total_steps, the"
        return (
            f"{unless if settings.rollout.whole_episodes else 'The'} run will make no update, "
            f"since {cause}; raise total_steps to {needed:,} or more, or {other}."
        )

    @property
    def most_untrained_steps(self) -> int:
        """On-policy, how many steps may be permitted, waiting or in training at one time."""
        settings = self.settings
        return settings.rollout.in_fragments(settings.pacing.train_batch_size + settings.lead_steps)

    @property
    def shard_capacities(self) -> list[int]:
        """The steps that each shard makes room for. Offline, they hold the dataset and no more."""
        if self.dataset_steps:
            return equal_shares(self.dataset_steps, self.settings.shards.num_replay_shards)
        return self.settings.shard_capacities

    @property
    def replay_bytes(self) -> int:
        settings = self.settings
        if settings.on_policy:
            steps = self.most_untrained_steps
            slices = steps // settings.rollout.rollout_fragment_length
            rows = steps + slices * settings.context_steps
            return self.policy_spec.fragment_schema.experience_bytes(rows, slices)
        schema, capacities = self.policy_spec.stored_schema, self.shard_capacities
        stores = [expected_bytes(schema, each, self.slots(each)) for each in capacities]
        per_row = PRIORITY_BYTES_PER_ROW * settings.priorities.prioritized_replay
        per_row += INDEX_BYTES_PER_ROW * bool(settings.sequences or settings.replay.hindsight)
        return sum(stores) + sum(capacities) * per_row

    @property
    def stand_ins(self) -> dict[str, str]:
        """The leaves that hindsight replaces, each with the one that takes its place."""
        return Goals.of(self.spaces.observation).stand_ins if self.settings.replay.hindsight else {}

    @property
    def horizon(self) -> NStep:
        n_step, training = self.settings.replay.n_step, self.settings.training
        return NStep(n_step, training.gamma, training.frame_stack, training.clip_rewards)

    def slots(self, capacity: int) -> int:
        """How many slots a shard of that capacity allocates at first."""
        length = self.settings.rollout.rollout_fragment_length
        ends = capacity * self.dataset_episodes // (self.dataset_steps or 1)
        return expected_slots(capacity, length, self.settings.context_steps) + ends

    def figures(self) -> dict[str, Any]:
        """What `paceline plan --json` prints."""
        if self.settings.dataset:
            names = ("dataset_steps", "dataset_episodes", "total_updates", "replay_bytes")
            return {name: getattr(self, name) for name in names}
        figures = {
            "steps_per_round": self.settings.rollout.steps_per_round,
            "natural_intensity": self.settings.natural_intensity,
            "training_intensity": self.settings.intensity,
            "updates_per_round": self.updates_per_round,
            "updates_per_step": self.updates_per_step,
            "max_lead_steps": self.settings.intensity and self.settings.lead_steps,
            "steps_per_training_round": self.settings.steps_per_training_round,
            "policy_lag_bound": self.settings.lag_bound,
            "total_steps_sampled": self.total_steps_sampled,
            "total_updates": self.total_updates,
            "replay_bytes": self.replay_bytes,
            "env_form": "vector" if self.vector_form else "plain",
        }
        return {name: _as_json(value) for name, value in figures.items()}


def _as_json(value: Any) -> Any:
    if not isinstance(value, Fraction):
        return value
    return value.numerator if value.denominator == 1 else float(value)


def memory_shortage(plan: Plan, shards_here: int) -> str | None:
    """The fault, if that many of the run's shards would outgrow this machine."""
    settings = plan.settings
    needed = plan.replay_bytes * shards_here // settings.shards.num_replay_shards
    if needed <= (memory := memory_bytes()):
        return None
    if settings.dataset:
        key, way = "dataset", f"use well under {plan.dataset_steps * memory // needed:,} steps"
    else:
        key = "train_batch_size" if settings.on_policy else "replay_capacity"
        way = f"lower it to well under {settings.flat()[key] * memory // needed:,}"
    problem = (
        f"replay would take {decimal(needed)}, and this machine has {decimal(memory)}; {way}, or "
        "spread more shards over a Ray cluster"
    )
    return fault(key, settings.flat()[key], problem)
