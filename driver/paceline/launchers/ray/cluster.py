"""Connects this process to Ray: a private one that it starts, or a cluster that is there."""

import logging
import os
import re
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from paceline.launchers.base import MOST_LOG_BYTES
from paceline.launchers.ray.guard import environment, private_ray_variables
from paceline_core.errors import RunError
from paceline_core.settings.groups import LaunchSettings

_OBJECT_STORE_BYTES = 80 << 20  # next to Ray's minimum; all data goes by gRPC
_CONNECT_TIMEOUT_S = 10.0
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextmanager
def ray_session(settings: LaunchSettings, roles: int, run: Path) -> Iterator[bool]:
    """Yields whether the Ray is a private one. A connection that the caller made is used as is."""
    address, runtime_env = settings.ray_address, _without_runs(settings.ray_runtime_env, run)
    if "ray" in sys.modules and (ray := sys.modules["ray"]).is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", joined):
            raise RunError(f"ray_address={address}: this process has already joined {joined}")
        if runtime_env:
            raise RunError(
                "ray_runtime_env: this process has already joined Ray; give it to ray.init"
            )
        yield False
    elif address is None:
        # Ray starts a process for each CPU. Their real number matters only to reservations.
        reserves = settings.worker_resources | settings.learner_resources | settings.shard_resources
        with private_ray(num_cpus=None if "CPU" in reserves else roles, runtime_env=runtime_env):
            yield True
    else:
        _check_reachable(address)
        with _connection(address=address, runtime_env=runtime_env):
            yield False


def runtime_env_problems(runtime_env: Mapping[str, Any]) -> Iterator[str]:
    """Ray takes an unknown key for a plug-in's, and ignores it."""
    from ray.runtime_env import RuntimeEnv

    known = sorted(key for key in RuntimeEnv.known_fields if not key.startswith("_"))
    if unknown := [str(key) for key in runtime_env if key not in RuntimeEnv.known_fields]:
        yield f"Ray knows no {', '.join(unknown)}; choose from: {', '.join(known)}"
    try:
        RuntimeEnv(**runtime_env)
    except Exception as error:  # it raises whatever the value runs into
        yield " ".join(str(error).split())


def _without_runs(runtime_env: Mapping[str, Any], run: Path) -> dict[str, Any] | None:
    """Checkpoints would soon outgrow what Ray is willing to ship."""
    if not runtime_env.get("working_dir"):
        return dict(runtime_env) or None
    root, excludes = Path(runtime_env["working_dir"]).resolve(), ["/runs/"]
    if root in (run := run.resolve()).parents:
        excludes.append("/" + re.sub(r"[][*?\\]", r"\\\g<0>", str(run.relative_to(root))) + "/")
    return {**runtime_env, "excludes": [*excludes, *(runtime_env.get("excludes") or ())]}


@contextmanager
def private_ray(**options: Any) -> Iterator[None]:
    """A Ray on this machine that stays on loopback, and ends with the block.

    `options` are those of `ray.init`. Runs with `launcher: ray` use it meanwhile.
    """
    usual = {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
    with ExitStack() as stack:
        # Not TMPDIR: Ray puts sockets in here, and their paths may have only about 100 bytes.
        home = tempfile.TemporaryDirectory("", "paceline-", "/tmp", ignore_cleanup_errors=True)
        directory = Path(stack.enter_context(home))
        with environment(private_ray_variables(directory) | _log_bounds()):
            from ray._private import ray_constants

            # Ray reads these two on import, and the caller may have imported it already.
            for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
                stack.enter_context(_replaced(ray_constants, name, False))
            connection = _connection(
                address="local",  # never a cluster that RAY_ADDRESS names or that is left over
                _temp_dir=str(directory / "ray"),  # which Ray opens to all, unlike its parent
                **usual | options,
            )
            stack.enter_context(connection)
        yield


def _log_bounds() -> dict[str, str]:
    """Ray's own are 3 GB for each of its processes."""
    usual = {"RAY_ROTATION_MAX_BYTES": str(MOST_LOG_BYTES // 2), "RAY_ROTATION_BACKUP_COUNT": "1"}
    return {name: os.environ.get(name, value) for name, value in usual.items()}


@contextmanager
def _connection(**options: Any) -> Iterator[None]:
    import ray

    try:
        try:
            with _sigterm_kept():
                ray.init(**_QUIET | options)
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
