"""The guard leans on Ray's internals, so it is pinned here. No test here starts a cluster."""

import json
import re
import socket
import sys
import tomllib

import pytest

from paceline.launchers.ray.cluster import ray_session
from paceline_core.errors import RunError
from paceline_core.settings.groups import LaunchSettings
from running import ROOT, Process

GUARD = ROOT / "driver/paceline/launchers/ray/guard.py"
# Private modules, keywords and files, and any of Ray's variables but the documented ones.
INTERNALS = re.compile(
    r"\bray\.(\w+\.)*_(?!_)|from ray\S* import .*\b_|\b_temp_dir\b|ray_bootstrap_config"
    r"|\bRAY_(?!ADDRESS\b|ROTATION_|KEYS\b)"
)

# Stands in for ray.init, and runs what a head would run in the environment that it is given.
# Every way out is replaced by a recorder first, so nothing is sent even if the guard is broken.
SCRIPT = """
import asyncio, json, os, signal, sys, types
import ray, requests
from ray._private import services
from ray.dashboard.modules.usage_stats.usage_stats_head import UsageStatsHead
from paceline.launchers.ray.cluster import ray_session
from paceline_core.settings.groups import LaunchSettings
from pathlib import Path

seen = {"urls": [], "probes": 0}

def record_request(session, request, **options):
    seen["urls"].append(request.url)
    raise requests.exceptions.ConnectionError

def record_probe(*arguments):
    seen["probes"] += 1
    return "probed"

def start_head(**options):
    head = types.SimpleNamespace(
        usage_stats_enabled=False, _report_disabled_usage_async=lambda: asyncio.sleep(0)
    )
    asyncio.run(UsageStatsHead.run(head))
    ray._private.utils.set_sigterm_handler(print)
    seen["sigterm_taken"] = signal.getsignal(signal.SIGTERM) is print
    seen["node"] = services.get_node_ip_address()
    seen["address"] = options.get("address")
    seen["usage_stats"] = ray._common.usage.usage_lib.usage_stats_enabled()
    seen["token"] = os.environ.get("RAY_AUTH_MODE") == "token" and "RAY_AUTH_TOKEN" in os.environ

requests.Session.send = record_request
services.node_ip_address_from_perspective = record_probe
ray.init = start_head
before = dict(os.environ)
if sys.argv[1] == "guarded":
    with ray_session(LaunchSettings(), 1, Path()):
        pass
else:
    start_head()
seen["environment_restored"] = dict(os.environ) == before
print(json.dumps(seen))
"""


def what_a_head_would_do(tmp_path, mode):
    (home := tmp_path / "home").mkdir()
    variables = {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_USAGE_STATS_ENABLED": "1",
    }
    with Process("-c", SCRIPT, mode, cwd=tmp_path, variables=variables) as process:
        assert process.wait() == 0, process.stderr
        assert not list(home.iterdir())
        return json.loads(process.stdout)


def test_a_private_ray_asks_no_cloud_and_stays_on_loopback(tmp_path):
    assert what_a_head_would_do(tmp_path, "guarded") == {
        "urls": [],
        "probes": 0,
        "node": "127.0.0.1",
        "address": "local",
        "usage_stats": False,
        "token": True,
        "sigterm_taken": False,
        "environment_restored": True,
    }


def test_without_the_guard_the_recorders_see_it_all(tmp_path):
    seen = what_a_head_would_do(tmp_path, "unguarded")
    assert (len(seen["urls"]), seen["probes"], seen["sigterm_taken"]) == (3, 1, True)


def test_only_the_guard_uses_rays_internals():
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    packages = build["targets"]["wheel"]["packages"]
    source = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    assert [path for path in source if INTERNALS.search(path.read_text())] == [GUARD]


def test_the_guard_can_be_loaded_where_only_ray_is_installed():
    imported = set(re.findall(r"^ *(?:from|import) (\w+)", GUARD.read_text(), re.M))
    assert imported - sys.stdlib_module_names == {"ray"}


def test_an_address_where_nothing_listens_fails_at_once(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        session = ray_session(LaunchSettings(ray_address=address), 1, tmp_path)
        with pytest.raises(RunError, match="nothing answers"), session:
            pass
