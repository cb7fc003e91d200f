"""The shard role: a buffer or a queue behind gRPC. It holds only what the learner has counted."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

import grpc
import numpy as np

from paceline_core.data.fragment import REWARD, Experience, Fragment, Schema, find_not_finite
from paceline_core.data.moments import Moments
from paceline_core.data.wire import MalformedError, decode_fragment, encode_info
from paceline_core.roles.heartbeat import Meter, Meters
from paceline_core.roles.role import Peers
from paceline_core.rpc import transport as rpc
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Credentials
from paceline_protos.v1 import replay_pb2, replay_pb2_grpc
from paceline_protos.v1.learner_pb2 import SettleRequest
from paceline_replay.server.buffer import Buffer
from paceline_replay.server.queues import FragmentQueue, Outbox

# Calls wait on the outbox only briefly: inserts on every thread would keep out the drain.
_WAIT_S = 0.2
# Each holds a thread. Further workers open a stream for every fragment, which costs more.
_MOST_OPEN_INSERT_STREAMS = 256


@dataclass(frozen=True)
class Intake:
    """What arrives at a shard, and what is done with it besides storing it."""

    schema: Schema
    filtered: tuple[str, ...] = ()  # the leaves whose statistics receipts carry
    outbox: Outbox | None = None
    meters: Meters = field(default_factory=Meters)


class Shard(replay_pb2_grpc.ReplayServiceServicer):
    def __init__(
        self,
        index: int,
        intake: Intake,
        holder: Buffer | FragmentQueue,
        host: str,
        credentials: Credentials,
    ) -> None:
        self._index = index
        self._intake = intake
        self._holder = holder
        self._credentials = credentials
        self._stored = 0  # fragments
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self._failure: Exception | None = None
        self._over = threading.Event()  # stopped, or failed
        self._learner: Future[LearnerClient] = Future()  # a fragment may arrive before `run`
        self._spare_streams = threading.Semaphore(_MOST_OPEN_INSERT_STREAMS)
        self._server = rpc.Server(host, credentials, self._register, _MOST_OPEN_INSERT_STREAMS)
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        self._learner.set_result(LearnerClient(peers.learner, self._credentials))
        self._over.wait()
        if self._failure and not self._stopped.is_set():
            raise self._failure

    def stop(self) -> None:
        self._stopped.set()
        self._over.set()
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        if not self._learner.cancel():
            self._learner.result().close()
        self._server.close()

    def Insert(
        self, requests: Iterator[replay_pb2.InsertRequest], context: grpc.ServicerContext
    ) -> Iterator[replay_pb2.InsertResponse]:
        responses = map(self._insert, requests, itertools.repeat(context))
        if not self._spare_streams.acquire(blocking=False):
            yield from itertools.islice(responses, 1)
            return
        try:
            yield from responses
        finally:
            self._spare_streams.release()

    def Sample(
        self, requests: Iterator[replay_pb2.SampleRequest], context: grpc.ServicerContext
    ) -> Iterator[replay_pb2.SampleResponse]:
        return map(self._sample, requests, itertools.repeat(context))

    def Inventory(
        self, request: replay_pb2.InventoryRequest, context: grpc.ServicerContext
    ) -> replay_pb2.InventoryResponse:
        with self._changed:
            inventory = self._buffer(request.rows_counted, context).inventory()
        return replay_pb2.InventoryResponse(inventory=inventory.to_bytes())

    def Refill(
        self, request: replay_pb2.RefillRequest, context: grpc.ServicerContext
    ) -> replay_pb2.RefillResponse:
        with self._changed:
            self._buffer(0, context).refill(request, self._intake.schema)
        return replay_pb2.RefillResponse()

    def Take(
        self, requests: Iterator[replay_pb2.TakeRequest], context: grpc.ServicerContext
    ) -> Iterator[replay_pb2.TakeResponse]:
        return map(self._take, requests, itertools.repeat(context))

    def Drain(
        self, request: replay_pb2.DrainRequest, context: grpc.ServicerContext
    ) -> replay_pb2.DrainResponse:
        outbox = self._intake.outbox
        return replay_pb2.DrainResponse(fragments=outbox.take(_WAIT_S) if outbox else [])

    def _insert(
        self, request: replay_pb2.InsertRequest, context: grpc.ServicerContext
    ) -> replay_pb2.InsertResponse:
        intake = self._intake
        if intake.outbox and not intake.outbox.wait_for_room(_WAIT_S):
            return replay_pb2.InsertResponse(busy=True)
        try:
            fragment = decode_fragment(request.fragment, intake.schema)
            if not_finite := find_not_finite(fragment.experience):
                raise MalformedError(not_finite[0])
        except MalformedError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"malformed fragment: {error}")
        rows = self._holder.rows_in(fragment)
        receipt = receipt_for(fragment, self._index, rows, intake.filtered)
        learner = self._learner.result(rpc.DEADLINE_S)
        try:
            return self._settle_and_store(learner, receipt, fragment, request, context)
        except Exception as error:
            # The ledger may have counted what is not stored, and only a restart mends that.
            self._failure = self._failure or error
            self._over.set()
            if isinstance(error, grpc.RpcError):
                context.abort(grpc.StatusCode.UNAVAILABLE, "the shard cannot reach the learner")
            raise

    def _settle_and_store(
        self,
        learner: LearnerClient,
        receipt: SettleRequest,
        fragment: Fragment,
        request: replay_pb2.InsertRequest,
        context: grpc.ServicerContext,
    ) -> replay_pb2.InsertResponse:
        intake = self._intake
        with intake.meters.timing(Meter.RPC_S, "Settle"):
            verdict = learner.settle(receipt)
        if verdict.number:
            with self._changed:
                self._catch_up(lambda: self._stored == verdict.place, context)
                if isinstance(self._holder, FragmentQueue):
                    self._holder.add(fragment, request.fragment)
                else:
                    self._holder.add(fragment, verdict.number)
                self._stored += 1
                self._changed.notify_all()
            intake.meters.observe(Meter.STORED_STEPS, str(self._index), receipt.steps)
            if intake.outbox:
                intake.outbox.put(verdict.number, request.fragment)
        return replay_pb2.InsertResponse(busy=verdict.early)

    def _sample(
        self, request: replay_pb2.SampleRequest, context: grpc.ServicerContext
    ) -> replay_pb2.SampleResponse:
        with self._changed:
            return self._buffer(max(1, request.rows_counted), context).sample(request)

    def _take(
        self, request: replay_pb2.TakeRequest, context: grpc.ServicerContext
    ) -> replay_pb2.TakeResponse:
        if not isinstance(queue := self._holder, FragmentQueue):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard is a replay buffer")
        with self._changed:
            self._catch_up(lambda: queue.holds(request.serials), context)
            return queue.take(request.serials)

    def _buffer(self, rows_counted: int, context: grpc.ServicerContext) -> Buffer:
        """The holder, once it has been given that many rows."""
        if not isinstance(buffer := self._holder, Buffer):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard is a queue")
        self._catch_up(lambda: buffer.store.rows_added >= rows_counted, context)
        return buffer

    def _catch_up(self, caught_up: Callable[[], bool], context: grpc.ServicerContext) -> None:
        """A call of the learner's, or a later verdict, can overtake the verdict on a receipt."""
        for _ in range(2):  # a suspension may use up the first wait
            self._changed.wait_for(
                lambda: caught_up() or self._stopped.is_set(), rpc.DEADLINE_S / 2
            )
        if not caught_up():
            context.abort(grpc.StatusCode.UNAVAILABLE, "the shard lacks rows that were counted")

    def _register(self, server: grpc.Server) -> str:
        replay_pb2_grpc.add_ReplayServiceServicer_to_server(self, server)
        return str(replay_pb2.DESCRIPTOR.services_by_name["ReplayService"].full_name)


# What a shard tells the learner of a fragment.


def receipt_for(
    fragment: Fragment, shard: int, rows: int, filtered: Collection[str]
) -> SettleRequest:
    """`filtered` names the leaves whose statistics the observation filter needs."""
    experience = fragment.experience
    slices = experience.slices
    ended = np.flatnonzero(slices.ending)
    return SettleRequest(
        serial=fragment.serial,
        shard=shard,
        steps=experience.num_steps,
        rows=rows,
        reward_sum=experience.steps[REWARD][slices.own_steps()].sum(),
        episode_returns=slices.episode_return[ended].tolist(),
        episode_lengths=(slices.first_step + slices.length)[ended].tolist(),
        observation_moments=_moments(experience, filtered) if filtered else b"",
        episode_info=encode_info(fragment.episode_info),
    )


def _moments(experience: Experience, leaves: Collection[str]) -> bytes:
    """Of the observation that each counted step was taken from, so that none counts twice."""
    slices = experience.slices
    rows = slices.observation_rows()[slices.own_steps()]
    parts = [experience.observations[name][rows].reshape(len(rows), -1) for name in leaves]
    return Moments.of(np.concatenate(parts, axis=1, dtype=np.float64)).to_bytes()
