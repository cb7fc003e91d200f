"""The role of each learner after the first: train on its share of each batch, when told to.

It has the same algorithms as the first, and no ledger, checkpoint or weights for workers.
"""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
import numpy as np
import torch

from paceline_core.data.state import unpack
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.roles.role import Peers
from paceline_core.rpc.transport import Credentials, Server
from paceline_core.seeds import Stream, derive_seed, seed_globals
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms.protocol import Update
from paceline_learner.off_policy.loop import BatchSource
from paceline_learner.off_policy.sampling import GoalEnv
from paceline_learner.on_policy.loop import RoundWork
from paceline_learner.parallel.group import Group
from paceline_learner.parallel.orders import ROWS_DTYPE, received
from paceline_learner.parallel.rendezvous import Store, StoreService
from paceline_learner.policy_learner import build_replica
from paceline_learner.trainer import Statistics
from paceline_learner.training.batches import Batch
from paceline_learner.training.capture.compiler import Compiler
from paceline_learner.training.devices import device_of_rank, prepare
from paceline_learner.training.saving import restored
from paceline_protos.v1 import follower_pb2 as pb
from paceline_protos.v1 import follower_pb2_grpc
from paceline_replay.client.shards import Shards

_GIVE_UP_CHECK_S = 0.1


class Follower(StoreService, follower_pb2_grpc.FollowerServiceServicer):
    """Carries out the first learner's orders on one thread, and draws batches on others."""

    def __init__(
        self,
        rank: int,
        settings: Settings,
        policies: Mapping[str, Spaces],
        cores: int,
        host: str,
        credentials: Credentials,
        heartbeat: Heartbeat,
        goal_env: GoalEnv | None = None,
    ) -> None:
        super().__init__()
        self._host, self._credentials = host, credentials
        self._heartbeat = heartbeat
        self._goal_env = goal_env
        self._cores = settings.compute.num_threads or cores
        self._seed = derive_seed(settings.compute.seed, Stream.LEARNER)
        prepare(device := device_of_rank(settings, rank, _log))
        torch.set_num_threads(1)
        self._group = group = Group(rank, settings.compute.num_learners, device, heartbeat)
        self._compilers: list[Compiler] = []
        self._replicas = [
            _Replica(settings.of_policy(number, spaces), spaces, group, self._compilers, goal_env)
            for number, spaces in enumerate(policies.values())
        ]
        self._stream: Future[tuple[Iterator[pb.FollowRequest], grpc.ServicerContext]] = Future()
        self._ended: Future[None] = Future()  # with the error of a fetch that has failed
        self._ending = threading.Lock()
        self._stopped = threading.Event()
        self._shards: list[Shards] = []
        self._store: Store | None = None
        self._server = Server(host, credentials, self._register, group.size + len(policies))
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        try:
            self._follow(peers)
        except grpc.RpcError:
            if not self._ended.done():
                raise
        finally:
            self._end()  # which tells the first learner
            for compiler in self._compilers:
                compiler.close()
        self._ended.result()
        self._stopped.wait()

    def stop(self) -> None:
        self._stopped.set()
        self._end()

    def close(self) -> None:
        self._group.close()
        for each in [*self._shards, self._store, self._server, self._goal_env]:
            if each is not None:
                each.close()

    def Follow(
        self, request_iterator: Iterator[pb.FollowRequest], context: grpc.ServicerContext
    ) -> pb.FollowResponse:
        """The role's own thread reads the orders, which saves each a change of threads."""
        self._stream.set_result((request_iterator, context))
        wait([self._ended])
        context.cancel()  # which wakes that thread
        return pb.FollowResponse()

    def Fetch(self, request: pb.FetchRequest, context: grpc.ServicerContext) -> pb.FetchResponse:
        try:
            self._replicas[request.policy].fetch(request, self._ended)
        except Exception as error:
            self._end(error)
        if self._ended.done():
            context.abort(grpc.StatusCode.UNAVAILABLE, "this learner no longer follows")
        return pb.FetchResponse()

    def _follow(self, peers: Peers) -> None:
        seed_globals(self._seed, 1, self._group.rank)  # or dropout would be alike in all shares
        torch.cuda.manual_seed_all(derive_seed(self._seed, Stream.GLOBALS, self._group.rank))
        for number, replica in enumerate(self._replicas):
            if replica.source:
                shards = Shards(peers.shards, self._credentials, self._heartbeat.meters, number)
                self._shards.append(shards)
                replica.source.open(shards)
        self._store = Store(peers.followers[0], self._credentials)
        self._group.join(self._store, self._host)
        self._await(self._stream)
        orders = self._orders()
        receive = partial(
            received, group=self._group, orders=orders if self._credentials.tls else None
        )
        for order in orders:
            if (threads := min(order.threads, self._cores)) != torch.get_num_threads():
                torch.set_num_threads(threads)
            replica = self._replicas[order.policy]
            self._heartbeat.enter_update()
            try:
                replica.obey(order, receive)
            finally:
                self._heartbeat.leave_update()
            if order.HasField("update"):
                self._heartbeat.has_updated = True
                replica.compiler.advance(math.inf if order.update.compiles else 0, self._await)

    def _orders(self) -> Iterator[pb.FollowRequest]:
        """They end without an error, since the driver knows best why the first learner has gone."""
        with suppress(grpc.RpcError):
            yield from () if self._ended.done() else self._stream.result()[0]

    def _await(self, coming: Future[Any]) -> None:
        wait([coming, self._ended], return_when=FIRST_COMPLETED)

    def _end(self, error: Exception | None = None) -> None:
        with self._ending:
            if not self._ended.done():
                self._ended.set_exception(error) if error else self._ended.set_result(None)
        self._group.leave("this learner has ended")

    def _register(self, server: grpc.Server) -> str:
        follower_pb2_grpc.add_FollowerServiceServicer_to_server(self, server)
        return str(pb.DESCRIPTOR.services_by_name["FollowerService"].full_name)


class _Replica:
    """A follower's copy of one policy's algorithm, with its share of the data."""

    _work: RoundWork  # on-policy, the round under way

    def __init__(
        self,
        settings: Settings,
        spaces: Spaces,
        group: Group,
        compilers: list[Compiler],
        goal_env: GoalEnv | None,
    ) -> None:
        self.algorithm, self._share, self.compiler = build_replica(
            settings, spaces, group, _log, compilers
        )
        self._group = group
        self._seed = settings.compute.seed
        self._statistics = Statistics(self.algorithm)
        self._batches: deque[Batch] = deque()
        self._finished: deque[Update] = deque()  # until prioritized replay has their errors
        self._has_finished = threading.Condition()
        self._is_seeded = False
        self.source = None
        if not settings.on_policy:
            spec, lock = self.algorithm.policy.spec, self.compiler.gpu_lock
            self.source = BatchSource(settings, spec, self._share, group.device, lock, goal_env)

    def fetch(self, request: pb.FetchRequest, ended: Future[None]) -> None:
        assert self.source
        prepare(self._group.device)  # for gRPC's thread
        if not self._is_seeded:  # by what replay holds too, so that a resumed run repeats no draws
            place = self._group.rank, *request.rows_counted
            self.source.seed(derive_seed(self._seed, Stream.SHARD_SPLIT, *place))
            self._is_seeded = True
        with self._has_finished:
            while len(self._finished) < request.finished:
                if ended.done():
                    return
                self._has_finished.wait(_GIVE_UP_CHECK_S)
            finished = [self._finished.popleft() for _ in range(request.finished)]
        self._batches.extend(self.source.draw(request, finished))

    def obey(self, order: pb.FollowRequest, receive: Callable[[Any], Any]) -> None:
        """`receive` gives the tensors of a layout."""
        algorithm: Any = self.algorithm
        match order.WhichOneof("order"):
            case "state_bytes":
                data = receive(["uint8", [order.state_bytes]])
                restored(algorithm, unpack(data.cpu().numpy().tobytes()))
            case "statistics":
                self._statistics.restore(unpack(order.statistics))
            case "round_layout":
                self._work = RoundWork.of(receive(unpack(order.round_layout)))
            case "targets":
                self._work.rows = algorithm.targets(self._work.trajectories)
            case "finished_round":
                algorithm.finish_round(self._work.trajectories, order.finished_round)
            case "update":
                self._update(algorithm, order.update)

    def _update(self, algorithm: Any, order: pb.UpdateOrder) -> None:
        self.compiler.agree()
        if self.source is None:
            index = np.frombuffer(order.rows, ROWS_DTYPE).copy()
            algorithm.update(self._work.minibatch(index, self._share), order.step)
            return
        update = algorithm.update(self._batches.popleft(), order.step)
        if self.source.feedback:
            with self._has_finished:
                self._finished.append(update)
                self._has_finished.notify()


def _log(notice: str) -> None:
    print(notice, file=sys.stderr)  # the learner's own log
