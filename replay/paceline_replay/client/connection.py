"""Calls to one shard, which wait while it is rebuilt and then go to its replacement."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import grpc

from paceline_core.data.fragment import Fragment
from paceline_core.data.wire import encode_parts
from paceline_core.roles.addresses import VACANT
from paceline_core.roles.heartbeat import Meter, Meters
from paceline_core.rpc.transport import Connection, Credentials, StreamedCall
from paceline_protos.v1 import fragment_pb2
from paceline_protos.v1 import replay_pb2 as pb
from paceline_protos.v1.replay_pb2_grpc import ReplayServiceStub

T = TypeVar("T")

# A shard that gives one of these is alive, so no replacement is to be expected.
_REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.DATA_LOSS,
)


class ShardLostError(grpc.RpcError):
    """Fails a call as gRPC would, where there is no shard to call or it stays incomplete."""

    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.UNAVAILABLE

    def details(self) -> str:
        return str(self)


class _Link:
    """A channel to one life of a shard, and its streams."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self.connection = connection = Connection(address, credentials)
        self.stub = stub = ReplayServiceStub(connection.channel)
        self.options = connection.deadline_s, connection.metadata
        self.insert = StreamedCall(stub.Insert, connection, connection.deadline_s)
        self.sample = StreamedCall(stub.Sample, connection, connection.deadline_s)
        self.look_up = StreamedCall(stub.LookUp, connection, connection.deadline_s)
        self.take = StreamedCall(stub.Take, connection, connection.deadline_s)


class ShardClient:
    """A connection to one shard, which reads one policy's steps. It times calls for `/metrics`."""

    def __init__(
        self, address: str, credentials: Credentials, meters: Meters | None = None, policy: int = 0
    ) -> None:
        self.moves = 0  # how often its address has changed
        self._policy = policy
        self._credentials = credentials
        self._timing = partial((meters or Meters()).timing, Meter.RPC_S)
        self._address = VACANT
        self._link: _Link | None = None
        self._patience_s = 0.0
        self._closed = False
        self._changed = threading.Condition()
        self.move(address, 0.0)

    def move(self, address: str, patience_s: float) -> bool:
        """Follows the shard, and ends the calls to its last life. False if that is still there."""
        with self._changed:
            self._patience_s, last = patience_s, self._link
            self._changed.notify_all()
            if self._closed or address == self._address:
                return False
            self._address, self.moves = address, self.moves + 1
            self._link = _Link(address, self._credentials) if address else None
        if last:
            last.connection.close()
        return True

    def insert(self, *parts: Fragment) -> tuple[pb.InsertRequest, pb.InsertResponse]:
        with self._timing("Insert"):
            request = pb.InsertRequest(fragment=encode_parts(parts))
            return request, self.offer(request, sum(part.experience.nbytes for part in parts))

    def offer(self, request: pb.InsertRequest, size: int) -> pb.InsertResponse:
        """Until the shard has taken or refused it. `size` is in bytes."""
        moves = self.moves

        def offer(link: _Link) -> pb.InsertResponse:
            if self.moves != moves:
                request.again = True
            response: pb.InsertResponse = link.insert(request, size)
            return response

        while (response := self._call(offer)).busy:
            pass  # no need to sleep, since a busy shard has waited before it answers
        return response

    def sample(self, request: pb.SampleRequest) -> pb.SampleResponse:
        request.policy = self._policy
        with self._timing("Sample"):
            return self._call(lambda link: link.sample(request))

    def look_up(self, request: pb.LookUpRequest) -> pb.LookUpResponse:
        request.policy = self._policy
        with self._timing("LookUp"):
            return self._call(lambda link: link.look_up(request))

    def take(self, request: pb.TakeRequest) -> list[fragment_pb2.Fragment]:
        request.policy = self._policy
        taken: list[fragment_pb2.Fragment] = []
        with self._timing("Take"):
            while request.serials:
                taken += (more := self._call(lambda link: link.take(request)).fragments)
                del request.serials[: len(more)]
        return taken

    def inventory(self, rows_counted: int) -> bytes:
        request = pb.InventoryRequest(rows_counted=rows_counted, policy=self._policy)
        with self._timing("Inventory"):
            return self._call(lambda link: link.stub.Inventory(request, *link.options)).inventory

    def refill(self, request: pb.RefillRequest) -> None:
        self._call(lambda link: link.stub.Refill(request, *link.options))

    def rebuild(self, request: pb.RebuildRequest) -> None:
        self._call(lambda link: link.stub.Rebuild(request, *link.options))

    def begin_drain(self, logged: int) -> "grpc.Future[pb.DrainResponse] | None":
        """None while the shard is being rebuilt."""
        link, request = self._link, pb.DrainRequest(logged=logged)
        return link.stub.Drain.future(request, *link.options) if link else None

    def close(self) -> None:
        with self._changed:
            self._closed, self._patience_s, last, self._link = True, 0.0, self._link, None
            self._changed.notify_all()
        if last:
            last.connection.close()

    def _call(self, call: Callable[[_Link], T]) -> T:
        while True:
            link = self._link or self._next_link()
            try:
                return call(link)
            except ValueError:  # of a closed channel
                if link is self._link:
                    raise
            except grpc.RpcError as error:
                if not self._is_replaced(link, error):
                    raise

    def _next_link(self) -> _Link:
        with self._changed:
            self._changed.wait_for(lambda: self._link or self._closed or not self._patience_s)
            if self._link is None:
                raise ShardLostError("the shard is gone, and will not be rebuilt")
            return self._link

    def _is_replaced(self, link: _Link, error: grpc.RpcError) -> bool:
        """Waits for the driver to find the shard lost. Otherwise the fault is the call's own."""
        raised = (error.details() or "").startswith("Exception ")  # as gRPC reports a handler's
        with self._changed:
            if not (raised or error.code() in _REFUSALS):
                self._changed.wait_for(
                    lambda: link is not self._link or not self._patience_s, self._patience_s
                )
            return link is not self._link


def shard_of(fragment: Fragment | fragment_pb2.Fragment, shards: int) -> int:
    """Each worker visits the shards in turn, so they fill evenly whatever the workers' speeds."""
    return (fragment.worker + fragment.unroll_id) % shards
