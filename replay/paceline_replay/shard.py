"""The shard role: a buffer behind gRPC, which holds only what the learner has counted."""

import threading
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
    def __init__(self, index: int, intake: Intake, buffer: Buffer, host: str, token: str) -> None:
        self._index = index
        self._intake = intake
        self._buffer = buffer
        self._token = token
        self._buffer_changed = threading.Condition()
        self._stopped = threading.Event()
        self._learner: Future[LearnerClient] = Future()  # a fragment may arrive before `run`
        self._server = rpc.Server(host, token, self._register)
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        self._learner.set_result(LearnerClient(peers.learner, self._token))
        self._stopped.wait()

    def stop(self) -> None:
        self._stopped.set()
        with self._buffer_changed:
            self._buffer_changed.notify_all()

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
        windows = self._buffer.store.horizon.windows(fragment.experience.slices)
        receipt = receipt_for(fragment, self._index, len(windows.length), intake.with_moments)
        try:
            number = self._learner.result(rpc.DEADLINE_S).settle(receipt)
        except grpc.RpcError:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the shard cannot reach the learner")
        if number:
            with self._buffer_changed:
                self._buffer.add(fragment.experience, windows)
                self._buffer_changed.notify_all()
            if intake.outbox:
                intake.outbox.put(number, request.fragment)
        return replay_pb2.InsertResponse()

    def Sample(
        self, request: replay_pb2.SampleRequest, context: grpc.ServicerContext
    ) -> replay_pb2.SampleResponse:
        def caught_up() -> bool:
            return self._buffer.store.rows_added >= max(1, request.rows_counted)

        with self._buffer_changed:
            self._buffer_changed.wait_for(
                lambda: caught_up() or self._stopped.is_set(), rpc.DEADLINE_S
            )
            if not caught_up():
                context.abort(grpc.StatusCode.UNAVAILABLE, "the shard lacks rows that were counted")
            return self._buffer.sample(request)

    def Drain(
        self, request: replay_pb2.DrainRequest, context: grpc.ServicerContext
    ) -> replay_pb2.DrainResponse:
        outbox = self._intake.outbox
        return replay_pb2.DrainResponse(fragments=outbox.take(_WAIT_S) if outbox else [])

    def _register(self, server: grpc.Server) -> str:
        replay_pb2_grpc.add_ReplayServiceServicer_to_server(self, server)
        return str(replay_pb2.DESCRIPTOR.services_by_name["ReplayService"].full_name)
