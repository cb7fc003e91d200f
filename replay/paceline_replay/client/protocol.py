"""One shard, as the other roles call it."""

from collections.abc import Sequence

import grpc

from paceline_core.access import Access
from paceline_core.columns import ColumnType, Layout
from paceline_core.fragment import Fragment
from paceline_core.rpc import Connection
from paceline_core.streams import StreamedCall
from paceline_core.wire import encode_fragment
from paceline_protos.v1 import fragment_pb2
from paceline_protos.v1 import replay_pb2 as pb
from paceline_protos.v1.replay_pb2_grpc import ReplayServiceStub

ROW_ID = "row_id"
PRIORITY = "priority"
ERROR = "error"
# What comes with rows that are drawn by priority, and what goes back for them.
PRIORITY_LAYOUT: Layout = {ROW_ID: ColumnType("int64"), PRIORITY: ColumnType("float64")}
ERROR_LAYOUT: Layout = {ROW_ID: ColumnType("int64"), ERROR: ColumnType("float32")}


class ShardClient:
    def __init__(self, address: str, access: Access) -> None:
        self._connection = Connection(address, access)
        self._stub = ReplayServiceStub(self._connection.channel)
        self._metadata = self._connection.metadata
        self._deadline_s = self._connection.deadline_s
        self._insert = StreamedCall(self._stub.Insert, self._connection, self._deadline_s)
        self._sample = StreamedCall(self._stub.Sample, self._connection, self._deadline_s)
        self._take = StreamedCall(self._stub.Take, self._connection, self._deadline_s)

    def insert(self, fragment: Fragment) -> None:
        request = pb.InsertRequest(fragment=encode_fragment(fragment))
        while self._insert(request, fragment.experience.nbytes).busy:
            pass  # the shard has already waited

    def sample(self, request: pb.SampleRequest) -> pb.SampleResponse:
        return self._sample(request)

    def take(self, serials: Sequence[int]) -> list[fragment_pb2.Fragment]:
        taken: list[fragment_pb2.Fragment] = []
        while missing := serials[len(taken) :]:
            request = pb.TakeRequest(serials=missing)
            taken += self._take(request).fragments
        return taken

    def inventory(self, rows_counted: int) -> bytes:
        request = pb.InventoryRequest(rows_counted=rows_counted)
        return self._stub.Inventory(request, self._deadline_s, self._metadata).inventory

    def refill(self, request: pb.RefillRequest) -> None:
        self._stub.Refill(request, self._deadline_s, self._metadata)

    def begin_drain(self) -> "grpc.Future[pb.DrainResponse]":
        return self._stub.Drain.future(pb.DrainRequest(), self._deadline_s, self._metadata)

    def close(self) -> None:
        self._connection.close()
