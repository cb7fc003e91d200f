"""The shard role: a buffer or a queue behind gRPC. It holds only what the learner has counted."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import grpc

from paceline_core import rpc
from paceline_core.fragment import Schema
from paceline_core.learner_client import LearnerClient
from paceline_core.role import Peers
from paceline_core.wire import MalformedError, decode_fragment
from paceline_protos.v1 import replay_pb2, replay_pb2_grpc
from paceline_replay.buffer import Buffer
from paceline_replay.fragment_queue import FragmentQueue
from paceline_replay.outbox import Outbox
from paceline_replay.receipts import receipt_for

# Calls wait on the outbox only briefly: inserts on every thread would keep out the drain.
_WAIT_S = 0.2


@dataclass(frozen=True)
class Intake:
    """What arrives at a shard, and what is done with it besides storing it."""

    schema: Schema
    with_moments: bool = False  # whether receipts carry statistics for the observation filter
    outbox: Outbox | None = None


class Shard(replay_pb2_grpc.ReplayServiceServicer):
    def __init__(
        self, index: int, intake: Intake, holder: Buffer | FragmentQueue, host: str, token: str
    ) -> None:
        self._index = index
        self._intake = intake
        self._holder = holder
        self._token = token
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self._learner: Future[LearnerClient] = Future()  # a fragment may arrive before `run`
        self._server = rpc.Server(host, token, self._register)
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        self._learner.set_result(LearnerClient(peers.learner, self._token))
        self._stopped.wait()

    def stop(self) -> None:
        self._stopped.set()
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        if not self._learner.cancel():
            self._learner.result().close()
        self._server.close()

    def Insert(
        self, request: replay_pb2.InsertRequest, context: grpc.ServicerContext
    ) -> replay_pb2.InsertResponse:
        intake = self._intake
        if intake.outbox and not intake.outbox.wait_for_room(_WAIT_S):
            return replay_pb2.InsertResponse(busy=True)
        try:
            fragment = decode_fragment(request.fragment, intake.schema)
        except MalformedError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"malformed fragment: {error}")
        rows = self._holder.rows_in(fragment)
        receipt = receipt_for(fragment, self._index, rows, intake.with_moments)
        try:
            number = self._learner.result(rpc.DEADLINE_S).settle(receipt)
        except grpc.RpcError:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the shard cannot reach the learner")
        if number:
            with self._changed:
                self._holder.add(fragment)
                self._changed.notify_all()
            if intake.outbox:
                intake.outbox.put(number, request.fragment)
        return replay_pb2.InsertResponse()

    def Sample(
        self, request: replay_pb2.SampleRequest, context: grpc.ServicerContext
    ) -> replay_pb2.SampleResponse:
        if not isinstance(buffer := self._holder, Buffer):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard is a queue")
        with self._changed:
            self._catch_up(lambda: buffer.store.rows_added >= max(1, request.rows_counted), context)
            return buffer.sample(request)

    def Take(
        self, request: replay_pb2.TakeRequest, context: grpc.ServicerContext
    ) -> replay_pb2.TakeResponse:
        if not isinstance(queue := self._holder, FragmentQueue):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard is a replay buffer")
        with self._changed:
            self._catch_up(lambda: queue.holds(request.serials), context)
            return queue.take(request.serials)

    def Drain(
        self, request: replay_pb2.DrainRequest, context: grpc.ServicerContext
    ) -> replay_pb2.DrainResponse:
        outbox = self._intake.outbox
        return replay_pb2.DrainResponse(fragments=outbox.take(_WAIT_S) if outbox else [])

    def _catch_up(self, caught_up: Callable[[], bool], context: grpc.ServicerContext) -> None:
        """The learner's call can overtake its verdict on a receipt."""
        self._changed.wait_for(lambda: caught_up() or self._stopped.is_set(), rpc.DEADLINE_S)
        if not caught_up():
            context.abort(grpc.StatusCode.UNAVAILABLE, "the shard lacks rows that were counted")

    def _register(self, server: grpc.Server) -> str:
        replay_pb2_grpc.add_ReplayServiceServicer_to_server(self, server)
        return str(replay_pb2.DESCRIPTOR.services_by_name["ReplayService"].full_name)
