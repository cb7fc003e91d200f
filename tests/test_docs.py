"""The manual's worked numbers, names and links are those of the product."""

import re
import runpy
import shlex
from fractions import Fraction

import pytest

from paceline.cli.explain import explain_plan
from paceline.metrics.server import MetricsServer
from paceline.planning.planner import make_plan
from paceline.storage.config import settings_from_arguments
from paceline.storage.reports import Reporter, Scores
from paceline_core.settings.resolve import resolve
from paceline_protos.v1.learner_pb2 import Status
from running import ROOT, TINY

INTENSITY = (ROOT / "docs/training-intensity.md").read_text()
RUNNING = (ROOT / "docs/running.md").read_text()


def test_the_plan_shown_is_the_plan_printed():
    examples = re.findall(r"\$ paceline plan (.*?)\n(.*?)\n```", INTENSITY, re.S)
    assert len(examples) == 2
    for command, shown in examples:
        plan = make_plan(settings_from_arguments(shlex.split(command)))
        assert list(explain_plan(plan)) == shown.splitlines()


def test_the_table_of_rounds():
    rows = re.findall(r"^\|" + r" ([\d.]+|natural) \|" * 7 + "$", INTENSITY, re.M)
    keys = ["num_workers", "num_envs_per_worker", "rollout_fragment_length"]
    keys += ["training_intensity", "train_batch_size"]
    assert len(rows) == 6
    for *values, steps, updates in rows:
        plan = make_plan(resolve(TINY, dict(zip(keys, values, strict=True))))
        assert plan.settings.rollout.steps_per_round == int(steps)
        assert plan.updates_per_round == Fraction(updates)


def test_every_metric_and_report_field_is_documented():
    settings = resolve(TINY)
    server = MetricsServer(settings)
    server.close()
    suffixes = {"counter": "_total", "info": "_info", "gauge": "", "histogram": ""}
    names = {family.name + suffixes[family.type] for family in server.collect()}
    assert names == set(re.findall(r"`(paceline_\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    assert all(
        f"`{field}`" in RUNNING for field in Reporter(settings.report).report(Status(), Scores(), 1)
    )


def test_the_settings_page_is_what_the_code_writes():
    writer = runpy.run_path(str(ROOT / "docs/write_settings.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run `make docs`"


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *(ROOT / "docs").glob("*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / path if path else page).exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
