"""What runs the roles, and where."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from paceline_core.settings.groups import Group, Keywords
from paceline_core.settings.values import ANY_CASE, Positive, Real, Text, read_mapping

_RAY_NAMES = {"cpu": "CPU", "num_cpus": "CPU", "gpu": "GPU", "num_gpus": "GPU", "memory": "memory"}
_LEAST_AMOUNT = 1e-4  # Ray counts in these


def _mapping(value: Any) -> Any:
    # YAML reads `{CPU:2}` as a key without a value.
    if not isinstance(value, dict | None) or None in (value or {}).values():
        raise ValueError("must map Ray resources to amounts, as in '{CPU: 2, GPU: 0.5}'")
    return read_mapping(value)


def _as_ray_names_them(given: dict[str, float]) -> dict[str, float]:
    resources = {_RAY_NAMES.get(name.lower(), name): amount for name, amount in given.items()}
    if len(resources) < len(given):
        raise ValueError("names one resource twice")
    for name, amount in resources.items():
        if name in ("object_store_memory", "bundle"):
            raise ValueError(f"Ray cannot reserve {name} for an actor")
        if 0 < amount < _LEAST_AMOUNT:
            raise ValueError(f"Ray takes no less {name} than {_LEAST_AMOUNT:g}")
        if name == "GPU" and amount > 1 and amount % 1:
            raise ValueError("Ray takes a whole number of GPUs, or a part of one")
    return resources


Resources = Annotated[
    dict[Text, Annotated[Real, Field(ge=0, le=1e14)]],
    BeforeValidator(_mapping),
    AfterValidator(_as_ray_names_them),
]


class LaunchSettings(Group):
    launcher: Annotated[Literal["local", "ray"], ANY_CASE] = "local"
    """What runs the roles: `local` processes, or `ray` actors."""

    ray_address: Text | None = None
    """The Ray cluster to join: `host:port` or `auto`. Implies `launcher: ray`. Without it, that
    launcher starts a private Ray on loopback."""

    ray_runtime_env: Keywords = {}
    """Ray's runtime environment for every role. `{working_dir: .}` ships the current directory,
    with your env's code, to the nodes."""

    worker_resources: Resources = {}
    """The Ray resources that each worker and the evaluator reserve, such as `{CPU: 2, sim: 1}`."""

    learner_resources: Resources = {}
    """Those of the learner. It reserves a GPU unasked, if there is one and `device` allows it."""

    shard_resources: Resources = {}
    """Those of each shard, such as `{memory: 8e9}`."""

    placement_timeout_s: Positive = 120.0
    """The run fails if for this long Ray has no room for the learner, a shard or any worker."""

    @field_validator("ray_address")
    @classmethod
    def _existing_cluster(cls, value: str | None) -> str | None:
        # Ray takes "local" to mean: start a head, with none of the launcher's precautions.
        if value is not None and not re.fullmatch(r"auto|[\w.\[\]:-]+:\d{1,5}", value):
            raise ValueError("must be host:port or auto; launcher=ray alone starts a private Ray")
        return value


RAY_KEYS = [key for key in LaunchSettings.model_fields if key not in ("launcher", "ray_address")]
