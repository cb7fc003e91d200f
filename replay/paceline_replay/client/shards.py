"""Connections to all shards of a run."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from paceline_core.access import Access
from paceline_core.fragment import Fragment, Schema
from paceline_core.meters import Meter, Meters
from paceline_core.wire import decode_fragment
from paceline_protos.v1.replay_pb2 import RefillRequest, SampleRequest, SampleResponse
from paceline_replay.client.protocol import ShardClient

Request = TypeVar("Request")
Response = TypeVar("Response")


class Shards:
    """Calls several shards at once. Requests and responses are by the shard's index."""

    def __init__(
        self, addresses: Sequence[str], access: Access, meters: Meters | None = None
    ) -> None:
        self._meters = meters or Meters()
        self._clients = [ShardClient(address, access) for address in addresses]
        self._callers = ThreadPoolExecutor(min(len(addresses), 16), "replay-reader")

    def __len__(self) -> int:
        return len(self._clients)

    def sample(self, requests: Mapping[int, SampleRequest]) -> dict[int, SampleResponse]:
        return self._call(ShardClient.sample, requests)

    def take(self, serials: Mapping[int, Sequence[int]], schema: Schema) -> list[Fragment]:
        """Takes these fragments out of the shards' queues. They come in the order of serials."""
        taken = self._call(ShardClient.take, serials).values()
        fragments = [decode_fragment(message, schema) for own in taken for message in own]
        return sorted(fragments, key=lambda fragment: fragment.serial)

    def inventories(self, rows_counted: Sequence[int]) -> list[bytes]:
        return list(self._call(ShardClient.inventory, dict(enumerate(rows_counted))).values())

    def refill(self, requests: Mapping[int, RefillRequest]) -> None:
        self._call(ShardClient.refill, requests)

    def close(self) -> None:
        for client in self._clients:
            client.close()
        self._callers.shutdown(wait=False)

    def _call(
        self, method: Callable[[ShardClient, Request], Response], requests: Mapping[int, Request]
    ) -> dict[int, Response]:
        def call(shard: int) -> Response:
            with self._meters.timing(Meter.RPC_S, method.__name__.capitalize()):
                return method(self._clients[shard], requests[shard])

        responses = self._callers.map(call, requests) if len(requests) > 1 else map(call, requests)
        return dict(zip(requests, responses, strict=True))
