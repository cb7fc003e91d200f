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

    def settle(self, receipt: pb.SettleRequest) -> bool:
        """Whether the fragment was counted."""
        return self._stub.Settle(receipt, DEADLINE_S, self._metadata).counted

    def status(self, deadline_s: float = DEADLINE_S) -> pb.Status:
        return self._stub.GetStatus(pb.GetStatusRequest(), deadline_s, self._metadata).status

    def halt(self, deadline_s: float) -> pb.HaltResponse:
        return self._stub.Halt(pb.HaltRequest(), deadline_s, self._metadata)

    def close(self) -> None:
        self._connection.close()
