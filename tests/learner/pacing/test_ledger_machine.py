"""Drives the real ledger through arbitrary interleavings, and then on to its end.

The machine keeps counts of its own, and asks the ledger only what its callers do.
"""

import itertools
import math
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from paceline_core.data.state import pack, unpack
from paceline_learner.pacing.ledger import Ledger, Receipt, ReplacedError, Terms, Verdict
from paceline_learner.pacing.ledgers import Ledgers
from running import slow

INTENSITIES = [None, *map(Fraction, ["0.01", "0.3", "1", "7/3", "12.5", "1000"])]
PICK = st.integers(0, 50)


class Run(RuleBasedStateMachine):
    on_policy = False

    @initialize(
        intensity=st.sampled_from(INTENSITIES),
        batch_rows=st.sampled_from([1, 2, 3, 32, 200]),
        fragment_steps=st.integers(1, 6),
        warmup_steps=st.integers(0, 20),
        lead_steps=st.sampled_from([0, 0, 1, 5, 60]),
        total_steps=st.integers(1, 60),
        workers=st.integers(1, 4),
        depth=st.integers(1, 3),  # permits that a worker may hold or await
        undrawable=st.sampled_from(
            [0, 2, 30]
        ),  # a worker's first steps, as while an n-step window fills
        sizes=st.sampled_from(["exact", "short", "long"]),
        round_steps=st.integers(1, 15),
        in_turn=st.booleans(),
    )
    def start(self, workers, depth, undrawable, sizes, round_steps, in_turn, **terms):
        self.in_turn = in_turn and terms["intensity"] is not None
        terms["workers_in_turn"] = workers if self.in_turn else None
        if self.on_policy:
            intensity, undrawable = terms["intensity"] or Fraction(5, 2), 0
            terms |= {"round_steps": round_steps, "warmup_steps": 0, "intensity": intensity}
        if terms["intensity"] == 1000:
            terms["batch_rows"] = 200  # keeps the number of updates small
        self.terms, self.ledger = Terms(**terms), Ledger(Terms(**terms))
        self.depth, self.undrawable, self.sizes = depth, undrawable, sizes
        self.generations = dict.fromkeys(range(workers), 0)
        for worker in self.generations:
            self.ledger.join(worker, 0)
        self.asking, self.held, self.void = [], [], []
        self.serials, self.counted, self.age = set(), Counter(), Counter()
        self.steps = self.updates = 0
        self.rows_missing, self.absent, self.turn = 1, set(), 0
        self.pay = []  # what each counted step has earned
        self.wanted = workers
        self.updating = self.overshot = False

    @rule(pick=PICK)
    def ask(self, pick):
        worker = pick % len(self.generations)
        holding = sum(permit.worker == worker for permit in self.held)
        if worker not in self.absent and self.asking.count(worker) + holding < self.depth:
            self.ledger.ask(worker, self.generations[worker])
            self.asking.append(worker)

    @rule()
    def grant(self):
        if (permit := next(iter(Ledgers([self.ledger]).grant()), None)) is None:
            return
        turns = [*range(self.turn, self.wanted), *range(self.turn)] if self.in_turn else self.asking
        assert permit.worker == next(worker for worker in turns if worker not in self.absent)
        self.turn = (permit.worker + 1) % self.wanted
        assert not (self.in_turn and self.updating)
        self.asking.remove(permit.worker)
        assert permit.serial not in self.serials
        assert permit.first_step == self.steps + len(self.held) * self.terms.fragment_steps
        self.check_gate()
        self.serials.add(permit.serial)
        self.held.append(permit)

    @rule()
    def all_ask_for_all_they_can_hold(self):
        """Single asks and grants would seldom put two of one worker's fragments in flight."""
        for worker in list(self.generations) * self.depth:
            self.ask(worker)
            self.grant()

    def check_gate(self):
        terms = self.terms
        credit = self.earned - self.updates * terms.batch_rows
        promised = self.steps + len(self.held) * terms.fragment_steps
        if credit >= terms.batch_rows and promised - self.steps < self.rows_missing:
            self.overshot |= promised >= terms.total_steps
            assert promised < terms.total_steps or not self.held
            return
        assert promised < terms.total_steps
        if self.on_policy:
            assert promised - self.steps_in_rounds < terms.round_steps + terms.lead_steps
        elif terms.intensity:
            earning_from = max(self.steps, terms.warmup_steps)
            paid_for = earning_from + (terms.batch_rows - credit) / terms.intensity
            assert promised < paid_for + terms.lead_steps

    @precondition(lambda self: self.held)
    @rule(pick=PICK, size=PICK)
    def deliver(self, pick, size):
        permit, nominal = self.held[pick % len(self.held)], self.terms.fragment_steps
        steps = {"exact": nominal, "short": nominal - size % (nominal + 1), "long": nominal + size}[
            self.sizes
        ]
        rows = max(0, min(steps, self.age[permit.worker] + steps - self.undrawable))
        verdict = Ledgers([self.ledger]).settle([Receipt(permit.serial, steps, rows)])
        if next(held for held in self.held if held.worker == permit.worker) is not permit:
            assert verdict is Verdict.EARLY
            return
        if self.in_turn and verdict is Verdict.EARLY:
            return
        assert verdict is Verdict.COUNTED
        assert permit is self.held[0] or not self.in_turn
        assert permit.unroll_id == self.counted[permit.worker]
        self.note_counted(permit, steps)
        self.held.remove(permit)
        self.void.append(permit)
        self.counted[permit.worker] += 1
        self.age[permit.worker] += steps
        for step in range(self.steps, self.steps + steps):
            self.pay.append((self.terms.intensity or 0) * (step >= self.terms.warmup_steps))
        self.steps += steps
        is_last = rows and self.steps >= self.terms.total_steps
        self.rows_missing = 0 if is_last else max(0, self.rows_missing - rows)

    def note_counted(self, permit, steps):
        pass

    @precondition(lambda self: self.held)
    @rule(pick=PICK)
    def give_back(self, pick):
        """As a worker does with its newest permit, if its simulators have given no step."""
        worker = self.held[pick % len(self.held)].worker
        *_, permit = (each for each in self.held if each.worker == worker)
        self.ledger.take_back(permit.serial)
        self.held.remove(permit)
        self.void.append(permit)

    @precondition(lambda self: self.void)
    @rule(pick=PICK)
    def give_back_too_late(self, pick):
        self.ledger.take_back(self.void[pick % len(self.void)].serial)

    @precondition(lambda self: self.void)
    @rule(pick=PICK)
    def deliver_again_or_too_late(self, pick):
        serial = self.void[pick % len(self.void)].serial
        assert Ledgers([self.ledger]).settle([Receipt(serial, 5, 5)]) is Verdict.REFUSED

    @rule(pick=PICK)
    def replace_worker(self, pick):
        worker = pick % self.wanted
        self.generations[worker] = self.generations.get(worker, -1) + 1
        self.ledger.join(worker, self.generations[worker])
        self.forget(worker)
        self.absent.discard(worker)
        assert not self.ledger.dismiss(worker, self.generations[worker])  # which comes too late
        with pytest.raises(ReplacedError):
            self.ledger.ask(worker, self.generations[worker] - 1)

    @rule(pick=PICK)
    def lose_worker(self, pick):
        if (worker := pick % len(self.generations)) == 0:
            return  # so that one is left
        assert self.ledger.dismiss(worker, self.generations[worker] + 1)
        self.forget(worker)
        self.absent.add(worker)
        for stale_call in (self.ledger.ask, self.ledger.join):
            with pytest.raises(ReplacedError):
                stale_call(worker, self.generations[worker])

    def forget(self, worker):
        self.void += [permit for permit in self.held if permit.worker == worker]
        self.held = [permit for permit in self.held if permit.worker != worker]
        self.asking = [other for other in self.asking if other != worker]
        self.age[worker] = 0

    @precondition(lambda self: not self.ledger.finished)
    @rule(
        intensity=st.sampled_from(INTENSITIES[1:-1]),
        total=st.integers(1, 60),
        workers=st.integers(1, 4),
    )
    def change(self, intensity, total, workers):
        self.overshot |= total < self.terms.total_steps  # it may be overshot already
        self.terms = replace(
            self.terms,
            intensity=self.terms.intensity and intensity,
            total_steps=total,
            workers_in_turn=workers if self.in_turn else None,
        )
        self.ledger.change(self.terms)
        self.wanted, self.turn = workers, self.turn % workers
        for worker in range(workers, len(self.generations)):
            self.lose_worker(worker)
        for worker in range(len(self.generations), workers):
            self.replace_worker(worker)

    @precondition(lambda self: not self.updating)
    @rule(lost_rows=st.sampled_from([0, 0, 1, 9]), more=st.sampled_from([0, 0, 3]))
    def save_and_restore(self, lost_rows, more):
        terms = self.terms
        self.terms = replace(
            terms,
            total_steps=min(60, terms.total_steps + more),
            lead_steps=terms.lead_steps + more,
            fragment_steps=terms.fragment_steps + bool(more),
            intensity=terms.intensity and (terms.intensity if lost_rows else Fraction(3, 2)),
        )
        state, self.ledger = unpack(pack(self.ledger.state())), Ledger(self.terms)
        self.ledger.restore(state)
        if not self.on_policy:
            self.ledger.await_rows(lost_rows)
            self.rows_missing = max(self.rows_missing, lost_rows)
        for worker, generation in self.generations.items():
            self.ledger.join(worker, generation)
            if worker in self.absent:
                self.ledger.dismiss(worker, generation + 1)
        self.void, self.held, self.asking = self.void + self.held, [], []

    @rule()
    def train(self):
        self.begin_or_finish_update()

    def begin_or_finish_update(self):
        if self.updating:
            self.ledger.finish_update()
            self.updating, self.updates = False, self.updates + 1
        else:
            self.updating = self.ledger.begin_update()
            assert not (self.rows_missing and self.updating)
            if self.updating and self.terms.intensity:
                needed = (self.updates + 1) * self.terms.batch_rows
                earned = itertools.accumulate(self.pay)
                step = next(step for step, rows in enumerate(earned, 1) if rows >= needed)
                assert self.ledger.earning_step == step

    @property
    def earned(self):
        return sum(self.pay)

    @invariant()
    def training_never_outruns_what_was_earned(self):
        assert (self.ledger.steps_sampled, self.ledger.updates) == (self.steps, self.updates)
        if self.terms.intensity:
            assert (self.updates + self.updating) * self.terms.batch_rows <= self.earned

    def progress(self):
        return len(self.serials), len(self.held), self.updates, self.updating

    def teardown(self):
        if not hasattr(self, "ledger"):
            return
        while not self.ledger.finished:
            before = self.progress()
            for worker in self.generations:
                self.ask(worker)
            self.grant()
            self.train()
            if self.held:
                self.deliver(pick=0, size=0)
            assert self.progress() != before, "deadlock"
            self.training_never_outruns_what_was_earned()

        terms = self.terms
        assert self.steps >= terms.total_steps
        assert not self.held
        if terms.intensity:
            assert self.updates == self.earned // terms.batch_rows
        if self.sizes != "long" and not self.overshot:
            assert self.steps < terms.total_steps + terms.fragment_steps


class OnPolicyRun(Run):
    on_policy = True

    def __init__(self):
        super().__init__()
        # Of the rounds that have finished.
        self.version = self.steps_in_rounds = self.earned_in_rounds = 0
        self.versions, self.waiting, self.worth, self.taken = {}, {}, {}, None  # by serial

    def check_gate(self):
        super().check_gate()
        self.versions[len(self.serials) + 1] = self.version

    def note_counted(self, permit, steps):
        if steps:  # a policy that has no part in a fragment has nothing to wait for
            self.waiting[permit.serial] = steps
        self.worth[permit.serial] = self.terms.intensity * steps

    @rule()
    def train(self):
        if self.taken is None:
            assert not self.ledger.begin_update()
            if begun := self.ledger.begin_round():
                self.take([fragment.serial for fragment in begun.fragments])
            return
        assert self.ledger.begin_round() is None
        finishing = self.updating
        self.begin_or_finish_update()
        if not (finishing or self.updating):
            self.ledger.finish_round()
            self.steps_in_rounds += sum(self.taken)
            self.version, self.taken = self.version + 1, None
            assert self.updates == self.earned_in_rounds // self.terms.batch_rows

    @rule()
    def train_for_a_whole_round(self):
        """Single updates would seldom let a permit grow old."""
        self.train()
        while self.taken is not None:
            self.train()

    def take(self, serials):
        terms = self.terms
        assert serials == sorted(self.waiting)[: len(serials)]
        self.taken = [self.waiting.pop(serial) for serial in serials]
        self.earned_in_rounds += sum(self.worth[serial] for serial in serials)
        lags = [self.version - self.versions[serial] for serial in serials]
        bound = math.ceil(terms.lead_steps / terms.round_steps)
        assert max(lags) <= bound
        is_last = self.steps >= terms.total_steps and not (self.held or self.waiting)
        assert sum(self.taken) >= terms.round_steps or is_last
        assert sum(self.taken[:-1]) < terms.round_steps or lags[-1] == bound

    @invariant()
    def nothing_is_lost_between_rounds(self):
        assert self.ledger.unspent_rows == self.earned - self.updates * self.terms.batch_rows
        assert self.ledger.rounds.waiting_steps.total() == sum(self.waiting.values())
        assert not (self.ledger.finished and (self.waiting or self.taken))

    def progress(self):
        return *super().progress(), self.version, self.taken


@pytest.mark.parametrize("examples", [40, slow(150)])
@pytest.mark.parametrize("machine", [Run, OnPolicyRun])
def test_the_ledger_keeps_its_guarantee_and_never_deadlocks(machine, examples):
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=80)
    )
