"""Calls over streams that stay open, against a real server."""

import asyncio
import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from paceline_core.rpc.transport import (
    DEADLINE_S,
    LOOPBACK,
    Connection,
    Server,
    StreamedCall,
    serve_async,
)
from parts.serving import CREDENTIALS
from running import wait_for


@contextlib.contextmanager
def calling(answer=lambda request, context: request, each=None, deadline_s=60):
    """Yields the call, its connection, and for each stream the requests that the server read."""
    streams = []

    def serve(requests, context):
        streams.append(read := [])
        for request in itertools.islice(requests, each):
            read.append(request)
            yield answer(request, context)

    def register(server):
        methods = {"Ask": grpc.stream_stream_rpc_method_handler(serve)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
        return "Test"

    with (
        contextlib.closing(Server(LOOPBACK, CREDENTIALS, register)) as server,
        contextlib.closing(Connection(server.address, CREDENTIALS)) as connection,
    ):
        method = connection.channel.stream_stream("/Test/Ask")
        yield StreamedCall(method, connection, deadline_s), connection, streams


REQUESTS = [b"", *(str(number).encode() for number in range(59))]


@pytest.mark.parametrize("each", [None, 1, 3])
def test_a_stream_is_reused_until_the_server_ends_it_and_each_request_is_read_once(each):
    with calling(each=each) as (call, _, streams):
        assert list(map(call, REQUESTS)) == REQUESTS
    assert streams == [REQUESTS[at : at + (each or 60)] for at in range(0, 60, each or 60)]


def test_callers_wait_side_by_side_and_each_gets_its_own_answer():
    together = threading.Barrier(4, timeout=60)

    def answer(request, _):
        together.wait()
        return request

    with calling(answer) as (call, _, streams), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, REQUESTS)) == REQUESTS
    assert len(streams) == 4


def test_a_refusal_is_raised_and_not_repeated():
    def answer(request, context):
        return request or context.abort(grpc.StatusCode.INVALID_ARGUMENT, "empty")

    with calling(answer) as (call, _, streams):
        assert call(b"a") == b"a"
        with pytest.raises(grpc.RpcError, match="empty"):
            call(b"")
        assert call(b"b") == b"b"
    assert streams == [[b"a", b""], [b"b"]]


def never(_, context):
    wait_for(lambda: not context.is_active())
    return b""


def test_a_request_without_an_answer_meets_its_deadline():
    with (
        calling(never, deadline_s=0.05) as (call, _, _),
        pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"),
    ):
        call(b"a")


def test_a_stream_with_too_little_time_left_gets_no_request(monkeypatch):
    with calling() as (call, _, streams):
        call(b"a")
        (old,) = call._idle
        monkeypatch.setattr(old.call, "time_remaining", lambda: 59)
        call(b"b")
        wait_for(old.call.done)
    assert streams == [[b"a"], [b"b"]]


def test_a_stream_that_broke_while_idle_fails_no_request():
    with calling() as (call, _, streams):
        call(b"a")
        (old,) = call._idle
        old.call.cancel()
        assert call(b"b") == b"b"
    assert streams == [[b"a"], [b"b"]]


def test_a_large_request_ends_its_stream_and_so_is_not_kept():
    with calling() as (call, _, streams):
        large, unused = bytes(2 << 20), bytes(2 << 20)
        assert call(large, len(large)) == large
        wait_for(lambda: sys.getrefcount(large) == sys.getrefcount(unused))
        assert call(b"a") == b"a"
    assert streams == [[large], [b"a"]]


def test_closing_ends_a_wait_and_leaves_no_thread():
    before = set(threading.enumerate())
    with (
        calling(never, deadline_s=None) as (call, connection, streams),
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(call, b"a")
        wait_for(lambda: streams == [[b"a"]])
        connection.close()
        with pytest.raises(grpc.RpcError, match="CANCELLED"):
            waiting.result()
    wait_for(lambda: set(threading.enumerate()) <= before)


def test_a_busy_server_keeps_thousands_of_calls_waiting():
    """By itself gRPC cancels some from 1,000 on, and all from 3,000."""

    async def answer(request, _):
        return request

    def register(server):
        methods = {"Ask": grpc.unary_unary_rpc_method_handler(answer)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
        return "Test"

    async def burst():
        server, address = await serve_async(LOOPBACK, CREDENTIALS, register)
        with contextlib.closing(Connection(address, CREDENTIALS)) as connection:
            ask = connection.channel.unary_unary("/Test/Ask")
            # The server's loop is this one, so it takes no call until all are made.
            calls = [ask.future(b"", 100, connection.metadata) for _ in range(3100)]
            codes = await asyncio.to_thread(lambda: {call.code() for call in calls})
        await server.stop(None)
        return codes

    assert asyncio.run(burst()) == {grpc.StatusCode.OK}


def test_only_calls_between_machines_have_a_deadline_that_a_suspension_would_pass():
    near, far = (Connection(f"{host}:1", CREDENTIALS) for host in ("127.0.0.1", "localhost"))
    near.close(), far.close()
    assert (near.deadline_s > 7 * 24 * 3600, far.deadline_s) == (True, DEADLINE_S)
