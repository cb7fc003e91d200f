"""The guard leans on Ray's internals, so it is pinned here. No test here starts a cluster."""

import json
import socket

import pytest

from paceline.launchers.ray_actors import placement
from paceline.launchers.ray_cluster import ray_session
from paceline.plan import make_plan
from paceline.roles import role_specs
from paceline_core.access import Access
from paceline_core.errors import RunError
from paceline_core.settings.resolve import resolve
from running import TINY, Process

# Stands in for ray.init, and runs what a head would run in the environment that it is given.
# Every way out is replaced by a recorder first, so nothing is sent even if the guard is broken.
SCRIPT = """
import asyncio, json, os, signal, sys, types
import ray, requests
from ray._private import services
from ray.dashboard.modules.usage_stats.usage_stats_head import UsageStatsHead
from paceline.launchers.ray_cluster import ray_session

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
    with ray_session(None, roles=1):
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


def test_an_address_where_nothing_listens_fails_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(RunError, match="nothing answers"), ray_session(address, roles=1):
            pass


def placements(device, cluster):
    specs = role_specs(make_plan(resolve(TINY, {"device": device, "num_workers": 3})), Access(""))
    return [placement(spec, len(specs), cluster) for spec in specs]


@pytest.mark.parametrize(
    ("device", "gpus", "held"), [("auto", 2, 1), ("cuda", 1, 1), ("cpu", 1, 0), ("auto", 0, 0)]
)
def test_only_the_learner_holds_a_gpu(device, gpus, held):
    options = placements(device, {"CPU": 8, "GPU": gpus})
    assert [each["num_gpus"] for each in options] == [held, 0, 0, 0, 0]


def test_cuda_on_a_cluster_without_one_is_refused():
    with pytest.raises(RunError, match="no GPU"):
        placements("cuda", {"CPU": 8})


@pytest.mark.parametrize(("cpus", "share"), [(64, 1), (2, 0.333), (0, 0)])
def test_five_roles_fit_any_cluster(cpus, share):
    assert {each["num_cpus"] for each in placements("cpu", {"CPU": cpus})} == {share}
