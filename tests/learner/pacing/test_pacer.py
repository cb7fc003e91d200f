"""The ledger as the learner's threads and callers meet it."""

import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import grpc
import pytest

from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Connection
from paceline_learner.off_policy.loop import train_on_prefetched
from paceline_learner.pacing.ledger import Ledger, Terms
from paceline_learner.pacing.pacer import Account, Pacer
from paceline_learner.pacing.policy_pacer import PolicyPacer
from paceline_learner.pacing.stats import Stats
from paceline_learner.serving.service import LearnerService
from paceline_protos.v1 import learner_pb2 as pb
from paceline_protos.v1.learner_pb2_grpc import LearnerServiceStub
from parts.serving import CREDENTIALS, FREE, WORKER, serving
from running import wait_for


def terms(intensity=1, **others):
    return Terms(Fraction(intensity), batch_rows=1, fragment_steps=1, **others)


def receipt(permit):
    return pb.SettleRequest(serial=permit.serial, steps=1, rows=1)


def update(pacer):
    assert pacer.begin_update()
    pacer.finish_update()


def test_weights_are_fresh_serialised_once_and_sent_only_to_those_who_lack_them():
    dumps = itertools.count(1)
    with serving(terms(5, warmup_steps=1), dump_weights=lambda: b"%d" % next(dumps)) as served:
        learner = served.learner
        learner.join(WORKER)
        first = learner.acquire_permit(WORKER)
        learner.settle(receipt(first))
        second = learner.acquire_permit(WORKER, first)
        learner.settle(receipt(second))
        for _ in range(5):
            update(served.training)
        third = learner.acquire_permit(WORKER, second)
    given = [(permit.unroll_id, *permit.policies) for permit in (first, second, third)]
    assert [(unroll, own.weights, own.exploration.uniform) for unroll, own in given] == [
        (0, b"1", True),
        (1, b"", False),
        (2, b"2", False),
    ]


def test_calls_are_answered_while_weights_are_serialised():
    statuses, learners = [], []

    def dump():
        statuses.extend(learner.status(deadline_s=20).updates for learner in learners)
        return b"weights"

    with serving(terms(), dump_weights=dump) as served:
        learners.append(served.learner)
        served.learner.join(WORKER)
        served.learner.settle(receipt(served.learner.acquire_permit(WORKER)))
        update(served.training)
    assert statuses == [1]


def test_the_learner_keeps_no_copy_of_the_weights_that_it_sent_to_a_worker(monkeypatch):
    sent, permit = [], LearnerService._permit

    async def watched(*arguments):
        sent.append(await permit(*arguments))
        return sent[0]

    monkeypatch.setattr(LearnerService, "_permit", watched)
    with serving(terms()) as served:
        served.learner.join(WORKER)
        assert served.learner.acquire_permit(WORKER).policies[0].weights == b"weights"
        only_listed = [pb.AcquirePermitResponse()]
        wait_for(lambda: sys.getrefcount(sent[0]) == sys.getrefcount(only_listed[0]))


def test_a_learner_that_closes_before_its_workers_prints_no_traceback(capfd):
    with contextlib.ExitStack() as clients, serving(FREE, workers=50) as served:
        for index in range(50):
            client = LearnerClient(served.peers.learner, CREDENTIALS)
            clients.callback(client.close)
            client.join(worker := pb.WorkerId(index=index))
            client.acquire_permit(worker)
    assert "Traceback" not in capfd.readouterr().err


def test_a_waiting_worker_holds_no_thread():
    with serving(terms(), workers=200) as served:
        connection = Connection(served.peers.learner, CREDENTIALS)
        stub, calls = LearnerServiceStub(connection.channel), []
        threads = threading.active_count()
        for index in range(200):
            served.learner.join(worker := pb.WorkerId(index=index))
            request = pb.AcquirePermitRequest(worker=worker)
            calls.append(stub.AcquirePermit(iter([request]), metadata=connection.metadata))
        wait_for(lambda: len(served.ledger.queue) == 199)
        wait_for(lambda: threading.active_count() <= threads + 2)  # gRPC's own, for this client

        served.pacer.halt()
        assert sum(next(call).training_ended for call in calls) == 199
        connection.close()


def test_an_early_receipt_waits_for_its_turn():
    with serving(terms(lead_steps=5)) as served:
        served.learner.join(WORKER)
        permits = [served.learner.acquire_permit(WORKER) for _ in range(3)]
        early = [served.pacer.settle(receipt(permit)) for permit in permits[:0:-1]]
        assert not any(verdict.done() for verdict in early)
        assert served.learner.settle(receipt(permits[0])).number == 1
        assert [verdict.result(0).number for verdict in early] == [3, 2]


def test_a_replaced_worker_is_refused_while_it_waits():
    with serving(terms()) as served, ThreadPoolExecutor() as pool:
        served.learner.join(WORKER)
        served.learner.acquire_permit(WORKER)
        waiting = pool.submit(served.learner.acquire_permit, WORKER)
        wait_for(lambda: served.ledger.queue)
        served.learner.join(successor := pb.WorkerId(index=0, generation=1))
        with pytest.raises(grpc.RpcError, match="FAILED_PRECONDITION"):
            waiting.result()
        assert served.learner.acquire_permit(successor).unroll_id == 0


@pytest.mark.parametrize(("per_call", "calls"), [(32, [32, 32, 32, 4]), (1, [1] * 100)])
def test_prefetch_is_bounded_draws_only_what_is_earned_and_returns_errors(per_call, calls):
    with serving(terms(100, total_steps=1)) as served:
        served.learner.join(WORKER)
        served.learner.settle(receipt(served.learner.acquire_permit(WORKER)))
        fetched, returned, numbers = [], [], itertools.count()

        def fetch(due, errors):
            returned.extend(errors)
            assert returned == list(range(sum(fetched[:-1])))
            fetched.append(due.updates)
            assert due.rows_counted == [1]
            assert sum(fetched) - served.ledger.updates <= 2 * per_call
            return list(itertools.islice(numbers, due.updates))

        train_on_prefetched(
            served.training, fetch, per_call, lambda n: update(served.training) or n
        )
        assert fetched == calls
        assert served.pacer.end_reason == "total_steps"


@pytest.mark.parametrize(
    ("total_steps", "stop_return", "max_time_s", "left_s"),
    [(1100, None, 999, 250), (1100, None, 30, 28), (1100, 5, 999, 10), (None, None, 999, 10)],
)
def test_the_time_left_is_guessed_where_a_run_may_end_at_any_time(
    total_steps, stop_return, max_time_s, left_s
):
    ledger = Ledger(Terms(Fraction(4), 8, 1, warmup_steps=100, total_steps=total_steps))
    ledger.waits.learner_updating_s = 2
    account = Account(ledger, Stats(1, [1], 1), lambda _: None)
    pacer = PolicyPacer(Pacer([account], stop_return), account)
    assert pacer.training_left_s(0.5, max_time_s) == left_s


def test_the_rush_of_many_workers_at_the_start_is_soon_forgotten():
    ledger = Ledger(Terms(Fraction(4), 8, 1))
    account = Account(ledger, Stats(256, [1], 1), lambda _: None)
    training, found = PolicyPacer(pacer := Pacer([account], None), account), []
    for worker in range(256):
        pacer.join(worker, 0)
    for second in range(6):
        ledger.waits.learner_updating_s += 1
        ledger.waits.workers_for_learner_s += second >= 2
        found.append(training.busy_workers())
    assert (found[:2], found[3:]) == ([256, 256], [0, 0, 0])
