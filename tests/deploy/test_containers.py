"""compose.yaml and deploy/Dockerfile on a real engine: Docker, or else Podman.

The tests share one stack, under a project name of its own, and build on each other's work.
TEST_COMPOSE_OVERRIDE may name one more Compose file, for a machine that needs its own images or
build options.
"""

import contextlib
import itertools
import json
import math
import os
import secrets
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from fractions import Fraction

import pytest

from running import ROOT

pytestmark = [pytest.mark.containers, pytest.mark.timeout(3600)]  # a first build is slow

TRAIN = "apex_ddpg-pendulum total_steps=1e9 checkpoint_interval_s=5 'hidden_sizes=[32, 32]'"
INTENSITY, WARM_UP, BATCH = 16, 2000, 128  # the preset's
TOKEN = "PACELINE_SIMULATOR_TOKEN"
DEADLINE_S = 600
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/paceline.json").read_text())

# What a head does as it starts, with a note in place of the requests to the metadata addresses.
START_OF_A_HEAD = """
import asyncio, types
from ray._common.usage import usage_lib
from ray.dashboard.modules.usage_stats.usage_stats_head import UsageStatsHead

asked = []
usage_lib.get_cloud_from_metadata_requests = lambda: asked.append(True)
head = types.SimpleNamespace(
    usage_stats_enabled=False, _report_disabled_usage_async=lambda: asyncio.sleep(0)
)
asyncio.run(UsageStatsHead.run(head))
print(f"asks={bool(asked)} reports={usage_lib.usage_stats_enabled()}")
"""


def panels(*words):
    return [each for each in DASHBOARD["panels"] if any(word in each["title"] for word in words)]


def find_engine():
    for name in filter(shutil.which, ["docker", "podman"]):
        trials = [name, "info"], [name, "compose", "version"]
        if all(subprocess.run(trial, capture_output=True).returncode == 0 for trial in trials):
            return name
    pytest.exit("These tests need a running Docker or Podman, with its `compose` command.", 1)


class Stack:
    def __init__(self, engine):
        self._engine, self.project = engine, f"paceline-test-{secrets.token_hex(4)}"
        self.image = f"{self.project}-trainer"
        self.configure("test", TRAIN)

    def configure(self, run, train, *overrides):
        """As a user's `.env` would. It takes effect at the next `up`."""
        self.run = f"/runs/{run}"
        self.variables = {"PACELINE_TRAIN": train, "PACELINE_RUN": run, TOKEN: secrets.token_hex()}
        files = ["compose.yaml", *overrides, "tests/deploy/compose.test.yaml"]
        files += filter(None, [os.environ.get("TEST_COMPOSE_OVERRIDE")])
        self._options = [f"--project-name={self.project}", f"--env-file={os.devnull}"]
        self._options += [f"--file={file}" for file in files]

    def engine(self, *arguments, text="", stderr=subprocess.PIPE):
        done = subprocess.run(
            [self._engine, *arguments],
            input=text,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            cwd=ROOT,
            env=os.environ | self.variables,
        )
        assert done.returncode == 0, f"{arguments}\n{done.stdout}{done.stderr or ''}"
        return done.stdout.strip()

    def compose(self, *arguments, text=""):
        return self.engine("compose", *self._options, *arguments, text=text)

    def remove(self):
        """All but the layers, which the next build can use."""
        self.compose("down", "--volumes", "--timeout=0")
        images = self.engine("images", "--format={{.Repository}}").split()
        if own := [image for image in images if self.project in image]:
            self.engine("rmi", "--no-prune", *own)

    def containers(self, service=None):
        labels = [f"project={self.project}", *([f"service={service}"] if service else [])]
        filters = [f"--filter=label=com.docker.compose.{label}" for label in labels]
        ids = self.engine("ps", "--all", "--quiet", *filters).split()
        return json.loads(self.engine("inspect", *ids))

    def nodes(self):
        """The containers of the `ray-worker`s that are up, by their addresses."""
        return {
            network["IPAddress"]: container["Id"]
            for container in self.containers("ray-worker")
            for network in container["NetworkSettings"]["Networks"].values()
            if container["State"]["Running"]
        }

    def add_a_node(self):
        """A second one, unless it is there already."""
        self.compose("up", "--detach", "--scale=ray-worker=2", "--no-recreate")

    @property
    def trainer(self):
        (container,) = self.containers("trainer")
        return container

    @property
    def log(self):
        return self.engine("logs", self.trainer["Id"], stderr=subprocess.STDOUT)

    def wait_for(self, condition):
        """Gives up at once if the trainer ends, or any container has crashed."""
        deadline = time.monotonic() + DEADLINE_S
        while True:
            running = self.trainer["State"]["Running"]
            assert [each["Name"] for each in self.containers() if each["RestartCount"]] == []
            if result := condition():
                return result
            assert running, "the trainer has ended"
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(1)

    def in_trainer(self, *command):
        return self.compose("exec", "-T", "trainer", *command)

    def set(self, *changes):
        self.in_trainer("paceline", "set", self.run, *changes)

    def report(self):
        """The latest whole one. `paceline status` takes too long to start for polling."""
        script = 'head -n "$(wc -l <"$0")" "$0" | tail -n 1'
        return json.loads(self.in_trainer("sh", "-c", script, f"{self.run}/progress.jsonl"))

    def after_the_end(self, command, *options):
        one_off = ["run", "-T", "--rm", "--no-deps", "--entrypoint=paceline", "trainer"]
        return json.loads(self.compose(*one_off, command, self.run, "--json", *options))

    def roles(self):
        """None are listed during a restart, when there is no run.json."""
        text = self.in_trainer("sh", "-c", 'cat "$0" || true', f"{self.run}/run.json")
        return json.loads(text)["roles"] if text else []

    def hosts(self, *kinds):
        return sorted(role["host"] for role in self.roles() if role["role"] in kinds)

    def wait_for_updates(self):
        before = self.report()["updates"]
        self.wait_for(lambda: self.report()["updates"] > before + 20)

    def get(self, service, port, path):
        """Through the published port, as a browser would."""
        url = f"http://{self.compose('port', service, str(port))}{path}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            return json.load(answer)

    def query(self, expression):
        path = f"/api/v1/query?query={urllib.parse.quote(expression)}"
        found = self.get("prometheus", 9090, path)["data"]["result"]
        return [float(series["value"][1]) for series in found]

    def wait_for_data(self, panels):
        """Until each of their queries has given numbers."""
        without_data = {
            target["expr"].replace("$__rate_interval", "20s")
            for panel in panels
            for target in panel.get("targets", ())
        }
        assert without_data

        def has_data(expression):
            return (values := self.query(expression)) and not any(map(math.isnan, values))

        def all_have_had_data():
            without_data.difference_update(list(filter(has_data, without_data)))
            return not without_data

        try:
            self.wait_for(all_have_had_data)
        finally:
            print(*without_data, sep="\n")

    @contextlib.contextmanager
    def simulator(self, token=None):
        """A process of this machine, outside the containers."""
        address = self.compose("port", "trainer", "5555")
        command = [sys.executable, "-m", "paceline_simulator", "CartPole-v1", address]
        variables = os.environ | {TOKEN: token or self.variables[TOKEN]}
        with subprocess.Popen(command, env=variables) as process:
            try:
                yield process
            finally:
                process.kill()


@pytest.fixture(scope="module")
def built():
    stack = Stack(find_engine())
    try:
        stack.compose("build")
        yield stack
    finally:
        stack.remove()


def in_the_image(stack, *command):
    return stack.engine("run", "--rm", "--network=none", stack.image, *command)


@pytest.fixture(scope="module")
def training(built):
    # No head is started from an image whose guard does not hold.
    assert in_the_image(built, "python", "-c", START_OF_A_HEAD) == "asks=False reports=False"
    built.compose("up", "--detach")
    return built


@pytest.fixture
def stack(training):
    try:
        training.wait_for(lambda: "greedy" in training.log)
        yield training
    finally:
        print(training.compose("logs", "--tail=40"))  # pytest shows it if the test failed


def test_the_image_has_paceline_installed_and_is_not_root(built):
    script = "import os, paceline; print(os.getuid(), paceline.__file__)"
    assert in_the_image(built, "python", "-c", script).startswith("10001 /opt/paceline/")


def test_a_head_asks_no_cloud_who_it_is_thanks_to_the_images_home(built):
    """KubeRay starts its head without `ray-node`, so the image alone has to see to this."""
    head = "python", "-c", START_OF_A_HEAD
    assert in_the_image(built, *head) == "asks=False reports=False"
    assert in_the_image(built, "env", "HOME=/tmp", *head) == "asks=True reports=False"


def test_the_roles_train_on_the_worker_node(stack):
    (node,) = stack.nodes()
    kinds = "learner", "shard", "worker", "evaluator"
    assert [stack.hosts(kind) for kind in kinds] == [[node], 2 * [node], 2 * [node], [node]]
    stack.wait_for_updates()
    status = json.loads(stack.in_trainer("paceline", "status", stack.run, "--json"))
    assert status["status"] == "running"
    assert status["steps_trained"] <= INTENSITY * (status["steps_sampled"] - WARM_UP)


def test_prometheus_answers_the_dashboard_and_no_alert_fires(stack):
    stack.wait_for_data(p for p in DASHBOARD["panels"] if p not in panels("GPU", "all-reduce"))
    assert stack.query("paceline_calls_encrypted") == [1]
    assert stack.query("paceline_workers_up") == [2]

    def rules():
        (group,) = stack.get("prometheus", 9090, "/api/v1/rules")["data"]["groups"]
        return group["rules"]

    stack.wait_for(lambda: all(rule["health"] != "unknown" for rule in rules()))
    # One may be pending: over a run's first seconds, the lead is a large share of all rows.
    assert [(rule["health"], rule["state"] == "firing") for rule in rules()] == 11 * [("ok", False)]


def test_promtool_passes_the_metrics(stack):
    script = "import http.client as h; c = h.HTTPConnection('trainer', 9464); "
    script += "c.request('GET', '/metrics'); print(c.getresponse().read().decode())"
    metrics = stack.compose("exec", "-T", "ray-head", "python", "-c", script)
    assert "paceline_updates_total" in metrics
    stack.compose("exec", "-T", "prometheus", "promtool", "check", "metrics", text=metrics + "\n")


def test_grafana_shows_the_dashboard_without_a_login(stack):
    if "grafana" not in stack.compose("config", "--services").split():
        pytest.skip("TEST_COMPOSE_OVERRIDE leaves Grafana out")

    def dashboards():
        try:
            return stack.get("grafana", 3000, "/api/search?type=dash-db")
        except OSError:  # it is still starting
            return []

    assert [dashboard["uid"] for dashboard in stack.wait_for(dashboards)] == [DASHBOARD["uid"]]


def test_the_learner_compiles_its_updates_unasked(stack):
    stack.wait_for(lambda: any(end in stack.log for end in ("cpu, compiled", "without compiling")))
    assert "without compiling" not in stack.log


def test_a_new_node_takes_new_workers(stack):
    (first,) = stack.nodes()
    stack.add_a_node()
    (second,) = stack.nodes().keys() - {first}
    stack.set("num_workers=4")
    stack.wait_for(lambda: len(stack.hosts("worker")) == 4)
    assert set(stack.hosts("worker")) == {first, second}
    stack.wait_for(lambda: len(stack.query("paceline_worker_steps_total > 0")) == 4)
    assert stack.report()["restarts"] == 0


def test_under_auto_the_workers_follow_the_intensity(stack):
    stack.set("num_workers=auto", "max_workers=5")
    stack.wait_for(lambda: len(stack.hosts("worker")) == 1)
    stack.wait_for(lambda: stack.query("paceline_workers_wanted") == [1])
    assert stack.query("paceline_workers_allowed") == [5]
    stack.set("training_intensity=1/8")
    stack.wait_for(lambda: len(stack.hosts("worker")) > 1)
    assert stack.report()["restarts"] == 0
    stack.set("num_workers=2", f"training_intensity={INTENSITY}")
    stack.wait_for(lambda: stack.query("paceline_workers_allowed") == [2])
    stack.wait_for(lambda: len(stack.hosts("worker")) == 2)


def test_a_killed_shard_is_rebuilt_and_no_other_role_restarts(stack):
    before, held = stack.roles(), stack.report()["replay_size"]
    shard = next(role for role in before if role["role"] == "shard")
    stack.engine("exec", stack.nodes()[shard["host"]], "sh", "-c", f"kill -KILL {shard['pid']}")
    stack.wait_for(lambda: stack.query("paceline_shard_rebuilds_total") == [1])
    stack.wait_for_updates()
    after = stack.roles()
    assert [role for role in before if role not in after] == [shard]
    assert (len(after), stack.report()["replay_size"] >= held) == (len(before), True)
    assert "Going on from step" not in stack.log


def test_the_run_outlives_the_node_that_had_its_learner(stack):
    stack.add_a_node()
    nodes, (lost,) = stack.nodes(), stack.hosts("learner")
    stack.wait_for(lambda: stack.query("paceline_last_checkpoint_timestamp_seconds"))
    stack.engine("kill", nodes.pop(lost))
    stack.wait_for(lambda: "Going on from step" in stack.log)
    stack.wait_for(lambda: stack.hosts("learner", "shard", "worker") == 5 * list(nodes))
    stack.wait_for_updates()
    assert stack.report()["restarts"] > 0


def test_a_stopped_stack_resumes_on_two_learners_and_ends_with_exactly_the_updates_earned(stack):
    stack.set("training_intensity=7/3")
    stack.wait_for_updates()
    stack.compose("stop", "trainer")
    assert stack.trainer["State"]["ExitCode"] == 143
    stack.compose("down")
    stopped = stack.after_the_end("status")
    assert stopped["status"] == "interrupted"

    stack.configure("test", f"{TRAIN} num_learners=2 compile=false")
    stack.compose("up", "--detach")
    stack.wait_for(lambda: f"Going on from step {stopped['steps_sampled']:,}" in stack.log)
    stack.wait_for_updates()
    stack.wait_for(lambda: stack.query("paceline_learners_up") == [2])
    stack.set(f"total_steps={stack.report()['steps_sampled']}")
    stack.wait_for(lambda: not stack.trainer["State"]["Running"])
    assert stack.trainer["State"]["ExitCode"] == 0
    assert stack.query("last_over_time(paceline_run_ended[1h])") == [1]

    end = stack.after_the_end("status")
    changes = [c for c in end["changes"] if c["key"] == "training_intensity"]
    borders = [WARM_UP, *(change["step"] for change in changes), end["steps_sampled"]]
    intensities = [INTENSITY, *(Fraction(change["to"]) for change in changes)]
    spans = zip(intensities, itertools.pairwise(borders), strict=True)
    earned = sum(intensity * (last - first) for intensity, (first, last) in spans)
    assert intensities[-1] == Fraction(7, 3)
    assert (end["status"], end["updates"]) == ("finished", earned // BATCH)
    assert end["replay_size"] >= stopped["replay_size"]
    assert len(stack.after_the_end("evaluate", "--episodes=2")["returns"]) == 2


def test_simulators_from_outside_train_two_learners_on_two_nodes(training):
    stack, rounds = training, "train_batch_size=200 minibatch_size=100 num_sgd_iter=2"
    apart = "num_learners=2 'learner_resources={CPU: 1.5}' 'shard_resources={CPU: 0.5}'"
    train = f"algorithm=ppo env=external total_steps=1e9 compile=false {rounds} {apart}"
    stack.configure("outside", train, "deploy/compose.simulators.yaml")
    stack.compose("up", "--detach", "--scale=ray-worker=2")
    try:
        with stack.simulator() as lasting:
            stack.wait_for(lambda: stack.hosts("learner") == sorted(stack.nodes()))
            with stack.simulator():
                stack.wait_for(lambda: stack.query("paceline_simulators_connected") == [2])
            stack.wait_for(lambda: stack.query("paceline_simulators_connected") == [1])
            with stack.simulator(token="another-token") as stranger:
                assert stranger.wait(DEADLINE_S) == 1
            stack.wait_for(lambda: stack.query("paceline_simulators_refused_total") == [1])
            stack.wait_for_data([*panels("Simulators")[0]["panels"], *panels("all-reduce")])
            stack.wait_for_updates()
            stack.set(f"total_steps={stack.report()['steps_sampled'] + 400}")
            stack.wait_for(lambda: not stack.trainer["State"]["Running"])
            assert lasting.wait(DEADLINE_S) == 0
    finally:
        print(stack.compose("logs", "--tail=40"))
    end = stack.after_the_end("status")
    assert (end["status"], end["restarts"]) == ("finished", 0)
    assert end["updates"] == 2 * end["steps_sampled"] // 100
