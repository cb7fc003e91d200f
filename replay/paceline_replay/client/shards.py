"""The clients that make a run's shards act as one buffer.

Workers insert fragments through a `ReplayWriter`. The learner draws rows through a `UniformReader`
or a `PrioritizedReader`. The driver follows the counted fragments with an `OutboxReader`.
"""

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import grpc
import numpy as np

from paceline_core.data.fragment import WEIGHT, Fragment, Schema
from paceline_core.data.wire import decode_columns, decode_fragment, encode_columns, parts_of
from paceline_core.roles.addresses import VACANT, ShardAddresses
from paceline_core.roles.heartbeat import Meters
from paceline_core.rpc.transport import Credentials
from paceline_core.spaces.columns import Array, Columns, ColumnType, Layout, concatenate, take
from paceline_protos.v1 import replay_pb2 as pb
from paceline_protos.v1.replay_pb2 import RefillRequest, SampleRequest, SampleResponse
from paceline_replay.client.connection import ShardClient, ShardLostError, shard_of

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
_LONGEST_GAP_S = 0.1  # between two looks at the outboxes; after more, the driver was standing still


class _Copies:
    """A worker's counted fragments that are otherwise only in a shard's memory. Thread-safe.

    The shards' outboxes bound those that are not logged, and the ledger those that are not taken.
    """

    def __init__(self) -> None:
        self._unlogged: deque[pb.InsertRequest] = deque()
        self._untaken = defaultdict[int, deque[tuple[int, pb.InsertRequest]]](deque)  # by policy
        self._lock = threading.Lock()

    def note(
        self, parts: Sequence[Fragment], request: pb.InsertRequest, answer: pb.InsertResponse
    ) -> None:
        """Keeps this fragment, and drops the earlier ones that the answer shows to be safe."""
        with self._lock:
            if answer.number:
                request.again, request.number, request.place = True, answer.number, answer.place
                self._unlogged.append(request)
                for part in parts if answer.taken else ():
                    self._untaken[part.policy].append((part.serial, request))
            while self._unlogged and self._unlogged[0].number <= answer.logged:
                self._unlogged.popleft()
            for policy, untaken in self._untaken.items():
                while untaken and untaken[0][0] <= answer.taken[policy]:
                    untaken.popleft()

    def in_order(self) -> list[pb.InsertRequest]:
        with self._lock:
            untaken = [request for own in self._untaken.values() for _, request in own]
            held = {request.number: request for request in (*self._unlogged, *untaken)}
        return [held[number] for number in sorted(held)]


class ReplayWriter:
    """Sends one worker's fragments in the background: one at a time, so they stay in order.

    It keeps each until it is safe, and gives a rebuilt shard those that the lost one held.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        credentials: Credentials,
        on_error: Callable[[], None],
        on_delivery: Callable[[], None] = lambda: None,
        meters: Meters | None = None,
    ) -> None:
        self._addresses = ShardAddresses.of(addresses)
        self._shards = [ShardClient(address, credentials, meters) for address in addresses]
        self._copies = _Copies()
        self._sender = ThreadPoolExecutor(1, "replay-writer")
        self._sending: Future[None] | None = None
        self._on_error = on_error
        self._on_delivery = on_delivery
        self._addresses.listen(self._follow)

    def send(self, *parts: Fragment) -> None:
        """Waits until the previous fragment is acknowledged, then starts to send this one.

        It has a part for each policy that has steps, in their order.
        """
        self.flush()
        shard = shard_of(parts[0], len(self._shards))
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

    def _deliver(self, shard: int, parts: Sequence[Fragment]) -> None:
        client = self._shards[shard]
        moves = client.moves
        request, answer = client.insert(*parts)
        if self._addresses.patience_s:
            self._copies.note(parts, request, answer)
            if client.moves != moves:  # the answer may have been the lost shard's last
                client.offer(request, request.ByteSize())
        self._on_delivery()

    def _follow(self, shard: int, address: str, patience_s: float) -> None:
        if self._shards[shard].move(address, patience_s) and address != VACANT:
            # Not on the sender, which may be waiting for something that needs these first.
            threading.Thread(target=self._offer_copies, args=[shard], daemon=True).start()

    def _offer_copies(self, shard: int) -> None:
        with contextlib.suppress(grpc.RpcError):  # whoever waits for them reports that
            for request in self._copies.in_order():
                if shard_of(parts_of(request.fragment)[0], len(self._shards)) == shard:
                    self._shards[shard].offer(request, request.ByteSize())

    def _report_failure(self, sent: Future[None]) -> None:
        if sent.exception() is not None:
            self._on_error()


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
        self._policy = policy
        self._taken: dict[int, int] = {}  # by worker, the last serial
        ShardAddresses.of(addresses).listen(self._follow)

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
        """Takes these fragments out of the shards' queues. They come in the order of serials.

        Each worker's must be taken in their order, and all through one `Shards`.
        """
        requests = {
            shard: pb.TakeRequest(serials=own, taken=self._taken) for shard, own in serials.items()
        }
        taken = self._call(ShardClient.take, requests).values()
        fragments = [decode_fragment(message, schema) for own in taken for message in own]
        fragments.sort(key=lambda fragment: fragment.serial)
        self._taken |= {fragment.worker: fragment.serial for fragment in fragments}
        return fragments

    def inventories(self, rows_counted: Sequence[int]) -> list[bytes]:
        return list(self._call(ShardClient.inventory, dict(enumerate(rows_counted))).values())

    def refill(self, requests: Mapping[int, RefillRequest]) -> None:
        for request in requests.values():
            request.policy = self._policy
        self._call(ShardClient.refill, requests)

    def close(self) -> None:
        for client in self._clients:
            client.close()
        self._callers.shutdown(wait=False)

    def _follow(self, shard: int, address: str, patience_s: float) -> None:
        self._clients[shard].move(address, patience_s)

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
        self._refused_by = [0] * len(shards)  # as each last said; a rebuilt one has forgotten some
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
        for shard, summary in zip(responses, summaries, strict=True):
            self.refused += max(0, summary.refused - self._refused_by[shard])
            self._refused_by[shard] = summary.refused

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
        self._addresses = ShardAddresses.of(addresses)
        self._shards = [ShardClient(address, credentials) for address in addresses]
        self._calls = [shard.begin_drain(delivered) for shard in self._shards]
        self._early: dict[int, tuple[int, bytes]] = {}  # by number, each with its shard
        self._delivered = delivered
        self._places = [0] * len(addresses)  # how many each shard has delivered
        self._lock = threading.Lock()
        self._has_lost_one = False
        self._stalled_s, self._looked_at = 0.0, time.monotonic()
        self._addresses.listen(self._follow)

    def arrivals(self, counted: int = 0) -> Iterator[bytes]:
        """The serialised fragments that are next in order and have arrived. Never waits.

        Workers drop their copies of those that earlier calls gave. It raises if the ledger has
        `counted` fragments that will never come.
        """
        with self._lock:
            failure = self._drain()
        now = time.monotonic()
        self._stalled_s += min(now - self._looked_at, _LONGEST_GAP_S)
        self._looked_at = now
        while (fragment := self._next()) is not None:
            self._stalled_s = 0.0
            yield fragment
        patience_s, is_vacant = self._addresses.patience_s, VACANT in self._addresses
        if self._delivered >= counted or (is_vacant and patience_s):
            self._stalled_s = 0.0
        elif failure and self._stalled_s > patience_s:
            raise failure
        elif is_vacant or (self._has_lost_one and self._stalled_s > patience_s > 0):
            raise ShardLostError("a counted fragment was lost with both its shard and its worker")

    def delivered_by(self, shard: int) -> tuple[int, int]:
        """How many fragments have been given in all, and how many of those were that shard's."""
        with self._lock:
            return self._delivered, self._places[shard]

    def close(self) -> None:
        for shard in self._shards:
            shard.close()

    def _drain(self) -> grpc.RpcError | None:
        """Gives the error of any shard that has failed, and may yet be replaced."""
        failure = None
        for shard, call in enumerate(self._calls):
            if call is None or not call.done():
                continue
            try:
                fragments = call.result().fragments
            except grpc.RpcError as error:
                failure = error
                continue
            new = (each for each in fragments if each.number > self._delivered)
            self._early |= {each.number: (shard, each.fragment) for each in new}
            self._calls[shard] = self._shards[shard].begin_drain(self._delivered)
        return failure

    def _next(self) -> bytes | None:
        with self._lock:
            if (early := self._early.pop(self._delivered + 1, None)) is None:
                return None
            shard, fragment = early
            self._delivered += 1
            self._places[shard] += 1
            return fragment

    def _follow(self, shard: int, address: str, _patience_s: float) -> None:
        with self._lock:
            if self._shards[shard].move(address, 0.0):
                # Logged now, they would be too late for the rebuild, and workers would drop them.
                self._early = {n: each for n, each in self._early.items() if each[0] != shard}
                self._calls[shard] = self._shards[shard].begin_drain(0)
                self._has_lost_one = True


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
