"""From the flat mappings that users write to typed groups, with every fault named at once."""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from paceline_core.errors import InputError
from paceline_core.policy_spec import PolicySpec
from paceline_core.settings.algorithms import ALGORITHMS
from paceline_core.settings.groups import (
    ComputeSettings,
    EnvSettings,
    EvaluationSettings,
    Group,
    LaunchSettings,
    ObserverSettings,
    PrioritySettings,
    ReplayPacing,
    ReplaySettings,
    ReportSettings,
    RolloutSettings,
    RoundPacing,
    ShardSettings,
    StopSettings,
)
from paceline_core.settings.hints import aliases_of, why_unknown
from paceline_core.settings.inert import inert_settings
from paceline_core.settings.on_policy import PpoSettings, VtraceSettings
from paceline_core.settings.training import AlgorithmSettings
from paceline_core.spaces import Spaces

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxlevel = 2


@dataclass(frozen=True)
class Settings:
    algorithm: str
    env: EnvSettings
    stop: StopSettings
    pacing: ReplayPacing | RoundPacing
    rollout: RolloutSettings
    shards: ShardSettings
    training: AlgorithmSettings
    evaluation: EvaluationSettings
    observers: ObserverSettings
    compute: ComputeSettings
    launch: LaunchSettings
    report: ReportSettings
    # On-policy algorithms take neither of these, whose defaults turn nothing on.
    replay: ReplaySettings = field(default_factory=ReplaySettings)
    priorities: PrioritySettings = field(default_factory=PrioritySettings)

    @property
    def on_policy(self) -> bool:
        return ALGORITHMS[self.algorithm].on_policy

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
        if isinstance(self.training, PpoSettings):
            return 0
        # Two rounds let each worker collect one fragment while its last is trained on. On-policy,
        # the next training round should be complete by the end of this one.
        return max(2 * self.rollout.steps_per_round, self.pacing.train_batch_size * self.on_policy)

    @property
    def lag_bound(self) -> int | None:
        """How many training rounds old a step's policy may be when it is trained on."""
        return -(-self.lead_steps // self.pacing.train_batch_size) if self.on_policy else None

    @property
    def shard_capacities(self) -> list[int]:
        shards = self.shards.num_replay_shards
        share, spare = divmod(self.replay.replay_capacity, shards)
        return [share + (shard < spare) for shard in range(shards)]

    @property
    def context_steps(self) -> int:
        """How many earlier steps of its episode a slice must repeat."""
        return 0 if self.rollout.whole_episodes else self.replay.n_step - 1

    def policy_spec(self, spaces: Spaces) -> PolicySpec:
        return self.training.policy_spec(spaces, self.priorities.prioritized_replay)

    def flat(self) -> dict[str, Any]:
        """Every setting, as a mapping that resolves to these settings again."""
        flat = {"algorithm": self.algorithm}
        for name in groups_of(self.algorithm):
            flat |= getattr(self, name).model_dump()
        return flat


def groups_of(algorithm: str) -> dict[str, type[Group]]:
    """The groups that an algorithm takes, by their attribute of `Settings`."""
    on_policy = ALGORITHMS[algorithm].on_policy
    return {
        "env": EnvSettings,
        "stop": StopSettings,
        "pacing": RoundPacing if on_policy else ReplayPacing,
        "rollout": RolloutSettings,
        "shards": ShardSettings,
        **({} if on_policy else {"replay": ReplaySettings, "priorities": PrioritySettings}),
        "training": ALGORITHMS[algorithm].settings,
        "evaluation": EvaluationSettings,
        "observers": ObserverSettings,
        "compute": ComputeSettings,
        "launch": LaunchSettings,
        "report": ReportSettings,
    }


def fault(key: object, value: object, problem: str) -> str:
    """One line of an `InputError`."""
    return f"{key}={_SHORT.repr(value)}: {problem}"


def algorithm_named(name: object) -> str:
    if isinstance(name, str) and name.lower() in ALGORITHMS:
        return name.lower()
    choices = f"choose from: {', '.join(ALGORITHMS)}"
    if name is None:
        raise InputError(f"algorithm: missing; {choices}")
    raise InputError(fault("algorithm", name, f"no such algorithm; {choices}"))


def resolve(*sources: Mapping[str, Any]) -> Settings:
    """The settings that these sources give, later ones winning. Raises `InputError`."""
    typed = {key: value for source in sources for key, value in source.items()}
    try:
        algorithm, faults = algorithm_named(typed.get("algorithm")), []
    except InputError as error:
        algorithm, faults = _stand_in(typed), list(error.faults)
    given, clashes = _merge(sources, aliases_of(algorithm))
    faults += clashes
    values = {key: entry.value for key, entry in given.items() if key != "algorithm"}
    if (framework := values.pop("framework", "torch")) != "torch":
        faults.append(fault("framework", framework, "Paceline uses torch only"))

    groups, errors = _build(algorithm, values)
    faults += [line for error in errors for line in _explain(error, given)]
    known = _fields(algorithm)
    for key, value in values.items():
        if key not in known:
            why = why_unknown(str(key), algorithm, known)
            faults.append(fault(given[key].typed_as, value, why))

    chosen = _chosen(groups)
    inert = [entry for entry in inert_settings(chosen) if entry.key in given]
    for entry in inert:
        del values[entry.key]
    groups, _ = _build(algorithm, values)
    for key, switches, why in inert:
        # A later source may turn a feature off, and config.yaml lists even unused defaults.
        overruled = any(given[k].source > given[key].source for k in switches if k in given)
        if not overruled and chosen[key] not in (_chosen(groups)[key], known[key].default):
            faults.append(fault(key, given[key].value, f"has no effect {why}"))

    faults += _conflicts(groups)
    if faults:
        raise InputError(*faults)
    return Settings(algorithm, **groups)


class _Given(NamedTuple):
    value: Any
    typed_as: str
    source: int


def _merge(
    sources: tuple[Mapping[str, Any], ...], aliases: Mapping[str, str]
) -> tuple[dict[str, _Given], list[str]]:
    """The winning values under their own names, and any clashes."""
    given: dict[str, _Given] = {}
    faults = []
    for index, source in enumerate(sources):
        for typed, value in source.items():
            key = aliases.get(typed, typed)
            if (earlier := given.get(key)) and earlier.source == index and earlier.value != value:
                other = f"{earlier.typed_as}={_SHORT.repr(earlier.value)}"
                faults.append(fault(typed, value, f"another name for {other}; keep one of them"))
            given[key] = _Given(value, typed, index)
        if source.get("ray_address") is not None and "launcher" not in source:
            given["launcher"] = _Given("ray", "launcher", index)
    return given, faults


def _stand_in(values: Mapping[str, Any]) -> str:
    """The algorithm that takes most of these keys, so that they can be checked without one."""

    def keys_taken(name: str) -> int:
        known, aliases = _fields(name), aliases_of(name)
        return sum(aliases.get(key, key) in known for key in values)

    return max(ALGORITHMS, key=keys_taken)


def _build(
    algorithm: str, values: Mapping[str, Any]
) -> tuple[dict[str, Any], list[ValidationError]]:
    """The groups that are sound, and what is wrong with the others."""
    values = {**ALGORITHMS[algorithm].defaults, **values}
    groups, errors = {}, []
    for name, group in groups_of(algorithm).items():
        try:
            groups[name] = group(
                **{key: values[key] for key in group.model_fields if key in values}
            )
        except ValidationError as error:
            errors.append(error)
    return groups, errors


def _fields(algorithm: str) -> dict[str, FieldInfo]:
    groups = groups_of(algorithm).values()
    return {key: info for group in groups for key, info in group.model_fields.items()}


def _chosen(groups: Mapping[str, Group]) -> dict[str, Any]:
    return {key: value for group in groups.values() for key, value in group}


def _explain(error: ValidationError, given: Mapping[str, _Given]) -> list[str]:
    lines = {}
    for detail in error.errors():
        key = str(detail["loc"][0])
        if key not in given:
            lines[key] = f"{key}: missing; it has no default"
            continue
        problem = detail["msg"].removeprefix("Value error, ")
        problem = problem.replace("Input should", "must").replace(
            "valid tuple", "list, like [1, 2]"
        )
        lines[key] = fault(given[key].typed_as, given[key].value, problem)
    return list(lines.values())


def _conflicts(groups: dict[str, Any]) -> Iterator[str]:
    """Faults that lie between settings. Groups with faults of their own are absent."""
    replay, shards, pacing, training = map(groups.get, ("replay", "shards", "pacing", "training"))
    launch, rollout, compute = map(groups.get, ("launch", "rollout", "compute"))
    if replay and shards and replay.replay_capacity < shards.num_replay_shards:
        yield fault("replay_capacity", replay.replay_capacity, "is less than num_replay_shards")
    if pacing and pacing.update_rows > pacing.train_batch_size:
        problem = f"is more than train_batch_size={pacing.train_batch_size}; lower it, or use auto"
        yield fault("minibatch_size", pacing.minibatch_size, problem)
    if pacing and pacing.max_lead_steps and isinstance(training, PpoSettings):
        problem = "ppo and a2c train on the newest policy's steps alone; appo and impala run ahead"
        yield fault("max_lead_steps", pacing.max_lead_steps, problem)
    drops = isinstance(training, VtraceSettings) and training.vtrace_drop_last_ts
    if drops and rollout and rollout.rollout_fragment_length == 1:
        problem = "at rollout_fragment_length=1 it drops every step but an episode's last"
        yield fault("vtrace_drop_last_ts", True, problem)
    if launch and launch.launcher == "local" and launch.ray_address is not None:
        yield fault("ray_address", launch.ray_address, "has no effect under launcher=local")
    if launch and launch.launcher == "ray":
        if rollout and rollout.num_workers == 0:
            yield fault("num_workers", 0, "runs in this process, so it cannot use launcher=ray")
        if compute and compute.device.startswith("cuda:"):
            yield fault("device", compute.device, "under launcher=ray, Ray picks the GPU; use cuda")
