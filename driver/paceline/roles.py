"""Which roles a run has, and how each is built where it is to run."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from paceline.plan import Plan
from paceline_core.fragment import Schema
from paceline_core.role import Role
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.resolve import Settings
from paceline_protos.v1.learner_pb2 import WorkerId
from paceline_replay.shard import Shard
from paceline_replay.sizing import expected_slots
from paceline_replay.store import Store

# More than this slows down the small matrix products that most updates consist of.
_MOST_AUTO_THREADS = 4


@dataclass(frozen=True)
class RoleSpec:
    """All that a launcher hands to a role."""

    kind: Literal["learner", "shard", "worker"]
    index: int
    plan: Plan
    token: str = field(repr=False)
    import_paths: tuple[str, ...]  # where the driver finds modules, such as the user's env
    generation: int = 0

    @property
    def name(self) -> str:
        return self.kind if self.kind == "learner" else f"{self.kind}-{self.index}"


def role_specs(plan: Plan, token: str) -> list[RoleSpec]:
    """The learner first, then shards, then workers."""
    paths = tuple(str(Path(path).absolute()) for path in sys.path)
    shards, workers = plan.settings.replay.num_replay_shards, plan.settings.rollout.worker_count
    return [
        RoleSpec("learner", 0, plan, token, paths),
        *(RoleSpec("shard", index, plan, token, paths) for index in range(shards)),
        *(RoleSpec("worker", index, plan, token, paths) for index in range(workers)),
    ]


def build_role(spec: RoleSpec, host: str) -> Role:
    """Call this on the thread that will run the role. Only the roles that need torch import it."""
    sys.path.extend(path for path in spec.import_paths if path not in sys.path)
    build = {"learner": _learner, "shard": _shard, "worker": _worker}[spec.kind]
    return build(spec, host)


def _learner(spec: RoleSpec, host: str) -> Role:
    import torch

    from paceline_learner.learner import Learner

    settings = spec.plan.settings
    torch.set_num_threads(_learner_threads(settings))
    # Adam's moments decay into denormals wherever a unit is idle, and those are slow on a CPU.
    torch.set_flush_denormal(True)
    return Learner(settings, spec.plan.spaces, host, spec.token)


def _shard(spec: RoleSpec, host: str) -> Role:
    settings, schema = spec.plan.settings, Schema.of(spec.plan.spaces)
    capacity = settings.replay.shard_capacities[spec.index]
    slots = expected_slots(capacity, settings.rollout.rollout_fragment_length)
    seed = derive_seed(settings.compute.seed, Stream.SHARD, spec.index)
    return Shard(spec.index, schema, Store(schema, capacity, slots), seed, host, spec.token)


def _worker(spec: RoleSpec, _host: str) -> Role:
    import torch

    from paceline_actors.worker import Worker

    settings = spec.plan.settings
    if settings.rollout.num_workers:  # otherwise it shares the learner's process, and its setting
        torch.set_num_threads(1)
    identity = WorkerId(index=spec.index, generation=spec.generation)
    seed = settings.compute.seed
    return Worker(identity, settings.env, settings.rollout, spec.plan.spaces, seed, spec.token)


def _learner_threads(settings: Settings) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    spare = cores - settings.rollout.worker_count
    return settings.compute.num_threads or max(1, min(_MOST_AUTO_THREADS, spare))
