"""Envs as people really write them."""

import json
import os
import random
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

import paceline
from paceline.planning.planner import make_plan
from paceline.storage.config import settings_from
from paceline.storage.run_directory import RunDirectory
from paceline_core.spaces.codec import Spaces
from running import Process, as_arguments, tiny
from toy_envs import Counter, vector_form

HERE = __name__


class Plain(gymnasium.Env):
    observation_space, action_space = Box(0, 1, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), 1.0, True, False, {}


class Rotating(gymnasium.Env):
    """Allows one action of four, another at each step, and says which by a method."""

    observation_space, action_space = Discrete(1), Discrete(4)

    def __init__(self, env_index=0):
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        self.ended = False
        return 0, {}

    def step(self, action):
        allowed, self.steps = self.action_masks()[action], self.steps + 1
        self.ended = self.steps % 6 == 0
        return 0, float(allowed), self.ended, self.steps % 6 == 3, {}

    def action_masks(self):
        assert not self.ended, "a terminal state has no actions"
        return [action == self.steps % 4 for action in range(4)]


gymnasium.register("Rotating-v0", Rotating, vector_entry_point=vector_form(Rotating))


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "ppo"])
def test_action_masks_is_obeyed_in_training_and_afterwards(command, algorithm):
    own = {"env": "Rotating-v0", "record_transitions": True, "evaluation_interval_steps": 24}
    summary = paceline.train(tiny(algorithm, **own), "run").summary
    steps = paceline.read_transitions("run")
    assert steps["action"].tolist() == [step % 4 for step in range(24)]
    assert (steps["next_action_mask"][steps["truncated"]].sum(axis=1) == 1).all()
    assert summary["evaluation_return_mean"] == 3
    assert json.loads(command("evaluate", "run", "--json")[1])["returns"] == [3] * 10
    env, policy = paceline.make_env("run"), paceline.load_policy("run")
    assert policy.act(env.reset()[0], env.unwrapped.action_masks()) == 0


def test_a_run_that_began_without_those_masks_goes_on(command, monkeypatch, caplog):
    paceline.train(tiny("dqn", env=Plain), "run")
    monkeypatch.setattr(Plain, "action_masks", lambda _: [True, False], raising=False)
    assert paceline.resume("run", total_steps=32).summary["steps_sampled"] == 32
    assert "began without the env's action_masks()" in caplog.text
    assert command("evaluate", "run")[0] == 0
    paceline.train(tiny("dqn", env=Plain, init_from="run"), "new")


@pytest.mark.parametrize(
    ("masks", "is_obeyed"),
    [
        (property(lambda env: [True, False]), True),
        (lambda env: [[True, False]][env.t], True),  # which has none for a truncated last state
        (lambda env: None, False),
    ],
)
def test_other_forms_of_action_masks(tmp_path, masks, is_obeyed):
    class Short(Plain):
        action_masks = masks

        def reset(self, *, seed=None, options=None):
            self.t = 0
            return super().reset()

        def step(self, action):
            self.t = 1
            return *super().step(action)[:2], False, True, {}

    summary = paceline.train(tiny("dqn", env=Short, record_transitions=True), tmp_path).summary
    assert paceline.read_transitions(tmp_path)["action"].any() != is_obeyed
    assert summary["restarts"] == 0


def test_pixels_on_another_scale_are_another_space():
    small, whole, other = (Spaces.of(Box(0, high, (8, 8, 3)), Discrete(2)) for high in (1, 255, 9))
    assert (
        "obs was Box(0, 255, (8, 8, 3), float32), and is now Box(0, 1,"
        in small.why_incompatible(whole)
    )
    assert other.why_incompatible(whole) is None


def normalised(wrapper, frozen=False):
    env = {"obs": NormalizeObservation, "reward": NormalizeReward}[wrapper](Counter())
    env.update_running_mean = not frozen
    return gymnasium.wrappers.TimeLimit(env, 9)


@pytest.mark.parametrize(
    ("algorithm", "wrapper", "advice"),
    [
        ("sac", "obs", "NormalizeObservation .* observation_filter=MeanStdFilter"),
        ("ppo", "reward", "NormalizeReward .* reward_scale=auto"),
        ("sac", "reward", "NormalizeReward .* clip_rewards"),
    ],
)
def test_statistics_in_a_wrapper_refuse_a_new_run_alone(
    tmp_path, monkeypatch, algorithm, wrapper, advice
):
    config = tiny(algorithm, env=normalised, env_config={"wrapper": wrapper})
    with pytest.raises(paceline.InputError, match=advice):
        paceline.train(config, tmp_path)
    paceline.train(config | {"env_config": {"wrapper": wrapper, "frozen": True}}, tmp_path)
    stored = tmp_path / "config.yaml"
    stored.write_text(stored.read_text().replace("frozen: true", "frozen: false"))
    assert paceline.resume(tmp_path, total_steps=32).summary["steps_sampled"] == 32


class Prices(Plain):
    """Its spaces come from its data."""

    shift = 0

    def __init__(self, worker_index=0, held_out=False, width=2):
        high = 1 + worker_index + self.shift + held_out
        parts = [("a", Box(0, high, (width,), "f8" if held_out else "f4")), ("b", Discrete(2))]
        self.observation_space = Dict(parts[:: -1 if held_out else 1])

    def reset(self, *, seed=None, options=None):
        return {"a": np.ones(self.observation_space["a"].shape), "b": 1}, {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


def test_spaces_may_differ_in_what_the_policy_never_sees(command, threads, monkeypatch):
    own = {"num_workers": 2, "evaluation_interval_steps": 24, "record_transitions": True}
    config = tiny("dqn", env=Prices, evaluation_env_config={"held_out": True}, **own)
    assert paceline.train(config, "run").summary["restarts"] == 0
    monkeypatch.setattr(Prices, "shift", 5)
    assert paceline.resume("run", total_steps=48).summary["evaluation_return_mean"] == 1
    assert paceline.read_transitions("run")["obs"]["a"].tolist() == [[1, 1]] * 48
    assert command("evaluate", "run")[0] == 0


def test_a_difference_that_matters_is_named(tmp_path, threads):
    named = r"obs/a was Box\(0, 1, \(2,\), float32\), and is now Box\(0, ., \(3,\), float32\)"
    with pytest.raises(paceline.InputError, match=named):
        paceline.train(tiny("dqn", env=Prices, evaluation_env_config={"width": 3}), tmp_path)
    config = tiny("dqn", env=lambda worker_index: Prices(width=2 + worker_index), num_workers=2)
    with pytest.raises(paceline.RunError, match=f"worker-1 failed: .*{named}"):
        paceline.train(config, tmp_path)


def old_gym(fault, wrapped=False):
    env = Plain()
    if fault == "reset":
        env.reset = lambda **_: np.zeros(2, np.float32)
    elif fault == "seed":
        env.reset = lambda: (np.zeros(2, np.float32), {})
    else:
        env.step = lambda _: (np.zeros(2, np.float32), 0.0, False, {})
    return gymnasium.wrappers.TimeLimit(env, 9) if wrapped else env


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("fault", ["reset", "seed", "step"])
def test_plan_says_what_an_old_env_must_return(command, fault, wrapped):
    config = f"env_config={{fault: {fault}, wrapped: {json.dumps(wrapped)}}}"
    code, _, err = command("plan", "algorithm=ppo", f"env={HERE}:old_gym", config)
    wanted = "reward, terminated, truncated, info)" if fault == "step" else "return (obs, info)"
    assert (code, wanted in err) == (2, True)


class Fussy(Plain):
    """It enters a folder, cannot be closed, and notes each of its lives."""

    action_space = Counter.action_space
    lives = []  # noqa: RUF012

    def __init__(self, folder, worker_index):
        os.chdir(folder)
        self.lives.append(worker_index)

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)

    def close(self):
        raise AttributeError("no link")


def test_commands_in_this_process_need_little_of_an_env_and_stay_put(command, tmp_path, caplog):
    (folder := tmp_path / "model").mkdir()
    config = tiny("sac", env=f"{HERE}:Fussy", env_config={"folder": str(folder)})
    assert command("plan", *as_arguments(config))[0] == 0
    assert "close() raised AttributeError: no link" in caplog.text
    assert command("train", *as_arguments(config), "--out=run")[0] == 0
    Fussy.lives.clear()
    assert command("evaluate", "run", "--video=a.gif")[0] == 0
    with RunDirectory("run").locked():  # as if its one worker had the port of index 0
        assert command("evaluate", "run")[0] == 0
    assert Fussy.lives == [0, 1]
    assert (sorted(os.listdir()), [*folder.iterdir()]) == (["a.gif", "model", "run"], [])  # noqa: PTH208


INVASIVE = """
import os, random, signal
import gymnasium, numpy as np
from toy_envs import Dice

random.seed(0), np.random.seed(0)
os.environ["CHANGED_BY_ENV"] = "1"
signal.signal(signal.SIGUSR2, signal.SIG_IGN)

class Invasive(Dice):
    def __init__(self, fault=None):
        os.chdir(os.path.dirname(__file__) + "/model")
        self.built_with = np.random.rand()
        random.seed(0), np.random.seed(0)
        if fault == "exits":
            os._exit(3)
        assert fault is None

    def step(self, action):
        return self.reset()[0], self.built_with, False, False, {}

gymnasium.register("Invasive-v0", Invasive)
"""


@pytest.fixture
def invasive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("invasive.py").write_text(INVASIVE)
    return tiny("sac", env="invasive:Invasive-v0", num_workers=2, reproducible=True)


def first_steps(run):
    """For each worker, what the three global generators gave, and a draw in the constructor."""
    steps = paceline.read_transitions(run)
    rows = [np.flatnonzero(steps["worker"] == worker)[0] for worker in np.unique(steps["worker"])]
    return np.column_stack([steps["obs"], steps["reward"]])[rows]


@pytest.mark.apart
@pytest.mark.slow
def test_an_env_changes_no_driver_and_global_generators_follow_the_seed(invasive, tmp_path):
    before = Path.cwd(), dict(os.environ), random.getstate()
    for name in "ab":
        paceline.train(invasive | {"record_transitions": True}, name)
    assert (Path.cwd(), dict(os.environ), random.getstate()) == before
    assert first_steps("a").tolist() == first_steps("b").tolist()
    assert len(set(first_steps("a").flat)) == 8


def test_global_generators_follow_the_seed_in_this_process_and_are_given_back(command):
    before = random.getstate(), np.random.get_state()
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        paceline.train(tiny("sac", env="toy_envs:Dice", seed=seed, record_transitions=True), name)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)
    a, b, c = (first_steps(name)[0, :3] for name in "abc")
    assert ((a == b).all(), (a == c).any()) == (True, False)


class Lottery(Plain):
    def step(self, action):
        return self.reset()[0], random.random() + np.random.rand(), True, False, {}


def test_the_seed_of_evaluate_reaches_global_generators(command):
    paceline.train(tiny("dqn", env=Lottery), "run")
    a, b, c = (command("evaluate", "run", "--json", f"--seed={seed}")[1] for seed in (0, 0, 1))
    assert a == b != c
    assert len(set(json.loads(a)["returns"])) == 10


@pytest.mark.apart
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("raises", r'AssertionError: \n  File ".*invasive.py", line \d+, in __init__\n +assert f'),
        ("exits", "exited with status 3"),
    ],
)
def test_an_env_that_cannot_be_built_shows_where(invasive, fault, said):
    with pytest.raises(paceline.InputError, match=said) as caught:
        make_plan(settings_from(invasive | {"env_config": {"fault": fault}}))
    assert str(caught.value).count("File") <= 1


@pytest.mark.slow
def test_mujoco_is_filmed_without_a_screen(tmp_path):
    paceline.train(tiny("sac", env="InvertedPendulum-v5"), tmp_path / "run")
    arguments = "-m", "paceline", "evaluate", "run", "--episodes=1", "--video=a.mp4"
    no_screen = dict.fromkeys(["DISPLAY", "WAYLAND_DISPLAY"], "")
    with Process(*arguments, cwd=tmp_path, variables=no_screen) as process:
        if process.wait() == 2 and "needs EGL" in process.stderr:
            pytest.skip("needs EGL or OSMesa")
        assert (process.wait(), "Traceback" in process.stderr) == (0, False), process.stderr
    about, first, *_ = imageio_ffmpeg.read_frames(tmp_path / "a.mp4")
    assert (about["size"], len(set(first)) > 50) == ((480, 480), True)
