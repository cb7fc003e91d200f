"""A real Ray cluster, on hosts that share nothing but a network."""

import json
import os
import secrets
import sys
from fractions import Fraction
from pathlib import Path

import pytest

from hosts import PYTHON_HOME, Host, Site, why_not_allowed
from running import ROOT, TINY, TINY_ROUNDS, as_arguments, read_json, read_reports

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(why_not_allowed()), reason=str(why_not_allowed())),
    pytest.mark.timeout(600),
]

RESOURCES = {
    "head": {"brain": 1, "store": 2},
    "a": {"store": 2, "only_a": 2, "sim": 1},
    "b": {"only_b": 2, "sim": 1},
    "spare": {"sim": 1},
}
ENV = """
import gymnasium
def make():
    return gymnasium.make("Pendulum-v1")
"""


class Cluster:
    def __init__(self, site):
        self.site, self.hosts = site, {}
        self.project = site.directory / "project"  # which only the head has
        self.project.mkdir()
        (self.project / "shipped_env.py").write_text(ENV)
        self.variables = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": "/tmp",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }

    def add(self, name):
        mounts = [(path, str(path), True) for path in (PYTHON_HOME, ROOT, sys.prefix)]
        mounts += [(self.project, "/project", False)] * (name == "head")
        root = self.site.make_root(name, mounts)
        host = Host(self.site, name, root, self.variables, "/project" if name == "head" else "/")
        part = (
            ["--head", "--include-dashboard=false"] if name == "head" else ["--address=head:6379"]
        )
        has = ["--num-cpus=2", f"--resources={json.dumps(RESOURCES[name])}"]
        host.start(ROOT / "deploy/ray-node", *part, *has, "--block")
        self.hosts[name] = host

    def await_nodes(self):
        for host in self.hosts.values():
            host.main.wait_for(lambda host=host: "Ray runtime started" in host.main.output)

    def train(self, settings, out):
        settings |= {"env": "shipped_env:make", "ray_runtime_env": {"working_dir": "."}}
        arguments = as_arguments(settings | {"ray_address": "head:6379"})
        return self.hosts["head"].begin(
            "paceline", "train", *arguments, "--out", out
        ), self.project / out

    def where(self, run, kind):
        """The hosts of those that are up."""
        names = {address: name for name, address in self.site.addresses.items()}
        try:
            roles = read_json(run / "run.json")["roles"]
        except FileNotFoundError:
            return []
        return sorted(names[role["host"]] for role in roles if role["role"] == kind)

    def finish(self, driver, run):
        total = read_reports(run)[-1]["steps_sampled"] + 100
        self.hosts["head"].run("paceline", "set", run.name, f"total_steps={total}")
        assert driver.wait() == 0, driver.output
        return read_json(run / "summary.json")


def await_updates(driver, run):
    def updates():
        return max((report["updates"] for report in read_reports(run)[-1:]), default=0)

    before = updates()
    driver.wait_for(lambda: updates() > before + 50)


def test_roles_on_three_hosts_train_exactly_and_survive_the_loss_of_one(tmp_path):
    with Site(tmp_path, RESOURCES) as site:
        cluster = Cluster(site)
        cluster.add("head")
        cluster.await_nodes()
        cluster.add("a")
        cluster.add("b")
        cluster.await_nodes()
        each_kind_of_role_on_its_own_host(cluster)
        a_request_that_cannot_be_met(cluster)
        a_node_is_lost_and_another_comes(cluster)


MARK = b"a marked step!!!"
MARKED_ENV = f"""
import gymnasium, numpy
def make():
    space = gymnasium.spaces.Box(0, 255, [{len(MARK)}], numpy.uint8)
    mark = numpy.frombuffer({MARK}, numpy.uint8)
    env = gymnasium.make("Pendulum-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda _: mark.copy(), space)
"""
# Trains, and tells the test the secrets that it is to look for.
TELLING_DRIVER = """
import json, pathlib, sys
import paceline
from paceline.runtime import run

def told(token, tls, make=run.Credentials):
    known = {"token": token, "key": tls and tls.key.splitlines()[2].decode()}
    pathlib.Path("/project/secrets.json").write_text(json.dumps(known))
    return make(token, tls)

run.Credentials = told
settings = json.loads(sys.argv[2])
if sys.argv[1] == "plain":
    run.tls_for = lambda _: None
elif sys.argv[1] == "joined":
    import ray
    ray.init(settings.pop("ray_address"), runtime_env=settings.pop("ray_runtime_env"))
assert paceline.train(settings, f"runs/{sys.argv[1]}").summary["restarts"] == 0
"""
# Prints every frame that passes this host's own interface, either way.
CAPTURE = """
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE, so that none is dropped
tap.bind(("eth0", 0))
print("listening", flush=True)
while True:
    sys.stdout.buffer.write(tap.recv(1 << 17))
    sys.stdout.flush()
"""


def test_a_recording_of_the_network_has_no_secret_of_the_run_and_no_observation(tmp_path):
    """Under ppo, whose training rounds the first learner also sends to the second."""
    settings = TINY_ROUNDS | {
        "total_steps": 40,
        "num_learners": 2,
        "env": "marked_env:make",
        "launcher": "ray",
    }
    settings |= {"ray_address": "head:6379", "ray_runtime_env": {"py_modules": ["marked_env.py"]}}
    settings |= {"learner_resources": {"CPU": 1.5}, "shard_resources": {"store": 1, "CPU": 0}}
    settings |= {"worker_resources": {"only_b": 1, "CPU": 0}}

    def overheard(how):
        start = capture.log.stat().st_size
        head.run("python", "-c", TELLING_DRIVER, how, json.dumps(settings))
        frames = capture.log.read_bytes()[start:]
        sought = read_json(cluster.project / "secrets.json") | {"observation": MARK.decode()}
        sought["Ray's token"] = cluster.variables["RAY_AUTH_TOKEN"]
        return {name for name, text in sought.items() if text and text.encode() in frames}

    with Site(tmp_path, RESOURCES) as site:
        cluster = Cluster(site)
        (cluster.project / "marked_env.py").write_text(MARKED_ENV)
        for name in ("head", "b"):
            cluster.add(name)
            cluster.await_nodes()
        head, capture = cluster.hosts["head"], cluster.hosts["b"].begin("python", "-c", CAPTURE)
        capture.wait_for(lambda: capture.log.read_bytes().startswith(b"listening"))
        assert overheard("plain") == {"token", "observation", "Ray's token"}
        assert overheard("as usual") == overheard("joined") == {"Ray's token"}


COMMON = {"num_workers": 2, "num_replay_shards": 2, "training_intensity": "7/3"}
COMMON |= {"learner_resources": {"brain": 1}, "min_time_s_per_iteration": 0.2}


def each_kind_of_role_on_its_own_host(cluster):
    places = {"shard_resources": {"only_a": 1}, "worker_resources": {"only_b": 1}}
    driver, run = cluster.train(TINY | COMMON | places, "apart")
    await_updates(driver, run)
    hosts = [cluster.where(run, kind) for kind in ("learner", "shard", "worker")]
    assert hosts == [["head"], ["a", "a"], ["b", "b"]]
    summary = cluster.finish(driver, run)
    assert summary["updates"] == Fraction(7, 3) * (summary["steps_sampled"] - 8) // 8


def a_request_that_cannot_be_met(cluster):
    settings = {"learner_resources": {"CPU": 3}, "placement_timeout_s": 1}
    driver, _ = cluster.train(TINY | settings, "refused")
    assert driver.wait() == 1
    assert (
        "error: learner failed: Ray had no room for it in placement_timeout_s=1: it needs "
        "{CPU: 3}, and no node has more than {CPU: 2}; add a node, or change learner_resources"
    ) in driver.output


def a_node_is_lost_and_another_comes(cluster):
    """Under ppo and in turns, where one missing fragment would hold everything up."""
    places = {"shard_resources": {"store": 1}, "worker_resources": {"sim": 1}}
    settings = {"reproducible": True, "env_timeout_s": 8, "checkpoint_interval_s": 1}
    driver, run = cluster.train(TINY_ROUNDS | COMMON | places | settings, "loss")
    await_updates(driver, run)
    assert (cluster.where(run, "shard"), cluster.where(run, "worker")) == (
        ["a", "head"],
        ["a", "b"],
    )

    cluster.hosts.pop("b").vanish()
    driver.wait_for(lambda: "waits for room: it needs {CPU: 1, sim: 1}" in driver.output)
    await_updates(driver, run)
    assert cluster.where(run, "worker") == ["a"]

    # A restart, too, makes do with the room that there is.
    roles = read_json(run / "run.json")["roles"]
    (learner,) = (role for role in roles if role["role"] == "learner")
    cluster.hosts["head"].run("kill", "-KILL", learner["pid"])
    driver.wait_for(lambda: "Going on from step" in driver.output)
    await_updates(driver, run)
    assert cluster.where(run, "worker") == ["a"]

    cluster.add("spare")
    driver.wait_for(lambda: cluster.where(run, "worker") == ["a", "spare"])
    summary = cluster.finish(driver, run)
    assert summary["updates"] == Fraction(7, 3) * summary["steps_sampled"] // 4
    assert summary["restarts"] >= 2
