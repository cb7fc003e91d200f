"""Connects this process to Ray: a private one that it starts, or a cluster that is there."""

import logging
import os
import re
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from paceline.launchers.base import MOST_LOG_BYTES
from paceline.launchers.ray.guard import environment, guarded_start, sigterm_kept
from paceline_core.errors import RunError
from paceline_core.rpc.transport import LOOPBACK
from paceline_core.settings.groups import LaunchSettings

_OBJECT_STORE_BYTES = 80 << 20  # next to Ray's minimum; all data goes by gRPC
_CONNECT_TIMEOUT_S = 10.0
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_CONNECTED_BY_A_RUN = threading.Lock()  # a process has one connection, and that ends with the run


@contextmanager
def ray_session(settings: LaunchSettings, roles: int, run: Path) -> Iterator[bool]:
    """Yields whether the Ray is a private one. A connection that the caller made is used as is."""
    address, runtime_env = settings.ray_address, _without_runs(settings.ray_runtime_env, run)
    ray = sys.modules.get("ray")
    if ray and not _CONNECTED_BY_A_RUN.locked() and ray.is_initialized():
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
        cpus = None if "CPU" in reserves else roles
        with _only_run_on_ray(), private_ray(num_cpus=cpus, runtime_env=runtime_env):
            yield True
    else:
        _check_reachable(address)
        with _only_run_on_ray(), _connection(address=address, runtime_env=runtime_env):
            yield False


def stays_on_loopback(settings: LaunchSettings) -> bool:
    """Whether all roles are sure to be on this machine, and to listen for no other."""
    if settings.launcher != "ray":
        return True
    if settings.ray_address is not None:
        return False
    ray = sys.modules.get("ray")
    return not (ray and ray.is_initialized()) or ray.util.get_node_ip_address() == LOOPBACK


@contextmanager
def _only_run_on_ray() -> Iterator[None]:
    if not _CONNECTED_BY_A_RUN.acquire(blocking=False):
        raise RunError(
            "another live run has this process's connection to Ray, which ends with it; start both "
            "within `with paceline.private_ray():`, or after `ray.init`"
        )
    try:
        yield
    finally:
        _CONNECTED_BY_A_RUN.release()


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
    """Leaves run directories out of `working_dir`, since they outgrow what Ray will ship."""
    if not runtime_env.get("working_dir"):
        return dict(runtime_env) or None
    root, excludes = Path(runtime_env["working_dir"]).resolve(), ["/runs/"]
    if root in (run := run.resolve()).parents:
        excludes.append("/" + re.sub(r"[][*?\\]", r"\\\g<0>", str(run.relative_to(root))) + "/")
    return {**runtime_env, "excludes": [*excludes, *(runtime_env.get("excludes") or ())]}


@contextmanager
def private_ray(**options: Any) -> Iterator[None]:
    """Starts a Ray on this machine for the length of a `with` block.

    It listens only on loopback, requires a token, sends no usage statistics, and does not ask the
    cloud providers' metadata addresses where it is. Runs with `launcher: ray` use it meanwhile, and
    so does your own Ray code, such as Tune.

    Args:
        **options: Passed to `ray.init`, for example `num_cpus`. They cannot include `address`. By
            default there is no dashboard, and the object store has 80 MiB.

    Raises:
        RunError: Ray could not be started.
    """
    usual = {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
    with ExitStack() as stack:
        with environment(_log_bounds()), guarded_start(stack) as guarded:
            stack.enter_context(_connection(**guarded, **usual | options))
        yield


def _log_bounds() -> dict[str, str]:
    """By default, Ray keeps 3 GB of logs for each of its processes."""
    usual = {"RAY_ROTATION_MAX_BYTES": str(MOST_LOG_BYTES // 2), "RAY_ROTATION_BACKUP_COUNT": "1"}
    return {name: os.environ.get(name, value) for name, value in usual.items()}


@contextmanager
def _connection(**options: Any) -> Iterator[None]:
    import ray

    try:
        try:
            with sigterm_kept():
                ray.init(**_QUIET | options)
        except Exception as error:
            raise RunError(f"cannot start or join Ray: {error}") from error
        yield
    finally:
        ray.shutdown(wait_for_processes=True)


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if not host:
        return  # `auto`
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise RunError(f"ray_address={address}: nothing answers there: {error}") from error
