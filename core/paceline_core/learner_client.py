"""The learner, as workers, shards and the driver call it."""

from paceline_core.rpc import DEADLINE_S, Connection
from paceline_protos.v1 import learner_pb2 as pb
from paceline_protos.v1.learner_pb2_grpc import LearnerServiceStub


class LearnerClient:
    def __init__(self, address: str, token: str) -> None:
        self._connection = Connection(address, token)
        self._stub = LearnerServiceStub(self._connection.channel)
        self._metadata = self._connection.metadata

    def join(self, worker: pb.WorkerId) -> pb.JoinResponse:
        return self._stub.Join(pb.JoinRequest(worker=worker), DEADLINE_S, self._metadata)

    def acquire_permit(self, worker: pb.WorkerId, weights_version: int) -> pb.AcquirePermitResponse:
        """Waits until the permit is given or `close` is called.

        A deadline could pass just as the permit is given, which would leave it open for ever.
        """
        request = pb.AcquirePermitRequest(worker=worker, weights_version=weights_version)
        return self._stub.AcquirePermit(request, None, self._metadata)

    def settle(self, receipt: pb.SettleRequest) -> int:
        """The fragment's place among those counted, from 1; or 0 if it was not counted."""
        return self._stub.Settle(receipt, DEADLINE_S, self._metadata).number

    def take_snapshot(self) -> pb.TakeSnapshotResponse:
        """Waits until a policy is due for evaluation, training has ended, or `close` is called."""
        return self._stub.TakeSnapshot(pb.TakeSnapshotRequest(), None, self._metadata)

    def status(self, deadline_s: float = DEADLINE_S) -> pb.Status:
        return self._stub.GetStatus(pb.GetStatusRequest(), deadline_s, self._metadata).status

    def halt(self, deadline_s: float) -> pb.HaltResponse:
        return self._stub.Halt(pb.HaltRequest(), deadline_s, self._metadata)

    def close(self) -> None:
        self._connection.close()
