"""A ledger for each policy, so that each holds the intensity against its own agents' steps.

A fragment has steps of all policies, so they give each permit together, and count it together. That
cannot deadlock: a ledger that withholds a permit waits only for its updates or for open permits.
"""

from collections.abc import Sequence

from paceline_core.data.state import State
from paceline_learner.pacing.ledger import Ledger, Permit, Receipt, Terms, Verdict


class Ledgers:
    """Keeps the same workers and permits in all. The first also keeps the run's waits."""

    def __init__(self, ledgers: Sequence[Ledger]) -> None:
        self.each = ledgers
        self.first, *self._others = ledgers

    def change(self, terms: Sequence[Terms]) -> None:
        for ledger, own in zip(self.each, terms, strict=True):
            ledger.change(own)

    def join(self, worker: int, generation: int) -> None:
        for ledger in self.each:
            ledger.join(worker, generation)

    def dismiss(self, worker: int, successor: int) -> bool:
        dismissed = [ledger.dismiss(worker, successor) for ledger in self.each]
        return dismissed[0]

    def ask(self, worker: int, generation: int) -> None:
        for ledger in self.each:
            ledger.ask(worker, generation)

    @property
    def may_permit(self) -> bool:
        allowed = [ledger.may_permit for ledger in self.each]
        if all(allowed) or not any(allowed):
            return allowed[0]
        # Past the total, one may still need rows to spend its credit on.
        return self.first.total_is_permitted and not any(each.has_work for each in self.each)

    def grant(self) -> list[Permit]:
        """One permit as each ledger sees it, if any may go out."""
        if not (self.first.queue and self.may_permit):
            return []
        return [permit for ledger in self.each if (permit := ledger.give())]

    def settle(self, receipts: Sequence[Receipt]) -> Verdict:
        """Takes a receipt for each policy, also for one that has no steps in the fragment."""
        verdict = self.first.verdict(receipts[0].serial, lambda: self.may_permit)
        if verdict is Verdict.COUNTED:
            steps = sum(receipt.steps for receipt in receipts)
            for ledger, receipt in zip(self.each, receipts, strict=True):
                ledger.count(receipt, steps - receipt.steps)
        return verdict

    @property
    def finished(self) -> bool:
        return self.first.finished and all(ledger.finished for ledger in self._others)

    def elapse(self, seconds: float) -> None:
        self.first.elapse(seconds, self._others)

    def restore(self, states: Sequence[State]) -> None:
        steps = sum(state["steps_sampled"] for state in states)
        for ledger, state in zip(self.each, states, strict=True):
            ledger.restore(state)
            ledger.steps_of_others = steps - ledger.steps_sampled
