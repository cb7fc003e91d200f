"""Real shards and a real learner, with threads that speak the protocol in place of workers."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
from random_steps import random_steps

from paceline.launchers.local.launcher import LocalLauncher
from paceline.launchers.protocol import Failed, Ready
from paceline.launchers.roles import role_specs
from paceline.planning.plan import Plan
from paceline_core.data.fragment import Experience, Fragment
from paceline_core.roles.role import Peers
from paceline_core.rpc import transport as rpc
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Credentials
from paceline_protos.v1.learner_pb2 import Status, WorkerId
from paceline_replay.client.shards import ReplayWriter

CREDENTIALS = Credentials(secrets.token_hex())
# Or the channels of one process would share their connections, which real workers cannot.
rpc._CHANNEL_OPTIONS += (("grpc.use_local_subchannel_pool", 1),)


@dataclass(frozen=True)
class Swarm:
    pids: dict[str, int]  # by role
    learner: LearnerClient
    workers: list[Future[None]]

    def cpu_seconds(self) -> dict[str, float]:
        return {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in self.pids.items()}

    def status_once(self, wanted: Callable[[Status], object]) -> Status:
        while not wanted(status := self.learner.status()):
            for worker in filter(Future.done, self.workers):
                worker.result()  # raises if it has failed
            time.sleep(0.1)
        return status


@contextlib.contextmanager
def swarming(plan: Plan) -> Iterator[Swarm]:
    rollout = plan.settings.rollout
    experience = random_steps(plan, rollout.num_envs_per_worker, rollout.rollout_fragment_length)
    specs = [spec for spec in role_specs(plan, CREDENTIALS) if not spec.has_envs]
    with (
        ThreadPoolExecutor(rollout.num_workers) as threads,
        contextlib.closing(LocalLauncher(lambda name: Path(f"{name}.log"))) as launcher,
    ):
        launcher.start(specs)
        ready = _wait_until_ready(launcher, len(specs))
        learner, *shards = (ready[spec.name].address for spec in specs)
        peers = Peers(learner, tuple(shards))
        for spec in specs:
            launcher.connect(spec.name, peers)
        # Those at work would keep the GIL from the thread that starts the others.
        together = threading.Barrier(rollout.num_workers)
        workers = [
            threads.submit(_work, WorkerId(index=index), peers, experience, together)
            for index in range(rollout.num_workers)
        ]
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


def _work(
    identity: WorkerId,
    peers: Peers,
    experience: Experience,
    together: threading.Barrier,
) -> None:
    """A worker's loop, but for stepping envs."""
    learner = LearnerClient(peers.learner, CREDENTIALS)
    with contextlib.closing(ReplayWriter(peers.shards, CREDENTIALS, learner.close)) as replay:
        learner.join(identity)
        together.wait(rpc.DEADLINE_S)
        last = None
        while not (permit := learner.acquire_permit(identity, last)).training_ended:
            last, version = permit, permit.policies[0].weights_version
            place = identity.index, permit.unroll_id, permit.serial, version
            replay.send(Fragment(*place, experience))
