"""A real learner's server and real shards, without a training loop or workers."""

import contextlib
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from paceline_core.learner_client import LearnerClient
from paceline_core.role import Peers
from paceline_core.rpc import LOOPBACK
from paceline_learner.ledger import Ledger
from paceline_learner.pacer import Pacer
from paceline_learner.service import LearnerService, Server
from paceline_learner.tally import Tally
from paceline_protos.v1.learner_pb2 import JoinResponse
from paceline_replay.shard import Shard
from paceline_replay.store import Store

TOKEN = "the token"


@dataclass
class Served:
    ledger: Ledger
    tally: Tally
    pacer: Pacer
    stores: list[Store]
    peers: Peers
    learner: LearnerClient


@contextlib.contextmanager
def serving(terms, schema=None, capacities=(), workers=1, dump_weights=lambda: b"weights"):
    with contextlib.ExitStack() as stack:
        ledger, tally = Ledger(terms), Tally(workers, capacities or [1], window=10)
        pacer = Pacer(ledger, tally, dump_weights, stop_return=None)
        server = Server(LearnerService(pacer, JoinResponse(), dict, Future()), LOOPBACK, TOKEN)
        stack.callback(server.close)
        stack.callback(pacer.halt)
        stores = [Store(schema, capacity, capacity) for capacity in capacities]
        shards = [Shard(i, schema, store, i, LOOPBACK, TOKEN) for i, store in enumerate(stores)]
        peers = Peers(server.address, tuple(shard.address for shard in shards))
        for shard in shards:
            thread = threading.Thread(target=shard.run, args=[peers])
            thread.start()
            for step in (shard.close, thread.join, shard.stop):
                stack.callback(step)
        learner = stack.enter_context(contextlib.closing(LearnerClient(server.address, TOKEN)))
        yield Served(ledger, tally, pacer, stores, peers, learner)
