"""The clients that make a run's shards act as one buffer.

Workers insert fragments through a `ReplayWriter`. The learner draws rows through a `UniformReader`
or a `PrioritizedReader`. The driver follows the counted fragments with a `OutboxReader`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import grpc
import numpy as np

from paceline_core.data.fragment import WEIGHT, Fragment, Schema
from paceline_core.data.wire import decode_columns, decode_fragment, encode_columns, encode_parts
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
# The extra columns of rows that are drawn by priority, and the errors that are sent back for them.
PRIORITY_LAYOUT: Layout = {ROW_ID: ColumnType("int64"), PRIORITY: ColumnType("float64")}
ERROR_LAYOUT: Layout = {ROW_ID: ColumnType("int64"), ERROR: ColumnType("float32")}

Request = TypeVar("Request")
Response = TypeVar("Response")

# How many standard deviations more than its likely share a shard is asked for.
_MARGIN_STDS = 3.0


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
        self._shards = [ShardClient(address, credentials, meters) for address in addresses]
        self._sender = ThreadPoolExecutor(1, "replay-writer")
        self._sending: Future[None] | None = None
        self._on_error = on_error
        self._on_delivery = on_delivery

    def send(self, *parts: Fragment) -> None:
        """Waits until the previous fragment is acknowledged, then starts to send this one.

        It has a part for each policy that has steps, in their order.
        """
        self.flush()
        # Each worker visits the shards in turn, so they fill evenly whatever the workers' speeds.
        shard = self._shards[(parts[0].worker + parts[0].unroll_id) % len(self._shards)]
        self._sending = self._sender.submit(self._deliver, shard, parts)
        self._sending.add_done_callback(self._report_failure)

    def flush(self) -> None:
        """Waits for the last acknowledgement. Raises if that fragment could not be delivered."""
        if self._sending is not None:
            self._sending.result()

    def close(self) -> None:
        for shard in self._shards:
            shard.close()
        self._sender.shutdown(wait=False)

    def _deliver(self, shard: ShardClient, parts: Sequence[Fragment]) -> None:
        shard.insert(*parts)
        self._on_delivery()

    def _report_failure(self, sent: Future[None]) -> None:
        if sent.exception() is not None:
            self._on_error()


class ShardClient:
    """A connection to one shard, which reads one policy's steps. It times calls for `/metrics`."""

    def __init__(
        self, address: str, credentials: Credentials, meters: Meters | None = None, policy: int = 0
    ) -> None:
        self._policy = policy
        self._connection = connection = Connection(address, credentials)
        self._stub = ReplayServiceStub(connection.channel)
        self._options = connection.deadline_s, connection.metadata
        self._timing = partial((meters or Meters()).timing, Meter.RPC_S)
        self._insert = StreamedCall(self._stub.Insert, connection, connection.deadline_s)
        self._sample = StreamedCall(self._stub.Sample, connection, connection.deadline_s)
        self._look_up = StreamedCall(self._stub.LookUp, connection, connection.deadline_s)
        self._take = StreamedCall(self._stub.Take, connection, connection.deadline_s)

    def insert(self, *parts: Fragment) -> None:
        with self._timing("Insert"):
            request = pb.InsertRequest(fragment=encode_parts(parts))
            while self._insert(request, sum(part.experience.nbytes for part in parts)).busy:
                pass  # no need to sleep, since a busy shard has waited before it answers

    def sample(self, request: SampleRequest) -> SampleResponse:
        request.policy = self._policy
        with self._timing("Sample"):
            return self._sample(request)

    def look_up(self, request: pb.LookUpRequest) -> pb.LookUpResponse:
        request.policy = self._policy
        with self._timing("LookUp"):
            return self._look_up(request)

    def take(self, serials: Sequence[int]) -> list[fragment_pb2.Fragment]:
        taken: list[fragment_pb2.Fragment] = []
        with self._timing("Take"):
            while missing := serials[len(taken) :]:
                taken += self._take(pb.TakeRequest(serials=missing, policy=self._policy)).fragments
        return taken

    def inventory(self, rows_counted: int) -> bytes:
        request = pb.InventoryRequest(rows_counted=rows_counted, policy=self._policy)
        with self._timing("Inventory"):
            return self._stub.Inventory(request, *self._options).inventory

    def refill(self, request: RefillRequest) -> None:
        request.policy = self._policy
        self._stub.Refill(request, *self._options)

    def begin_drain(self) -> grpc.Future[pb.DrainResponse]:
        return self._stub.Drain.future(pb.DrainRequest(), *self._options)

    def close(self) -> None:
        self._connection.close()


class Shards:
    """Calls several shards in parallel, for one policy. Requests and responses are by shard."""

    def __init__(
        self,
        addresses: Sequence[str],
        credentials: Credentials,
        meters: Meters | None = None,
        policy: int = 0,
    ) -> None:
        self._clients = [ShardClient(address, credentials, meters, policy) for address in addresses]
        self._callers = ThreadPoolExecutor(min(len(addresses), 16), "replay-reader")

    def __len__(self) -> int:
        return len(self._clients)

    def sample(self, requests: Mapping[int, SampleRequest]) -> dict[int, SampleResponse]:
        return self._call(ShardClient.sample, requests)

    def look_up(self, questions: Columns, rows_counted: Sequence[int]) -> list[pb.LookUpResponse]:
        """Puts the same questions to every shard that has rows."""
        columns = encode_columns(questions)
        requests = {
            shard: pb.LookUpRequest(questions=columns, rows_counted=rows)
            for shard, rows in enumerate(rows_counted)
            if rows
        }
        return list(self._call(ShardClient.look_up, requests).values())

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
        each = self._callers.map if len(requests) > 1 else map  # one call needs no other thread
        responses = each(method, [self._clients[shard] for shard in requests], requests.values())
        return dict(zip(requests, responses, strict=True))


class UniformReader:
    """Draws each row of any shard with the same probability."""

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

    A shard's mass, the sum of its priorities, is known only from its answer. So each shard is asked
    for a few more rows than its last mass suggests, and the draws are then split by the masses that
    came back. A shard that turns out to owe more rows is asked again.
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
        """Notes the absolute errors of rows that `draw` gave. The next `draw` sends them."""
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
        quotas = np.minimum(count, expected + _MARGIN_STDS * np.sqrt(expected) + 1) * has_rows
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
        """Decodes a shard's rows, and makes their ids unique across shards."""
        rows = decode_columns(response.columns, self._layout, count)
        return rows | {ROW_ID: rows[ROW_ID] * len(self._shards) + shard}


class OutboxReader:
    """Drains the shards' outboxes, and gives each fragment once, in the ledger's order."""

    def __init__(
        self, addresses: Sequence[str], credentials: Credentials, delivered: int = 0
    ) -> None:
        """`delivered` is how many fragments had been counted before the shards started."""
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
