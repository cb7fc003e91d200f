"""What settings mean for a given env, worked out before any role starts."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from rich.filesize import decimal

from paceline.datasets.dataset import Dataset
from paceline.planning.agents import listed
from paceline.planning.code.packed import PackedCode
from paceline.planning.probing import EnvProperties, VectorForm
from paceline.system.machine import memory_bytes
from paceline_actors.simulators.server import Endpoint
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

_OF_THE_RUN = ("natural_intensity", "env_form")
_OF_EACH_POLICY = ("max_lead_steps", "steps_per_training_round", "policy_lag_bound")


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
    share: Fraction = Fraction(1)  # then also the share of all agents that are that policy's
    awaits_spaces: bool = False  # from the first simulator; `spaces` stands in for them till then
    endpoint: Endpoint | None = None  # for simulators, once the run has a directory

    @property
    def policies(self) -> dict[str, "Plan"]:
        """By name, a plan for each policy, which is that of a single-agent run."""
        if self.agents is None:
            return {self.policy: self}
        return {
            name: replace(
                self,
                settings=self.settings.of_policy(at, own),
                spaces=own,
                agents=None,
                policy=name,
                share=Fraction(len(own.agents), self.agent_count),
            )
            for at, (name, own) in enumerate(self.agents.policies.items())
        }

    @property
    def agent_count(self) -> int:
        """How many possible agents it covers in each env."""
        return len(self.agents.policy_of) if self.agents else 1

    @property
    def policy_specs(self) -> dict[str, PolicySpec]:
        return {name: own.policy_spec for name, own in self.policies.items()}

    def lines_of_policies(self, say: Callable[["Plan"], Iterable[str]]) -> dict[str, list[str]]:
        """Each line that is said of any policy, with the names of those that it is said of."""
        found: dict[str, list[str]] = {}
        for name, own in self.policies.items():
            for line in say(own):
                found.setdefault(line, []).append(name)
        return found

    def faults_of_each(self, check: Callable[["Plan"], Iterable[str]]) -> Iterator[str]:
        """The faults that `check` finds with any policy. Of several, each line says with which."""
        for line, names in self.lines_of_policies(check).items():
            first, newline, rest = line.partition("\n")
            whose = f" (for {listed(names, 'policy')})" * (len(self.policies) > 1)
            yield first + whose + newline + rest

    def faults_of_all(self, check: Callable[["Plan"], Iterable[str]]) -> list[str]:
        """For settings that have no effect: those that `check` faults for every policy."""
        each = [{line.partition("=")[0]: line for line in check(p)} for p in self.policies.values()]
        return [line for key, line in each[0].items() if all(key in own for own in each)]

    @property
    def origin_of_spaces(self) -> str:
        if self.settings.env.is_external:
            return "the simulator"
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
    def steps_per_round(self) -> int:
        return self.settings.rollout.steps_per_round * self.agent_count

    @property
    def updates_per_step(self) -> Fraction | None:
        intensity = self.settings.intensity
        return intensity and intensity / self.settings.pacing.update_rows

    @property
    def updates_per_round(self) -> Fraction | None:
        per_step = self.updates_per_step
        return per_step and per_step * self.steps_per_round

    @property
    def total_steps_sampled(self) -> int | None:
        """`total_steps`, or a policy's share of it, rounded up to whole fragments."""
        total, agents = self.settings.stop.total_steps, self.agent_count
        each = total and self.settings.rollout.in_fragments(math.ceil(total * self.share / agents))
        return each and each * agents

    @property
    def total_updates(self) -> int | None:
        if self.settings.dataset:
            return self.settings.total
        sampled, per_step = self.total_steps_sampled, self.updates_per_step
        if sampled is None or per_step is None:
            return None
        if self.agents:
            return sum(own.total_updates or 0 for own in self.policies.values())
        return math.floor(per_step * max(0, sampled - self.settings.pacing.warmup_steps))

    @property
    def why_no_update(self) -> str | None:
        """A sentence, if `total_steps` ends the run before its first update."""
        if self.agents:  # the policy with the fewest agents is the last to have one
            return min(self.policies.values(), key=lambda own: own.share).why_no_update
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
        whose = f" of policy {self.policy}, which has about {sampled:,} steps" * (self.share < 1)
        return (
            f"{unless if settings.rollout.whole_episodes else 'The'} run will make no update"
            f"{whose}, since {cause}; raise total_steps to {math.ceil(needed / self.share):,} or "
            f"more, or {other}."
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
        if self.awaits_spaces:
            return 0
        if self.agents:
            return sum(own.replay_bytes for own in self.policies.values())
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
        figures: dict[str, Any] = {
            "steps_per_round": self.steps_per_round,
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
        if self.settings.env.is_external:
            figures |= {"replay_bytes": self.replay_bytes or None, "env_form": "external"}
        figures = {name: _as_json(value) for name, value in figures.items()}
        return figures | self._figures_of_agents(self.agents) if self.agents else figures

    def _figures_of_agents(self, agents: Agents) -> dict[str, Any]:
        """What holds for each policy is also at the top level, unless they differ in it."""
        by_policy = {
            name: {"agents": list(own.spaces.agents)}
            | {key: value for key, value in own.figures().items() if key not in _OF_THE_RUN}
            for name, own in self.policies.items()
        }
        values = {key: {own[key] for own in by_policy.values()} for key in _OF_EACH_POLICY}
        return {key: each.pop() if len(each) == 1 else None for key, each in values.items()} | {
            "env_form": "aec" if agents.turn_based else "parallel",
            "state_size": self.spaces.state_size or None,
            "teams": list(map(list, agents.teams)) or None,
            "by_policy": by_policy,
        }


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
