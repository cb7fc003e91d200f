"""The page for users of other libraries gives sound settings, real names and true numbers."""

import re
from fractions import Fraction

import pytest

import paceline
from paceline.planning.planner import make_plan
from paceline.storage.config import settings_from, settings_from_arguments
from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_core.settings.hints import aliases_of
from paceline_core.settings.resolve import resolve
from running import ROOT, least

PAGE = (ROOT / "docs/coming-from.md").read_text()
PROSE = " ".join(PAGE.split())
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.S | re.M))
PEERS = ["Stable-Baselines3", "RLlib"]


def defaults(algorithm):
    return resolve(least(algorithm)).flat()


def block(peer, language):
    (text,) = re.findall(f"```{language}\n(.*?)```", SECTIONS[peer], re.S)
    return text


def numbers_given_to(peer):
    return {key: Fraction(n) for key, n in re.findall(r"(\w+)=(\d[\de-]*)", block(peer, "py"))}


def plan_for(peer, directory):
    (path := directory / "example.yaml").write_text(block(peer, "yaml"))
    return make_plan(settings_from(path))


def rows(section):
    lines = re.findall(r"^\|(.*)\|$", SECTIONS[section], re.M)[2:]
    assert lines
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def named_as_ours(peer):
    return [name for _, ours, _ in rows(peer) for name in re.findall("`(.*?)`", ours)]


def test_no_example_goes_unchecked():
    assert PAGE.count("```yaml") == len(PEERS)


def test_the_import_example_prints_what_the_page_shows(command, tmp_path):
    _, (_, file), (typed, notes), (grep, lines) = (
        step.partition("\n")[::2] for step in block("Import a file", "console").split("$ ")
    )
    (tmp_path / "dqn.yml").write_text(file)
    code, out, err = command(*typed.split()[1:-2])
    found = re.findall(f".*(?:{grep.split(chr(39))[1]}).*\n", out)
    assert (code, err, "".join(found)) == (0, notes, lines)


def test_the_stable_baselines3_example_makes_as_many_updates(tmp_path):
    plan, theirs = plan_for("Stable-Baselines3", tmp_path), numbers_given_to("Stable-Baselines3")
    per_step = theirs["gradient_steps"] / (theirs["train_freq"] * theirs["n_envs"])
    assert (plan.updates_per_step, plan.settings.intensity) == (per_step, 256 * per_step)
    assert plan.total_updates == per_step * (20_000 - theirs["learning_starts"])
    assert f"Both make {plan.total_updates:,} updates" in PROSE


def test_the_rllib_example_trains_at_the_ratio_that_rllib_reaches(tmp_path):
    plan, theirs = plan_for("RLlib", tmp_path), numbers_given_to("RLlib")
    runners, envs = theirs["num_env_runners"], theirs["num_envs_per_env_runner"]
    assumed_steps, steps = (runners + 1) * envs, runners * envs
    updates = round(
        theirs["training_intensity"] * assumed_steps / theirs["train_batch_size_per_learner"]
    )
    assert plan.updates_per_step == updates / steps
    rows_a_step = plan.settings.intensity
    assert f"{updates} updates for every {steps} steps, which is {rows_a_step} " in PROSE


@pytest.mark.parametrize("peer", PEERS)
def test_every_key_in_the_table_is_a_setting(peer):
    known = {key for name in ALGORITHMS for key in [*defaults(name), *aliases_of(name)]}
    keys = {name.split(":")[0] for name in named_as_ours(peer) if not name.startswith("paceline")}
    assert keys
    assert keys - known == set()


@pytest.mark.parametrize("peer", PEERS)
def test_every_value_in_the_table_is_accepted(peer):
    pairs = [name.replace(": ", "=") for name in named_as_ours(peer) if ": " in name]
    settings_from_arguments(["algorithm=ppo", "env=any", *pairs])


def test_the_functions_named_are_public():
    assert set(re.findall(r"`paceline\.(\w+)", PAGE)) <= set(paceline.__all__)


def test_the_defaults_shown_are_the_defaults():
    for algorithm, *_, sizes in rows("Networks"):
        assert ", ".join(map(str, defaults(algorithm.strip("`"))["hidden_sizes"])) == sizes
    for algorithm in ("sac", "dqn"):
        own = defaults(algorithm)
        assert f"is {own['num_steps_sampled_before_learning_starts']:,} here" in PROSE
        assert f"is {own['rollout_fragment_length']} steps by default here" in PROSE
        assert not own["prioritized_replay"]
