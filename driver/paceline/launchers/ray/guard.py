"""The environment in which a Ray head stays on loopback and asks no cloud who it is.

Every Ray head sends requests to the cloud providers' metadata addresses, even with usage
statistics and the dashboard off, unless ~/ray_bootstrap_config.yaml exists. There is no supported
switch, so the head gets a private home that holds this file.
"""

import functools
import os
import secrets
import site
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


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
