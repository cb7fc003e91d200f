"""Shares the ledger among the learner's threads, and turns its answers into waits and wake-ups."""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from paceline_core.data.moments import Moments
from paceline_core.data.state import State
from paceline_learner.pacing.ledger import Ledger, Permit, Receipt, ReplacedError, Terms, Verdict
from paceline_learner.pacing.rounds import Queued, Round
from paceline_learner.pacing.stats import Stats, status_of
from paceline_learner.pacing.waits import RecentWaits
from paceline_protos.v1 import learner_pb2 as pb

T = TypeVar("T")

_GUESS_AHEAD = 5  # a run with no known end is taken to go on this many times as long again


@dataclass(frozen=True)
class Weights:
    """One published version of the policy's weights."""

    version: int
    data: Future[bytes]  # which are serialised outside the lock
    updates: int  # that they have had


@dataclass(frozen=True)
class DueUpdates:
    """Updates that are earned and have no batch yet, and what replay holds for them."""

    updates: int
    rows_counted: list[int]  # by shard, since it started
    steps_sampled: int


@dataclass(frozen=True)
class PacerState:
    """The ledger and the stats at one instant, for a checkpoint."""

    state: State
    status: pb.Status
    rows_counted: list[int]  # as in `DueUpdates`
    in_round: list[Queued]  # on-policy: the fragments of the round under way
    waiting: list[Queued]  # and those that wait for one


Grant = tuple[Permit, Weights] | None  # None once training has ended


class Pacer:
    """The ledger behind a lock. Only the `wait_` methods wait; calls from gRPC get a future."""

    def __init__(
        self,
        ledger: Ledger,
        stats: Stats,
        dump_weights: Callable[[Future[bytes]], None],
        stop_return: float | None,
    ) -> None:
        self._ledger = ledger
        self._stats = stats
        self._dump_weights = dump_weights
        self._stop_return = stop_return
        self._due = threading.Condition()
        self._booked_until = time.monotonic()
        self._last_second = RecentWaits(ledger.waits, span_s=1)  # soon forgets the opening rush
        self._requests: defaultdict[int, deque[Future[Grant]]] = defaultdict(deque)
        self._receipts: list[tuple[pb.SettleRequest, Future[pb.SettleResponse]]] = []
        self._weights = Weights(1, self._dumped(), 0)
        self._updates_given: dict[int, int] = {}  # by serial, those that its weights had had
        self._lag_updates: int | None = None
        self._weights_taken = False
        self._counting = True
        self._driver_due_at = math.inf
        self._end_reason = ""
        self._ended: Future[None] = Future()

    # For workers and shards

    def join(self, worker: int, generation: int) -> None:
        with self._transaction():
            self._ledger.join(worker, generation)
            self._stats.admit(worker)
            self._refuse_requests(worker)

    def request_permit(self, worker: int, generation: int) -> Future[Grant]:
        request: Future[Grant] = running_future()
        with self._transaction():
            self._ledger.ask(worker, generation)
            self._requests[worker].append(request)
        return request

    def settle(self, receipt: pb.SettleRequest) -> Future[pb.SettleResponse]:
        """An early receipt waits for its turn, or until it is withdrawn."""
        verdict: Future[pb.SettleResponse] = running_future()
        with self._transaction():
            self._receipts.append((receipt, verdict))
        return verdict

    def withdraw(self, verdict: Future[pb.SettleResponse]) -> None:
        """Answers a receipt as early, unless it has been answered."""
        with self._due:
            if not verdict.done():
                self._receipts = [each for each in self._receipts if each[1] is not verdict]
                verdict.set_result(pb.SettleResponse(early=True))

    # For the prefetching thread

    def wait_for_updates(self, fetched: int, most: int) -> DueUpdates:
        """Waits until updates are due beyond the `fetched` ones, which count from the run's start.

        Returns `most` of them at the most. None are due after the end.
        """

        def unfetched() -> int:
            if self._is_suspended:
                return 0
            in_hand = fetched - self._ledger.updates
            return self._ledger.updates_due(in_hand + most) - in_hand

        with self._due:
            # Once for each wake-up, since a second look might find the run suspended.
            while (updates := unfetched()) <= 0 and not self._end_reason:
                self._due.wait()
            updates = 0 if self._end_reason else updates
            return DueUpdates(updates, list(self._stats.shard_rows), self._ledger.steps_sampled)

    # For the training thread

    @property
    def weights_version(self) -> int:
        return self._weights.version

    def wait_unless_ended(self, coming: Future[T]) -> T | None:
        """A shard that does not answer must not hold up the end of the run."""
        either: list[Future[Any]] = [coming, self._ended]
        wait(either, return_when=FIRST_COMPLETED)
        return None if self._ended.done() else coming.result()

    def begin_update(self) -> int | None:
        """The env step that earned the update; None if there is to be none."""
        with self._due:  # and no transaction, since this allows nothing new
            self._book_time()
            begun = not self._end_reason and self._ledger.begin_update()
            return self._ledger.earning_step if begun else None

    def finish_update(self, skipped: bool = False) -> None:
        with self._transaction():
            ledger = self._ledger
            ledger.finish_update(skipped)
            if ledger.rounds:
                return  # there, one version of the weights is one round
            # Serialise only weights that a worker may well get: when a permit is about to go out,
            # or when no further update is in sight to do it later.
            wanted = (ledger.queue or self._weights_taken) and ledger.may_permit
            if not wanted and ledger.updates_due(1):
                return
            self._publish(data := running_future())
        self._dump_weights(data)

    def note_skipped(self) -> None:
        """Counts an update as skipped after it was paid for."""
        with self._due:
            self._ledger.updates_skipped += 1

    def busy_workers(self) -> float:
        """How many have lately been at work while the learner updated, on average."""
        with self._due:
            waits, workers = self._last_second.until(self._ledger.waits), self._ledger.workers
            self._last_second.mark(self._ledger.waits)
        waiting = waits.workers_for_learner_s / (waits.learner_updating_s or math.inf)
        return workers * max(0.0, 1 - waiting)

    def training_left_s(self, update_s: float, max_time_s: float) -> float:
        """Roughly what the updates still to come will take, at `update_s` each."""
        with self._due:
            updates, waits = self._ledger.updates_left, self._ledger.waits
        bounds = [
            max_time_s - waits.elapsed_s,
            update_s * (math.inf if updates is None else updates),
        ]
        if updates is None or self._stop_return is not None:
            bounds.append(_GUESS_AHEAD * waits.learner_updating_s)
        return min(bounds)

    def wait_for_round(self) -> Round | None:
        """The round under way, as after a restore, or the next once it is due; None at the end."""
        ledger = self._ledger
        with self._due:
            under_way = ledger.rounds.current if ledger.rounds else None
            self._due.wait_for(lambda: self._end_reason or under_way or ledger.round_is_due)
            with self._transaction():
                return None if self._end_reason else under_way or ledger.begin_round()

    def round_fetched(self) -> None:
        with self._transaction():
            self._ledger.round_fetched()

    def updates_due(self, most: int) -> int:
        with self._due:
            return self._ledger.updates_due(most)

    def finish_round(self) -> None:
        """Also publishes, in one transaction, so each permit carries its own round's weights."""
        data = self._dumped()
        with self._transaction():
            self._ledger.finish_round()
            self._publish(data)

    # For the driver

    def expect_driver_within(self, seconds: float) -> None:
        """The run stands still once that time has passed without another call."""
        with self._transaction():
            self._driver_due_at = time.monotonic() + seconds
            self._due.notify_all()

    @property
    def driver_is_late(self) -> bool:
        return time.monotonic() > self._driver_due_at

    def halt(self) -> None:
        with self._transaction():
            self._end("halted")

    def change(self, terms: Terms) -> int | None:
        """Returns the position before the change; None if it is too late for one."""
        with self._transaction():
            if self._end_reason:
                return None
            self._ledger.change(terms)
            self._due.notify_all()  # under a lower total, the last round may be due
            return self._ledger.position

    def dismiss(self, worker: int, successor: int) -> None:
        with self._transaction():
            if self._ledger.dismiss(worker, successor):
                self._refuse_requests(worker)

    def status(self) -> pb.Status:
        with self._transaction():
            status = status_of(self._ledger, self._stats, self._end_reason)
            status.MergeFrom(pb.Status(policy_lag_updates=self._lag_updates))
            return status

    @property
    def updates(self) -> int:
        return self._ledger.updates

    @property
    def position(self) -> int:
        return self._ledger.position

    @contextmanager
    def paused(self) -> Iterator[PacerState]:
        """Counts no fragment meanwhile, so that the shards hold just what the state says."""
        with self._transaction():
            self._counting = False
            ledger, stats, rounds = self._ledger, self._stats, self._ledger.rounds
            state = PacerState(
                {"ledger": ledger.state(), "tally": stats.state(), "version": self.weights_version},
                status_of(ledger, stats, self._end_reason),
                list(stats.shard_rows),
                rounds.current.fragments if rounds and rounds.current else [],
                list(rounds.waiting) if rounds else [],
            )
        try:
            yield state
        finally:
            with self._transaction():
                self._counting = True

    def restore(self, state: State, shard_rows: Sequence[int]) -> None:
        """Call this once the policy is restored. `shard_rows` is what each shard has got back."""
        data = self._dumped()
        with self._transaction():
            ledger, terms = self._ledger, self._ledger.terms
            ledger.restore(state["ledger"])
            self._stats.restore(state["tally"], shard_rows)
            if state["tally"]["replay_size"] and not (ledger.rounds or any(shard_rows)):
                ledger.await_rows(max(terms.warmup_steps, terms.batch_rows))
            self._weights = Weights(state["version"], data, ledger.updates)

    def take_warm_start(
        self, fragments: int, shard_rows: Sequence[int], moments: Moments | None
    ) -> None:
        """Call this once the policy has its weights. The ledger hears nothing of it."""
        data = self._dumped()
        with self._transaction():
            stats = self._stats
            stats.fragments, stats.shard_rows, stats.moments = fragments, list(shard_rows), moments
            self._weights = Weights(self._weights.version, data, 0)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Wraps one change: books the time since the last, and then does what the change allows."""
        with self._due:
            self._book_time()
            yield
            if self._receipts:
                self._answer_requests()  # where workers take turns, receipts wait for the last one
                self._settle_receipts()
            if self._ledger.finished:
                self._end(self._ledger.end_reason)
            self._answer_requests()

    @property
    def _is_suspended(self) -> bool:
        """Withholding permits stops only a learner whose updates have to be earned."""
        return self._ledger.terms.intensity is None and self.driver_is_late

    def _book_time(self) -> None:
        now = time.monotonic()
        if not (self._end_reason or self._is_suspended):
            self._ledger.elapse(now - self._booked_until)
        self._booked_until = now

    def _refuse_requests(self, worker: int) -> None:
        for request in self._requests.pop(worker, ()):
            request.set_exception(ReplacedError(f"worker {worker} was replaced"))
        self._updates_given = {s: self._updates_given[s] for s in self._ledger.open_permits}
        self._due.notify_all()  # a round may have been waiting for a permit that is now void

    def _dumped(self) -> Future[bytes]:
        self._dump_weights(data := running_future())
        return data

    def _publish(self, data: Future[bytes]) -> None:
        self._weights = Weights(self._weights.version + 1, data, self._ledger.updates)
        self._weights_taken = False

    def _answer_requests(self) -> None:
        if self._end_reason:
            while self._requests:
                for request in self._requests.popitem()[1]:
                    request.set_result(None)
            return
        while permit := self._ledger.grant():
            self._weights_taken = True
            self._updates_given[permit.serial] = self._weights.updates
            self._requests[permit.worker].popleft().set_result((permit, self._weights))

    def _settle_receipts(self) -> None:
        # A worker's serials rise with its unroll_ids, so one pass in their order settles all.
        waiting, self._receipts = sorted(self._receipts, key=lambda item: item[0].serial), []
        for receipt, future in waiting:
            verdict = self._count(receipt)
            if verdict is Verdict.EARLY:
                self._receipts.append((receipt, future))
            elif verdict is Verdict.COUNTED:
                place = self._stats.shard_fragments[receipt.shard] - 1
                future.set_result(pb.SettleResponse(number=self._stats.fragments, place=place))
            else:
                future.set_result(pb.SettleResponse())

    def _count(self, receipt: pb.SettleRequest) -> Verdict:
        if self._end_reason:
            return Verdict.REFUSED  # the numbers that ended the run are its final ones
        if not self._counting:
            return Verdict.EARLY
        permit = self._ledger.open_permits.get(receipt.serial)
        verdict = self._ledger.settle(
            Receipt(receipt.serial, receipt.steps, receipt.rows, receipt.shard)
        )
        if permit and verdict is Verdict.COUNTED:
            self._stats.add(permit.worker, receipt)
            self._lag_updates = self._ledger.updates - self._updates_given.pop(permit.serial)
            self._due.notify_all()
            stop = self._stop_return
            if stop is not None and receipt.episode_returns and self._stats.reached(stop):
                self._end("stop_return")
        return verdict

    def _end(self, reason: str) -> None:
        if not self._end_reason:
            self._end_reason = reason
            self._due.notify_all()
            self._ended.set_result(None)


def running_future() -> Future[Any]:
    """A future that no waiter can cancel, since the learner's queues do not expect that."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
