"""A gRPC server for calls that wait, which hold no thread meanwhile."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

import grpc

from paceline_core.rpc.transport import CLOSE_GRACE_S, Credentials, serve_async

T = TypeVar("T")
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Register = Callable[[grpc.aio.Server], str]  # adds a service, and returns its name


class AsyncServer:
    """Serves from one event loop on one thread."""

    def __init__(self, host: str, credentials: Credentials, register: Register) -> None:
        self._closing: Future[None] = Future()
        bound: Future[str] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(host, credentials, register, bound)),
            name="grpc",
            daemon=True,
        )
        self._thread.start()
        self.address = bound.result()

    def close(self) -> None:
        self._closing.set_result(None)
        self._thread.join()

    async def _serve(
        self, host: str, credentials: Credentials, register: Register, bound: Future[str]
    ) -> None:
        try:
            server, address = await serve_async(host, credentials, register)
        except Exception as error:
            bound.set_exception(error)
            return
        bound.set_result(address)
        await asyncio.wrap_future(self._closing)
        await server.stop(CLOSE_GRACE_S)
        # Calls that were cut off end by themselves; cancelled, each would print a traceback.
        if calls := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(calls, timeout=CLOSE_GRACE_S)


async def result_of(future: Future[T]) -> T:
    # Most are done at once, and wrapping one costs a trip through the event loop.
    return future.result() if future.done() else await asyncio.wrap_future(future)


def running_future() -> Future[Any]:
    """A future that no waiter can cancel, since whoever completes it does not expect that."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
