"""The shards of a run, used as one buffer."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from paceline_core.columns import Columns, allocate, put
from paceline_core.fragment import Fragment, Schema
from paceline_core.rpc import DEADLINE_S, Connection
from paceline_core.wire import decode_columns, encode_fragment
from paceline_protos.v1 import replay_pb2
from paceline_protos.v1.replay_pb2_grpc import ReplayServiceStub


class _ShardClient:
    def __init__(self, address: str, token: str) -> None:
        self.connection = Connection(address, token)
        self._stub = ReplayServiceStub(self.connection.channel)

    def insert(self, fragment: Fragment) -> None:
        request = replay_pb2.InsertRequest(fragment=encode_fragment(fragment))
        self._stub.Insert(request, DEADLINE_S, self.connection.metadata)

    def sample(self, request: replay_pb2.SampleRequest) -> replay_pb2.SampleResponse:
        return self._stub.Sample(request, DEADLINE_S, self.connection.metadata)


class ReplayWriter:
    """Sends one worker's fragments in the background: one at a time, so they stay in order."""

    def __init__(self, addresses: Sequence[str], token: str, on_error: Callable[[], None]) -> None:
        self._shards = [_ShardClient(address, token) for address in addresses]
        self._sender = ThreadPoolExecutor(1, "replay-writer")
        self._sending: Future[None] | None = None
        self._on_error = on_error

    def send(self, fragment: Fragment) -> None:
        """Waits for the fragment before to be acknowledged, then starts on this one."""
        self.flush()
        # Each worker visits the shards in turn, so they fill evenly whatever the workers' speeds.
        shard = self._shards[(fragment.worker + fragment.unroll_id) % len(self._shards)]
        self._sending = self._sender.submit(shard.insert, fragment)
        self._sending.add_done_callback(self._tell_if_failed)

    def flush(self) -> None:
        """Waits for the last acknowledgement. Raises if that fragment could not be delivered."""
        if self._sending is not None:
            self._sending.result()

    def close(self) -> None:
        for shard in self._shards:
            shard.connection.close()
        self._sender.shutdown(wait=False)

    def _tell_if_failed(self, sent: Future[None]) -> None:
        if sent.exception() is not None:
            self._on_error()


class ReplayReader:
    """Draws rows uniformly from all shards together."""

    def __init__(
        self,
        addresses: Sequence[str],
        token: str,
        schema: Schema,
        capacities: Sequence[int],
        seed: int,
    ) -> None:
        self._shards = [_ShardClient(address, token) for address in addresses]
        self._callers = ThreadPoolExecutor(min(len(addresses), 16), "replay-reader")
        self._layout = schema.transitions
        self._capacities = capacities
        self._rng = np.random.default_rng(seed)

    def draw(self, count: int, rows_counted: Sequence[int]) -> Columns:
        """`count` independent draws, so that any stretch of them is a fair batch.

        `rows_counted` is how many rows each shard has been given since the run began.
        """
        sizes = np.minimum(rows_counted, self._capacities)
        shares = self._rng.multinomial(count, sizes / sizes.sum()).tolist()

        def fetch(shard: int) -> Columns:
            request = replay_pb2.SampleRequest(rows=shares[shard], rows_counted=rows_counted[shard])
            response = self._shards[shard].sample(request)
            return decode_columns(response.columns, self._layout, shares[shard])

        asked = [shard for shard, share in enumerate(shares) if share]
        if len(asked) == 1:
            return {name: column.copy() for name, column in fetch(asked[0]).items()}
        drawn = allocate(self._layout, count)
        places = np.split(self._rng.permutation(count), np.cumsum(shares))
        for shard, part in zip(asked, self._callers.map(fetch, asked), strict=True):
            put(drawn, places[shard], part)
        return drawn

    def close(self) -> None:
        for shard in self._shards:
            shard.connection.close()
        self._callers.shutdown(wait=False)
