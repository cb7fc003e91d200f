"""The services of compose.yaml, each as a host of its own, from what the Dockerfile builds."""

import json
import math
import shutil
import urllib.parse
from pathlib import Path

import pytest

import image
from hosts import Host, Site, why_not_allowed
from programs import program, run_program
from running import ROOT, wait_for

pytestmark = [
    pytest.mark.skipif(bool(why_not_allowed()), reason=str(why_not_allowed())),
    pytest.mark.timeout(900),
]

RUN = "/runs/first"
FETCH = """
import json, sys, urllib.request
print(json.dumps([urllib.request.urlopen(url).read().decode() for url in sys.argv[1:]]))
"""


class Stack:
    """Does with each service what Compose would."""

    def __init__(self, site, services):
        self.site, self.services = site, services
        self.image = image.build(site, TORCH_INDEX="")  # so that pip asks its own index alone
        self.hosts = {name: self.create(name, services[name]) for name in site.addresses}

    def create(self, name, service):
        mounts = list(image.MOUNTS)
        for volume in service["volumes"]:
            source, target = volume["source"], volume["target"]
            if volume["type"] == "volume":  # which starts as what the image has there
                source, first = (
                    self.site.scratch / "volumes" / source,
                    self.site.scratch / image.LAYER,
                )
                script = """
                    mkdir -p "${1%/*}"
                    [ -e "$1" ] || cp -a "$2" "$1" 2>/dev/null || install -d -m 777 "$1"
                """
                self.site.shell(script, source, f"{first}/changes{target}")
            mounts.append((source, target, volume.get("read_only", False)))
        if name == "prometheus":
            (programs := self.site.directory / "programs").mkdir()
            shutil.copy(program("prometheus"), programs)
            mounts.append((programs, "/opt/programs", True))
        root = self.site.make_root(name, [image.LAYER], mounts)
        variables = (
            self.image.variables | {"HOME": "/home/paceline"} | service.get("environment", {})
        )
        directory = service.get("working_dir", self.image.directory)
        return Host(self.site, name, root, variables, directory, self.image.user)

    def up(self, name):
        service, host = self.services[name], self.hosts[name]
        entrypoint = ["/opt/programs/prometheus"] if name == "prometheus" else service["entrypoint"]
        main = host.start(*map(unescaped, [*(entrypoint or ()), *service["command"]]))
        if "healthcheck" in service:
            _, *check = map(unescaped, service["healthcheck"]["test"])
            main.wait_for(lambda: host.begin(*check).wait() == 0)
        return main

    def fetch(self, *urls):
        return self.hosts["prometheus"].json("python", "-c", FETCH, *urls)

    def query(self, *queries):
        api = "http://prometheus:9090/api/v1/query?query="
        answers = self.fetch(*(api + urllib.parse.quote(query) for query in queries))
        results = [json.loads(answer)["data"]["result"] for answer in answers]
        return [[float(series["value"][1]) for series in result] for result in results]

    def status(self):
        return self.hosts["trainer"].json("paceline", "status", RUN, "--json")


def unescaped(word):
    return word.replace("$$", "$")


def dashboard_queries():
    panels = json.loads((ROOT / "deploy/grafana/dashboards/paceline.json").read_text())["panels"]
    targets = [t for p in panels if "GPU" not in p["title"] for t in p.get("targets", ())]
    return [target["expr"].replace("$__rate_interval", "20s") for target in targets]


@pytest.fixture
def services():
    return json.loads(run_program("docker-compose", "config", "--format=json"))["services"]


@pytest.mark.compiled
def test_the_stack_compiles_its_updates_unasked(tmp_path, services):
    with Site(tmp_path, ["ray-head", "ray-worker", "trainer"]) as site:
        *_, trainer = map(Stack(site, services).up, site.addresses)
        trainer.wait_for(
            lambda: "cpu, compiled" in trainer.output or "without compiling" in trainer.output
        )
        assert "without compiling" not in trainer.output


def test_the_stack_trains_is_watched_and_resumes(tmp_path, services):
    program("prometheus")
    with Site(tmp_path, ["ray-head", "ray-worker", "trainer", "prometheus"]) as site:
        stack = Stack(site, services)
        *_, trainer, _ = map(stack.up, site.addresses)
        host = stack.hosts["trainer"]
        installed = host.run("python", "-c", "import paceline; print(paceline.__file__)")
        assert Path(installed).is_relative_to("/opt/paceline")
        assert host.run("id", "-u") != "0\n"
        trainer.wait_for(lambda: "greedy" in trainer.output)
        roles = stack.status()["roles"]
        assert {role["host"] for role in roles} == {site.addresses["ray-worker"]}

        queries, without_data = dashboard_queries(), []

        def all_have_data():
            results = zip(queries, stack.query(*queries), strict=True)
            without_data[:] = [
                q for q, found in results if not found or any(map(math.isnan, found))
            ]
            return not without_data

        try:
            trainer.wait_for(all_have_data)
        finally:
            print(*without_data, sep="\n")
        # One may be pending: over a run's first seconds, the lead is a large share of all rows.
        assert stack.query("paceline_workers_up", 'ALERTS{alertstate="firing"}') == [[2], []]
        rules, metrics = stack.fetch(
            "http://prometheus:9090/api/v1/rules", "http://trainer:9464/metrics"
        )
        assert rules.count('"name":"Paceline') == 6
        run_program("promtool", "check", "metrics", text=metrics)

        host.run("paceline", "set", RUN, "training_intensity=2.5")
        before = stack.status()
        assert host.stop() == 143
        trainer = stack.up("trainer")
        trainer.wait_for(lambda: "Going on from step" in trainer.output)
        total = stack.status()["steps_sampled"] + 2000
        host.run("paceline", "set", RUN, f"total_steps={total}")
        assert trainer.wait() == 0, trainer.output

        host.start("sleep", "infinity")
        wait_for(lambda: stack.query("last_over_time(paceline_run_ended[1h])") == [[1]])
        after = stack.status()
        changed_at = before["changes"][0]["step"]
        earned = 16 * (changed_at - 2000) + 2.5 * (after["steps_sampled"] - changed_at)
        assert (after["status"], after["updates"]) == ("finished", earned // 128)
        assert after["replay_size"] > before["replay_size"]
