"""`env_wrappers`, from the settings to every place that builds the env."""

import re
import shlex
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit, TransformReward

import paceline
from paceline.planning.planner import make_plan
from paceline.storage.config import settings_from
from paceline_actors.envs.layers import layers_of
from paceline_actors.envs.source import EnvSource
from paceline_core import user_code
from running import Process, as_arguments, read_json, slow, tiny
from toy_envs import Counter

PAY = """
import gymnasium

class Pay(gymnasium.RewardWrapper):
    def __init__(self, env, amount):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return self.amount
"""
ONE_STEP = {"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 1}}


def made(wrappers, env="Pendulum-v1"):
    return EnvSource(settings_from(tiny("sac", env=env, env_wrappers=wrappers)).env).make()


def test_wrappers_apply_innermost_first_in_each_form():
    env = made(
        [
            "gymnasium.wrappers:ClipAction",
            {"gymnasium.wrappers:ReshapeObservation": {"shape": [1, 3]}},  # which wants a tuple
            {"gymnasium.wrappers:RecordEpisodeStatistics": None},
            gymnasium.wrappers.FlattenObservation,
            {TimeLimit: {"max_episode_steps": 2}},
            partial(TransformReward, func=lambda reward: 3.0),
            lambda env: TransformReward(env, lambda reward: reward * 2),
        ]
    )
    assert [type(layer).__name__ for layer in layers_of(env)][6::-1] == [
        *("ClipAction", "ReshapeObservation", "RecordEpisodeStatistics", "FlattenObservation"),
        *("TimeLimit", "TransformReward", "TransformReward"),
    ]
    env.reset()
    assert [env.step(np.zeros(1))[1:4] for _ in "12"] == [(6, False, False), (6, False, True)]


def test_no_env_shares_its_keywords():
    def noting(env, notes):
        notes.append(1)
        env.notes = notes
        return env

    source = EnvSource(settings_from(tiny("sac", env_wrappers={noting: {"notes": []}})).env)
    assert [source.make().notes for _ in "12"] == [[1], [1]]


@pytest.mark.parametrize(
    ("wrappers", "message"),
    [
        (["TimeLimit"], "entry 1 must be module:Class.*write gymnasium.wrappers:TimeLimit"),
        ([ONE_STEP, "a.b.C"], "entry 2 must be.*write a.b:C"),
        ([{"a:B": None, "steps": 3}], "entry 1 must be"),
        ([{"a:B": [3]}], "entry 1 must be"),
        ([None], "entry 1 must be"),
        (["a:B"] * 101, "100 entries at most"),
        (["no_such_module:B"], "cannot import no_such_module"),
        (["gymnasium.wrappers:Nothing"], "gymnasium.wrappers has no Nothing"),
        (["math:pi"], "a float, not a class"),
        ([TimeLimit], "missing a required argument: 'max_episode_steps'"),
        ([{TimeLimit: {"steps": 3}}], "keyword argument 'steps'.*takes max_episode_steps"),
        ([{TimeLimit: {"max_episode_steps": -3}}], "cannot wrap the env: .*positive"),
        ([{TransformReward: {"func": abs}}], "give a function, as in lambda env"),
        ([lambda env: None], "gives a NoneType, not a gymnasium Env"),
        (["gymnasium.wrappers.vector:ClipAction"], "this is a single one"),
    ],
)
def test_a_wrong_wrapper_is_named_before_the_run(wrappers, message):
    with pytest.raises(paceline.InputError, match=f"^env_wrappers=.*{message}"):
        make_plan(settings_from(tiny("sac", env_wrappers=wrappers)))


def test_the_env_is_closed_if_a_wrapper_fails(spy):
    closed = spy(Counter, "close")
    with pytest.raises(paceline.InputError, match="ZeroDivisionError"):
        made([lambda env: 1 / 0], Counter)
    assert len(closed) == 1


@pytest.mark.parametrize(
    ("name", "way"),
    [("NormalizeObservation", "observation_filter"), ("NormalizeReward", "reward_scale")],
)
def test_a_wrapper_with_statistics_is_refused(tmp_path, name, way):
    with pytest.raises(paceline.InputError, match=f"^env_wrappers=.*{name}.*{way}"):
        paceline.train(tiny("ppo", env_wrappers=f"gymnasium.wrappers:{name}"), tmp_path)


def test_a_run_keeps_its_wrappers_from_any_directory(command, tmp_path, monkeypatch):
    (tmp_path / "own_pay.py").write_text(PAY)
    settings = tiny("ppo", env="CartPole-v1", total_steps=8)  # whose vector form has no wrappers
    settings |= {"env_wrappers": [{"own_pay:Pay": {"amount": 7}}, ONE_STEP]}
    settings |= {"record_transitions": True, "evaluation_interval_steps": 8}
    run = tmp_path / "run"
    assert command("train", *as_arguments(settings), "--out", run)[0] == 0
    assert read_json(run / "evaluations.jsonl")["return_mean"] == 7

    monkeypatch.chdir(run)
    for use in ("resume", "evaluate", "make_env"):
        del sys.modules["own_pay"]
        sys.path[:] = [path for path in sys.path if path != str(tmp_path)]
        if use == "resume":
            assert command("resume", run, "total_steps=16")[0] == 0
            assert paceline.read_transitions(run)["reward"].tolist() == [7] * 16
        elif use == "evaluate":
            assert "1 episode: 7.00" in command("evaluate", run, "--episodes=1")[1]
        else:
            assert paceline.make_env(run).get_wrapper_attr("amount") == 7
    del sys.modules["own_pay"]
    assert (
        "1 episode: 1.00"
        in command("evaluate", run, "--episodes=1", *as_arguments({"env_wrappers": ONE_STEP}))[1]
    )
    code, _, errors = command("resume", run, "total_steps=24", "env_wrappers=[]")
    assert code == 2
    assert "env_wrappers=[]: cannot change" in errors


def test_a_resume_is_told_where_a_wrapper_has_moved(command, tmp_path):
    (tmp_path / "old_pay.py").write_text(PAY)
    paceline.train(tiny("sac", env_wrappers={"old_pay:Pay": {"amount": 7}}), "run")
    del sys.modules["old_pay"]
    (tmp_path / "old_pay.py").rename("new_pay.py")
    with pytest.raises(paceline.InputError, match=r"env_wrappers=.*cannot import old_pay"):
        paceline.resume("run", total_steps=32)
    with pytest.raises(paceline.InputError, match=r"env_wrappers=.*cannot change"):
        paceline.resume("run", total_steps=32, env_wrappers={"new_pay:Pay": {"amount": 8}})
    moved = {"new_pay:Pay": {"amount": 7}}
    assert paceline.make_env("run", env_wrappers=moved).amount == 7
    assert paceline.resume("run", total_steps=32, env_wrappers=moved).summary["steps_sampled"] == 32


def test_a_lambda_is_found_again_by_a_new_process(tmp_path, monkeypatch):
    wrappers = [lambda env: TransformReward(env, lambda _: 5.0)]
    paceline.train(tiny("sac", env_wrappers=wrappers, record_transitions=True), tmp_path)
    monkeypatch.setattr(user_code, "_held", {})
    monkeypatch.setattr(user_code, "_snapshots", {})
    paceline.resume(tmp_path, total_steps=32)
    assert paceline.read_transitions(tmp_path)["reward"].tolist() == [5] * 32


@pytest.mark.parametrize("launcher", [slow("local"), slow("ray")])
def test_a_scripts_wrappers_reach_the_roles(tmp_path, launcher):
    settings = tiny("sac", num_workers=1, launcher=launcher, evaluation_interval_steps=24)
    (tmp_path / "script.py").write_text(
        f"{PAY}\nimport paceline\n"
        f"wrappers = [{{Pay: dict(amount=7)}}, lambda env: gymnasium.wrappers.TimeLimit(env, 2)]\n"
        f"paceline.train({settings} | dict(env_wrappers=wrappers), 'run')"
    )
    with Process("script.py", cwd=tmp_path) as script:
        assert script.wait() == 0, script.stderr
    assert read_json(tmp_path / "run/summary.json")["episode_return_mean"] == 14
    assert read_json(tmp_path / "run/evaluations.jsonl")["return_mean"] == 14


class Talking(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        {"no": gymnasium.spaces.Discrete(2), "said": gymnasium.spaces.Text(5)}
    )
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"no": 0, "said": "hello"}, {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


@pytest.mark.parametrize(
    ("env", "wrapper"),
    [
        ("MiniGrid-DoorKey-5x5-v0", "minigrid.wrappers:ImgObsWrapper"),
        (f"{__name__}:Talking", "gymnasium.wrappers:FilterObservation"),
    ],
)
def test_the_wrapper_that_a_refusal_names_works_as_printed(command, env, wrapper):
    arguments = ["plan", "algorithm=ppo", f"env={env}"]
    code, _, errors = command(*arguments)
    assert code == 2
    assert wrapper in (hint := re.search("to drop that, give (.*)", errors)[1])
    assert command(*arguments, *shlex.split(hint))[0] == 0


def test_the_minigrid_preset_reads_the_view_as_numbers():
    assert "read as 147 numbers" in str(paceline.plan("ppo-doorkey"))
