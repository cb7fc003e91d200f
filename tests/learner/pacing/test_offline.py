"""The ledger of an offline run, against a count of its own, under any order of events."""

from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from paceline_core.data.state import pack, unpack
from paceline_learner.pacing.ledger import Terms
from paceline_learner.pacing.offline import OfflineLedger

TOTALS = st.none() | st.integers(1, 12)
ROWS = st.integers(1, 5)


class Machine(RuleBasedStateMachine):
    @initialize(total=TOTALS, rows=ROWS)
    def start(self, total, rows):
        self.ledger = OfflineLedger(Terms(None, rows, 1, total_updates=total))
        self.made, self.updating = [], False  # the rows of each update
        self.checkpoint()

    @property
    def total(self):
        return self.ledger.terms.total_updates

    @property
    def is_short(self):
        return self.total is None or len(self.made) < self.total

    @precondition(lambda self: not self.updating)
    @rule()
    def begin(self):
        self.updating = self.ledger.begin_update()
        assert self.updating == self.is_short
        assert self.ledger.earning_step == len(self.made) + 1

    @precondition(lambda self: self.updating)
    @rule(skipped=st.booleans())
    def finish(self, skipped):
        self.ledger.finish_update(skipped)
        self.made, self.updating = [*self.made, self.ledger.terms.batch_rows], False

    @rule(total=TOTALS)
    def change(self, total):
        self.ledger.change(replace(self.ledger.terms, total_updates=total))

    @precondition(lambda self: not self.updating)
    @rule()
    def checkpoint(self):
        self.saved = pack(self.ledger.state()), self.made

    @rule(total=TOTALS, rows=ROWS)
    def crash_and_resume(self, total, rows):
        self.ledger = OfflineLedger(Terms(None, rows, 1, total_updates=total))
        self.ledger.restore(unpack(self.saved[0]))
        self.made, self.updating = self.saved[1], False

    @invariant()
    def counts_updates_and_no_steps(self):
        ledger = self.ledger
        assert (ledger.position, ledger.steps_trained) == (len(self.made), sum(self.made))
        assert (ledger.steps_sampled, ledger.achieved_intensity) == (0, None)
        assert ledger.finished == (not self.is_short and not self.updating)

    def teardown(self):
        """It can always go on, and ends at the total unless that has been lowered too far."""
        if not hasattr(self, "ledger") or self.total is None:
            return
        if self.updating:
            self.finish(False)
        wanted, due = max(self.total, len(self.made)), self.ledger.updates_due(100)
        assert len(self.made) + due == wanted
        for _ in range(due):
            assert self.ledger.begin_update()
            self.ledger.finish_update()
        assert (self.ledger.finished, self.ledger.updates) == (True, wanted)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=40, stateful_step_count=30)


def test_the_bottleneck_is_the_side_that_the_time_went_to():
    ledger = OfflineLedger(Terms(None, 1, 1))
    ledger.elapse(60)  # while the shards are filled
    assert ledger.bottleneck is None
    ledger.begin_update()
    ledger.elapse(2)
    ledger.finish_update()
    assert ledger.bottleneck == "learner"
    ledger.elapse(3)
    assert ledger.bottleneck == "replay"
