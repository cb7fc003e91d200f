"""A real learner's server and real shards, without a training loop or workers."""

import contextlib
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from paceline_core.data.fragment import Fragment
from paceline_core.roles.role import Peers
from paceline_core.rpc.async_server import AsyncServer
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import LOOPBACK, Credentials
from paceline_learner.pacing.ledger import Ledger, Terms
from paceline_learner.pacing.pacer import Account, Pacer
from paceline_learner.pacing.policy_pacer import PolicyPacer
from paceline_learner.pacing.stats import Stats
from paceline_learner.serving.relays import WorkerConfig
from paceline_learner.serving.service import LearnerService
from paceline_learner.snapshots import Snapshots
from paceline_protos.v1.learner_pb2 import Exploration, JoinResponse, WorkerId
from paceline_replay.client.shards import ReplayWriter, Shards
from paceline_replay.server.buffer import Buffer
from paceline_replay.server.priorities import Priorities
from paceline_replay.server.queues import FragmentQueue
from paceline_replay.server.samplers import Steps
from paceline_replay.server.shard import Holding, Shard
from paceline_replay.server.store import NStep, Store

CREDENTIALS = Credentials("the token")
FREE = Terms(intensity=None, batch_rows=1, fragment_steps=1)
WORKER = WorkerId(index=0)
ONE_STEP = NStep(n_step=1, gamma=0.9)
EPS = 1e-6


@dataclass
class Served:
    ledger: Ledger
    stats: Stats
    pacer: Pacer
    training: PolicyPacer
    stores: list[Store]
    peers: Peers
    learner: LearnerClient
    shards: Shards


@contextlib.contextmanager
def serving(
    terms,
    schema=None,
    capacities=(),
    workers=1,
    dump_weights=lambda: b"weights",
    horizon=ONE_STEP,
    alpha=None,
    sent=None,
    outbox=lambda: None,
    sampler=Steps,
):
    """With `alpha`, replay is prioritized. `sent` is the fragments' schema, if it has values."""
    with contextlib.ExitStack() as stack:
        ledger, stats = Ledger(terms), Stats(workers, capacities or [1], window=10)
        account = Account(ledger, stats, lambda data: data.set_result(dump_weights()))
        pacer = Pacer([account], stop_return=None)
        config = WorkerConfig(JoinResponse(), lambda _, p: Exploration(uniform=p.warming_up))
        service = LearnerService(
            pacer, config, lambda: pacer.statuses()[0], Snapshots(None), Future(), None
        )
        server = AsyncServer(LOOPBACK, CREDENTIALS, service.register)
        stack.callback(server.close)
        stack.callback(pacer.halt)
        stores, shards = [Store(schema, size, size, horizon) for size in capacities], []
        for index, store in enumerate(stores):
            priorities = None if alpha is None else Priorities(store.capacity, alpha, EPS)
            holder = (
                FragmentQueue() if terms.round_steps else Buffer(sampler(store), priorities, index)
            )
            shards.append(
                Shard(index, [Holding(holder, sent or schema)], LOOPBACK, CREDENTIALS, outbox())
            )
        peers = Peers(server.address, tuple(shard.address for shard in shards))
        for shard in shards:
            thread = threading.Thread(target=shard.run, args=[peers])
            thread.start()
            for step in (shard.close, thread.join, shard.stop):
                stack.callback(step)
        learner = stack.enter_context(
            contextlib.closing(LearnerClient(server.address, CREDENTIALS))
        )
        clients = shards and stack.enter_context(
            contextlib.closing(Shards(peers.shards, CREDENTIALS))
        )
        yield Served(
            ledger, stats, pacer, PolicyPacer(pacer, account), stores, peers, learner, clients
        )


def permitted(served, experience, worker=WORKER):
    permit = served.learner.acquire_permit(worker)
    return Fragment(worker.index, permit.unroll_id, permit.serial, 1, experience)


def send(served, *fragments, credentials=CREDENTIALS, on_error=lambda: None):
    with contextlib.closing(ReplayWriter(served.peers.shards, credentials, on_error)) as writer:
        for fragment in fragments:
            writer.send(fragment)
        writer.flush()
