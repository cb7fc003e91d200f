"""What can be checked of deploy/ without running it."""

import json
import math
import os
import re
import shlex
import subprocess
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from metric_names import metric_names
from paceline.planning.planner import make_plan
from paceline.storage.config import settings_from_arguments
from programs import run_program
from running import ROOT

DEPLOY = ROOT / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/paceline.json").read_text())
# A row that starts folded holds its panels.
PANELS = [each for panel in DASHBOARD["panels"] for each in (panel, *panel.get("panels", ()))]


def read_yaml(path):
    return list(YAML(typ="safe").load_all(path))[-1]


def services(*files, **variables):
    options = [f"--file={file}" for file in ("compose.yaml", *files)]
    options.append(f"--env-file={os.devnull}")  # not the user's .env
    variables = {"PACELINE_TRAIN": "", "PACELINE_RUN": ""} | variables
    config = run_program("docker-compose", *options, "config", "--format=json", variables=variables)
    return json.loads(config)["services"]


def settings_of(command):
    return settings_from_arguments(command[command.index("train") + 1 : command.index("--out")])


def test_compose_needs_nothing_that_is_missing_and_publishes_on_loopback_alone():
    found = services()
    ports = [port for service in found.values() for port in service.get("ports", ())]
    assert {(port["host_ip"], port["published"]) for port in ports} == {
        ("127.0.0.1", "3000"),
        ("127.0.0.1", "9090"),
    }
    for service in found.values():
        assert all(Path(v["source"]).is_dir() for v in service["volumes"] if v["type"] == "bind")
        for name, need in service.get("depends_on", {}).items():
            assert need["condition"] != "service_healthy" or "healthcheck" in found[name]
    assert not {"container_name", "hostname", "ports"} & found["ray-worker"].keys()  # for --scale


def test_compose_by_default_trains_a_preset_on_its_cluster():
    settings = make_plan(settings_of(services()["trainer"]["command"])).settings
    assert (settings.launch.ray_address, settings.rollout.num_workers) == ("ray-head:6379", 2)


def test_compose_takes_the_users_own_settings():
    own = services(PACELINE_TRAIN="dqn-cartpole 'hidden_sizes=[8, 8]'", PACELINE_RUN="mine")
    settings = settings_of(command := own["trainer"]["command"])
    assert (settings.training.hidden_sizes, "/runs/mine" in command) == ((8, 8), True)
    project = [v for v in own["trainer"]["volumes"] if v["target"] == "/project"]
    assert project[0] in own["ray-worker"]["volumes"]


def test_the_gpu_override_gives_all_nodes_one_image_and_the_workers_a_gpu():
    found = services("deploy/compose.gpu.yaml")
    builds = [found[name]["build"] for name in ("ray-head", "ray-worker", "trainer")]
    assert builds == 3 * [services()["trainer"]["build"] | {"args": {"TORCH_INDEX": ""}}]
    (device,) = found["ray-worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["capabilities"], device["count"]) == (["gpu"], -1)  # which stands for all


def test_the_simulators_override_publishes_each_workers_port_on_loopback_and_needs_a_token():
    override, token = "deploy/compose.simulators.yaml", "PACELINE_SIMULATOR_TOKEN"
    with pytest.raises(AssertionError, match=f"{token}.*set it to a secret"):
        services(override, **{token: ""})
    trainer = services(override, **{token: "a-secret"})["trainer"]
    assert trainer["environment"][token] == "a-secret"
    room = json.loads(trainer["environment"]["RAY_OVERRIDE_RESOURCES"])
    ports = simulators_ports(settings_of(trainer["command"]), room)
    published = [(p["host_ip"], int(p["published"]), p["target"]) for p in trainer["ports"]]
    assert published == [("127.0.0.1", port, port) for port in ports]
    assert set(services()["trainer"]["command"][3:]) < set(trainer["command"])


def simulators_ports(settings, room):
    """Those of as many workers as fit a driver's node, which has this `room` and no CPU."""
    assert settings.launch.worker_resources == {"simulators": 1, "CPU": 0}
    assert settings.env.external_host == "0.0.0.0"
    return [settings.env.external_port + index for index in range(int(room["simulators"]))]


def test_a_node_is_guarded_before_ray_starts_and_a_head_draws_one_token(tmp_path):
    """A script stands in for Ray."""
    (ray := tmp_path / "ray").write_text('#!/bin/sh\nls ~; echo $RAY_USAGE_STATS_ENABLED "$@"\n')
    ray.chmod(0o755)
    token = tmp_path / "token"
    variables = {
        "PATH": f"{tmp_path}:/usr/bin:/bin",
        "HOME": tmp_path,
        "RAY_AUTH_TOKEN_PATH": token,
    }
    tokens = []
    for _ in range(2):
        seen = subprocess.check_output([DEPLOY / "ray-node", "--head"], env=variables, text=True)
        assert re.search(r"ray_bootstrap_config.yaml\ntoken\n0 start .*--head", seen)
        tokens.append(token.read_text())
    assert (tokens[1], len(tokens[0]), token.stat().st_mode & 0o777) == (tokens[0], 64, 0o600)


def test_promtool_passes_the_configuration_and_the_alerts():
    assert "11 rules found" in run_program(
        "promtool", "check", "config", "deploy/prometheus/prometheus.yml"
    )
    run_program("promtool", "test", "rules", "tests/deploy/alerts_test.yml")


def test_the_dashboard_and_the_alerts_name_metrics_that_exist():
    names = metric_names(counter="_total", histogram="_bucket")
    names |= {name.replace("_bucket", "_sum") for name in names}
    used = json.dumps(PANELS) + (DEPLOY / "prometheus/alerts.yml").read_text()
    assert set(re.findall(r"paceline_\w+\b(?!\()", used)) - names == set()


def test_the_dashboard_is_wired_to_its_data_source_and_its_panels_tile():
    (source,) = read_yaml(DEPLOY / "grafana/provisioning/datasources/prometheus.yaml")[
        "datasources"
    ]
    scraping = read_yaml(DEPLOY / "prometheus/prometheus.yml")["global"]
    assert source["jsonData"]["timeInterval"] == scraping["scrape_interval"]
    assert {panel["datasource"]["uid"] for panel in PANELS if "targets" in panel} == {source["uid"]}
    boxes = [panel["gridPos"] for panel in PANELS]
    cells = [(b["x"] + x, b["y"] + y) for b in boxes for x in range(b["w"]) for y in range(b["h"])]
    assert len(set(cells)) == len(cells) == 24 * (1 + max(y for _, y in cells))


def ray_job():
    return read_yaml(DEPLOY / "kubernetes/rayjob.yaml")["spec"]


def limits_of(group):
    (container,) = group["template"]["spec"]["containers"]
    return container["resources"]["limits"]


def settings_in_the_manual(purpose):
    manual = (ROOT / "docs/deployment.md").read_text()
    return shlex.split(re.search(rf"^\| {purpose} \| `(.*?)`", manual, re.M)[1])


def test_the_ray_job_starts_on_its_fewest_nodes_fits_its_most_and_suits_the_image():
    cluster = (job := ray_job())["rayClusterSpec"]
    settings = make_plan(settings_of(shlex.split(job["entrypoint"]))).settings
    launch, (nodes, _) = settings.launch, cluster["workerGroupSpecs"]
    assert (settings.rollout.autoscales, cluster["enableInTreeAutoscaling"]) == (True, True)
    fixed = launch.learner_resources["CPU"] * settings.compute.num_learners
    fixed += launch.shard_resources["CPU"] * settings.shards.num_replay_shards
    for workers, key in [(1, "minReplicas"), (settings.rollout.worker_count, "maxReplicas")]:
        needed = fixed + launch.worker_resources["CPU"] * (workers + 1)
        assert nodes[key] == math.ceil(needed / int(limits_of(nodes)["cpu"]))
    assert f"\nray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_the_ray_job_has_a_gpu_for_each_learner_and_none_unasked():
    command, (_, gpus) = (
        shlex.split(ray_job()["entrypoint"]),
        ray_job()["rayClusterSpec"]["workerGroupSpecs"],
    )
    command[3:3] = settings_in_the_manual("Several GPUs")
    settings, limits = settings_of(command), limits_of(gpus)
    assert gpus["replicas"] == gpus["minReplicas"] == 0
    assert 1 < settings.compute.num_learners <= gpus["maxReplicas"] * int(limits["nvidia.com/gpu"])
    assert settings.launch.learner_resources["CPU"] <= int(limits["cpu"])


def test_the_simulators_service_leads_to_each_worker_in_the_head_pod():
    head = ray_job()["rayClusterSpec"]["headGroupSpec"]
    service = read_yaml(DEPLOY / "kubernetes/simulators.yaml")["spec"]
    settings = settings_from_arguments([*settings_in_the_manual("Simulators"), "ray_address=auto"])
    assert [port["port"] for port in service["ports"]] == simulators_ports(
        settings, head["resources"]
    )
    assert service["selector"] == head["template"]["metadata"]["labels"]


def closed(schema):
    """KubeRay's own lets any misspelt key pass."""
    if not isinstance(schema, dict):
        return schema
    closing = (
        {"additionalProperties": False}
        if schema.get("type") == "object" and "properties" in schema
        else {}
    )
    return closing | {key: closed(value) for key, value in schema.items()}


@pytest.mark.skipif(
    "KUBERAY_CRD" not in os.environ, reason="set KUBERAY_CRD to ray.io_rayjobs.yaml"
)
def test_the_ray_job_is_valid_by_kuberays_schema():
    versions = read_yaml(Path(os.environ["KUBERAY_CRD"]))["spec"]["versions"]
    schema = closed(next(v for v in versions if v["name"] == "v1")["schema"]["openAPIV3Schema"])
    job = read_yaml(DEPLOY / "kubernetes/rayjob.yaml")
    jsonschema.validate(job, schema)
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replica"] = 1
    with pytest.raises(jsonschema.ValidationError, match="'replica' was unexpected"):
        jsonschema.validate(job, schema)
