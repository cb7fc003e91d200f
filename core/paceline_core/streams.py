"""The frequent calls, made over streams that stay open: that halves what each one costs."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from paceline_core.rpc import Connection

Request = TypeVar("Request")
Response = TypeVar("Response")

# gRPC keeps a stream's last request, twice, and a worker has a stream to every shard.
_MOST_IDLE_BYTES = 1 << 20


@dataclass(frozen=True)
class _Stream(Generic[Request]):
    requests: SimpleQueue[Request | None]  # None ends it
    call: Any  # gRPC's, which is also the iterator of responses


class StreamedCall(Generic[Request, Response]):
    """Like a unary call, of a method that answers each request of a stream. For any thread.

    A stream carries one request at a time, since gRPC would buffer others without a bound.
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
            while not self._is_fit(stream := self._idle.pop()):
                stream.requests.put(None)
            return stream
        return None

    def _is_fit(self, stream: _Stream[Request]) -> bool:
        has_time = self._deadline_s is None or stream.call.time_remaining() >= self._deadline_s
        return has_time and not stream.call.done()

    def _opened(self) -> _Stream[Request]:
        requests: SimpleQueue[Any] = SimpleQueue()
        lifetime_s = self._deadline_s and 2 * self._deadline_s
        call: Any = self._method(iter(requests.get, None), lifetime_s, self._metadata)
        call.add_done_callback(lambda _: requests.put(None))  # or gRPC's thread would wait for ever
        return _Stream(requests, call)
