"""Shards as queues, over real gRPC."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import grpc
import psutil
import pytest

from paceline_core.data.fragment import Fragment
from paceline_core.data.wire import encode_fragment, encode_parts, parts_of
from paceline_core.rpc import transport as rpc
from paceline_learner.pacing.ledger import Terms
from paceline_learner.pacing.rounds import serials_by_shard
from paceline_protos.v1.learner_pb2 import WorkerId
from paceline_protos.v1.replay_pb2 import SampleRequest
from paceline_replay.server import queues
from paceline_replay.server.queues import FragmentQueue
from parts.collecting import COUNTER_SCHEMA, collect
from parts.serving import FREE, WORKER, permitted, send, serving
from running import wait_for

ROUNDS = Terms(Fraction(1), batch_rows=1, fragment_steps=4, lead_steps=99, round_steps=19)


@pytest.mark.parametrize(("message_bytes", "calls"), [(1 << 20, 2), (1, 5)])
def test_a_round_gets_its_fragments_whole_and_once(monkeypatch, message_bytes, calls):
    takes, take = [], FragmentQueue.take
    monkeypatch.setattr(FragmentQueue, "take", lambda *a: takes.append(1) or take(*a))
    monkeypatch.setattr(queues, "_MOST_BYTES_PER_CALL", message_bytes)
    with serving(ROUNDS, COUNTER_SCHEMA, [1, 1]) as served:
        served.learner.join(WORKER)
        experiences = collect(length=4)
        sent = [permitted(served, next(experiences)) for _ in range(6)]
        send(served, *sent)
        assert served.pacer.statuses()[0].shard_sizes == [12, 12]

        serials = serials_by_shard(served.training.wait_for_round().fragments)
        taken = served.shards.take(serials, COUNTER_SCHEMA)
        assert list(map(encode_fragment, taken)) == list(map(encode_fragment, sent[:5]))
        assert (len(takes), served.pacer.statuses()[0].shard_sizes) == (calls, [0, 4])

        send(served, sent[0], dataclasses.replace(sent[0], serial=99))  # neither is counted
        monkeypatch.setattr(rpc, "DEADLINE_S", 0.01)
        for serial in (sent[0].serial, 99):
            with pytest.raises(grpc.RpcError, match="lacks"):
                served.shards.take({0: [serial]}, COUNTER_SCHEMA)


def test_a_take_waits_for_a_fragment_that_is_on_its_way(monkeypatch):
    asked, holds = [], FragmentQueue.holds
    monkeypatch.setattr(FragmentQueue, "holds", lambda *a: asked.append(1) or holds(*a))
    with serving(ROUNDS, COUNTER_SCHEMA, [1]) as served, ThreadPoolExecutor() as pool:
        served.learner.join(WORKER)
        fragment = permitted(served, next(collect()))
        taking = pool.submit(served.shards.take, {0: [fragment.serial]}, COUNTER_SCHEMA)
        wait_for(lambda: asked)
        send(served, fragment)
        assert [each.serial for each in taking.result()] == [fragment.serial]


def test_a_round_that_waits_for_a_worker_begins_once_that_is_replaced():
    terms = dataclasses.replace(ROUNDS, fragment_steps=1, lead_steps=0, round_steps=2)
    with ThreadPoolExecutor() as pool, serving(terms, COUNTER_SCHEMA, [1], workers=2) as served:
        for worker in (WORKER, stuck := WorkerId(index=1)):
            served.learner.join(worker)
        served.learner.acquire_permit(stuck)
        send(served, permitted(served, next(collect())))
        waiting = pool.submit(served.training.wait_for_round)
        wait_for(lambda: served.pacer.due._waiters)
        served.learner.join(WorkerId(index=1, generation=1))
        assert serials_by_shard(waiting.result(60).fragments) == {0: [2]}


def test_a_queue_and_a_buffer_refuse_each_others_calls():
    with (
        serving(ROUNDS, COUNTER_SCHEMA, [1]) as served,
        pytest.raises(grpc.RpcError, match="queue"),
    ):
        served.shards.sample({0: SampleRequest(rows=1)})
    with serving(FREE, COUNTER_SCHEMA, [1]) as served, pytest.raises(grpc.RpcError, match="buffer"):
        served.shards.take({0: [1]}, COUNTER_SCHEMA)


def test_a_part_that_waits_does_not_hold_the_other_policies_in_memory():
    """A policy whose agents rarely act may wait through thousands of fragments."""
    queue, process = FragmentQueue(), psutil.Process()
    fragment = Fragment(0, 0, 0, 1, next(collect(length=1)), agents=["rare"])
    whole = encode_parts([fragment, dataclasses.replace(fragment, policy=1)])
    whole.parts[1].steps[0].data = bytes(4 << 20)
    data, before = whole.SerializeToString(), process.memory_info().rss
    for serial in range(50):
        parts = parts_of(type(whole).FromString(data))
        queue.add(dataclasses.replace(fragment, serial=serial), parts[0])
    assert process.memory_info().rss - before < 100 << 20
