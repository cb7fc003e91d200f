"""The reference names all that the product has, and what the manual points to exists."""

import re
import runpy

import pytest

import paceline
from metric_names import metric_names
from paceline import algorithms
from paceline.planning.planner import make_plan
from paceline.storage.config import presets
from paceline.storage.reports import EvaluationScores, Reporter, status_at_start
from paceline_core.settings.resolve import resolve
from running import ROOT, tiny

DOCS = ROOT / "docs"


def named_in(page, pattern):
    return set(re.findall(pattern, (DOCS / page).read_text(), re.M))


def test_every_metric_is_documented():
    names = metric_names(counter="_total", info="_info")
    assert names == named_in("metrics.md", r"`(paceline_\w+)")


def test_every_report_field_is_documented():
    game = {"env": "agent_envs:Nim", "self_play_opponent": "agent_envs:best_nim_move"}
    plan = make_plan(resolve(tiny("dqn", self_play=True, **game)))
    status = status_at_start(plan.settings, plan.agents)
    report = Reporter(plan.settings, plan.agents).report(status, EvaluationScores(), 1)
    assert {*report, *report["by_policy"]["shared"]} - named_in(
        "run-directory.md", r"`(\w+)`"
    ) == set()


def test_every_public_name_is_documented():
    public = {*paceline.__all__, *(f"algorithms.{name}" for name in algorithms.__all__)}
    assert public == named_in("api.md", r"^::: paceline\.(.*)")


def test_the_settings_page_is_what_the_code_writes():
    writer = runpy.run_path(str(DOCS / "write_settings.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run `make docs`"


def test_the_files_that_pages_name_exist():
    """The site holds only docs/, so its pages name other files and do not link to them."""
    pattern = r"`((?:benchmarks|deploy|examples|protos)/[\w./-]*)`"
    paths = {path for page in DOCS.glob("*.md") for path in named_in(page, pattern)}
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_outside_the_site_lead_somewhere(page):
    """`mkdocs build --strict` checks those within it."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / path if path else page).exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_a_preset_has_a_measured_score_or_says_that_it_was_never_trained():
    measured = (DOCS / "benchmarks.md").read_text()
    for name, path in presets().items():
        description = path.read_text().splitlines()[0]
        assert (f"| `{name}` |" in measured) != ("never trained" in description), name
