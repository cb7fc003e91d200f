"""Connects this process to Ray: a private one that it starts, or a cluster that is there."""

import logging
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from paceline.launchers.ray_guard import environment, private_ray_variables
from paceline_core.errors import RunError

_OBJECT_STORE_BYTES = 80 << 20  # next to Ray's minimum; all data goes by gRPC
_CONNECT_TIMEOUT_S = 10.0


@contextmanager
def ray_session(address: str | None, roles: int) -> Iterator[bool]:
    """Yields whether the Ray is a private one. A connection that the caller made is used as is."""
    if "ray" in sys.modules and (ray := sys.modules["ray"]).is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", joined):
            raise RunError(f"ray_address={address}: this process has already joined {joined}")
        yield False
    elif address is None:
        with _private_ray(roles):
            yield True
    else:
        _check_reachable(address)
        with _connection(address=address):
            yield False


@contextmanager
def _private_ray(roles: int) -> Iterator[None]:
    with ExitStack() as stack:
        # Not TMPDIR: Ray puts sockets in here, and their paths may have only about 100 bytes.
        home = tempfile.TemporaryDirectory("", "paceline-", "/tmp", ignore_cleanup_errors=True)
        directory = Path(stack.enter_context(home))
        with environment(private_ray_variables(directory)):
            from ray._private import ray_constants

            # Ray reads these two on import, and the caller may have imported it already.
            for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
                stack.enter_context(_replaced(ray_constants, name, False))
            connection = _connection(
                address="local",  # never a cluster that RAY_ADDRESS names or that is left over
                num_cpus=roles,  # bookkeeping only; with fewer, an actor would wait for ever
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=str(directory),
            )
            stack.enter_context(connection)
        yield


@contextmanager
def _connection(**options: Any) -> Iterator[None]:
    import ray

    try:
        try:
            with _sigterm_kept():
                ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)
        except Exception as error:
            raise RunError(f"cannot start or join Ray: {error}") from error
        yield
    finally:
        ray.shutdown(wait_for_processes=True)


@contextmanager
def _sigterm_kept() -> Iterator[None]:
    """`ray.init` takes SIGTERM twice: in Python, to raise an exit that can get lost, and in C++."""
    from ray._private import ray_constants, utils

    ours = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
    try:
        with (
            _replaced(utils, "set_sigterm_handler", lambda _handler: None),
            _replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        ):
            yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, ours)


@contextmanager
def _replaced(module: ModuleType, name: str, value: object) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if not host:
        return  # `auto`
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise RunError(f"ray_address={address}: nothing answers there: {error}") from error
