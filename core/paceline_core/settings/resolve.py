"""From the flat mappings that users write to typed groups, with every fault named at once."""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from paceline_core.errors import InputError
from paceline_core.policy_spec import PolicySpec
from paceline_core.settings.algorithms import ALGORITHMS, AlgorithmSettings
from paceline_core.settings.groups import (
    ComputeSettings,
    EnvSettings,
    EvaluationSettings,
    Group,
    LaunchSettings,
    ObserverSettings,
    PacingSettings,
    PrioritySettings,
    ReplaySettings,
    ReportSettings,
    RolloutSettings,
    StopSettings,
)
from paceline_core.settings.hints import ALIASES, why_unknown
from paceline_core.settings.inert import inert_settings
from paceline_core.spaces import Spaces

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxlevel = 2


@dataclass(frozen=True)
class Settings:
    algorithm: str
    env: EnvSettings
    stop: StopSettings
    pacing: PacingSettings
    rollout: RolloutSettings
    replay: ReplaySettings
    priorities: PrioritySettings
    training: AlgorithmSettings
    evaluation: EvaluationSettings
    observers: ObserverSettings
    compute: ComputeSettings
    launch: LaunchSettings
    report: ReportSettings

    @property
    def natural_intensity(self) -> Fraction:
        return Fraction(self.pacing.train_batch_size, self.rollout.steps_per_round)

    @property
    def intensity(self) -> Fraction | None:
        """The intensity to hold; None under `free`."""
        chosen = self.pacing.training_intensity
        if isinstance(chosen, Fraction):
            return chosen
        return self.natural_intensity if chosen == "natural" else None

    @property
    def lead_steps(self) -> int:
        # Two rounds let each worker collect one fragment while its last is trained on.
        chosen = self.pacing.max_lead_steps
        return 2 * self.rollout.steps_per_round if chosen is None else chosen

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
    return {
        "env": EnvSettings,
        "stop": StopSettings,
        "pacing": PacingSettings,
        "rollout": RolloutSettings,
        "replay": ReplaySettings,
        "priorities": PrioritySettings,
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
    given, faults = _merge(sources)
    values = {key: entry.value for key, entry in given.items()}
    try:
        algorithm = algorithm_named(values.pop("algorithm", None))
    except InputError as error:
        faults += error.faults
        algorithm = _stand_in(values)
    if (framework := values.pop("framework", "torch")) != "torch":
        faults.append(fault("framework", framework, "Paceline uses torch only"))

    groups, errors = _build(algorithm, values)
    faults += [line for error in errors for line in _explain(error, given)]
    known = _fields(algorithm)
    for key, value in values.items():
        if key not in known:
            faults.append(fault(key, value, why_unknown(str(key), algorithm, known)))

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


def _merge(sources: tuple[Mapping[str, Any], ...]) -> tuple[dict[str, _Given], list[str]]:
    """The winning values under their own names, and any clashes."""
    given: dict[str, _Given] = {}
    faults = []
    for index, source in enumerate(sources):
        for typed, value in source.items():
            key = ALIASES.get(typed, typed)
            if (earlier := given.get(key)) and earlier.source == index and earlier.value != value:
                other = f"{earlier.typed_as}={_SHORT.repr(earlier.value)}"
                faults.append(fault(typed, value, f"another name for {other}; keep one of them"))
            given[key] = _Given(value, typed, index)
        if source.get("ray_address") is not None and "launcher" not in source:
            given["launcher"] = _Given("ray", "launcher", index)
    return given, faults


def _stand_in(values: Mapping[str, Any]) -> str:
    """The algorithm that takes most of these keys, so that they can be checked without one."""
    return max(ALGORITHMS, key=lambda n: len(values.keys() & ALGORITHMS[n].settings.model_fields))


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
    return {key: field for group in groups for key, field in group.model_fields.items()}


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
    replay, launch, rollout, compute = map(groups.get, ("replay", "launch", "rollout", "compute"))
    if replay and replay.replay_capacity < replay.num_replay_shards:
        yield fault("replay_capacity", replay.replay_capacity, "is less than num_replay_shards")
    if launch and launch.launcher == "local" and launch.ray_address is not None:
        yield fault("ray_address", launch.ray_address, "has no effect under launcher=local")
    if launch and launch.launcher == "ray":
        if rollout and rollout.num_workers == 0:
            yield fault("num_workers", 0, "runs in this process, so it cannot use launcher=ray")
        if compute and compute.device.startswith("cuda:"):
            yield fault("device", compute.device, "under launcher=ray, Ray picks the GPU; use cuda")
