"""Shards and their clients, over real gRPC."""

import contextlib
import dataclasses
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from paceline_core.data.fragment import Schema
from paceline_core.data.wire import encode_fragment
from paceline_core.roles.addresses import VACANT, ShardAddresses
from paceline_core.roles.role import Peers
from paceline_core.rpc import transport as rpc
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Connection, Credentials
from paceline_core.spaces.columns import ColumnType
from paceline_protos.v1.fragment_pb2 import Fragment
from paceline_protos.v1.learner_pb2 import WorkerId
from paceline_protos.v1.replay_pb2 import InsertRequest, RefillRequest, SampleRequest
from paceline_protos.v1.replay_pb2_grpc import ReplayServiceStub
from paceline_replay.client.connection import ShardClient
from paceline_replay.client.shards import OutboxReader, PrioritizedReader, Shards, UniformReader
from paceline_replay.server import queues, shard
from parts.collecting import COUNTER_SCHEMA, collect
from parts.serving import CREDENTIALS, FREE, WORKER, permitted, send, serving
from running import wait_for


def draw(served, count, capacities, schema=COUNTER_SCHEMA, counted=None):
    reader = UniformReader(served.shards, schema.transitions, capacities, np.random.default_rng(0))
    return reader.draw(count, counted or served.stats.shard_rows)


def test_draws_are_uniform_over_shards_of_very_unequal_size():
    capacities = [100, 100, 40]  # they will hold 2, 18 and, having overflowed, 40 steps
    with serving(FREE, COUNTER_SCHEMA, capacities) as served:
        served.learner.join(WORKER)
        for index, steps in enumerate([2, 18, 70]):
            experience = next(collect(length=steps, lengths=[1000], env_index=index))
            send(served, permitted(served, experience))
        assert served.stats.shard_sizes == [len(store) for store in served.stores] == [2, 18, 40]
        rows = draw(served, 60_000, capacities)

    np.testing.assert_array_equal(rows["next_obs"], rows["obs"] + [0, 0, 1])
    for stretch in (rows["obs"], rows["obs"][:3000], rows["obs"][-3000:]):  # any batch is fair
        _, counts = np.unique(stretch, axis=0, return_counts=True)
        expected = len(stretch) / 60
        assert len(counts) == 60
        assert ((counts - expected) ** 2 / expected).sum() < 98.3  # chi-square(59) at 0.999


def test_only_counted_fragments_are_stored():
    with serving(FREE, COUNTER_SCHEMA, [100]) as served:
        served.learner.join(WORKER)
        fragments = collect(length=4)
        first, late = permitted(served, next(fragments)), permitted(served, next(fragments))
        send(served, first, first, dataclasses.replace(late, serial=999))
        served.learner.join(WorkerId(index=0, generation=1))
        send(served, late)
        assert len(served.stores[0]) == served.ledger.steps_sampled == 4


def test_context_is_not_counted():
    with serving(FREE, COUNTER_SCHEMA, [100]) as served:
        served.learner.join(WORKER)
        fragments = collect(length=2, context=2, lengths=[5])
        send(served, *(permitted(served, next(fragments)) for _ in range(3)))
        status = served.learner.status()
    assert (status.steps_sampled, status.episodes, status.episode_length_mean) == (6, 1, 5)
    assert (status.episode_return_mean, status.reward_sum) == pytest.approx((1.5, 1.6))


def test_a_draw_waits_for_rows_that_were_counted_but_are_not_yet_stored():
    with serving(FREE, COUNTER_SCHEMA, [100]) as served, ThreadPoolExecutor() as pool:
        served.learner.join(WORKER)
        fragments = collect(length=1, lengths=[9])
        send(served, permitted(served, next(fragments)))
        drawing = pool.submit(draw, served, 200, [100], counted=[2])
        with pytest.raises(TimeoutError):
            drawing.result(timeout=0.3)
        send(served, permitted(served, next(fragments)))
        assert set(drawing.result()["obs"][:, 2]) == {0, 1}


def test_a_malformed_fragment_is_neither_counted_nor_stored():
    with serving(FREE, COUNTER_SCHEMA, [100]) as served:
        served.learner.join(WORKER)
        experience, told = next(collect()), threading.Event()
        experience.steps["reward"] = experience.steps["reward"][1:]
        with pytest.raises(grpc.RpcError, match="malformed fragment: reward"):
            send(served, permitted(served, experience), on_error=told.set)
        assert told.wait(60)
        assert len(served.stores[0]) == served.ledger.steps_sampled == 0


def test_a_driver_that_is_behind_holds_inserts_back_and_then_gets_all_in_order(monkeypatch):
    monkeypatch.setattr(queues, "_OUTBOX_FRAGMENTS", 2)
    with (
        serving(FREE, COUNTER_SCHEMA, [99] * 3, outbox=lambda: queues.Outbox(True)) as served,
        ThreadPoolExecutor() as pool,
    ):
        served.learner.join(WORKER)
        fragments = [permitted(served, each) for each in itertools.islice(collect(), 20)]
        sending = pool.submit(send, served, *fragments[:10], *fragments[9:])  # one comes twice
        wait_for(lambda: served.stats.fragments == 6)
        with pytest.raises(TimeoutError):
            sending.result(timeout=0.5)
        assert served.stats.fragments == 6

        got = []
        with contextlib.closing(OutboxReader(served.peers.shards, CREDENTIALS)) as feed:
            wait_for(lambda: got.extend(feed.arrivals()) or len(got) >= 20)
        sending.result()
    assert [Fragment.FromString(data).unroll_id for data in got] == list(range(20))


def test_a_fragment_offered_again_gets_its_first_verdict_also_while_none_is_counted():
    with (
        serving(FREE, COUNTER_SCHEMA, [100]) as served,
        contextlib.closing(ShardClient(served.peers.shards[0], CREDENTIALS)) as client,
    ):
        served.learner.join(WORKER)
        for experience in itertools.islice(collect(length=2), 2):
            _, first = client.insert(fragment := permitted(served, experience))
        with served.pacer.paused():
            assert client.insert(fragment)[1] == first
        served.pacer.halt()
        assert client.insert(fragment)[1] == first
        assert (first.number, first.place) == (2, 1)
        assert len(served.stores[0]) == served.ledger.steps_sampled == 4


def test_a_call_waits_for_a_replacement_only_while_one_may_come():
    with serving(FREE, COUNTER_SCHEMA, [100]) as served, ThreadPoolExecutor() as pool:
        addresses, revisions = ShardAddresses(()), itertools.count()

        def tell(address, patience_s):
            addresses.follow(Peers("", (address,), (), patience_s, next(revisions)))

        def waiting():
            tell(VACANT, 1)
            call = pool.submit(shards.inventories, [0])
            wait_for(lambda: shards._clients[0]._changed._waiters)
            return call

        tell(VACANT, 1)
        shards = Shards(addresses, CREDENTIALS)
        call = waiting()
        tell(served.peers.shards[0], 1)
        addresses.follow(Peers("", (VACANT,)))  # an older message, which has been overtaken
        assert call.result(60) == shards.inventories([0]) == served.shards.inventories([0])
        for give_up in (lambda: tell(VACANT, 0), shards.close):
            call = waiting()
            give_up()
            assert isinstance(call.exception(60), grpc.RpcError)


def test_more_workers_than_a_shard_has_threads_are_all_served(monkeypatch):
    monkeypatch.setattr(rpc, "_SERVER_THREADS", 2)
    monkeypatch.setattr(shard, "_MOST_OPEN_INSERT_STREAMS", 2)
    with serving(FREE, COUNTER_SCHEMA, [100]) as served, contextlib.ExitStack() as stack:
        served.learner.join(WORKER)
        clients = [ShardClient(served.peers.shards[0], CREDENTIALS) for _ in range(6)]
        for client in clients:
            stack.callback(client.close)
        for client, experience in zip(clients * 3, collect(length=2), strict=False):
            client.insert(permitted(served, experience))
        assert len(served.stores[0]) == served.ledger.steps_sampled == 36
        assert len(draw(served, 5, [100])["obs"]) == 5


def test_more_learners_than_a_shard_has_threads_are_all_served(monkeypatch):
    monkeypatch.setattr(rpc, "_SERVER_THREADS", 2)
    monkeypatch.setattr(shard, "_MOST_OPEN_INSERT_STREAMS", 1)
    with (
        serving(FREE, COUNTER_SCHEMA, [100]) as served,
        ThreadPoolExecutor(1) as thread,
        contextlib.ExitStack() as stack,
    ):
        served.learner.join(WORKER)
        send(served, permitted(served, next(collect(length=2))))
        clients = [ShardClient(served.peers.shards[0], CREDENTIALS) for _ in range(24)]
        for client in clients:
            stack.callback(client.close)
        for client in clients * 2:
            assert thread.submit(client.sample, SampleRequest(rows=1)).result(30).columns


def test_refused_priorities_are_not_forgotten_with_a_shard():
    with serving(FREE, COUNTER_SCHEMA, [100], alpha=1) as served:
        served.learner.join(WORKER)
        send(served, permitted(served, next(collect(length=2))))
        rng = np.random.default_rng(0)
        reader = PrioritizedReader(served.shards, COUNTER_SCHEMA.transitions, rng)
        seen = []
        with serving(FREE, COUNTER_SCHEMA, [100], alpha=1) as other:  # as a rebuilt one
            other.learner.join(WORKER)
            send(other, permitted(other, next(collect(length=2))))
            for peers, refused in [(served.peers, 2), (other.peers, 0), (other.peers, 1)]:
                served.shards._follow(0, peers.shards[0], 0)
                reader.update(np.arange(refused), np.full(refused, np.nan))
                reader.draw(1, [2], beta=1)
                seen.append(reader.refused)
    assert seen == [2, 2, 3]


def test_a_stream_of_inserts_that_ends_makes_room_for_another(monkeypatch):
    monkeypatch.setattr(shard, "_MOST_OPEN_INSERT_STREAMS", 1)
    with (
        serving(FREE, COUNTER_SCHEMA, [100]) as served,
        contextlib.closing(Connection(served.peers.shards[0], CREDENTIALS)) as connection,
    ):
        served.learner.join(WORKER)
        stub = ReplayServiceStub(connection.channel)
        for experience in itertools.islice(collect(length=2), 3):
            request = InsertRequest(fragment=encode_fragment(permitted(served, experience)))
            assert len(list(stub.Insert(iter([request] * 2), 60, connection.metadata))) == 2
        assert len(served.stores[0]) == 6


@pytest.mark.slow
def test_large_messages_arrive_intact():
    schema = Schema({"obs": ColumnType("uint8", (1 << 20,))}, COUNTER_SCHEMA.steps)
    frames = np.random.default_rng(0).integers(256, size=(9, 1 << 20), dtype=np.uint8)
    experience = next(collect(length=8, lengths=[99]))
    weights = frames.tobytes() * 12  # 113 MB
    with serving(FREE, schema, [8], dump_weights=lambda: weights) as served:
        served.learner.join(WORKER)
        send(
            served, permitted(served, dataclasses.replace(experience, observations={"obs": frames}))
        )
        rows = draw(served, 32, [8], schema)  # 67 MB
        assert served.learner.acquire_permit(WORKER).policies[0].weights == weights
    step = np.rint(rows["reward"] * 10).astype(int)
    assert np.array_equal(rows["obs"], frames[step - 1])
    assert np.array_equal(rows["next_obs"], frames[step])


def test_calls_without_the_token_are_refused():
    with serving(FREE, COUNTER_SCHEMA, [100]) as served:
        served.learner.join(WORKER)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            send(served, permitted(served, next(collect())), credentials=Credentials("another"))
        stranger = LearnerClient(served.peers.learner, Credentials(""))
        with contextlib.closing(stranger), pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            stranger.status()
        stranger = LearnerClient(served.peers.learner, Credentials("the toke"))
        shards = Shards(served.peers.shards, Credentials(""))
        with contextlib.closing(stranger), contextlib.closing(shards):
            for call in (
                stranger.checkpoint,
                lambda: stranger.restore(b"state", [0], 0),
                lambda: shards.inventories([0]),
                lambda: shards.refill({0: RefillRequest()}),
            ):
                with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                    call()
        assert served.ledger.steps_sampled == 0


def test_every_server_answers_standard_health_checks():
    with serving(FREE, COUNTER_SCHEMA, [1]) as served:
        for address, service in [
            (served.peers.learner, "paceline.v1.LearnerService"),
            (served.peers.shards[0], "paceline.v1.ReplayService"),
        ]:
            with contextlib.closing(Connection(address, Credentials(""))) as connection:
                check = health_pb2_grpc.HealthStub(connection.channel).Check
                for name in ("", service):
                    answer = check(health_pb2.HealthCheckRequest(service=name), timeout=60)
                    assert answer.status == health_pb2.HealthCheckResponse.SERVING
