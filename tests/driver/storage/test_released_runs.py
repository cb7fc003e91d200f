"""Runs that a released Paceline stored. `expected.json` is what that release made of each."""

import json
import shutil

import numpy as np
import pytest

import paceline
from paceline_core.data.state import pack, unpack
from paceline_learner.learner import Learner
from running import ROOT, read_json, saved_state, saved_weights

STORED = ROOT / "tests/fixtures/released-1"


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir()))
def stored(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "run")


def test_it_acts_the_same_and_has_its_whole_recording(stored):
    expected, policy = read_json(stored / "expected.json"), paceline.load_policy(stored)
    dtype = paceline.make_env(stored).observation_space.dtype
    actions = [policy.act(np.array(obs, dtype)) for obs in expected["obs"]]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-6)
    rewards = paceline.read_transitions(stored)["reward"]
    assert len(rewards) == read_json(stored / "summary.json")["steps_sampled"]
    assert rewards.sum() == pytest.approx(expected["reward_sum"])


def test_its_status_reports_and_best_policy_open(command):
    run = STORED / "evaluated"
    summary = read_json(run / "summary.json")
    assert json.loads(command("status", run, "--json")[1]).items() >= summary.items()
    assert f"(best {summary['best_return_mean']:.2f})" in command("status", run)[1]
    assert paceline.read_progress(run)[-1]["steps_sampled"] == summary["steps_sampled"]
    assert command("plot", run, "--y=evaluation_return_mean", "--out=a.svg")[0] == 0
    assert paceline.load_policy(run, "best").act(np.zeros(4, np.float32)) in (0, 1)


def test_the_learner_takes_all_of_its_state(stored, spy):
    before = saved_state(stored)["trainee"]["algorithm"]
    restored = spy(Learner, "restore", lambda _, learner, *__: learner._policies[0].trainer.state())
    paceline.resume(stored, total_steps=52)
    after = unpack(pack(restored[0]))["algorithm"]
    np.testing.assert_equal({key: after[key] for key in before}, before)


def test_it_trains_on_as_that_release_did(stored, monkeypatch):
    monkeypatch.setattr("paceline_core.seeds._ENV_SEEDS", 1 << 32)  # which gave envs such seeds
    expected = read_json(stored / "expected.json")["resumed"]
    summary = paceline.resume(stored, total_steps=80).summary
    last_layer = expected.pop("last_layer")
    assert {key: summary[key] for key in expected} == expected
    np.testing.assert_allclose(saved_weights(stored)["network.weights.1"], last_layer, atol=1e-4)


def test_its_rows_stay_counted_when_updates_change_size(tmp_path):
    run = shutil.copytree(STORED / "off-policy", tmp_path / "run")
    before = read_json(run / "summary.json")
    after = paceline.resume(run, total_steps=80, train_batch_size=3).summary
    gained = {key: after[key] - before[key] for key in ("updates", "steps_trained")}
    assert gained["steps_trained"] == 3 * gained["updates"] > 0
    assert 0 <= after["rows_earned"] - after["steps_trained"] < 3
