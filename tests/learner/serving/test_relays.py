"""Shards that take the calls of many workers off the learner."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import grpc
import pytest

from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.relay import Relay
from paceline_core.rpc.transport import LOOPBACK, Credentials
from paceline_learner.pacing.ledger import Terms
from paceline_learner.serving.relays import Exchanges
from paceline_protos.v1 import learner_pb2 as pb
from parts.serving import CREDENTIALS, FREE, serving
from running import wait_for

WORKERS = [pb.WorkerId(index=index) for index in range(40)]


def receipt(permit):
    return pb.SettleRequest(serial=permit.serial, steps=1, rows=1)


@contextlib.contextmanager
def relayed(terms=FREE, **more):
    """A learner with 40 workers and a relay, and each worker's last permit, which is settled."""
    with serving(terms, workers=len(WORKERS), **more) as served:
        relay = Relay(served.peers.learner, CREDENTIALS, LOOPBACK)
        with contextlib.closing(relay):
            for worker in WORKERS:
                served.learner.join(worker)
            for _ in range(2):  # the first makes it a relay, and the second tells the learner where
                relay.settle(receipt(served.learner.acquire_permit(WORKERS[0])))
            permits = [served.learner.acquire_permit(worker) for worker in WORKERS]
            with ThreadPoolExecutor(len(WORKERS)) as threads:
                assert all(v.number for v in threads.map(relay.settle, map(receipt, permits)))
            yield served, relay, permits


def test_many_workers_are_counted_exactly_in_few_messages_and_get_weights_passed_on(monkeypatch):
    responses, answer, dumps = [], Exchanges.answer, iter(range(10**6))

    async def watched(*arguments):
        responses.append(response := await answer(*arguments))
        return response

    def work(worker, permit):
        held = permit.policies[0].weights
        while not (permit := served.learner.acquire_permit(worker, permit)).training_ended:
            (acting,) = permit.policies
            held = acting.weights or held
            assert int(held) == acting.weights_version - 1
            assert relay.settle(receipt(permit)).number

    monkeypatch.setattr(Exchanges, "answer", watched)
    terms = Terms(Fraction(1, 3), 2, 1, lead_steps=80, total_steps=300)
    with (
        ThreadPoolExecutor(len(WORKERS)) as threads,
        relayed(terms, dump_weights=lambda: b"%d" % next(dumps)) as (served, relay, permits),
    ):
        working = [threads.submit(work, *each) for each in zip(WORKERS, permits, strict=True)]
        for each in working:
            each.add_done_callback(lambda _: served.pacer.halt())  # only early if it has failed
        while served.training.wait_for_updates(served.ledger.updates, 1).updates:
            assert served.training.begin_update()
            served.training.finish_update()
        for each in working:
            each.result()
    assert (served.ledger.steps_sampled, served.ledger.updates) == (300, 50)
    assert sum(len(each.verdicts) for each in responses) == 300 - 1
    assert sum(len(each.permits) for each in responses) == 300 - 42 + len(WORKERS)
    assert max(len(each.permits) for each in responses) > 1
    assert not any(p.policies[0].weights for r in responses for p in r.permits.values() if p.serial)


def test_a_permit_that_is_lost_with_its_relay_is_given_again():
    with relayed() as (served, relay, (last, *_)):
        lost = served.learner.acquire_permit(WORKERS[0], last)
        relay.close()
        again = served.learner.acquire_permit(WORKERS[0], last)
        assert (again.serial, again.unroll_id) == (lost.serial, lost.unroll_id)
        assert list(served.ledger.open_permits) == [lost.serial]
        wait_for(lambda: not served.learner.acquire_permit(WORKERS[0], last).relay)


def test_a_worker_that_waits_at_a_lost_relay_keeps_its_place():
    terms = Terms(Fraction(1), 1, 1, warmup_steps=41, lead_steps=80)
    with ThreadPoolExecutor(1) as thread, relayed(terms) as (served, relay, (last, *_)):
        served.pacer.change([Terms(Fraction(1), 1, 1, warmup_steps=41, lead_steps=0)])
        coming = thread.submit(served.learner.acquire_permit, WORKERS[0], last)
        wait_for(lambda: served.ledger.queue)
        relay.close()
        assert served.training.begin_update()
        served.training.finish_update()
        assert [coming.result().serial] == list(served.ledger.open_permits)
        assert not served.ledger.queue


def test_no_worker_is_sent_to_a_relay_whose_shard_has_been_replaced():
    """One that vanishes with its machine never ends its stream."""
    with (
        relayed() as (served, lost, (last, *_)),
        contextlib.closing(Relay(served.peers.learner, CREDENTIALS, LOOPBACK)) as fresh,
    ):
        for _ in range(2):
            fresh.settle(receipt(served.learner.acquire_permit(WORKERS[0])))
        (address,) = {served.learner.acquire_permit(worker).relay for worker in WORKERS}
        assert address not in ("", last.relay)
        lost.close()
        assert served.learner.acquire_permit(WORKERS[0]).relay == address


def test_a_relay_serves_neither_a_replaced_worker_nor_a_stranger():
    with relayed() as (served, _, (last, *_)):
        stranger = LearnerClient(last.relay, Credentials("another token"))
        with contextlib.closing(stranger), pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            stranger.acquire_permit(WORKERS[0])
        served.learner.join(pb.WorkerId(index=0, generation=1))
        with pytest.raises(grpc.RpcError, match="not at generation 0"):
            served.learner.acquire_permit(WORKERS[0], last)


@pytest.mark.parametrize(("workers", "lead", "wanted"), [(40, 80, 1), (32, 80, 0), (40, 4, 0)])
def test_relays_are_wanted_only_where_many_workers_may_be_at_work(workers, lead, wanted):
    with serving(Terms(Fraction(1), 1, 1, lead_steps=lead), workers=workers) as served:
        for worker in WORKERS[:workers]:
            served.learner.join(worker)
        permit = served.learner.acquire_permit(WORKERS[0])
        assert served.learner.settle(receipt(permit)).relay_wanted == wanted
