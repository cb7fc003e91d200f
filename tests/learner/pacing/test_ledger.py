"""The smallest case for each rule. A plain credit counter fails every one of them."""

from dataclasses import replace
from fractions import Fraction

import pytest

from paceline_learner.pacing.ledger import Ledger, Receipt, ReplacedError, Terms, Verdict
from paceline_learner.pacing.ledgers import Ledgers
from paceline_learner.pacing.waits import Waits


def make(workers=1, intensity=1, batch_rows=1, fragment_steps=1, **terms):
    ledger = Ledger(Terms(intensity and Fraction(intensity), batch_rows, fragment_steps, **terms))
    for worker in range(workers):
        ledger.join(worker, 0)
    return ledger


def grant(ledger):
    return next(iter(Ledgers([ledger]).grant()), None)


def request(ledger, worker=0, generation=0):
    ledger.ask(worker, generation)
    return grant(ledger)


def deliver(ledger, permit, steps=None, rows=None):
    steps = ledger.terms.fragment_steps if steps is None else steps
    return Ledgers([ledger]).settle(
        [Receipt(permit.serial, steps, steps if rows is None else rows)]
    )


def train(ledger):
    before = ledger.updates
    while ledger.begin_update():
        ledger.finish_update()
    return ledger.updates - before


def updates_by_round(ledger, rounds):
    counts = []
    for _ in range(rounds):
        deliver(ledger, request(ledger))
        counts.append(train(ledger))
    return counts


def test_two_steps_at_intensity_1000_earn_ten_updates_of_200_rows():
    ledger = make(intensity=1000, batch_rows=200, fragment_steps=2, warmup_steps=4)
    assert updates_by_round(ledger, 5) == [0, 0, 10, 10, 10]


def test_a_fraction_carries_over():
    ledger = make(intensity=100, batch_rows=256, fragment_steps=4)
    assert updates_by_round(ledger, 8) == [1, 2, 1, 2, 1, 2, 1, 2]


def test_decimal_intensities_are_exact():
    assert sum(updates_by_round(make(intensity="0.3", batch_rows=3), 10)) == 1


def test_only_the_part_of_a_fragment_past_warm_up_earns():
    assert updates_by_round(make(fragment_steps=4, warmup_steps=7), 3) == [0, 1, 4]


def test_warm_up_permits_go_out_together_and_say_so():
    ledger = make(workers=4, fragment_steps=2, warmup_steps=4)
    permits = [request(ledger, worker) for worker in range(4)]
    assert [permit and permit.warming_up for permit in permits] == [True, True, False, None]


def test_lockstep_holds_sampling_until_the_credit_is_spent():
    ledger = make(intensity=3)
    deliver(ledger, request(ledger))
    assert request(ledger) is None
    for _ in range(3):
        assert grant(ledger) is None
        assert ledger.begin_update()
        ledger.finish_update()
    assert grant(ledger)


def test_the_lead_bounds_how_far_sampling_runs_ahead():
    ledger = make(intensity=8, batch_rows=8, fragment_steps=2, lead_steps=6)
    while permit := request(ledger):
        deliver(ledger, permit)
    assert ledger.steps_sampled == 8


def test_permits_go_first_come_first_served():
    ledger, order = make(workers=3), []
    for worker in (2, 0, 1):
        ledger.ask(worker, 0)
    while permit := grant(ledger):
        order.append(permit.worker)
        deliver(ledger, permit)
        train(ledger)
    assert order == [2, 0, 1]


def test_a_short_fragment_closes_its_whole_permit():
    ledger = make(fragment_steps=2, total_steps=4)
    while permit := request(ledger):
        deliver(ledger, permit, steps=1)
        train(ledger)
    assert ledger.finished
    assert ledger.updates == 4


def test_one_permit_stays_open_until_a_row_can_be_drawn():
    ledger = make(total_steps=1)
    deliver(ledger, request(ledger), rows=0)
    assert train(ledger) == 0
    extra = request(ledger)
    assert request(ledger) is None
    deliver(ledger, extra)
    assert train(ledger) == 2
    assert ledger.finished


def test_permitted_steps_count_towards_total_steps():
    ledger = make(lead_steps=100, fragment_steps=2, total_steps=3)
    assert [bool(request(ledger)) for _ in range(3)] == [True, True, False]


def test_a_receipt_counts_once():
    ledger = make()
    permit = request(ledger)
    assert [deliver(ledger, permit) for _ in range(2)] == [Verdict.COUNTED, Verdict.REFUSED]
    assert ledger.steps_sampled == 1


def test_receipts_count_in_unroll_order():
    ledger = make(lead_steps=2)
    first, second = request(ledger), request(ledger)
    verdicts = [deliver(ledger, permit) for permit in (second, first, second)]
    assert verdicts == [Verdict.EARLY, Verdict.COUNTED, Verdict.COUNTED]


def test_a_replaced_worker_is_fenced_off_and_its_permits_return():
    ledger = make()
    deliver(ledger, request(ledger))
    train(ledger)
    lost = request(ledger)
    assert request(ledger) is None
    ledger.join(0, 1)

    assert grant(ledger) is None  # its queued request went with it
    for stale_call in (ledger.ask, ledger.join):
        with pytest.raises(ReplacedError):
            stale_call(0, 0)
    again = request(ledger, generation=1)
    assert (again.unroll_id, lost.unroll_id) == (1, 1)
    assert deliver(ledger, lost) is Verdict.REFUSED
    assert deliver(ledger, again) is Verdict.COUNTED


def test_a_skipped_update_spends_its_credit():
    ledger = make(intensity=2)
    deliver(ledger, request(ledger))
    ledger.begin_update()
    ledger.finish_update(skipped=True)
    assert (train(ledger), ledger.updates, ledger.updates_skipped) == (1, 2, 1)


def test_free_holds_nobody_back():
    ledger = make(intensity=None, warmup_steps=2, total_steps=50)
    permits = [request(ledger) for _ in range(50)]
    due = []
    for permit in permits:
        ledger.elapse(1)
        deliver(ledger, permit)
        due.append(ledger.updates_due(1000))
    assert due == [0, *[1000] * 48, 0]
    assert (ledger.earned, ledger.finished, ledger.bottleneck) == (0, True, None)


@pytest.mark.parametrize(
    ("sampling_s", "fetching_s", "updating_s", "bottleneck"),
    [(9, 1, 2, "workers"), (1, 9, 2, "replay"), (2, 1, 9, "learner")],
)
def test_the_ledger_names_the_bottleneck(sampling_s, fetching_s, updating_s, bottleneck):
    ledger = make()
    ledger.elapse(1000)  # start-up is nobody's fault
    assert ledger.bottleneck is None
    permit = request(ledger)
    ledger.elapse(sampling_s)
    deliver(ledger, permit)
    ledger.ask(0, 0)
    ledger.elapse(fetching_s)
    ledger.begin_update()
    ledger.elapse(updating_s)
    assert vars(ledger.waits) == {
        "learner_for_workers_s": sampling_s,
        "learner_for_replay_s": fetching_s,
        "learner_updating_s": updating_s,
        "workers_for_learner_s": fetching_s + updating_s,
    }
    assert ledger.bottleneck == bottleneck


# On-policy


def train_round(ledger):
    """The serials that the next round takes, and its updates; or None if none is due."""
    if (begun := ledger.begin_round()) is None:
        return None
    updates = train(ledger)
    ledger.finish_round()
    return [fragment.serial for fragment in begun.fragments], updates


def test_permits_go_on_until_a_round_is_full_though_an_update_is_earned():
    ledger = make(round_steps=2)
    deliver(ledger, request(ledger))
    assert (ledger.updates_due(1), train_round(ledger)) == (0, None)
    deliver(ledger, request(ledger))
    assert request(ledger) is None
    assert train_round(ledger) == ([1, 2], 2)
    assert grant(ledger).round == 1


def test_a_round_takes_whole_fragments_and_the_last_may_be_short():
    ledger = make(intensity="2.5", batch_rows=3, fragment_steps=2, round_steps=3, total_steps=10)
    rounds = []
    while not ledger.finished:
        deliver(ledger, request(ledger))
        rounds += filter(None, [train_round(ledger)])
    assert rounds == [([1, 2], 3), ([3, 4], 3), ([5], 2)]  # with 1, 2 and 1 rows left over


def test_a_round_waits_for_a_permit_at_the_lag_bound_and_takes_the_oldest_first():
    ledger = make(workers=2, round_steps=1, lead_steps=1)
    slow = request(ledger, 0)
    deliver(ledger, request(ledger, 1))
    assert train_round(ledger) == ([2], 1)
    deliver(ledger, request(ledger, 1))
    assert train_round(ledger) is None
    deliver(ledger, slow)
    assert [train_round(ledger), train_round(ledger)] == [([1], 1), ([3], 1)]


def test_a_round_takes_every_fragment_at_the_lag_bound():
    ledger = make(workers=3, round_steps=3)
    for permit in [request(ledger, worker) for worker in range(3)]:
        assert train_round(ledger) is None
        deliver(ledger, permit, steps=200)  # whole episodes
    assert train_round(ledger) == ([1, 2, 3], 600)


def test_time_within_a_round_is_booked_to_replay_and_then_to_the_learner():
    ledger = make(round_steps=1)
    permit = request(ledger)
    ledger.ask(0, 0)
    changes = [lambda: deliver(ledger, permit), ledger.begin_round, ledger.round_fetched]
    for seconds, change in zip([1, 2, 4, 8], [*changes, lambda: train(ledger)], strict=True):
        ledger.elapse(seconds)
        change()
    ledger.elapse(16)
    assert ledger.waits == Waits(24, 1, 6, 30)
    assert ledger.bottleneck == "learner"


def test_all_workers_refill_a_replay_that_was_lost():
    ledger = Ledger(Terms(Fraction(1), batch_rows=1, fragment_steps=10))
    for worker in range(9):
        ledger.join(worker, 0)
        ledger.ask(worker, 0)
    ledger.await_rows(45)
    Ledgers([ledger]).settle([Receipt(grant(ledger).serial, steps=10, rows=10)])
    assert len(list(iter(lambda: grant(ledger), None))) == 4


def test_the_bottleneck_is_that_of_late_and_begins_anew_with_a_change():
    ledger = Ledger(terms := Terms(Fraction(1), batch_rows=1, fragment_steps=1))
    ledger.join(0, 0)

    def cycle(sampling_s, training_s):
        ledger.ask(0, 0)
        permit = grant(ledger)
        ledger.elapse(sampling_s)
        Ledgers([ledger]).settle([Receipt(permit.serial, 1, 1)])
        ledger.ask(0, 0)
        ledger.begin_update()
        ledger.elapse(training_s)
        ledger.finish_update()
        ledger.queue.clear()
        return ledger.bottleneck

    assert [cycle(9, 1) for _ in range(100)] == 100 * ["workers"]
    assert [cycle(1, 9) for _ in range(4)][-1] == "learner"
    ledger.change(terms)
    assert (ledger.bottleneck, cycle(0.2, 0.1)) == (None, "workers")


def test_with_no_lead_a_raised_total_gives_no_permit_during_what_was_the_last_round():
    ledger = make(workers=2, round_steps=2, total_steps=1)
    deliver(ledger, request(ledger))
    assert ledger.begin_round()
    ledger.change(replace(ledger.terms, total_steps=9))
    assert not ledger.may_permit
