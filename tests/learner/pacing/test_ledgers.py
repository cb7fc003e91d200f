"""Several policies' ledgers, driven together in random orders and on to their end."""

import math
import random
from collections import Counter
from fractions import Fraction

import pytest

from paceline_core.data.state import pack, unpack
from paceline_learner.pacing.ledger import Ledger, Receipt, Terms, Verdict
from paceline_learner.pacing.ledgers import Ledgers
from paceline_learner.pacing.totals import total_status
from paceline_protos.v1.learner_pb2 import Outcomes, PolicyLag, Status
from running import slow


class Run:
    """Keeps counts of its own. A policy's part of a fragment may be any size, or missing."""

    def __init__(self, seed, on_policy):
        self.rng = rng = random.Random(seed)
        self.workers, sizes = (
            rng.randint(1, 3),
            [rng.randint(1, 6) for _ in range(rng.randint(2, 4))],
        )
        common = {
            "intensity": Fraction(rng.choice(["0.3", "1", "7/3", "12.5"])),
            "batch_rows": rng.choice([1, 3, 20]),
            "warmup_steps": 0 if on_policy else rng.randint(0, 10),
            "lead_steps": rng.choice([0, 0, 5, 40]),
            "total_steps": rng.randint(1, 150),
            "round_steps": rng.randint(1, 20) if on_policy else None,
            "workers_in_turn": rng.choice([None, self.workers]),
        }
        self.terms = [
            Terms(fragment_steps=own, fragment_steps_of_others=sum(sizes) - own, **common)
            for own in sizes
        ]
        self.undrawable = 0 if on_policy else rng.choice([0, 0, 12])
        self.is_exact = rng.random() < 0.3
        self.steps, self.updates, self.updating = Counter(), Counter(), set()
        self.rounds, self.permitted_in, self.generation = Counter(), {}, 0
        self.run_steps = [[] for _ in sizes]  # at each of a policy's own steps
        self.start()

    def start(self, states=None):
        self.ledgers = Ledgers([Ledger(terms) for terms in self.terms])
        if states:
            self.ledgers.restore(states)
        self.held, self.asking, self.generations = [], set(), {}
        for worker in range(self.workers):
            self.replace(worker)

    def replace(self, worker):
        self.generations[worker] = self.generation = self.generation + 1
        self.ledgers.join(worker, self.generation)
        self.held = [permit for permit in self.held if permit.worker != worker]
        self.asking.discard(worker)

    def resume(self):
        if not self.updating:
            self.start([unpack(pack(ledger.state())) for ledger in self.ledgers.each])

    def sample(self, worker):
        if worker not in self.asking and sum(p.worker == worker for p in self.held) < 2:
            self.ledgers.ask(worker, self.generations[worker])
            self.asking.add(worker)
        if permits := self.ledgers.grant():
            assert len({(p.serial, p.worker, p.unroll_id, p.first_step) for p in permits}) == 1
            assert len(permits) == len(self.terms)
            self.asking.remove(permits[0].worker)
            self.held.append(permits[0])
            self.permitted_in[permits[0].serial] = self.rounds.copy()
        return bool(permits)

    def deliver(self, permit):
        steps = [terms.fragment_steps for terms in self.terms]
        if not self.is_exact:
            steps = [self.rng.choice([0, 1, own, own + 3]) for own in steps]
        rows = [max(0, min(n, self.steps[at] + n - self.undrawable)) for at, n in enumerate(steps)]
        verdict = self.ledgers.settle(
            [Receipt(permit.serial, *each) for each in zip(steps, rows, strict=True)]
        )
        if verdict is Verdict.COUNTED:
            self.held.remove(permit)
            before, whole = self.steps.total(), sum(steps)
            for run_steps, own in zip(self.run_steps, steps, strict=True):
                run_steps += [before + math.ceil(whole * (at + 1) / own) for at in range(own)]
            self.steps.update(dict(enumerate(steps)))
        return verdict is Verdict.COUNTED

    def train(self, policy):
        ledger = self.ledgers.each[policy]
        if policy in self.updating:
            ledger.finish_update()
            self.updating.remove(policy)
            self.updates[policy] += 1
        elif ledger.begin_update():
            self.updating.add(policy)
            assert (self.updates[policy] + 1) * ledger.terms.batch_rows <= self.earned(policy)
            step = ledger.earning_step
            assert ledger.in_run_steps(step) == self.run_steps[policy][step - 1]
        elif ledger.rounds and ledger.rounds.current:
            ledger.finish_round()
            self.rounds[policy] += 1
        elif begun := ledger.begin_round():
            last = begun.last_step
            assert ledger.in_run_steps(last) == self.run_steps[policy][last - 1]
            bound = math.ceil(ledger.terms.lead_steps / ledger.terms.round_steps)
            for fragment in begun.fragments:
                assert fragment.steps  # no shard holds a part without any
                assert self.rounds[policy] - self.permitted_in[fragment.serial][policy] <= bound
        else:
            return False
        return True

    def earned(self, policy):
        terms = self.terms[policy]
        return terms.intensity * max(0, self.steps[policy] - terms.warmup_steps)


@pytest.mark.parametrize("runs", [150, slow(3000)])
@pytest.mark.parametrize("on_policy", [False, True])
def test_each_policy_gets_just_what_its_own_steps_earned_and_none_deadlocks(on_policy, runs):
    for seed in range(runs):
        run = Run(seed, on_policy)
        rng, policies, workers = run.rng, range(len(run.terms)), range(run.workers)
        while not run.ledgers.finished:
            if (chance := rng.random()) < 0.01:
                run.resume()
            elif chance < 0.03:
                run.replace(rng.choice(workers))
            moves = [(run.sample, worker) for worker in workers]
            moves += [(run.deliver, permit) for permit in run.held]
            moves += [(run.train, policy) for policy in policies]
            rng.shuffle(moves)
            assert any(move(of) for move, of in moves * 2), f"seed {seed} deadlocks"

        terms = run.terms[0]
        for policy, ledger in enumerate(run.ledgers.each):
            assert run.updates[policy] == run.earned(policy) // terms.batch_rows
            assert (ledger.steps_sampled, ledger.position) == (run.steps[policy], run.steps.total())
        assert run.steps.total() >= terms.total_steps
        if run.is_exact and not run.undrawable:
            whole = terms.fragment_steps + terms.fragment_steps_of_others
            assert run.steps.total() < terms.total_steps + whole


def test_time_in_which_any_policy_trains_is_the_learners():
    first, second = (Ledger(Terms(1, 1, 1)) for _ in range(2))
    ledgers = Ledgers([first, second])
    ledgers.join(0, 0)
    ledgers.ask(0, 0)
    serial = ledgers.grant()[0].serial
    ledgers.settle([Receipt(serial, 0, 0), Receipt(serial, 3, 3)])
    ledgers.ask(0, 0)
    assert second.begin_update()
    ledgers.elapse(2)
    assert (first.waits.learner_updating_s, first.bottleneck) == (2, "learner")


def test_the_runs_status_sums_counts_and_weighs_means_by_agents():
    red = Status(steps_sampled=30, updates=3, episode_return_mean=1, worker_steps=[10, 20])
    red.MergeFrom(Status(losses={"loss": 1}, info_means={"won": 1, "hit": math.nan}))
    red.MergeFrom(Status(against_pool=Outcomes(wins=2), policy_lag=PolicyLag(mean=1, max=1)))
    blue = Status(steps_sampled=10, updates=1, episode_return_mean=5, worker_steps=[4, 6])
    blue.MergeFrom(Status(episode_length_mean=7, info_means={"won": 0, "hit": 2}))
    blue.MergeFrom(Status(against_pool=Outcomes(wins=1, losses=4)))
    total = total_status({"red": red, "blue": blue}, agents=[3, 1])
    assert (total.steps_sampled, total.updates, total.worker_steps) == (40, 4, [14, 26])
    assert (total.episode_return_mean, total.episode_length_mean) == (2, 7)
    assert (dict(total.info_means), dict(total.losses)) == ({"won": 0.75, "hit": 2}, {})
    assert (total.against_pool, total.policy_lag.max) == (Outcomes(wins=3, losses=4), 1)
    assert not total.HasField("training_intensity")
    assert [(own.policy, own.updates) for own in total.policies] == [("red", 3), ("blue", 1)]
