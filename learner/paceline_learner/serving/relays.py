"""What workers and shards are answered, whether they call the learner or a relay does for them."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from paceline_core.rpc.async_server import result_of
from paceline_learner.pacing.ledger import Permit, ReplacedError
from paceline_learner.pacing.pacer import Grant, Pacer
from paceline_protos.v1 import learner_pb2 as pb

# Between exchanges, a relay pauses for this share of the time that a worker takes for a fragment.
_PAUSE_SHARE = 0.1
_LONGEST_PAUSE_S = 0.25
_FEWEST_WORKERS = 33


@dataclass
class WorkerConfig:
    """All that workers are told of the algorithm, and of the settings that may change."""

    welcome: pb.JoinResponse
    exploration: Callable[[int, Permit], pb.Exploration]  # given a policy's number
    opponents: Callable[[int], tuple[int, Sequence[bytes]]] = lambda _: (0, ())  # as `Pool` gives
    env_options: str = "{}"


class Relays:
    """The shards that take workers' calls off the learner. Only the service's thread uses this."""

    def __init__(self, pacer: Pacer, config: WorkerConfig) -> None:
        self._addresses: dict[int, str] = {}  # by shard
        self._config = config
        self._ledger = pacer.ledgers.first
        self._stats = pacer.accounts[0].stats
        self._counts: deque[tuple[float, int]] = deque(maxlen=64)  # of fragments, with their times

    @property
    def are_wanted(self) -> bool:
        """Each of their exchanges must carry a fragment or more, to save anything."""
        fewest = max(_FEWEST_WORKERS, len(self._stats.shard_rows) / _PAUSE_SHARE)
        return self._ledger.most_at_work >= fewest

    @contextlib.contextmanager
    def offered(self, first: pb.RelayRequest) -> Iterator[None]:
        """Sends workers to the relay whose stream begins so, which is always with a receipt.

        It takes the place of its shard's last, whose stream stays open if its machine has vanished.
        """
        shard = next(iter(first.receipts.values())).shard
        self._addresses[shard] = first.address
        try:
            yield
        finally:
            if self._addresses.get(shard) == first.address:
                del self._addresses[shard]

    def pause_s(self) -> float:
        """So workers wait little, and an exchange carries as many fragments at any speed."""
        self._counts.append((time.monotonic(), self._stats.fragments))
        (then, before), (now, after) = self._counts[0], self._counts[-1]
        if after == before:
            return _LONGEST_PAUSE_S
        fragment_s = self._ledger.most_at_work * (now - then) / (after - before)
        return min(_PAUSE_SHARE * fragment_s, _LONGEST_PAUSE_S)

    def write_permit(
        self, response: pb.AcquirePermitResponse, grant: Grant, opponents_held: int
    ) -> None:
        """All but the weights themselves."""
        if not grant:
            response.training_ended = True
            return
        config, permit = self._config, grant[0][0]
        response.serial, response.unroll_id = permit.serial, permit.unroll_id
        response.env_options = config.env_options
        response.opponents_made, new_opponents = config.opponents(opponents_held)
        response.new_opponents.extend(new_opponents)
        if self._addresses and self.are_wanted:
            response.relay = self._addresses.get(permit.worker % len(self._stats.shard_rows), "")
        for number, (own, weights) in enumerate(grant):
            exploration = config.exploration(number, own)
            response.policies.add(exploration=exploration, weights_version=weights.version)


class Exchanges:
    """The learner's side of one relay's stream. Each exchange answers all that is ready by then."""

    def __init__(self, pacer: Pacer, relays: Relays) -> None:
        self._pacer = pacer
        self._relays = relays
        self._held_back: list[tuple[int, pb.AcquirePermitRequest]] = []
        # With each one's ticket, and the opponents that its worker holds. Any thread appends.
        self._grants: deque[tuple[int, int, Future[Grant]]] = deque()
        self._versions: dict[int, int] = {}  # of the weights that the relay holds, by policy

    async def answer(self, request: pb.RelayRequest) -> pb.RelayResponse:
        self._held_back += sorted(request.requests.items())
        receipts = dict(request.receipts)
        with self._pacer.transaction():
            verdicts = self._pacer.settle_at_once(receipts.values())
            if not self._pacer.driver_is_late:
                self._ask()
        response = pb.RelayResponse(wanted=self._relays.are_wanted, pause_s=self._relays.pause_s())
        for ticket, verdict in zip(receipts, verdicts, strict=True):
            response.verdicts[ticket].CopyFrom(verdict)
        await self._write_permits(response)
        return response

    def _ask(self) -> None:
        requests, self._held_back = self._held_back, []
        for ticket, request in requests:
            note = partial(self._note, ticket, request.opponents_made)
            ask(self._pacer, request).add_done_callback(note)

    def _note(self, ticket: int, opponents_held: int, grant: Future[Grant]) -> None:
        self._grants.append((ticket, opponents_held, grant))

    async def _write_permits(self, response: pb.RelayResponse) -> None:
        """All get the newest weights that any of them was granted."""
        granted = []
        for _ in range(len(self._grants)):
            ticket, opponents_held, future = self._grants.popleft()
            permit = response.permits.get_or_create(ticket)
            if not isinstance(future.exception(), ReplacedError):  # or it stays empty
                granted.append((permit, future.result(), opponents_held))
        by_policy = zip(*(grant for _, grant, _ in granted if grant), strict=True)
        newest = [max((w for _, w in own), key=lambda w: w.version) for own in by_policy]
        for permit, grant, opponents_held in granted:
            renewed = [(own, weights) for (own, _), weights in zip(grant, newest, strict=False)]
            self._relays.write_permit(permit, renewed, opponents_held)
        for number, weights in enumerate(newest):
            if self._versions.get(number) != weights.version:
                self._versions[number] = weights.version
                response.weights[number] = await result_of(weights.data)


def ask(pacer: Pacer, request: pb.AcquirePermitRequest) -> Future[Grant]:
    last = request.last_serial if request.HasField("last_serial") else None
    return pacer.request_permit(request.worker.index, request.worker.generation, last)
