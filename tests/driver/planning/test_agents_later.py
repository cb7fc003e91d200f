"""What is done with a multi-agent run afterwards: resuming it, starting from it, reading it."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

import cast_envs
import paceline
from cast_envs import ENV, TEAMS
from paceline.datasets.dataset import open_dataset
from paceline.planning.planner import make_plan
from paceline.planning.warm_start.earlier_run import read_warm_start
from paceline.runtime.control import changed_settings
from paceline.storage.config import settings_from
from paceline_core.policy.files import split_policies
from running import contents, tiny, tiny_offline

GROUPS = {"red": ["red_*"], "blue": ["blue_0"]}
BASE = tiny("ppo", env=ENV, record_transitions=True)


class Watcher:
    def __init__(self):
        self.episodes, self.samples = [], []

    def on_episode_end(self, episode):
        self.episodes.append(episode)

    def on_sample_end(self, steps):
        self.samples.append(steps)


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    settings = BASE | {"policies": GROUPS, "central_critic": True, "env_config": {"state": 2}}
    return paceline.train(settings, tmp_path_factory.mktemp("grouped")).path


@pytest.fixture(scope="module")
def unequal(tmp_path_factory):
    settings = BASE | {"policies": GROUPS, "env_config": {"wide": ["blue_0"]}}
    return paceline.train(settings, tmp_path_factory.mktemp("unequal")).path


def policies_of(run):
    return split_policies(max(run.glob("checkpoints/step-*/policy.safetensors")).read_bytes())


def test_a_recording_has_each_steps_agent_and_state(grouped):
    steps = paceline.read_transitions(grouped)
    assert len(steps["agent"]) == 24
    assert steps["agent"].tolist() == [TEAMS[int(number)] for number in steps["obs"][:, 0]]
    assert steps["state"].tolist() == [[t + 0.5] * 2 for t in steps["t"]]
    assert np.array_equal(steps["next_state"], steps["state"] + 1)
    red = paceline.read_transitions(grouped, policy="red")
    for name, column in steps.items():
        assert np.array_equal(red[name], column[steps["agent"] != "blue_0"])


def test_policies_with_other_spaces_are_read_one_at_a_time(unequal):
    assert paceline.read_transitions(unequal, policy="blue")["obs"].shape == (8, 3)
    with pytest.raises(paceline.InputError, match="give policy as one of: red, blue"):
        paceline.read_transitions(unequal)
    with pytest.raises(paceline.InputError, match="no such policy; choose from: red, blue"):
        paceline.read_transitions(unequal, policy="green")
    with pytest.raises(paceline.InputError, match=r"^dataset=.*differ in spaces"):
        open_dataset(str(unequal))


def test_a_policy_is_read_by_the_number_that_is_its_agents_id(tmp_path):
    paceline.train(BASE | {"policies": "separate", "env_config": {"names": [0, 1]}}, tmp_path)
    assert set(paceline.read_transitions(tmp_path, policy=1)["agent"]) == {"1"}


@pytest.mark.slow
def test_a_joined_state_keeps_its_order_if_the_env_changes_its_own(tmp_path, monkeypatch):
    own = {"policies": "separate", "central_critic": True, "env_config": {"wide": ["blue_0"]}}
    paceline.train(BASE | own, tmp_path)
    monkeypatch.setattr(cast_envs, "EDITS", {"names": TEAMS[::-1]})
    paceline.resume(tmp_path, total_steps=48)
    steps = paceline.read_transitions(tmp_path, policy="blue_0")
    assert steps["state"][:, :3].tolist() == steps["obs"].tolist()


def test_evaluation_asks_nothing_of_a_central_critic(tmp_path):
    alone = {"names": ["a"], "state": 2}
    paceline.train(BASE | {"central_critic": True, "env_config": alone}, tmp_path)
    assert paceline.evaluate(tmp_path, episodes=1)["length_mean"] == 3


def test_export_names_its_flag_for_a_policy(grouped, command):
    code, _, error = command("export", str(grouped), "policy=red", "--out=a.onnx")
    assert (code, "policy='red': use --policy" in error) == (2, True)


def test_as_a_dataset_each_life_is_an_episode(grouped, tmp_path):
    episodes = open_dataset(str(grouped)).take()
    assert sorted(episodes.length) == [2] * 3 + [3] * 6
    assert "state" not in episodes.steps
    for life in np.split(episodes.steps["obs"], np.cumsum(episodes.length)[:-1]):
        assert life.tolist() == [[life[0, 0], t] for t in range(len(life))]
    cloned = paceline.train(tiny_offline("bc", grouped), tmp_path).path
    paceline.plan(BASE | {"init_from": str(cloned), "policies": "separate"})


@pytest.mark.slow
def test_a_recording_becomes_a_minari_dataset(grouped, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    paceline.export_minari(grouped, "troupe-v0")
    exported, recorded = (open_dataset(name).take() for name in ("minari:troupe-v0", str(grouped)))
    np.testing.assert_equal((exported.steps, exported.length), (recorded.steps, recorded.length))


def test_callbacks_are_told_the_agent(tmp_path):
    watcher = Watcher()
    own = {"policies": GROUPS, "callbacks": [watcher], "record_transitions": False}
    paceline.train(BASE | own, tmp_path)
    lives = sorted((each["agent"], each["policy"], each["length"]) for each in watcher.episodes)
    assert lives == sorted([(agent, agent[:-2], 3) for agent in TEAMS] * 2)
    assert sum(len(steps["agent"]) for steps in watcher.samples) == 24
    for steps in watcher.samples:
        assert steps["agent"].tolist() == [TEAMS[int(number)] for number in steps["obs"][:, 0]]


def test_a_resume_keeps_the_order_of_policies(unequal, tmp_path):
    run = shutil.copytree(unequal, tmp_path / "run")
    paceline.resume(run, policies=dict(reversed(GROUPS.items())), total_steps=48)
    assert list(policies_of(run)) == ["red", "blue"]
    assert paceline.read_transitions(run, policy="blue")["obs"].shape == (16, 3)


@pytest.mark.parametrize(
    ("changes", "edits", "words"),
    [
        ({"policies": "separate"}, {}, "policies='separate': cannot change"),
        ({"central_critic": False}, {}, "central_critic=False: cannot change"),
        ({"self_play": True}, {}, "self_play=True: cannot change"),
        ({}, {"names": ["red_0", "blue_0"]}, "not those of the run: it lacks agent red_1"),
        ({}, {"names": [*TEAMS, "red_2"]}, "no policy is for its agent red_2"),
        ({}, {"wide": ["blue_0"]}, "for blue_0, obs was"),
        ({}, {"state": 3}, "2 numbers, and would now read the env's state.., 3 numbers"),
    ],
)
def test_a_resume_refuses_other_agents(grouped, monkeypatch, changes, edits, words):
    monkeypatch.setattr(cast_envs, "EDITS", edits)
    before = contents(grouped)
    with pytest.raises(paceline.InputError, match=words):
        paceline.resume(grouped, changes, total_steps=48)
    assert contents(grouped) == before


@pytest.mark.slow
def test_a_shared_policy_starts_separate_ones(tmp_path):
    source = paceline.train(BASE, tmp_path).path
    plan = make_plan(settings_from(BASE | {"policies": "separate", "init_from": str(source)}))
    saved = safetensors.numpy.load(policies_of(source)["shared"])
    for own in plan.policies.values():
        networks = read_warm_start(own).networks
        np.testing.assert_equal(safetensors.numpy.load(networks.policy), saved)
        assert not networks.lacking


def test_a_live_run_takes_changes():
    plan = make_plan(settings_from(BASE | {"policies": GROUPS, "self_play": True}))
    changed = changed_settings(plan, ["training_intensity=4", "env_options.level=2"])
    assert (changed.intensity, changed.agents) == (4, plan.settings.agents)


@pytest.mark.parametrize(
    ("policies", "sources"),
    [
        (dict(reversed(GROUPS.items())), {"blue": "blue", "red": "red"}),
        ("separate", {"red_0": "red", "red_1": "red", "blue_0": "blue"}),
        ({"blue": "*"}, {"blue": "blue"}),
    ],
)
def test_each_policy_starts_from_that_of_its_name_or_agents(grouped, policies, sources):
    plan = make_plan(settings_from(BASE | {"policies": policies, "init_from": str(grouped)}))
    for name, own in plan.policies.items():
        networks = read_warm_start(own).networks
        taken, saved = map(
            safetensors.numpy.load, (networks.policy, policies_of(grouped)[sources[name]])
        )
        np.testing.assert_equal(taken, saved)
        assert networks.lacking  # the critic, which read a state


def test_a_run_starts_from_the_networks_of_another(grouped, tmp_path):
    own = {"policies": "separate", "central_critic": True, "env_config": {"state": 2}, "lr": 1e-9}
    run = paceline.train(BASE | own | {"init_from": str(grouped)}, tmp_path).path
    for name, data in policies_of(run).items():
        saved = safetensors.numpy.load(policies_of(grouped)[name[:-2]])
        for key, array in safetensors.numpy.load(data).items():
            np.testing.assert_allclose(array, saved[key], atol=1e-6)


@pytest.mark.parametrize("env", [ENV, "CartPole-v1"])
def test_one_policy_cannot_start_from_several(grouped, env):
    with pytest.raises(paceline.InputError, match=r"init_from=.*it has policies red and blue, and"):
        paceline.plan(BASE | {"env": env, "init_from": str(grouped)})
