"""gRPC channels, servers and streams, set up alike for every role."""

import contextlib
import hmac
import os
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Generic, NoReturn, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

LOOPBACK = "127.0.0.1"
TOKEN_KEY = "paceline-token"
MAX_MESSAGE_BYTES = 1 << 30
MAX_PAYLOAD_BYTES = MAX_MESSAGE_BYTES - (1 << 16)  # leaves room for names and shapes
# For all calls but those that wait for training or an evaluation. Up to twice that over a stream.
DEADLINE_S = 120.0
# On one machine no network can fail, and the driver finds a role that has died or is frozen. There
# a deadline would only fail a run that was suspended. This is about the longest that gRPC takes.
_LOCAL_DEADLINE_S = 24 * 24 * 3600.0
CLOSE_GRACE_S = 1.0  # for last answers; and gRPC prints a line for a call that is cut off
PIECE_BYTES = 4 << 20  # what may outgrow a message is streamed in pieces of this size
# A larger request ends its stream: gRPC keeps a stream's last request, twice, and a worker has a
# stream to every shard.
_MOST_IDLE_BYTES = 1 << 20

_HEALTH_PREFIX = "/grpc.health.v1.Health/"
_SERVER_THREADS = 32
_MOST_PENDING_CALLS = 100_000  # several from each of the most workers that a run may have

# gRPC's handlers restart it in every forked process, and crash there if calls are under way. What
# an env forks has no use for our channels. gRPC reads this when the first is opened.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

_SIZE_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)
_CHANNEL_OPTIONS = (
    *_SIZE_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # http_proxy would apply even to loopback
    ("grpc.enable_retries", 0),
)
_PING_OPTIONS = (
    # Pings end the wait for a permit if the learner's machine vanishes.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_SERVER_OPTIONS = (
    *_SIZE_OPTIONS,
    ("grpc.so_reuseport", 0),  # or two runs could share a port unawares
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # By itself a busy server cancels calls once 1,000 are waiting.
    ("grpc.server.max_pending_requests", _MOST_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MOST_PENDING_CALLS),
)

Request = TypeVar("Request")
Response = TypeVar("Response")


@dataclass(frozen=True)
class Tls:
    """One certificate for all servers of a run. The files' contents, as PEM."""

    certificate: bytes
    key: bytes = field(repr=False)
    authority: bytes
    name: str  # what the certificate is for; roles listen wherever they are placed


@dataclass(frozen=True)
class Credentials:
    """What lets the roles of one run call each other, and nobody else call them."""

    token: str = field(repr=False)
    tls: Tls | None = None


class Connection:
    """A channel to one role. Closing it cancels the calls under way."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        host = address.rpartition(":")[0]
        self.deadline_s = _deadline_s(host)
        options = (*_CHANNEL_OPTIONS, *_timeouts(host), *_PING_OPTIONS * (host != LOOPBACK))
        if (tls := credentials.tls) is None:
            self.channel = grpc.insecure_channel(address, options)
        else:
            named = (*options, ("grpc.ssl_target_name_override", tls.name))
            trust = grpc.ssl_channel_credentials(tls.authority)
            self.channel = grpc.secure_channel(address, trust, named)
        self.metadata = ((TOKEN_KEY, credentials.token),)

    def close(self) -> None:
        self.channel.close()


@dataclass(frozen=True)
class _Stream(Generic[Request]):
    requests: SimpleQueue[Request | None]  # None ends it
    call: Any  # gRPC's, which is also the iterator of responses


class StreamedCall(Generic[Request, Response]):
    """Makes frequent calls over streams that stay open, which halves their cost. Thread-safe.

    It is used like a unary call, on a method that answers each request of a stream. A stream
    carries one request at a time, since gRPC would buffer others without a bound.
    """

    def __init__(
        self,
        method: Callable[[Iterator[Request], float | None, Any], Iterator[Response]],
        connection: Connection,
        deadline_s: float | None,
    ) -> None:
        """Only a stream can have a deadline, so a request gets from once to twice `deadline_s`."""
        self._method = method
        self._metadata = connection.metadata
        self._deadline_s = deadline_s
        self._idle: deque[_Stream[Request]] = deque()

    def __call__(self, request: Request, request_bytes: int = 0) -> Response:
        """Give the size of a request that may be large; protobuf would serialise it to tell."""
        while True:
            stream = self._reused() or self._opened()
            stream.requests.put(request)
            response: Response | None = next(stream.call, None)
            if response is not None:  # or the server ended the stream, and left the request unread
                if request_bytes > _MOST_IDLE_BYTES:
                    stream.requests.put(None)
                else:
                    self._idle.append(stream)
                return response

    def _reused(self) -> _Stream[Request] | None:
        with contextlib.suppress(IndexError):
            while not self._is_usable(stream := self._idle.pop()):
                stream.requests.put(None)
            return stream
        return None

    def _is_usable(self, stream: _Stream[Request]) -> bool:
        has_time = self._deadline_s is None or stream.call.time_remaining() >= self._deadline_s
        return has_time and not stream.call.done()

    def _opened(self) -> _Stream[Request]:
        requests: SimpleQueue[Any] = SimpleQueue()
        lifetime_s = self._deadline_s and 2 * self._deadline_s
        call: Any = self._method(iter(requests.get, None), lifetime_s, self._metadata)
        call.add_done_callback(lambda _: requests.put(None))  # or gRPC's thread would wait for ever
        return _Stream(requests, call)


class Server:
    """A threaded server on a free port. `register` adds a service and returns its name."""

    def __init__(
        self,
        host: str,
        credentials: Credentials,
        register: Callable[[grpc.Server], str],
        streams: int = 0,
    ) -> None:
        """It gets a further thread for each of the `streams` that may stay open."""
        self._threads = ThreadPoolExecutor(_SERVER_THREADS + streams, "grpc")
        self._server = grpc.server(
            self._threads,
            interceptors=[_TokenCheck(credentials.token)],
            options=_SERVER_OPTIONS + _timeouts(host),
        )
        checks = health.HealthServicer()
        checks.set(register(self._server), health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checks, self._server)
        self.address = listen(self._server, host, credentials)
        self._server.start()

    def close(self) -> None:
        self._server.stop(CLOSE_GRACE_S).wait()
        self._threads.shutdown(wait=False)
        del self._server  # it and its service refer to each other, and a shard's memory with them


async def serve_async(
    host: str, credentials: Credentials, register: Callable[[grpc.aio.Server], str]
) -> tuple[grpc.aio.Server, str]:
    """As `Server`, on the running event loop, where a call that waits holds no thread."""
    server = grpc.aio.server(
        interceptors=[_AsyncTokenCheck(credentials.token)],
        options=_SERVER_OPTIONS + _timeouts(host),
    )
    checks = health.aio.HealthServicer()
    await checks.set(register(server), health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    address = listen(server, host, credentials)
    await server.start()
    return server, address


def listen(
    server: grpc.Server | grpc.aio.Server, host: str, credentials: Credentials, port: int = 0
) -> str:
    """Gives the address. Port 0 is any free one."""
    wanted = join_address(host, port)
    if (tls := credentials.tls) is None:
        return join_address(host, server.add_insecure_port(wanted))
    identity = grpc.ssl_server_credentials([(tls.key, tls.certificate)])
    return join_address(host, server.add_secure_port(wanted, identity))


def has_token(metadata: Iterable[Any] | None, token: str) -> bool:
    offered = dict(metadata or ()).get(TOKEN_KEY, "")
    return hmac.compare_digest(str(offered).encode(), token.encode())


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))


def _deadline_s(host: str) -> float:
    return _LOCAL_DEADLINE_S if host == LOOPBACK else DEADLINE_S


def _timeouts(host: str) -> tuple[tuple[str, int], ...]:
    """Options that raise gRPC's own time-outs, which are a minute or less, to our deadline."""
    seconds = int(_deadline_s(host))
    waits = "keepalive_timeout_ms", "http2.ping_timeout_ms", "server_handshake_timeout_ms"
    in_ms = ((f"grpc.{name}", 1000 * seconds) for name in waits)
    return *in_ms, ("grpc.server_max_unrequested_time_in_server", seconds)


def _is_authorised(call: grpc.HandlerCallDetails, token: str) -> bool:
    # Standard health probes cannot send a token, and learn nothing but that the server is up.
    return call.method.startswith(_HEALTH_PREFIX) or has_token(call.invocation_metadata, token)


def _refuse(_request: Any, context: grpc.ServicerContext) -> NoReturn:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "this call needs the run's token")


async def _refuse_async(_request: Any, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "this call needs the run's token")


class _TokenCheck(grpc.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    def intercept_service(
        self, continuation: Callable[..., Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        if _is_authorised(handler_call_details, self._token):
            return continuation(handler_call_details)
        return grpc.unary_unary_rpc_method_handler(_refuse)


class _AsyncTokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_service(
        self,
        continuation: Callable[..., Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if _is_authorised(handler_call_details, self._token):
            return await continuation(handler_call_details)
        return grpc.unary_unary_rpc_method_handler(_refuse_async)
