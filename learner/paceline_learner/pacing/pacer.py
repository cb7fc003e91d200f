"""Shares the ledgers among the learner's threads, and turns their answers into wake-ups."""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

from paceline_core.data.moments import Moments
from paceline_core.data.state import State
from paceline_core.rpc.async_server import running_future
from paceline_learner.pacing.ledger import Ledger, Permit, Receipt, ReplacedError, Terms, Verdict
from paceline_learner.pacing.ledgers import Ledgers
from paceline_learner.pacing.rounds import Queued
from paceline_learner.pacing.stats import Stats, reached, status_of
from paceline_protos.v1 import learner_pb2 as pb


@dataclass(frozen=True)
class Weights:
    """One published version of a policy's weights."""

    version: int
    data: Future[bytes]  # which are serialised outside the lock
    updates: int  # that they have had


@dataclass(frozen=True)
class PacerState:
    """A policy's ledger and stats at one instant, for a checkpoint."""

    state: State
    status: pb.Status
    rows_counted: list[int]  # by shard, since it started
    in_round: list[Queued]  # on-policy: the fragments of the round under way
    waiting: list[Queued]  # and those that wait for one


Grant = list[tuple[Permit, Weights]]  # for each policy; empty once training has ended


class Account:
    """What the pacer keeps of one policy, behind its lock."""

    def __init__(
        self, ledger: Ledger, stats: Stats, dump_weights: Callable[[Future[bytes]], None]
    ) -> None:
        self.ledger = ledger
        self.stats = stats
        self.dump_weights = dump_weights
        self.weights = Weights(1, self.dumped(), 0)
        self.weights_taken = False
        self.updates_given: dict[int, int] = {}  # by serial, those that its weights had had
        self.lag_updates: int | None = None

    def dumped(self) -> Future[bytes]:
        """Call this outside the lock."""
        self.dump_weights(data := running_future())
        return data

    def publish(self, data: Future[bytes]) -> None:
        self.weights = Weights(self.weights.version + 1, data, self.ledger.updates)
        self.weights_taken = False

    def hand_out(self, permit: Permit) -> tuple[Permit, Weights]:
        self.weights_taken = True
        self.updates_given[permit.serial] = self.weights.updates
        return permit, self.weights

    def state(self, end_reason: str) -> PacerState:
        ledger, stats, rounds = self.ledger, self.stats, self.ledger.rounds
        return PacerState(
            {"ledger": ledger.state(), "tally": stats.state(), "version": self.weights.version},
            status_of(ledger, stats, end_reason),
            list(stats.shard_rows),
            rounds.current.fragments if rounds and rounds.current else [],
            list(rounds.waiting) if rounds else [],
        )

    def restore(self, state: State, shard_rows: Sequence[int], data: Future[bytes]) -> None:
        """Call this once the ledger is restored."""
        ledger, terms = self.ledger, self.ledger.terms
        self.stats.restore(state["tally"], shard_rows)
        if state["tally"]["replay_size"] and not (ledger.rounds or any(shard_rows)):
            ledger.await_rows(max(terms.warmup_steps, terms.batch_rows))
        self.weights = Weights(state["version"], data, ledger.updates)


class Pacer:
    """The ledgers behind a lock. Calls from gRPC get a future; training uses a `PolicyPacer`."""

    def __init__(self, accounts: Sequence[Account], stop_return: float | None) -> None:
        self.accounts = accounts
        self.ledgers = Ledgers([account.ledger for account in accounts])
        self.stop_return = stop_return
        self.due = threading.Condition()
        self.end_reason = ""
        self.ended: Future[None] = Future()
        self._booked_until = time.monotonic()
        self._requests: defaultdict[int, deque[Future[Grant]]] = defaultdict(deque)
        self._given: dict[int, list[Permit]] = {}  # each worker's last
        self._in_transaction = False
        self._receipts: list[tuple[pb.SettleRequest, Future[pb.SettleResponse]]] = []
        # A shard may be lost before it passes a verdict on. Its replacement then asks again.
        self._last_counted: dict[int, int] = {}  # by worker, a serial
        self._last_verdicts: dict[int, pb.SettleResponse] = {}  # by those serials
        self._counting = True
        self._driver_due_at = math.inf

    # For workers and shards

    def join(self, worker: int, generation: int) -> None:
        with self.transaction():
            self.ledgers.join(worker, generation)
            for account in self.accounts:
                account.stats.admit(worker)
            self._refuse_requests(worker)

    def request_permit(
        self, worker: int, generation: int, last_serial: int | None = None
    ) -> Future[Grant]:
        """With the serial of its last permit, a worker may ask again for one that was lost."""
        request: Future[Grant] = running_future()
        with self.transaction():
            if last_serial is not None and self.ledgers.first.serves(worker, generation):
                if waiting := self._requests.get(worker):
                    return waiting[0]
                if (given := self._given.get(worker)) and given[0].serial != last_serial:
                    weights = (account.weights for account in self.accounts)
                    request.set_result(list(zip(given, weights, strict=True)))
                    return request
            try:
                self.ledgers.ask(worker, generation)
                self._requests[worker].append(request)
            except ReplacedError as error:
                request.set_exception(error)
        return request

    def settle(self, receipt: pb.SettleRequest) -> Future[pb.SettleResponse]:
        """An early receipt waits for its turn, or until it is withdrawn."""
        verdict: Future[pb.SettleResponse] = running_future()
        with self.transaction():
            self._receipts.append((receipt, verdict))
        return verdict

    def settle_at_once(self, receipts: Iterable[pb.SettleRequest]) -> list[pb.SettleResponse]:
        """An early receipt is answered as such."""
        with self.transaction():
            verdicts = list(map(self._verdict, receipts))
            self._wake_for_work()
        return verdicts

    def take_back(self, serial: int) -> None:
        with self.transaction():
            for account in self.accounts:
                account.ledger.take_back(serial)
                account.updates_given.pop(serial, None)
            self.due.notify_all()  # a round may have been waiting for it

    def withdraw(self, verdict: Future[pb.SettleResponse]) -> None:
        """Answers a receipt as early, unless it has been answered."""
        with self.due:
            if not verdict.done():
                self._receipts = [each for each in self._receipts if each[1] is not verdict]
                verdict.set_result(pb.SettleResponse(early=True))

    # For the driver

    def expect_driver_within(self, seconds: float) -> None:
        """The run stands still once that time has passed without another call."""
        with self.transaction():
            self._driver_due_at = time.monotonic() + seconds
            self.due.notify_all()

    @property
    def driver_is_late(self) -> bool:
        return time.monotonic() > self._driver_due_at

    def halt(self) -> None:
        with self.transaction():
            self._end("halted")

    def change(self, terms: Sequence[Terms]) -> int | None:
        """Returns the position before the change; None if it is too late for one."""
        with self.transaction():
            if self.end_reason:
                return None
            self.ledgers.change(terms)
            self.due.notify_all()  # under a lower total, the last round may be due
            return self.position

    def dismiss(self, worker: int, successor: int) -> None:
        with self.transaction():
            if self.ledgers.dismiss(worker, successor):
                self._refuse_requests(worker)

    def statuses(self) -> list[pb.Status]:
        """That of each policy."""
        with self.transaction():
            statuses = []
            for account in self.accounts:
                statuses.append(status := status_of(account.ledger, account.stats, self.end_reason))
                status.MergeFrom(pb.Status(policy_lag_updates=account.lag_updates))
            return statuses

    @property
    def position(self) -> int:
        return self.ledgers.first.position

    @contextmanager
    def paused(self) -> Iterator[list[PacerState]]:
        """Counts no fragment meanwhile, so that the shards hold just what the states say."""
        with self.transaction():
            self._counting = False
            states = [account.state(self.end_reason) for account in self.accounts]
        try:
            yield states
        finally:
            with self.transaction():
                self._counting = True

    def restore(self, states: Sequence[State], shard_rows: Sequence[Sequence[int]]) -> None:
        """Call this once the policies are restored. `shard_rows` is what each has got back."""
        weights = [account.dumped() for account in self.accounts]
        with self.transaction():
            self.ledgers.restore([state["ledger"] for state in states])
            each = zip(self.accounts, states, shard_rows, weights, strict=True)
            for account, state, rows, data in each:
                account.restore(state, rows, data)

    def take_warm_start(
        self, account: Account, fragments: int, shard_rows: Sequence[int], moments: Moments | None
    ) -> None:
        """Call this once the policy has its weights. The ledger hears nothing of it."""
        data, stats = account.dumped(), account.stats
        with self.transaction():
            stats.fragments, stats.shard_rows, stats.moments = fragments, list(shard_rows), moments
            account.weights = Weights(account.weights.version, data, 0)

    # For each `PolicyPacer` too

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Wraps a change: books the time since the last, and then does what the change allows.

        One within another is a part of it.
        """
        with self.due:
            if self._in_transaction:
                yield
                return
            self.book_time()
            self._in_transaction = True
            try:
                yield
            finally:
                self._in_transaction = False
            if self._receipts:
                self._answer_requests()  # where workers take turns, receipts wait for the last one
                self._settle_receipts()
            if self.ledgers.finished:
                self._end(self.ledgers.first.end_reason)
            self._answer_requests()

    @property
    def is_suspended(self) -> bool:
        """Withholding permits stops only a learner whose updates have to be earned."""
        return self.ledgers.first.terms.intensity is None and self.driver_is_late

    def book_time(self) -> None:
        now = time.monotonic()
        if not (self.end_reason or self.is_suspended):
            self.ledgers.elapse(now - self._booked_until)
        self._booked_until = now

    def _refuse_requests(self, worker: int) -> None:
        self._given.pop(worker, None)
        for request in self._requests.pop(worker, ()):
            request.set_exception(ReplacedError(f"worker {worker} was replaced"))
        for each in self.accounts:
            each.updates_given = {s: each.updates_given[s] for s in each.ledger.open_permits}
        self.due.notify_all()  # a round may have been waiting for a permit that is now void

    def _answer_requests(self) -> None:
        if self.end_reason:
            while self._requests:
                for request in self._requests.popitem()[1]:
                    request.set_result([])
            return
        while permits := self.ledgers.grant():
            grant = list(map(Account.hand_out, self.accounts, permits))
            self._given[permits[0].worker] = permits
            self._requests[permits[0].worker].popleft().set_result(grant)

    def _settle_receipts(self) -> None:
        # A worker's serials rise with its unroll_ids, so one pass in their order settles all.
        waiting, self._receipts = sorted(self._receipts, key=lambda item: item[0].serial), []
        for receipt, future in waiting:
            if (verdict := self._verdict(receipt)).early:
                self._receipts.append((receipt, future))
            else:
                future.set_result(verdict)
        self._wake_for_work()

    def _wake_for_work(self) -> None:
        """Most fragments make no update due, and a wake-up costs as much as counting one."""
        if any(ledger.has_work for ledger in self.ledgers.each):
            self.due.notify_all()

    def _verdict(self, receipt: pb.SettleRequest) -> pb.SettleResponse:
        serial, shard, accounts = receipt.serial, receipt.shard, self.accounts
        if given := self._last_verdicts.get(serial):
            return given
        if self.end_reason:
            return pb.SettleResponse()  # the numbers that ended the run are its final ones
        if not self._counting:
            return pb.SettleResponse(early=True)
        parts = [receipt] if len(accounts) == 1 else _by_policy(receipt, len(accounts))
        permit = self.ledgers.first.open_permits.get(serial)
        verdict = self.ledgers.settle([Receipt(serial, p.steps, p.rows, shard) for p in parts])
        if not permit or verdict is not Verdict.COUNTED:
            return pb.SettleResponse(early=verdict is Verdict.EARLY)

        for account, part in zip(accounts, parts, strict=True):
            account.stats.add(permit.worker, part)
            account.lag_updates = account.ledger.updates - account.updates_given.pop(serial)
        stop, each = self.stop_return, (account.stats for account in accounts)
        if stop is not None and any(p.episode_returns for p in parts) and reached(each, stop):
            self._end("stop_return")

        stats = accounts[0].stats  # each counts every fragment
        given = pb.SettleResponse(number=stats.fragments, place=stats.shard_fragments[shard] - 1)
        self._last_verdicts.pop(self._last_counted.get(permit.worker, 0), None)
        self._last_counted[permit.worker], self._last_verdicts[serial] = serial, given
        return given

    def _end(self, reason: str) -> None:
        if not self.end_reason:
            self.end_reason = reason
            self.due.notify_all()
            self.ended.set_result(None)


def _by_policy(receipt: pb.SettleRequest, policies: int) -> list[pb.SettleRequest]:
    """With an empty part for each policy that has no steps in the fragment."""
    given = {part.policy: part for part in receipt.parts or [receipt]}
    return [given.get(at) or pb.SettleRequest(shard=receipt.shard) for at in range(policies)]
