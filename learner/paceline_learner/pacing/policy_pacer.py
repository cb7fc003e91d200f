"""The pacer as one policy's training loop meets it: which updates are due, and paying for them."""

import math
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, TypeVar

from paceline_core.rpc.async_server import running_future
from paceline_learner.pacing.ledger import Ledger
from paceline_learner.pacing.pacer import Account, Pacer
from paceline_learner.pacing.rounds import Round
from paceline_learner.pacing.waits import RecentWaits

T = TypeVar("T")

_GUESS_AHEAD = 5  # a run with no known end is taken to go on this many times as long again


@dataclass(frozen=True)
class DueUpdates:
    """Updates that are earned and have no batch yet, and what replay holds for them."""

    updates: int
    rows_counted: list[int]  # by shard, since it started
    steps_sampled: int


class PolicyPacer:
    """Only the `wait_` methods wait. The steps that it names are the run's, of all policies."""

    def __init__(self, pacer: Pacer, account: Account, in_order: bool = False) -> None:
        """With `in_order`, policies train one after another, so no snapshot depends on timing."""
        self._pacer = pacer
        self._account = account
        self._ledger = account.ledger
        self._due = pacer.due
        self._in_order = in_order and len(pacer.accounts) > 1
        self._last_second = RecentWaits(pacer.ledgers.first.waits, span_s=1)  # forgets the start

    @property
    def weights_version(self) -> int:
        return self._account.weights.version

    @property
    def updates(self) -> int:
        return self._ledger.updates

    def halt(self) -> None:
        self._pacer.halt()

    def wait_unless_ended(self, coming: Future[T]) -> T | None:
        """A shard that does not answer must not hold up the end of the run."""
        either: list[Future[Any]] = [coming, self._pacer.ended]
        wait(either, return_when=FIRST_COMPLETED)
        return None if self._pacer.ended.done() else coming.result()

    def wait_for_updates(self, fetched: int, most: int) -> DueUpdates:
        """Waits until updates are due beyond the `fetched` ones, which count from the run's start.

        Returns `most` of them at the most. None are due after the end.
        """
        pacer, ledger = self._pacer, self._ledger

        def unfetched() -> int:
            if pacer.is_suspended or not self._has_turn:
                return 0
            in_hand = fetched - ledger.updates
            return ledger.updates_due(in_hand + most) - in_hand

        with self._due:
            # Once for each wake-up, since a second look might find the run suspended.
            while (updates := unfetched()) <= 0 and not pacer.end_reason:
                self._due.wait()
            updates = 0 if pacer.end_reason else updates
            return DueUpdates(updates, list(self._account.stats.shard_rows), ledger.run_steps)

    def begin_update(self) -> int | None:
        """The env step that earned the update; None if there is to be none."""
        ledger = self._ledger
        with self._due:  # and no transaction, since this allows nothing new
            self._pacer.book_time()
            begun = not self._pacer.end_reason and ledger.begin_update()
            return ledger.in_run_steps(ledger.earning_step) if begun else None

    def finish_update(self, skipped: bool = False) -> None:
        account, ledger = self._account, self._ledger
        with self._pacer.transaction():
            ledger.finish_update(skipped)
            if ledger.rounds:
                return  # there, one version of the weights is one round
            # Serialise only weights that a worker may well get: when a permit is about to go out,
            # or when no further update is in sight to do it later.
            wanted = (ledger.queue or account.weights_taken) and ledger.may_permit
            if not wanted and ledger.updates_due(1):
                return
            account.publish(data := running_future())
            self._pass_turn()
        account.dump_weights(data)

    def note_skipped(self) -> None:
        """Counts an update as skipped after it was paid for."""
        with self._due:
            self._ledger.updates_skipped += 1

    def busy_workers(self) -> float:
        """How many have lately been at work while the learner updated, on average."""
        with self._due:
            so_far, workers = self._pacer.ledgers.first.waits, self._ledger.workers
            waits = self._last_second.until(so_far)
            self._last_second.mark(so_far)
        waiting = waits.workers_for_learner_s / (waits.learner_updating_s or math.inf)
        return workers * max(0.0, 1 - waiting)

    def training_left_s(self, update_s: float, max_time_s: float) -> float:
        """Roughly what the updates still to come will take, at `update_s` each."""
        with self._due:
            updates, waits = self._ledger.updates_left, self._pacer.ledgers.first.waits
        bounds = [
            max_time_s - waits.elapsed_s,
            update_s * (math.inf if updates is None else updates),
        ]
        if updates is None or self._pacer.stop_return is not None:
            bounds.append(_GUESS_AHEAD * waits.learner_updating_s)
        return min(bounds)

    def wait_for_round(self) -> Round | None:
        """The round under way, as after a restore, or the next once it is due; None at the end."""
        pacer, ledger = self._pacer, self._ledger
        with self._due:
            under_way = ledger.rounds.current if ledger.rounds else None
            self._due.wait_for(
                lambda: pacer.end_reason or (self._has_turn and (under_way or ledger.round_is_due))
            )
            with pacer.transaction():
                begun = None if pacer.end_reason else under_way or ledger.begin_round()
                return begun and replace(begun, last_step=ledger.in_run_steps(begun.last_step))

    def round_fetched(self) -> None:
        with self._pacer.transaction():
            self._ledger.round_fetched()

    def updates_due(self, most: int) -> int:
        with self._due:
            return self._ledger.updates_due(most)

    def finish_round(self) -> None:
        """Also publishes, in one transaction, so each permit carries its own round's weights."""
        data = self._account.dumped()
        with self._pacer.transaction():
            self._ledger.finish_round()
            self._account.publish(data)
            self._pass_turn()

    @property
    def _has_turn(self) -> bool:
        return not (self._in_order and any(ledger.has_work for ledger in self._earlier()))

    def _earlier(self) -> Iterator[Ledger]:
        return takewhile(lambda ledger: ledger is not self._ledger, self._pacer.ledgers.each)

    def _pass_turn(self) -> None:
        if self._in_order:
            self._due.notify_all()
