"""The learner, as workers, shards and the driver call it."""

import contextlib
import itertools
import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import grpc

from paceline_core.rpc.transport import Connection, Credentials, StreamedCall, pieces
from paceline_protos.v1 import learner_pb2 as pb
from paceline_protos.v1.learner_pb2_grpc import LearnerServiceStub

_RELAY_DEADLINE_S = 30.0  # after which a worker goes on waiting at the learner itself

_PermitCall = StreamedCall[pb.AcquirePermitRequest, pb.AcquirePermitResponse]


class _RelayLine(NamedTuple):
    address: str
    connection: Connection
    call: _PermitCall


class LearnerClient:
    """A connection to the learner. A `begin_` method returns a future, and does not wait."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self._credentials = credentials
        self._connection = Connection(address, credentials)
        self._stub = LearnerServiceStub(self._connection.channel)
        self._metadata = self._connection.metadata
        self._deadline_s = self._connection.deadline_s
        self._acquire_permit = StreamedCall(self._stub.AcquirePermit, self._connection, None)
        self._settle = StreamedCall(self._stub.Settle, self._connection, self._deadline_s)
        self._relay: _RelayLine | None = None
        self._closing, self._is_closed = threading.Lock(), False

    def join(self, worker: pb.WorkerId) -> pb.JoinResponse:
        return self._stub.Join(pb.JoinRequest(worker=worker), self._deadline_s, self._metadata)

    def acquire_permit(
        self, worker: pb.WorkerId, last: pb.AcquirePermitResponse | None = None
    ) -> pb.AcquirePermitResponse:
        """Waits for the permit, or until `close` is called. It omits what came with the `last`."""
        request = pb.AcquirePermitRequest(worker=worker)
        if last is not None:
            request.weights_versions.extend(each.weights_version for each in last.policies)
            request.opponents_made, request.last_serial = last.opponents_made, last.serial
            if last.relay:
                with contextlib.suppress(grpc.RpcError):
                    return self._through(last.relay)(request)
        return self._acquire_permit(request)

    def settle(self, receipt: pb.SettleRequest) -> pb.SettleResponse:
        return self._settle(receipt)

    def return_permit(self, serial: int) -> None:
        request = pb.ReturnPermitRequest(serial=serial)
        self._stub.ReturnPermit(request, self._deadline_s, self._metadata)

    def take_snapshot(self) -> pb.TakeSnapshotResponse:
        """Waits until a policy is due for evaluation, training has ended, or `close` is called."""
        return self._stub.TakeSnapshot(pb.TakeSnapshotRequest(), None, self._metadata)

    def policy(self) -> bytes:
        """Waits for the update under way, and gives the bytes of a policy file."""
        return self._stub.GetPolicy(pb.GetPolicyRequest(), None, self._metadata).policy

    def status(self, deadline_s: float | None = None) -> pb.Status:
        deadline_s = deadline_s or self._deadline_s
        return self._stub.GetStatus(pb.GetStatusRequest(), deadline_s, self._metadata).status

    def begin_status(self) -> "grpc.Future[pb.GetStatusResponse]":
        return self._stub.GetStatus.future(pb.GetStatusRequest(), self._deadline_s, self._metadata)

    def begin_change(self, values: Mapping[str, Any]) -> "grpc.Future[pb.ChangeResponse]":
        request = pb.ChangeRequest(settings=json.dumps(values))
        return self._stub.Change.future(request, self._deadline_s, self._metadata)

    def begin_dismissal(self, successor: pb.WorkerId) -> "grpc.Future[pb.DismissResponse]":
        request = pb.DismissRequest(successor=successor)
        return self._stub.Dismiss.future(request, self._deadline_s, self._metadata)

    def begin_halt(self) -> "grpc.Future[pb.HaltResponse]":
        return self._stub.Halt.future(pb.HaltRequest(), None, self._metadata)

    def checkpoint(self) -> tuple[pb.Status, dict[str, list[bytes]]]:
        """Waits for the update under way. Gives the run's numbers, and each file in pieces."""
        first, *parts = self._stub.Checkpoint(pb.CheckpointRequest(), None, self._metadata)
        files: dict[str, list[bytes]] = {}
        while parts:  # each part is freed once its data is copied out
            part = parts.pop(0)
            files.setdefault(part.file, []).append(part.data)
        return first.status, files

    def restore(self, data: bytes, shard_rows: Sequence[int], evaluations: int) -> None:
        self._restore(pb.RestoreRequest(shard_rows=shard_rows, evaluations=evaluations), data)

    def give_warm_start(self, data: bytes, shard_rows: Sequence[int]) -> None:
        self._restore(pb.RestoreRequest(shard_rows=shard_rows, warm_start=True), data)

    def close(self) -> None:
        with self._closing:
            self._is_closed = True
            self._connection.close()
            if self._relay:
                self._relay.connection.close()

    def _through(self, address: str) -> _PermitCall:
        with self._closing:
            if self._is_closed:
                return self._acquire_permit
            if self._relay is None or self._relay.address != address:
                if self._relay:
                    self._relay.connection.close()
                connection = Connection(address, self._credentials)
                method = LearnerServiceStub(connection.channel).AcquirePermit
                call = StreamedCall(method, connection, _RELAY_DEADLINE_S)
                self._relay = _RelayLine(address, connection, call)
            return self._relay.call

    def _restore(self, first: pb.RestoreRequest, data: bytes) -> None:
        rest = (pb.RestoreRequest(data=piece) for piece in pieces(data))
        self._stub.Restore(itertools.chain([first], rest), None, self._metadata)
