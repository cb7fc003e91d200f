"""From the flat mappings that users write to typed groups, with every fault named at once."""

import difflib
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from pydantic import ValidationError

from paceline_core.errors import InputError
from paceline_core.settings.algorithms import ALGORITHMS, AlgorithmSettings
from paceline_core.settings.groups import (
    ComputeSettings,
    EnvSettings,
    Group,
    LaunchSettings,
    PacingSettings,
    ReplaySettings,
    ReportSettings,
    RolloutSettings,
    StopSettings,
)

ALIASES = {
    "num_rollout_workers": "num_workers",
    "num_env_runners": "num_workers",
    "num_envs_per_env_runner": "num_envs_per_worker",
    "learning_starts": "num_steps_sampled_before_learning_starts",
}
_ON_POLICY_KEYS = {
    "minibatch_size": "train_batch_size",
    "sgd_minibatch_size": "train_batch_size",
    "num_epochs": "training_intensity",
    "num_sgd_iter": "training_intensity",
}
# What Stable-Baselines3 and RLlib call things. Refused, since the meanings differ in places.
_FOREIGN_KEYS = {
    "learning_rate": "lr",
    "actor_lr": "lr",
    "critic_lr": "lr",
    "buffer_size": "replay_capacity",
    "batch_size": "train_batch_size",
    "net_arch": "hidden_sizes",
    "model": "hidden_sizes",
    "n_envs": "num_envs_per_worker",
    "train_freq": "rollout_fragment_length",
    "gradient_steps": "training_intensity",
    "total_timesteps": "total_steps",
    "num_gpus": "device",
}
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
    training: AlgorithmSettings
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
        "training": ALGORITHMS[algorithm],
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
    values, typed_as, faults = _merge(sources)
    try:
        algorithm = algorithm_named(values.pop("algorithm", None))
    except InputError as error:
        faults += error.faults
        algorithm = next(iter(ALGORITHMS))  # a stand-in, so that the other keys are checked too
    if (framework := values.pop("framework", "torch")) != "torch":
        faults.append(fault("framework", framework, "Paceline uses torch only"))

    groups: dict[str, Any] = {}
    for name, group in groups_of(algorithm).items():
        own = {key: values.pop(key) for key in group.model_fields if key in values}
        try:
            groups[name] = group(**own)
        except ValidationError as error:
            faults += _explain(error, own, typed_as)
    faults += [fault(key, value, _why_unknown(key, algorithm)) for key, value in values.items()]
    faults += _conflicts(groups)
    if faults:
        raise InputError(*faults)
    return Settings(algorithm, **groups)


def _merge(
    sources: tuple[Mapping[str, Any], ...],
) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    """The winning values under their own names, the names that were typed, and any clashes."""
    values: dict[str, Any] = {}
    typed_as: dict[str, str] = {}
    faults = []
    for source in sources:
        seen = set()
        for typed, value in source.items():
            key = ALIASES.get(typed, typed)
            if key in seen and values[key] != value:
                other = f"{typed_as[key]}={_SHORT.repr(values[key])}"
                faults.append(fault(typed, value, f"another name for {other}; keep one of them"))
            seen.add(key)
            values[key], typed_as[key] = value, typed
        if source.get("ray_address") is not None and "launcher" not in source:
            values["launcher"] = "ray"
    return values, typed_as, faults


def _explain(error: ValidationError, given: dict[str, Any], typed_as: dict[str, str]) -> list[str]:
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
        lines[key] = fault(typed_as.get(key, key), given[key], problem)
    return list(lines.values())


def _why_unknown(key: object, algorithm: str) -> str:
    if key in _ON_POLICY_KEYS:
        instead = _ON_POLICY_KEYS[str(key)]
        return f"an on-policy setting, which {algorithm} would ignore; did you mean {instead}?"
    known = ["algorithm", *ALIASES]
    known += [name for group in groups_of(algorithm).values() for name in group.model_fields]
    if (parent := str(key).partition(".")[0]) == "env_config":
        return f"give the whole mapping, as in {parent}='{{size: 3}}'"
    close = difflib.get_close_matches(str(key)[:200].lower(), known, n=1, cutoff=0.7)
    meant = _FOREIGN_KEYS.get(str(key)) or next(iter(close), None)
    advice = f"did you mean {meant}?" if meant else f"`paceline settings {algorithm}` lists them"
    return f"not a setting of {algorithm}; {advice}"


def _conflicts(groups: dict[str, Any]) -> Iterator[str]:
    """Faults that lie between settings. Groups with faults of their own are absent."""
    pacing, replay, launch, rollout, compute = (
        groups.get(name) for name in ("pacing", "replay", "launch", "rollout", "compute")
    )
    if pacing and pacing.training_intensity == "free" and pacing.max_lead_steps is not None:
        yield fault(
            "max_lead_steps", pacing.max_lead_steps, "has no effect under training_intensity=free"
        )
    if replay and replay.replay_capacity < replay.num_replay_shards:
        yield fault("replay_capacity", replay.replay_capacity, "is less than num_replay_shards")
    if launch and launch.launcher == "local" and launch.ray_address is not None:
        yield fault("ray_address", launch.ray_address, "has no effect under launcher=local")
    if launch and launch.launcher == "ray":
        if rollout and rollout.num_workers == 0:
            yield fault("num_workers", 0, "runs in this process, so it cannot use launcher=ray")
        if compute and compute.device.startswith("cuda:"):
            yield fault("device", compute.device, "under launcher=ray, Ray picks the GPU; use cuda")
