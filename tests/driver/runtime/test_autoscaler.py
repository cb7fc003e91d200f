"""The count of workers against simulated runs, which the real ledger paces on a simulated clock."""

import heapq
import itertools
import math
import random
from dataclasses import dataclass, field, replace
from fractions import Fraction

import pytest

from paceline.runtime.autoscaler import Autoscaler, Window
from paceline_learner.pacing.ledger import Ledger, Receipt, Terms
from paceline_protos.v1.learner_pb2 import Status, Waits
from running import slow

STEPS = 10  # in a fragment, which earns one update at intensity 1
MOST = 32
REPLAY = Terms(1, STEPS, STEPS, lead_steps=2 * STEPS * MOST, lead_steps_per_worker=2 * STEPS)
LOCKSTEP = Terms(1, STEPS, STEPS, round_steps=MOST * STEPS)
AHEAD = replace(LOCKSTEP, round_steps=16 * STEPS, lead_steps=16 * STEPS)


@dataclass
class Plant:
    terms: Terms = REPLAY
    fragment_s: float = 1.0
    update_s: float = 0.15
    cores: float = math.inf  # that the workers share
    room: int = MOST  # for workers; any more are not placed
    start_s: float = 1.0
    noise: float = 0.02
    poll_s: float = 0.25
    seed: int = 0
    fixed: int | None = None
    history: list = field(default_factory=list)  # of times and counts

    def __post_init__(self):
        self.ledger, self.scaler = Ledger(self.terms), Autoscaler(1, MOST)
        self.now, self.restarts, self.steps, self.lives = 0.0, 0, [0] * MOST, {}
        self._events, self._order, self._is_updating = [], itertools.count(1), False
        self._chance, self._stalled = random.Random(self.seed), {}
        self._after(0, self._poll)

    @property
    def workers(self):
        return self.fixed or self.scaler.workers

    @property
    def counts(self):
        return [count for _, count in self.history]

    def run(self, seconds):
        """Returns the updates a second."""
        end, updates = self.now + seconds, self.ledger.updates
        while self._events[0][0] < end:
            at, _, act, arguments = heapq.heappop(self._events)
            self.ledger.elapse(at - self.now)
            self.now = at
            act(*arguments)
            self._work()
        return (self.ledger.updates - updates) / seconds

    def stall(self, seconds, of):
        """No such work ends for that long, as during a checkpoint or while a shard is lost."""
        self._stalled = dict.fromkeys(of, self.now + seconds)

    def _after(self, seconds, act, *arguments):
        at = max(self.now + seconds, self._stalled.get(act.__name__, 0))
        heapq.heappush(self._events, (at, next(self._order), act, arguments))

    def _noisy(self, seconds):
        return seconds * self._chance.lognormvariate(-(self.noise**2) / 2, self.noise)

    def _poll(self):
        ledger = self.ledger
        status = Status(
            steps_sampled=ledger.steps_sampled,
            steps_trained=ledger.steps_trained,
            updates=ledger.updates,
            fragments=ledger.steps_sampled // STEPS,
            training_rounds=ledger.rounds.finished if ledger.rounds else 0,
            target_intensity=ledger.terms.intensity,
            worker_steps=self.steps,
            restarts=self.restarts,
            waits=Waits(**vars(ledger.waits)),
        )
        self.scaler.observe(status, self.now)
        if self.counts[-1:] != [self.workers]:
            self.history.append((self.now, self.workers))
        placed = set(range(min(self.workers, self.room)))
        for worker in self.lives.keys() - placed:
            del self.lives[worker]
            ledger.dismiss(worker, next(self._order))
        for worker in placed - self.lives.keys():
            self.lives[worker] = life = next(self._order)
            self._after(self._noisy(self.start_s), self._join, worker, life)
        self._after(self.poll_s, self._poll)

    def _join(self, worker, life):
        if self.lives.get(worker) == life:
            self.ledger.join(worker, life)
            self.ledger.ask(worker, life)

    def _work(self):
        ledger = self.ledger
        if not self._is_updating:
            while ledger.rounds and ledger.rounds.current and not ledger.updates_due(1):
                ledger.finish_round()
            if ledger.begin_round():
                ledger.round_fetched()
            if ledger.begin_update():
                self._is_updating = True
                self._after(self._noisy(self.update_s), self.update)
        given = []
        while ledger.queue and ledger.may_permit:
            given.append(ledger.give())
        for permit in given:
            seconds = self.fragment_s * max(1, len(ledger.open_permits) / self.cores)
            self._after(self._noisy(seconds), self.deliver, permit)

    def update(self):
        self._is_updating = False
        self.ledger.finish_update()

    def deliver(self, permit):
        if permit.serial in self.ledger.open_permits:
            self.ledger.count(Receipt(permit.serial, STEPS, STEPS))
            self.steps[permit.worker] += STEPS
            self.ledger.ask(permit.worker, self.lives[permit.worker])


# Each with the counts among which the best fixed one is, and the most that it should settle on.
PLANTS = {
    "an env that sleeps": ({}, [7, 14], 9),
    "one that all workers cannot keep up with": ({"fragment_s": 8}, [MOST], MOST),
    "a learner that limits": ({"fragment_s": 0.05}, [1, 2], 1),
    "too few cores": ({"cores": 3, "update_s": 0.01}, [3, 6], 4),
    "one core": ({"cores": 1, "update_s": 0.01}, [1, 2], 1),
    "lockstep": ({"terms": LOCKSTEP, "fragment_s": 1, "update_s": 0.1}, [MOST], MOST),
    "lockstep with a slow learner": ({"terms": LOCKSTEP, "fragment_s": 0.01}, [MOST], 2),
    "lockstep on few cores": ({"terms": LOCKSTEP, "cores": 4, "update_s": 0.1}, [4, MOST], 4),
    "rounds with a lead": ({"terms": AHEAD}, [8, 16], 10),
    "no lead": ({"terms": Terms(1, STEPS, STEPS)}, [1, 4], 1),
    "slow starts": ({"start_s": 30}, [7, 14], 9),
    "very long fragments": ({"fragment_s": 300, "update_s": 45, "poll_s": 20}, [7, 14], 9),
    "a long warm-up": ({"terms": replace(REPLAY, warmup_steps=20_000)}, [7, 14], 9),
    "noise": ({"noise": 0.4}, [7, 14], 12),
}


QUICK = ["an env that sleeps", "a learner that limits", "one core", "lockstep with a slow learner"]


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 5))])
@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in PLANTS])
def test_it_settles_within_a_tenth_of_the_best_fixed_count(name, seed):
    traits, rivals, most = PLANTS[name]
    span_s = 300 * max(1, traits.get("fragment_s", 1) / 3)

    def steady_rate(plant, after_s):
        plant.run(after_s)
        return plant.run(span_s)

    fixed = [Plant(**traits | {"fixed": count, "poll_s": span_s}) for count in rivals]
    best = max(steady_rate(plant, span_s) for plant in fixed)
    rate = steady_rate(plant := Plant(**traits, seed=seed), span_s)
    assert rate >= 0.9 * best, plant.history
    ends = [*(at for at, _ in plant.history[1:]), plant.now]
    held = [
        (end - max(at, span_s), count) for (at, count), end in zip(plant.history, ends, strict=True)
    ]
    assert max(held)[1] <= most, plant.history
    assert sum(at > span_s for at, _ in plant.history) <= 2, plant.history


def settled(**traits):
    (plant := Plant(**traits)).run(60)
    return plant


def test_it_grows_quickly_and_then_stands_still():
    (plant := Plant(fragment_s=0.25, update_s=0.02)).run(200)
    assert plant.counts == [1, 2, 4, 8, 14]
    assert plant.history[-1][0] < 25


@pytest.mark.parametrize(("terms", "left"), [(REPLAY, 1), (AHEAD, 1), (LOCKSTEP, 12)])
def test_it_releases_workers_once_the_learner_is_slower(terms, left):
    plant = settled(terms=terms, fragment_s=0.1, update_s=0.005 if terms is LOCKSTEP else 0.015)
    assert plant.workers >= 7
    plant.update_s = 0.4
    plant.run(100)
    assert plant.workers <= left


def test_it_follows_the_intensity_both_ways_also_in_small_steps():
    plant = settled()
    for _ in range(3):
        for intensity, workers in [(12, 1), (1, 8)]:
            plant.ledger.change(replace(REPLAY, intensity=intensity))
            plant.run(70)
            assert plant.workers in (workers - 1, workers)
    for percent in range(100, 400):
        plant.ledger.change(replace(REPLAY, intensity=Fraction(percent, 100)))
        plant.run(1)
    assert plant.workers <= 3


def test_trials_that_gain_nothing_become_rare_until_something_changes():
    (plant := Plant(cores=2, update_s=0.01)).run(2000)
    assert plant.counts == [1, 2, *[4, 2] * 4]
    plant.fragment_s, plant.cores = 2, math.inf
    plant.run(150)
    assert plant.workers == MOST


def test_workers_without_room_stay_wanted_but_do_not_multiply():
    plant = settled(room=3)
    plant.run(300)
    assert plant.counts == [1, 2, 4]
    plant.room = MOST
    plant.run(60)
    assert plant.workers == 8


def test_workers_without_room_are_given_up_once_the_others_are_enough():
    plant = settled(room=3)
    plant.fragment_s = 0.4
    plant.run(20)
    assert plant.counts == [1, 2, 4, 3]


@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.parametrize("stalled", [["update"], ["deliver"], ["update", "deliver"]])
def test_a_stall_decides_nothing(stalled, restarts):
    plant = settled()
    before = list(plant.history)
    for seconds in (2, 5, 20, 60):
        plant.restarts += restarts
        plant.stall(seconds, stalled)
        plant.run(seconds + 20)
    assert plant.history == before


def test_it_keeps_within_its_bounds():
    assert [Autoscaler(workers, 4).workers for workers in (0, 3, 9)] == [1, 3, 4]


def test_rounds_without_an_update_make_no_window():
    """At a low intensity its rate would be 0, by which the gain of a trial is divided."""
    first = Status(target_intensity=0.1, training_rounds=10, updates=1, steps_trained=8)
    last = Status(target_intensity=0.1, training_rounds=14, updates=1, steps_trained=8)
    last.fragments, last.steps_sampled, last.waits.learner_for_workers_s = 4, 32, 5
    assert Window.between(first, last, workers=1) is None
    last.updates, last.steps_trained = 3, 24
    assert Window.between(first, last, workers=1).rate == 32 / 5
