"""Which roles a run has, and how each is built where it is to run."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from paceline.planning.plan import Plan, memory_shortage
from paceline.system.machine import usable_cores
from paceline_actors.envs.goals import EnvGoalRules
from paceline_actors.envs.source import EnvSource
from paceline_actors.evaluation.games import GameRunner
from paceline_actors.evaluation.players import scripted_opponents
from paceline_actors.evaluation.runner import Runner
from paceline_core.errors import RunError
from paceline_core.roles.callbacks import ON_SAMPLE_END
from paceline_core.roles.heartbeat import Heartbeat, Meter
from paceline_core.roles.role import Role
from paceline_core.rpc.transport import Credentials
from paceline_core.seeds import Stream, derive_seed, seed_globals
from paceline_core.settings.agents import OPPONENT
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.columns import Array
from paceline_protos.v1.learner_pb2 import WorkerId
from paceline_replay.server.buffer import Buffer
from paceline_replay.server.priorities import Priorities
from paceline_replay.server.queues import FragmentQueue, Outbox
from paceline_replay.server.samplers import Futures, Sampler, Steps, Stretches
from paceline_replay.server.shard import Holding, Shard
from paceline_replay.server.store import Store

_LEAST_GRACE_S = 5.0
_SHORT_GRACE_S = 20.0  # within the 30 s that schedulers usually allow

# The settings whose classes and functions each kind of role runs.
_CODE_OF = {
    "learner": ("algorithm", "encoder"),
    "shard": (),
    "worker": ("env", "encoder", "callbacks"),
    "evaluator": ("env", "encoder", OPPONENT),
}


@dataclass(frozen=True)
class RoleSpec:
    """All that a launcher hands to a role."""

    kind: str  # learner, shard, worker or evaluator
    index: int
    plan: Plan
    credentials: Credentials
    import_paths: tuple[str, ...]  # where the driver finds modules, such as the user's env
    generation: int = 0

    @property
    def name(self) -> str:
        is_numbered = self.index or self.kind in ("shard", "worker")
        return f"{self.kind}-{self.index}" if is_numbered else self.kind

    @property
    def has_envs(self) -> bool:
        """Such a role holds nothing of the run's state, so it can be replaced alone."""
        return self.kind in ("worker", "evaluator")

    @property
    def needs_torch(self) -> bool:
        return self.kind != "shard"

    @property
    def timeout_s(self) -> float:
        settings = self.plan.settings
        return settings.env_timeout_s if self.has_envs else settings.recovery.role_timeout_s

    @property
    def beat_s(self) -> float:
        """How often it tells the driver that it is alive."""
        return min(max(self.timeout_s / 8, 0.05), 2.0)

    def grace_period_s(self, in_full: bool) -> float:
        """For how long it may make no progress, once it has been told to stop."""
        full_s = max(self.timeout_s, _LEAST_GRACE_S)
        return full_s if in_full else min(full_s, _SHORT_GRACE_S)


def role_specs(plan: Plan, credentials: Credentials, workers: int | None = None) -> list[RoleSpec]:
    """Learners, shards, workers and any evaluator. `workers` may be fewer than the plan allows."""
    paths = tuple(str(Path(path).absolute()) for path in sys.path)
    settings = plan.settings
    plan = replace(plan, dataset=None)  # whose steps only the driver reads
    counts = {
        "learner": settings.compute.num_learners,
        "shard": settings.shards.num_replay_shards,
        "worker": settings.rollout.worker_count if workers is None else workers,
        "evaluator": int(settings.evaluation_interval is not None),
    }
    return [
        RoleSpec(kind, index, plan, credentials, paths)
        for kind, count in counts.items()
        for index in range(count)
    ]


def build_role(spec: RoleSpec, host: str, heartbeat: Heartbeat) -> Role:
    """Call this on the thread that will run the role. Only the roles that need torch import it."""
    sys.path.extend(path for path in spec.import_paths if path not in sys.path)
    spec.plan.packed_code.unpack(*_CODE_OF[spec.kind])
    builders = {"learner": _learner, "shard": _shard, "worker": _worker, "evaluator": _evaluator}
    return builders[spec.kind](spec, host, heartbeat)


def _learner(spec: RoleSpec, host: str, heartbeat: Heartbeat) -> Role:
    import torch

    from paceline_learner.learner import learner_of_rank

    settings = spec.plan.settings
    # Adam's moments decay into denormals wherever a unit is idle, and those are slow on a CPU.
    torch.set_flush_denormal(True)
    seed = _seed_for_globals(spec, Stream.LEARNER)
    if seed is not None:
        seed_globals(seed)
    learner = learner_of_rank(
        spec.index,
        settings,
        {name: own.spaces for name, own in spec.plan.policies.items()},
        len(usable_cores()),
        host,
        spec.credentials,
        heartbeat,
        _goal_env(spec.plan, spec.index),
    )
    if seed is not None:  # again, since the user's modules may seed them as they are imported
        seed_globals(seed, 1)
        torch.cuda.manual_seed_all(seed)
    return learner


def _goal_env(plan: Plan, rank: int) -> EnvGoalRules | None:
    if not plan.settings.replay.hindsight:
        return None
    plan.packed_code.unpack("env")
    source = EnvSource(plan.settings.env)
    index = plan.settings.rollout.worker_count + 2 + rank  # after the evaluator's, and a probe's
    return EnvGoalRules(source.make(index), source, plan.spaces)


def _shard(spec: RoleSpec, host: str, heartbeat: Heartbeat) -> Role:
    plan, settings, meters = spec.plan, spec.plan.settings, heartbeat.meters
    if shortage := memory_shortage(plan, shards_here=1):  # on a cluster, only it can tell
        raise RunError(shortage)

    def note_ages(ages: Array) -> None:
        """Shards fill evenly, so the others have stored about as much meanwhile."""
        steps = ages * settings.shards.num_replay_shards
        meters.observe_all(Meter.SAMPLE_AGE, str(spec.index), steps)

    holdings = [_holding(own, spec.index, note_ages) for own in plan.policies.values()]
    outbox = Outbox(whole=settings.logs_fragments) if plan.feeds_driver else None
    return Shard(spec.index, holdings, host, spec.credentials, outbox, meters)


def _holding(plan: Plan, shard: int, note_ages: Callable[[Array], None]) -> Holding:
    settings, policy = plan.settings, plan.policy_spec
    storage = FragmentQueue(note_ages) if settings.on_policy else _buffer(plan, shard, note_ages)
    filtered, rewards = tuple(policy.filtered_leaves), bool(settings.training.running_returns())
    return Holding(storage, policy.fragment_schema, filtered, rewards, plan.stand_ins)


def _buffer(plan: Plan, shard: int, note_ages: Callable[[Array], None]) -> Buffer:
    settings = plan.settings
    capacity, by_error = plan.shard_capacities[shard], settings.priorities
    store = Store(plan.policy_spec.stored_schema, capacity, plan.slots(capacity), plan.horizon)
    alpha, eps = by_error.prioritized_replay_alpha, by_error.prioritized_replay_eps
    priorities = Priorities(capacity, alpha, eps) if by_error.prioritized_replay else None
    seed = derive_seed(settings.compute.seed, Stream.SHARD, shard)
    return Buffer(_sampler(plan, store), priorities, seed, note_ages)


def _sampler(plan: Plan, store: Store) -> Sampler:
    if plan.settings.sequences:
        return Stretches(store)
    return Futures(store, [*plan.stand_ins.values()]) if plan.stand_ins else Steps(store)


def _worker(spec: RoleSpec, _host: str, heartbeat: Heartbeat) -> Role:
    from paceline_actors.worker import Worker

    settings = spec.plan.settings
    _act_on_one_thread(settings)
    return Worker(
        WorkerId(index=spec.index, generation=spec.generation),
        settings,
        spec.plan.callbacks_with(ON_SAMPLE_END),
        spec.plan.spaces,
        spec.plan.agents,
        spec.credentials,
        heartbeat,
        spec.plan.endpoint,
    )


def _evaluator(spec: RoleSpec, host: str, heartbeat: Heartbeat) -> Role:
    from paceline_actors.evaluator import Evaluator

    settings = spec.plan.settings
    _act_on_one_thread(settings)
    episodes = range(settings.evaluation.evaluation_episodes)
    seeds = [derive_seed(settings.compute.seed, Stream.SELECTION, index) for index in episodes]
    runner = _runner(spec, min(len(seeds), settings.rollout.num_envs_per_worker), heartbeat)
    return Evaluator(runner, spec.plan.policy_specs, seeds, host, spec.credentials, heartbeat)


def _runner(spec: RoleSpec, count: int, heartbeat: Heartbeat) -> Runner:
    from paceline_actors.evaluation.episodes import EpisodeRunner

    settings, agents = spec.plan.settings, spec.plan.agents
    source = EnvSource(settings.evaluation_env, _seed_for_globals(spec, Stream.SELECTION))
    index = settings.rollout.worker_count  # envs may choose a port or a file by it
    cap = settings.evaluation.evaluation_max_episode_steps
    if agents is None:
        return EpisodeRunner(source, spec.plan.spaces, count, index, cap, heartbeat)
    opponents = scripted_opponents(OPPONENT, settings.agents.self_play_opponent, agents)
    return GameRunner(source, agents, count, index, cap, heartbeat, opponents)


def _seed_for_globals(spec: RoleSpec, stream: Stream) -> int | None:
    """None where roles are threads, which share the generators that the worker seeds."""
    settings = spec.plan.settings
    return None if settings.rollout.in_one_process else derive_seed(settings.compute.seed, stream)


def _act_on_one_thread(settings: Settings) -> None:
    import torch

    if not settings.rollout.in_one_process:  # where it would share the learner's setting
        torch.set_num_threads(1)
