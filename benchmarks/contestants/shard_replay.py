"""The replay case on one shard, started as a run starts it, and called through the real clients."""

import contextlib
import itertools
import secrets
from collections.abc import Iterator
from pathlib import Path

import grpc
import numpy as np
from random_steps import random_steps
from replay_phases import Settings, run_phases
from reporting import given_settings

from paceline.launchers.host import keep_freed_memory
from paceline.launchers.local.launcher import LocalLauncher
from paceline.launchers.protocol import Failed, Ready
from paceline.launchers.roles import role_specs
from paceline.planning.plan import Plan
from paceline.planning.planner import make_plan
from paceline_core.data.fragment import Fragment
from paceline_core.roles.role import Peers
from paceline_core.rpc import transport as rpc
from paceline_core.rpc.transport import Credentials
from paceline_core.settings.resolve import resolve
from paceline_protos.v1 import learner_pb2, learner_pb2_grpc
from paceline_replay.client.shards import (
    ROW_ID,
    PrioritizedReader,
    ReplayWriter,
    Shards,
    UniformReader,
)

CREDENTIALS = Credentials(secrets.token_hex())


class CountsAll(learner_pb2_grpc.LearnerServiceServicer):
    """Stands in for the learner, so that each insert still pays for its receipt's round trip."""

    def Settle(
        self, requests: Iterator[learner_pb2.SettleRequest], context: grpc.ServicerContext
    ) -> Iterator[learner_pb2.SettleResponse]:
        for request in requests:
            yield learner_pb2.SettleResponse(number=request.serial, place=request.serial - 1)

    def register(self, server: grpc.Server) -> str:
        learner_pb2_grpc.add_LearnerServiceServicer_to_server(self, server)
        return learner_pb2.DESCRIPTOR.services_by_name["LearnerService"].full_name


def plan_for(settings: Settings) -> Plan:
    by_priority = {"prioritized_replay": True, "prioritized_replay_alpha": settings["alpha"]}
    run = {
        "algorithm": "sac",
        "env": "bench_envs:Noise",
        "env_config": {key: settings[key] for key in ("observation_size", "action_size")},
        "num_envs_per_worker": settings["envs"],
        "rollout_fragment_length": settings["fragment_length"],
        "replay_capacity": settings["capacity"],
        **(by_priority if settings["alpha"] else {}),
        "checkpoint_replay": False,  # there is no driver to take the fragments
        "seed": settings["seed"],
    }
    return make_plan(resolve(run))


@contextlib.contextmanager
def shard_process(plan: Plan) -> Iterator[str]:
    """Yields its address."""
    spec = next(spec for spec in role_specs(plan, CREDENTIALS) if spec.kind == "shard")
    with (
        contextlib.closing(rpc.Server(rpc.LOOPBACK, CREDENTIALS, CountsAll().register)) as learner,
        contextlib.closing(LocalLauncher(lambda name: Path(f"{name}.log"))) as launcher,
    ):
        launcher.start([spec])
        events = (event for _ in itertools.count() for event in launcher.poll(1.0))
        if isinstance(ready := next(e for e in events if isinstance(e, Ready | Failed)), Failed):
            raise RuntimeError(f"the shard did not start: {ready.cause}")
        launcher.connect(spec.name, Peers(learner.address, (ready.address,)))
        yield ready.address


def measure(settings: Settings, plan: Plan, writers: list[ReplayWriter], shards: Shards) -> None:
    experience = random_steps(plan, settings["envs"], settings["fragment_length"])
    rng, steps, sent = np.random.default_rng(settings["seed"]), experience.num_steps, 0
    layout = plan.settings.drawn_layout(plan.spaces)
    reader = PrioritizedReader(shards, layout, rng)
    uniform = UniformReader(shards, layout, [settings["capacity"]], rng)
    count = settings["batch_size"] * settings["batches_per_call"]

    def insert() -> int:
        nonlocal sent
        sent += 1
        # It waits for that writer's last one.
        writers[sent % len(writers)].send(Fragment(0, sent - 1, sent, 1, experience))
        return steps

    def sample() -> int:
        drawn = reader.draw(count, [sent * steps], settings["beta"])
        reader.update(drawn[ROW_ID], rng.random(count))
        return count

    def sample_uniformly() -> int:
        uniform.draw(count, [sent * steps])
        return count

    run_phases(settings, insert, sample if settings["alpha"] else sample_uniformly)


def main() -> None:
    settings = given_settings()
    keep_freed_memory()  # as the workers and the learner do, for which this process stands
    with (
        shard_process(plan := plan_for(settings)) as address,
        contextlib.closing(ReplayWriter([address], CREDENTIALS, on_error=lambda: None)) as first,
        contextlib.closing(ReplayWriter([address], CREDENTIALS, on_error=lambda: None)) as second,
        contextlib.closing(Shards([address], CREDENTIALS)) as shards,
    ):
        measure(settings, plan, [first, second], shards)  # as from two workers


if __name__ == "__main__":
    main()
