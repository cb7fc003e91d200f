"""A shard's line to the learner. In a run of many workers it carries their calls too, in batches.

A message costs the learner several times what the ledger does with it. So once the learner asks for
it, a shard gathers its receipts and some workers' requests for permits, and exchanges them all at
once. Weights come once in an exchange, and the shard passes them on.
"""

import itertools
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Any

import grpc

from paceline_core.rpc.async_server import AsyncServer, Context, result_of, running_future
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Credentials, StreamedCall
from paceline_protos.v1 import learner_pb2 as pb

_SERVICE = "paceline.v1.LearnerService"


class Relay(LearnerClient):
    """The learner, as a shard calls it. `host` is where workers may come to find it."""

    def __init__(self, address: str, credentials: Credentials, host: str) -> None:
        super().__init__(address, credentials)
        self._host = host
        # The learner keeps what is unanswered with the stream, which therefore has no deadline.
        self._exchange = StreamedCall(self._stub.Relay, self._connection, None)
        self._changed = threading.Condition()
        self._gathered = pb.RelayRequest()
        self._tickets = itertools.count()
        self._open: dict[int, Future[Any]] = {}  # by ticket
        self._weights: dict[int, bytes] = {}  # the latest, by policy
        self._failure: Exception | None = None
        self._is_wanted = False
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def settle(self, receipt: pb.SettleRequest) -> pb.SettleResponse:
        verdict: pb.SettleResponse
        if self._is_wanted:
            verdict = self._gather(receipt).result()
        elif (verdict := super().settle(receipt)).relay_wanted:
            self._begin()
        return verdict

    def close(self) -> None:
        super().close()
        with self._changed:
            self._closed.set()
            self._changed.notify()
        if self._thread:
            self._thread.join()

    def _begin(self) -> None:
        with self._changed:
            self._is_wanted = True
            if not (self._thread or self._closed.is_set()):
                self._thread = threading.Thread(target=self._work, name="relay", daemon=True)
                self._thread.start()

    def _gather(self, message: pb.SettleRequest | pb.AcquirePermitRequest) -> Future[Any]:
        answer = running_future()
        with self._changed:
            if self._failure:
                answer.set_exception(self._failure)
                return answer
            self._open[ticket := next(self._tickets)] = answer
            if isinstance(message, pb.SettleRequest):
                self._gathered.receipts[ticket].CopyFrom(message)
            else:
                self._gathered.requests[ticket].CopyFrom(message)
            self._changed.notify()
        return answer

    def _work(self) -> None:
        server = None
        try:
            server = AsyncServer(self._host, self._credentials, self._register)
            while True:  # until the connection is closed, if not before
                with self._changed:
                    self._changed.wait_for(lambda: self._open or self._closed.is_set())
                    request, self._gathered = self._gathered, pb.RelayRequest()
                request.address = server.address
                self._hand_out(response := self._exchange(request))
                self._closed.wait(response.pause_s)
        except Exception as error:
            with self._changed:
                self._failure = error
                while self._open:
                    self._open.popitem()[1].set_exception(error)
        finally:
            if server:
                server.close()

    def _hand_out(self, response: pb.RelayResponse) -> None:
        self._is_wanted = response.wanted
        self._weights |= response.weights
        weights = dict(self._weights)
        with self._changed:
            for ticket, verdict in response.verdicts.items():
                self._open.pop(ticket).set_result(verdict)
            for ticket, permit in response.permits.items():
                self._open.pop(ticket).set_result((permit, weights))

    async def _serve_permits(
        self, requests: AsyncIterator[pb.AcquirePermitRequest], context: Context
    ) -> None:
        async for request in requests:
            await context.write(await self._permit(request, context))

    async def _permit(
        self, request: pb.AcquirePermitRequest, context: Context
    ) -> pb.AcquirePermitResponse:
        try:
            given, weights = await result_of(self._gather(request))
        except Exception:
            given = pb.AcquirePermitResponse()
        if not (given.serial or given.training_ended):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "ask the learner itself")
        # A copy, or the weights would stay in memory for as long as any permit of the exchange.
        permit, held = pb.AcquirePermitResponse(), request.weights_versions
        permit.CopyFrom(given)
        for number, acting in enumerate(permit.policies):
            if not held or held[number] != acting.weights_version:
                acting.weights = weights[number]
        return permit

    def _register(self, server: grpc.aio.Server) -> str:
        handler: grpc.RpcMethodHandler[Any, Any] = grpc.stream_stream_rpc_method_handler(
            self._serve_permits,
            pb.AcquirePermitRequest.FromString,
            pb.AcquirePermitResponse.SerializeToString,
        )
        methods = grpc.method_handlers_generic_handler(_SERVICE, {"AcquirePermit": handler})
        server.add_generic_rpc_handlers([methods])
        return _SERVICE
