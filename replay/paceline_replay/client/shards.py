"""The shards of a run as one buffer: workers write, the learner draws, the driver drains."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import grpc
import numpy as np

from paceline_core.data.fragment import WEIGHT, Fragment, Schema
from paceline_core.data.wire import decode_columns, decode_fragment, encode_columns, encode_fragment
from paceline_core.roles.heartbeat import Meter, Meters
from paceline_core.rpc.transport import Connection, Credentials, StreamedCall
from paceline_core.spaces.columns import Array, Columns, ColumnType, Layout, concatenate, take
from paceline_protos.v1 import fragment_pb2
from paceline_protos.v1 import replay_pb2 as pb
from paceline_protos.v1.replay_pb2 import RefillRequest, SampleRequest, SampleResponse
from paceline_protos.v1.replay_pb2_grpc import ReplayServiceStub

ROW_ID = "row_id"
PRIORITY = "priority"
ERROR = "error"
# What comes with rows that are drawn by priority, and what goes back for them.
PRIORITY_LAYOUT: Layout = {ROW_ID: ColumnType("int64"), PRIORITY: ColumnType("float64")}
ERROR_LAYOUT: Layout = {ROW_ID: ColumnType("int64"), ERROR: ColumnType("float32")}

Request = TypeVar("Request")
Response = TypeVar("Response")

# How many standard deviations more than its likely share a shard is asked for.
_MARGIN = 3.0


# One shard, as the other roles call it.


class ShardClient:
    def __init__(self, address: str, credentials: Credentials) -> None:
        self._connection = Connection(address, credentials)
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


# Connections to all shards of a run.


class Shards:
    """Calls several shards at once. Requests and responses are by the shard's index."""

    def __init__(
        self, addresses: Sequence[str], credentials: Credentials, meters: Meters | None = None
    ) -> None:
        self._meters = meters or Meters()
        self._clients = [ShardClient(address, credentials) for address in addresses]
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


# A worker's way into replay.


class ReplayWriter:
    """Sends one worker's fragments in the background: one at a time, so they stay in order."""

    def __init__(
        self,
        addresses: Sequence[str],
        credentials: Credentials,
        on_error: Callable[[], None],
        on_delivery: Callable[[], None] = lambda: None,
        meters: Meters | None = None,
    ) -> None:
        self._meters = meters or Meters()
        self._shards = [ShardClient(address, credentials) for address in addresses]
        self._sender = ThreadPoolExecutor(1, "replay-writer")
        self._sending: Future[None] | None = None
        self._on_error = on_error
        self._on_delivery = on_delivery

    def send(self, fragment: Fragment) -> None:
        """Waits for the fragment before to be acknowledged, then starts on this one."""
        self.flush()
        # Each worker visits the shards in turn, so they fill evenly whatever the workers' speeds.
        shard = self._shards[(fragment.worker + fragment.unroll_id) % len(self._shards)]
        self._sending = self._sender.submit(self._deliver, shard, fragment)
        self._sending.add_done_callback(self._tell_if_failed)

    def flush(self) -> None:
        """Waits for the last acknowledgement. Raises if that fragment could not be delivered."""
        if self._sending is not None:
            self._sending.result()

    def close(self) -> None:
        for shard in self._shards:
            shard.close()
        self._sender.shutdown(wait=False)

    def _deliver(self, shard: ShardClient, fragment: Fragment) -> None:
        with self._meters.timing(Meter.RPC_S, "Insert"):
            shard.insert(fragment)
        self._on_delivery()

    def _tell_if_failed(self, sent: Future[None]) -> None:
        if sent.exception() is not None:
            self._on_error()


# The learner's way out of replay: draws from all shards as from one buffer.


class UniformReader:
    def __init__(
        self, shards: Shards, layout: Layout, capacities: Sequence[int], rng: np.random.Generator
    ) -> None:
        self._shards = shards
        self._layout = layout
        self._capacities = capacities
        self._rng = rng

    def draw(self, count: int, rows_counted: Sequence[int]) -> Columns:
        """`count` independent draws, so that any stretch of them is a fair batch.

        `rows_counted` is how many rows each shard has been given since it started.
        """
        sizes = np.minimum(rows_counted, self._capacities)
        shares = self._rng.multinomial(count, sizes / sizes.sum()).tolist()
        responses = self._shards.sample(_requests(shares, rows_counted))
        parts = [decode_columns(r.columns, self._layout, shares[s]) for s, r in responses.items()]
        return _shuffled(parts, self._rng)


class PrioritizedReader:
    """Draws each row of any shard in proportion to its priority.

    A shard's mass is known only from its answer. So each is asked for a little more than its last
    mass suggests, and the draws are then split by the masses that came back. One that turns out to
    owe more is asked again.
    """

    def __init__(self, shards: Shards, layout: Layout, rng: np.random.Generator) -> None:
        self._shards = shards
        self._layout = {**layout, **PRIORITY_LAYOUT}
        self._rng = rng
        self._masses = np.zeros(len(shards))
        self._highest = 0.0
        self._errors: list[tuple[Array, Array]] = []
        self.refused = 0

    def update(self, ids: Array, errors: Array) -> None:
        """Notes the absolute errors of rows that `draw` gave. They ride on its next calls."""
        self._errors.append((ids, errors))

    def draw(self, count: int, rows_counted: Sequence[int], beta: float) -> Columns:
        """As `UniformReader.draw`, with a `row_id` and an importance `weight` for each row."""
        quotas = self._quotas(count, np.array(rows_counted) > 0)
        requests = _requests(quotas, rows_counted)
        self._attach_priorities(requests)
        responses = self._shards.sample(requests)
        summaries = [response.priorities for response in responses.values()]
        self._masses[list(responses)] = [summary.mass for summary in summaries]
        self._highest = max(summary.highest for summary in summaries)
        self.refused = sum(summary.refused for summary in summaries)

        shares = self._rng.multinomial(count, self._masses / self._masses.sum()).tolist()
        owed = np.maximum(0, np.subtract(shares, quotas)).tolist()
        more = self._shards.sample(_requests(owed, rows_counted))
        parts = [take(self._rows(s, r, quotas[s]), slice(shares[s])) for s, r in responses.items()]
        parts += [self._rows(shard, response, owed[shard]) for shard, response in more.items()]
        drawn = _shuffled(parts, self._rng)

        # (N x P)^-beta over its largest value in any shard, in which N and the total mass cancel.
        lowest = min(each.priorities.lowest for each in (*responses.values(), *more.values()))
        drawn[WEIGHT] = (lowest / drawn.pop(PRIORITY)) ** beta
        return drawn

    def _quotas(self, count: int, has_rows: Array) -> list[int]:
        guess = self._masses if self._masses[has_rows].all() else has_rows
        expected = count * (guess / guess.sum())
        quotas = np.minimum(count, expected + _MARGIN * np.sqrt(expected) + 1) * has_rows
        return [int(quota) for quota in quotas]

    def _attach_priorities(self, requests: Mapping[int, SampleRequest]) -> None:
        for request in requests.values():
            request.highest_priority = self._highest
        if not self._errors:
            return
        ids, errors = map(np.concatenate, zip(*self._errors, strict=True))
        self._errors.clear()
        own_ids, owner = np.divmod(ids, len(self._shards))
        table = {ROW_ID: own_ids, ERROR: errors.astype(np.float32)}
        for shard, request in requests.items():
            request.errors.extend(encode_columns(take(table, owner == shard)))

    def _rows(self, shard: int, response: SampleResponse, count: int) -> Columns:
        """With ids that also say which shard each row is from."""
        rows = decode_columns(response.columns, self._layout, count)
        return rows | {ROW_ID: rows[ROW_ID] * len(self._shards) + shard}


def _requests(rows: Sequence[int], rows_counted: Sequence[int]) -> dict[int, SampleRequest]:
    return {
        shard: SampleRequest(rows=count, rows_counted=rows_counted[shard])
        for shard, count in enumerate(rows)
        if count
    }


def _shuffled(parts: Sequence[Columns], rng: np.random.Generator) -> Columns:
    """The rows of all parts in writable arrays, in an order that favours no part."""
    joined = concatenate(parts)
    if len(parts) == 1:
        return joined
    order = rng.permutation(len(next(iter(joined.values()))))
    return {name: column.take(order, axis=0) for name, column in joined.items()}


# The driver's view of replay: every counted fragment, once, in the order of the ledger.


class Feed:
    def __init__(
        self, addresses: Sequence[str], credentials: Credentials, delivered: int = 0
    ) -> None:
        """`delivered` is how many had been counted before the shards started."""
        self._shards = [ShardClient(address, credentials) for address in addresses]
        self._calls = [shard.begin_drain() for shard in self._shards]
        self._early: dict[int, bytes] = {}  # by number
        self._delivered = delivered

    def arrivals(self) -> Iterator[bytes]:
        """The serialised fragments that are next in order and have arrived. Never waits."""
        for index, call in enumerate(self._calls):
            if call.done():
                self._early |= {each.number: each.fragment for each in call.result().fragments}
                self._calls[index] = self._shards[index].begin_drain()
        while self._delivered + 1 in self._early:
            self._delivered += 1
            yield self._early.pop(self._delivered)

    def close(self) -> None:
        for shard in self._shards:
            shard.close()
