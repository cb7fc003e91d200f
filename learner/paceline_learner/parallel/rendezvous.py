"""Where learners find each other: a store that, unlike torch's own, needs the run's token."""

import threading
from collections.abc import Sequence
from typing import Any

import grpc
import torch.distributed as dist

from paceline_core.rpc.transport import Connection, Credentials
from paceline_protos.v1 import follower_pb2 as pb
from paceline_protos.v1.follower_pb2_grpc import FollowerServiceStub

_GIVE_UP_CHECK_S = 0.1
_TorchStore: Any = getattr(dist, "Store", object)  # a lone learner needs no torch.distributed


class StoreService:
    """The store's half of `FollowerService`."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._stored = threading.Condition()

    def Put(self, request: pb.PutRequest, context: grpc.ServicerContext) -> pb.PutResponse:
        with self._stored:
            self._values[request.key] = request.value
            self._stored.notify_all()
        return pb.PutResponse()

    def Get(self, request: pb.GetRequest, context: grpc.ServicerContext) -> pb.GetResponse:
        with self._stored:
            while request.wait and request.key not in self._values and context.is_active():
                self._stored.wait(_GIVE_UP_CHECK_S)
            return pb.GetResponse(value=self._values.get(request.key))


class Store(_TorchStore):  # type: ignore[misc]
    """A client of it, with as much of torch's interface as gloo and NCCL call."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        super().__init__()
        self._connection = connection = Connection(address, credentials)
        self._stub = FollowerServiceStub(connection.channel)
        self._options = connection.deadline_s, connection.metadata

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        self._stub.Put(pb.PutRequest(key=key, value=data), *self._options)

    def get(self, key: str) -> bytes:
        return self._stub.Get(pb.GetRequest(key=key, wait=True), *self._options).value

    def wait(self, keys: Sequence[str], _timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        answers = (self._stub.Get(pb.GetRequest(key=key), *self._options) for key in keys)
        return all(answer.HasField("value") for answer in answers)

    def close(self) -> None:
        self._connection.close()
