"""Real shards and a real learner, with coroutines that speak the protocol in place of workers.

A thousand threads would spend their time on the GIL, and send a tenth as many fragments.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
from random_steps import random_steps

from paceline.launchers.local.launcher import LocalLauncher
from paceline.launchers.protocol import Failed, Ready
from paceline.launchers.roles import role_specs
from paceline.planning.plan import Plan
from paceline_core.data.fragment import Fragment
from paceline_core.data.wire import encode_parts
from paceline_core.roles.role import Peers
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import TOKEN_KEY, Credentials
from paceline_protos.v1.learner_pb2 import AcquirePermitRequest, JoinRequest, Status, WorkerId
from paceline_protos.v1.learner_pb2_grpc import LearnerServiceStub
from paceline_protos.v1.replay_pb2 import InsertRequest
from paceline_protos.v1.replay_pb2_grpc import ReplayServiceStub
from paceline_replay.client.connection import shard_of

CREDENTIALS = Credentials(secrets.token_hex())
TOKEN = ((TOKEN_KEY, CREDENTIALS.token),)


@dataclass(frozen=True)
class Swarm:
    pids: dict[str, int]  # by role
    learner: LearnerClient
    workers: Future[None]

    def cpu_seconds(self) -> dict[str, float]:
        return {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in self.pids.items()}

    def status_once(self, wanted: Callable[[Status], object]) -> Status:
        while not wanted(status := self.learner.status()):
            if self.workers.done():
                self.workers.result()  # raises if one has failed
            time.sleep(0.1)
        return status


@contextlib.contextmanager
def swarming(plan: Plan) -> Iterator[Swarm]:
    rollout = plan.settings.rollout
    experience = random_steps(plan, rollout.num_envs_per_worker, rollout.rollout_fragment_length)
    specs = [spec for spec in role_specs(plan, CREDENTIALS) if not spec.has_envs]
    with (
        ThreadPoolExecutor(1) as thread,
        contextlib.closing(LocalLauncher(lambda name: Path(f"{name}.log"))) as launcher,
    ):
        launcher.start(specs)
        ready = _wait_until_ready(launcher, len(specs))
        learner, *shards = (ready[spec.name].address for spec in specs)
        peers = Peers(learner, tuple(shards))
        for spec in specs:
            launcher.connect(spec.name, peers)
        insert = InsertRequest(fragment=encode_parts([Fragment(0, 0, 0, 0, experience)]))
        workers = thread.submit(asyncio.run, _work_all(rollout.num_workers, peers, insert))
        pids = {name: each.pid for name, each in ready.items()}
        yield Swarm(pids, LearnerClient(learner, CREDENTIALS), workers)


def _wait_until_ready(launcher: LocalLauncher, count: int) -> dict[str, Ready]:
    ready = {}
    while len(ready) < count:
        for event in launcher.poll(1.0):
            if isinstance(event, Failed):
                raise RuntimeError(f"{event.name} did not start: {event.cause}")
            if isinstance(event, Ready):
                ready[event.name] = event
    return ready


def _channel(address: str) -> grpc.aio.Channel:
    """With a connection of its own, as a real worker has."""
    options = ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)
    return grpc.aio.insecure_channel(address, options)


async def _work_all(count: int, peers: Peers, insert: InsertRequest) -> None:
    shards = [ReplayServiceStub(_channel(address)) for address in peers.shards]
    learners = [LearnerServiceStub(_channel(peers.learner)) for _ in range(count)]
    for index, learner in enumerate(learners):
        await learner.Join(JoinRequest(worker=WorkerId(index=index)), metadata=TOKEN)
    await asyncio.gather(*(_work(*each, shards, insert) for each in enumerate(learners)))


async def _work(
    index: int,
    learner: LearnerServiceStub,
    shards: Sequence[ReplayServiceStub],
    example: InsertRequest,
) -> None:
    """A worker's loop, but for stepping envs."""
    streams = {"": learner.AcquirePermit(metadata=TOKEN)}  # by the relay's address
    request, relay, insert = AcquirePermitRequest(worker=WorkerId(index=index)), "", InsertRequest()
    insert.CopyFrom(example)
    fragment = insert.fragment
    while True:
        if relay not in streams:
            streams[relay] = LearnerServiceStub(_channel(relay)).AcquirePermit(metadata=TOKEN)
        await streams[relay].write(request)
        if (permit := await streams[relay].read()).training_ended:
            return
        relay, version = permit.relay, permit.policies[0].weights_version
        request.last_serial, request.weights_versions[:] = permit.serial, [version]
        fragment.worker, fragment.unroll_id = index, permit.unroll_id
        fragment.serial, fragment.weights_version = permit.serial, version
        while await _is_busy(shards[shard_of(fragment, len(shards))], insert):
            pass


async def _is_busy(shard: ReplayServiceStub, insert: InsertRequest) -> bool:
    (answer,) = [each async for each in shard.Insert(iter([insert]), metadata=TOKEN)]
    return answer.busy
