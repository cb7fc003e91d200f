"""The shard role: a replay buffer, or on-policy a queue of fragments, behind gRPC.

A shard checks each fragment, presents its receipt to the learner, and stores it only if the ledger
counts it. One that replaces a lost shard gets what the log has from the driver, and the rest from
the workers.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar, cast

import grpc
import numpy as np
from grpc import ServicerContext as Context

from paceline_core.data.fragment import REWARD, Experience, Fragment, Schema, find_not_finite
from paceline_core.data.moments import Moments
from paceline_core.data.returns import by_slice
from paceline_core.data.wire import MalformedError, decode_parts, encode_info, parts_of
from paceline_core.roles.heartbeat import Meter, Meters
from paceline_core.roles.role import Peers
from paceline_core.rpc import transport as rpc
from paceline_core.rpc.relay import Relay
from paceline_core.rpc.transport import Credentials
from paceline_protos.v1 import replay_pb2 as pb
from paceline_protos.v1 import replay_pb2_grpc
from paceline_protos.v1.fragment_pb2 import Fragment as FragmentMessage
from paceline_protos.v1.learner_pb2 import SettleRequest, SettleResponse, SliceRewards
from paceline_replay.server.buffer import Buffer
from paceline_replay.server.queues import FragmentQueue, Outbox

# Calls wait on the outbox only briefly, or inserts could hold every thread and keep `Drain` out.
_WAIT_S = 0.2
# An open stream holds a thread. Further workers and learners open one for every call, which costs
# more.
_MOST_OPEN_INSERT_STREAMS = 256
_MOST_OPEN_READS_PER_POLICY = 16
_ALL = (1 << 64) - 1

Request = TypeVar("Request")
Response = TypeVar("Response")


@dataclass(frozen=True)
class Holding:
    """What a shard holds of one policy: the columns that it expects, and what receipts carry."""

    storage: Buffer | FragmentQueue
    schema: Schema
    filtered: tuple[str, ...] = ()  # the leaves whose statistics receipts carry
    reports_rewards: bool = False  # whether receipts carry every reward
    stand_ins: Mapping[str, str] = field(default_factory=dict)  # under hindsight, as in `Goals`


class Shard(replay_pb2_grpc.ReplayServiceServicer):
    """Serves one shard. gRPC calls it on many threads, so one lock guards the storage."""

    def __init__(
        self,
        index: int,
        holdings: Sequence[Holding],
        host: str,
        credentials: Credentials,
        outbox: Outbox | None = None,
        meters: Meters | None = None,
    ) -> None:
        """`holdings` has one for each policy."""
        self._index = index
        self._host = host
        self._holdings = holdings
        self._schemas = [holding.schema for holding in holdings]
        self._outbox = outbox
        self._meters = meters or Meters()
        self._credentials = credentials
        self._queues = [h.storage for h in holdings if isinstance(h.storage, FragmentQueue)]
        self._fragments_stored = 0
        self._ahead: dict[int, tuple[Sequence[Fragment], int]] = {}  # by place; with their numbers
        self._patience_s: float | None = None  # once it stands in for a lost shard
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self._failure: Exception | None = None
        self._finished = threading.Event()  # stopped, or failed
        self._learner: Future[Relay] = Future()  # a fragment may arrive before `run`
        inserts, reads = _MOST_OPEN_INSERT_STREAMS, _MOST_OPEN_READS_PER_POLICY * len(holdings)
        self._insert_slots = threading.Semaphore(inserts)
        self._read_slots = threading.Semaphore(reads)
        self._server = rpc.Server(host, credentials, self._register, inserts + reads)
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        self._learner.set_result(Relay(peers.learner, self._credentials, self._host))
        self._finished.wait()
        if self._failure and not self._stopped.is_set():
            raise self._failure

    def stop(self) -> None:
        self._stopped.set()
        self._finished.set()
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        if not self._learner.cancel():
            self._learner.result().close()
        self._server.close()

    def Insert(
        self, requests: Iterator[pb.InsertRequest], context: Context
    ) -> Iterator[pb.InsertResponse]:
        return _answers(self._insert, requests, context, self._insert_slots)

    def _insert(self, request: pb.InsertRequest, context: Context) -> pb.InsertResponse:
        if self._outbox and not (request.again or self._outbox.wait_for_room(_WAIT_S)):
            return pb.InsertResponse(busy=True)
        try:
            parts = decode_parts(request.fragment, self._schemas)
            for part in parts:
                if not_finite := find_not_finite(part.experience):
                    raise MalformedError(not_finite[0])
        except MalformedError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"malformed fragment: {error}")
        receipt, *more = receipts = list(map(self._receipt, parts))
        if more:
            receipt = SettleRequest(serial=receipt.serial, shard=self._index, parts=receipts)
        learner = self._learner.result(rpc.DEADLINE_S)
        try:
            if request.number:
                verdict = SettleResponse(number=request.number, place=request.place)
            else:
                with self._meters.timing(Meter.RPC_S, "Settle"):
                    verdict = learner.settle(receipt)
            if verdict.number:  # the ledger has counted it
                self._store(parts, request.fragment, verdict)
                if not request.number:
                    steps = sum(each.steps for each in receipts)
                    self._meters.observe(Meter.STORED_STEPS, str(self._index), steps)
                if self._outbox:
                    self._outbox.put(verdict.number, request.fragment)
        except Exception as error:
            # The ledger may have counted what is not stored, and only a fresh shard mends that.
            self._failure = self._failure or error
            self._finished.set()
            why = "cannot reach the learner" if isinstance(error, grpc.RpcError) else "has failed"
            context.abort(grpc.StatusCode.UNAVAILABLE, f"the shard {why}")
        return pb.InsertResponse(
            busy=verdict.early,
            number=verdict.number,
            place=verdict.place,
            logged=self._outbox.logged if self._outbox else _ALL,
            taken=[queue.taken.get(parts[0].worker, 0) for queue in self._queues],
        )

    def _receipt(self, fragment: Fragment) -> SettleRequest:
        """What the learner needs to know of a fragment, for its ledger, reports and filter."""
        experience, holding = fragment.experience, self._holdings[fragment.policy]
        slices = experience.slices
        ended = np.flatnonzero(slices.ending)
        reward = experience.steps[REWARD][slices.own_steps()]
        rewards = by_slice(reward, slices) if holding.reports_rewards else ()
        return SettleRequest(
            serial=fragment.serial,
            shard=self._index,
            steps=experience.num_steps,
            rows=holding.storage.rows_in(fragment),
            reward_sum=reward.sum(),
            episode_returns=slices.episode_return[ended].tolist(),
            episode_lengths=(slices.first_step + slices.length)[ended].tolist(),
            observation_moments=_moments(experience, holding) if holding.filtered else b"",
            episode_info=encode_info(fragment.episode_info),
            custom=fragment.custom,
            rewards=[SliceRewards(**each._asdict()) for each in rewards],
            policy=fragment.policy,
            outcomes=fragment.outcomes,
        )

    def _store(
        self, parts: Sequence[Fragment], message: FragmentMessage, verdict: SettleResponse
    ) -> None:
        """A buffer stores fragments in the order in which the ledger counted them, each once."""
        with self._changed:
            if self._queues:
                for part, own_message in zip(parts, parts_of(message), strict=True):
                    self._queues[part.policy].add(part, own_message)
                self._changed.notify_all()
                return
            if verdict.place >= self._fragments_stored:
                self._ahead[verdict.place] = parts, verdict.number
            while self._fragments_stored in self._ahead:
                in_turn, number = self._ahead.pop(self._fragments_stored)
                for part in in_turn:
                    cast(Buffer, self._holdings[part.policy].storage).add(part, number)
                self._fragments_stored += 1
                self._changed.notify_all()
            # Briefly, or those that wait could keep the one before them from getting a thread.
            self._changed.wait_for(lambda: verdict.place not in self._ahead, _WAIT_S)

    def Sample(
        self, requests: Iterator[pb.SampleRequest], context: Context
    ) -> Iterator[pb.SampleResponse]:
        return _answers(self._sample, requests, context, self._read_slots)

    def _sample(self, request: pb.SampleRequest, context: Context) -> pb.SampleResponse:
        with self._changed:
            rows = max(1, request.rows_counted)
            return self._buffer(request.policy, rows, context).sample(request)

    def LookUp(
        self, requests: Iterator[pb.LookUpRequest], context: Context
    ) -> Iterator[pb.LookUpResponse]:
        return _answers(self._look_up, requests, context, self._read_slots)

    def _look_up(self, request: pb.LookUpRequest, context: Context) -> pb.LookUpResponse:
        with self._changed:
            return self._buffer(request.policy, request.rows_counted, context).look_up(request)

    def Take(
        self, requests: Iterator[pb.TakeRequest], context: Context
    ) -> Iterator[pb.TakeResponse]:
        return _answers(self._take, requests, context, self._read_slots)

    def _take(self, request: pb.TakeRequest, context: Context) -> pb.TakeResponse:
        if not isinstance(queue := self._holdings[request.policy].storage, FragmentQueue):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard is a replay buffer")
        with self._changed:
            queue.note_taken(dict(request.taken))
            self._wait_until(lambda: queue.holds(request.serials), context)
            return queue.take(request.serials)

    def Inventory(self, request: pb.InventoryRequest, context: Context) -> pb.InventoryResponse:
        with self._changed:
            inventory = self._buffer(request.policy, request.rows_counted, context).inventory()
        return pb.InventoryResponse(inventory=inventory.to_bytes())

    def Refill(self, request: pb.RefillRequest, context: Context) -> pb.RefillResponse:
        with self._changed:
            self._buffer(request.policy, 0, context).refill(request, self._schemas[request.policy])
        return pb.RefillResponse()

    def Rebuild(self, request: pb.RebuildRequest, context: Context) -> pb.RebuildResponse:
        with self._changed:
            self._fragments_stored, self._patience_s = request.place, request.patience_s
            for policy, rows in enumerate(request.rows_overwritten):
                self._buffer(policy, 0, context).take_over(rows)
            for each in request.fragments:
                for part in decode_parts(FragmentMessage.FromString(each.fragment), self._schemas):
                    self._buffer(part.policy, 0, context).add(part, each.number)
        return pb.RebuildResponse()

    def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainResponse:
        if self._outbox is None:
            return pb.DrainResponse()
        self._outbox.logged = request.logged
        return pb.DrainResponse(fragments=self._outbox.take(_WAIT_S))

    def _buffer(self, policy: int, rows_counted: int, context: Context) -> Buffer:
        """The policy's replay buffer, once it has been given that many rows."""
        if not isinstance(buffer := self._holdings[policy].storage, Buffer):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard is a queue")
        self._wait_until(lambda: buffer.rows_added >= rows_counted, context)
        return buffer

    def _wait_until(self, condition: Callable[[], bool], context: Context) -> None:
        """Waits for counted fragments to be stored, since another call can overtake a verdict."""
        most_s = self._patience_s or rpc.DEADLINE_S
        for _ in range(2):  # a suspension may use up the first wait
            self._changed.wait_for(lambda: condition() or self._stopped.is_set(), most_s / 2)
        if condition():
            return
        if self._stopped.is_set():
            context.abort(grpc.StatusCode.UNAVAILABLE, "the shard has stopped")
        why = ", and their worker is gone too" if self._patience_s else ""
        context.abort(grpc.StatusCode.DATA_LOSS, f"the shard lacks rows that were counted{why}")

    def _register(self, server: grpc.Server) -> str:
        replay_pb2_grpc.add_ReplayServiceServicer_to_server(self, server)
        return str(pb.DESCRIPTOR.services_by_name["ReplayService"].full_name)


def _answers(
    answer: Callable[[Request, Context], Response],
    requests: Iterator[Request],
    context: Context,
    slots: threading.Semaphore,
) -> Iterator[Response]:
    """A stream stays open if it gets a slot, and otherwise ends with its first answer."""
    responses = map(answer, requests, itertools.repeat(context))
    if not slots.acquire(blocking=False):
        yield from itertools.islice(responses, 1)
        return
    try:
        yield from responses
    finally:
        slots.release()


def _moments(experience: Experience, holding: Holding) -> bytes:
    """The moments of the observations that counted steps were taken from, each once."""
    slices = experience.slices
    rows = slices.observation_rows()[slices.own_steps()]
    moments = Moments.of_leaves(experience.observations[name][rows] for name in holding.filtered)
    if holding.stand_ins:  # an env may always desire one goal, while hindsight shows many
        shown = (experience.observations[holding.stand_ins.get(n, n)] for n in holding.filtered)
        moments = moments.merged(Moments.of_leaves(leaf[rows] for leaf in shown))
    return moments.to_bytes()
