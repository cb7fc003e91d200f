"""Keeps a Ray head on loopback and away from the clouds. Every use of Ray's internals is here.

Every Ray head sends requests to the cloud providers' metadata addresses, even with usage
statistics and the dashboard off, unless ~/ray_bootstrap_config.yaml exists. There is no supported
switch, so the head gets a private home that holds this file.

The RLlib benchmark loads this file by its path, so it must import nothing of Paceline's.
"""

import functools
import os
import secrets
import signal
import site
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType


@contextmanager
def guarded_start(until_shutdown: ExitStack) -> Iterator[dict[str, str]]:
    """Yields options for `ray.init`, which must be called within the block.

    What the head needs for as long as it runs, such as its home, lasts as long as `until_shutdown`.
    """
    # Not TMPDIR: Ray puts sockets in here, and their paths may have only about 100 bytes.
    temporary = tempfile.TemporaryDirectory("", "paceline-", "/tmp", ignore_cleanup_errors=True)
    home = Path(until_shutdown.enter_context(temporary))
    with environment(private_ray_variables(home)):
        from ray._private import ray_constants

        # Ray reads these two on import, and the caller may have imported it already.
        for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
            until_shutdown.enter_context(_replaced(ray_constants, name, False))
        yield {
            "address": "local",  # never a cluster that RAY_ADDRESS names or that is left over
            "_temp_dir": str(home / "ray"),  # which Ray opens to all, unlike its parent
        }


def private_ray_variables(home: Path) -> dict[str, str]:
    """Prepares `home`, an empty directory, and returns the variables to start Ray with."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # `pip --user` packages lie under the real home
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, 0 means loopback on Linux too, and no probing for a route out.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` makes Ray upload the current directory
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _token(),
    }


@functools.cache
def _token() -> str:
    return secrets.token_hex(32)  # one for the process, since Ray remembers the first it reads


@contextmanager
def sigterm_kept() -> Iterator[None]:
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


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
