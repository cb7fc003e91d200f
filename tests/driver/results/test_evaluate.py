"""`evaluate`, as a command and a function: its overrides, draws, interval and video."""

import json
import random
from functools import partial
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
import torch

import paceline
from paceline.results import video
from paceline.runtime.background.evaluations import confidence_interval
from paceline_actors.acting import Actor
from running import contents, tiny
from toy_envs import Counter


class Lamp(Counter):
    """Pays `pay` for each step. Its picture is as bright as 40 times the step."""

    metadata = {"render_fps": 10}  # noqa: RUF012

    def __init__(self, pay=1, length=3, render_mode=None):
        super().__init__(lengths=[length])
        self.pay, self.render_mode = pay, render_mode

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        return obs, self.pay, terminated, truncated, {"pay": self.pay}

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((15, 22, 3), 40 * self.obs[2], np.uint8)


class PaysTheAction(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action.copy())
        return obs, float(action[0]), *rest


@pytest.mark.parametrize(
    ("count", "quantile"), [(2, 12.706), (3, 4.303), (10, 2.262), (31, 2.042), (100_000, 1.960)]
)
def test_the_interval_has_the_width_of_students_table(count, quantile):
    values = np.random.default_rng(0).normal(5, 2, count)
    low, high = confidence_interval(values.tolist())
    assert (low + high) / 2 == pytest.approx(values.mean())
    assert (high - low) / 2 / values.std(ddof=1) * count**0.5 == pytest.approx(quantile, abs=6e-4)


def test_evaluate_reports_the_interval_where_there_is_one(command, run):
    played = json.loads(command("evaluate", run, "--json")[1])
    assert played["return_ci95"] == list(confidence_interval(played["returns"]))
    assert (
        f"interval of the mean: {played['return_ci95'][0]:,.2f} to" in command("evaluate", run)[1]
    )
    assert json.loads(command("evaluate", run, "--episodes=1", "--json")[1])["return_ci95"] is None


def test_the_function_gives_what_the_command_prints_and_the_seed_decides_the_draws(command):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    env = lambda: gymnasium.Wrapper(PaysTheAction())  # noqa: E731
    paceline.train(tiny("ppo", env=PaysTheAction), "run")
    before = states()
    greedy, drawn = (paceline.evaluate("run", episodes=5, deterministic=d) for d in (True, False))
    assert states() == before
    assert greedy == json.loads(command("evaluate", "run", "--episodes=5", "--json")[1])
    printed = command("evaluate", "run", "--episodes=5", "--stochastic", "--json")[1]
    assert drawn == json.loads(printed)
    assert len(set(drawn["returns"])) == 5
    assert set(drawn["returns"]).isdisjoint(greedy["returns"])
    assert paceline.evaluate("run", episodes=5, deterministic=False, seed=1) != drawn
    assert paceline.evaluate("run", episodes=np.int64(5), env=env) == greedy


def test_it_plays_on_one_thread_and_gives_the_caller_its_own_back(run, spy, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    threads = spy(Actor, "__init__", lambda *_: torch.get_num_threads())
    paceline.evaluate(run, episodes=1)
    assert (threads, torch.get_num_threads()) == ([1], 2)


def test_a_policy_that_cannot_draw_is_evaluated_greedily_with_a_warning(run, caplog):
    assert paceline.evaluate(run, deterministic=False) == paceline.evaluate(run)
    assert caplog.text.count("no distribution") == 1


def test_the_function_names_each_wrong_argument(run):
    with pytest.raises(paceline.InputError) as raised:
        paceline.evaluate(run, episodes=0, seed=0.5, lr=1, n_eval_episodes=3)
    keys = [line.partition("=")[0] for line in raised.value.faults]
    assert keys == ["episodes", "seed", "lr", "n_eval_episodes"]


def test_overrides_change_the_env_and_not_the_run(command):
    settings = {"env": Lamp, "env_config": {"pay": 2}, "evaluation_env_config": {"length": 4}}
    before = contents(paceline.train(tiny("sac", **settings), "run").path)

    def played(*overrides):
        return json.loads(command("evaluate", "run", *overrides, "--json")[1])

    assert played()["return_mean"] == 2 * 4
    assert played("env_config={pay: 5}")["return_mean"] == 5 * 4
    assert played("env_config={length: 6}")["return_mean"] == 1 * 6
    assert played("evaluation_env_config={length: 7}")["return_mean"] == 2 * 7
    assert played("evaluation_env_config={pay: 7}")["return_mean"] == 7 * 4
    assert played("env_config.length=6")["return_mean"] == 2 * 6
    assert played("evaluation_env_config={}")["return_mean"] == 2 * 3
    assert played("evaluation_max_episode_steps=3")["episodes_capped"] == 10
    assert played("info_keys=pay")["info_pay_mean"] == 2
    assert contents(Path("run").absolute()) == before

    code, _, err = command("evaluate", "run", "lr=1", "seed=3", "env_confg={}", "gamma")
    assert code == 2
    for words in ("lr=1: has no effect", "use --seed", "mean env_config?", "expected key=value"):
        assert words in err
    assert "has no effect" in command("evaluate", "run", "encoder_config.width=3")[2]
    with pytest.raises(paceline.InputError, match="in Python episodes"):
        paceline.evaluate("run", n_eval_episodes=3)
    cleared = ["env_config={}", "evaluation_env_config={}"]
    err = command("evaluate", "run", "env=CartPole-v1", *cleared)[2]
    assert "spaces are not those of the policy: obs was Box(" in err
    err = command("evaluate", "run", "env=Pendulum-v1", *cleared)[2]  # its obs has other bounds
    assert "action was Box(-1, 1, (1,), float32), and is now Box(-2, 2, (1,), float32)" in err


@pytest.mark.parametrize("name", ["-a film: 100%.mp4", "films/b.GIF"])
def test_a_video_has_every_frame_of_every_episode(command, name):
    paceline.train(tiny("sac", env=Lamp), "run")
    code, out, _ = command("evaluate", "run", "--episodes=2", f"--video={name}", "--json")
    assert (code, json.loads(out)["returns"]) == (0, [3, 3])
    about, *frames = imageio_ffmpeg.read_frames(Path(name).absolute())
    assert (about["fps"], about["size"][0]) == (10, 22)
    brightness = [np.frombuffer(frame, np.uint8).mean() for frame in frames]
    assert brightness == pytest.approx([0, 40, 80, 120] * 2, abs=12)


def test_a_gymnasium_env_is_filmed_without_a_screen(command):
    paceline.train(tiny("dqn", env="CartPole-v1"), "run")
    played = json.loads(command("evaluate", "run", "--episodes=1", "--video=a.mp4", "--json")[1])
    about, *frames = imageio_ffmpeg.read_frames("a.mp4")
    assert (about["size"], len(frames)) == ((600, 400), played["length_mean"] + 1)
    assert frames[0] != frames[-1]


def test_a_film_that_ffmpeg_cannot_finish_replaces_nothing(command, monkeypatch):
    paceline.train(tiny("sac", env=Lamp), "run")
    Path("a.mp4").write_text("the last film")
    monkeypatch.setitem(video._FORMATS, ".mp4", ["-vcodec", "none-such"])
    code, _, err = command("evaluate", "run", "--video=a.mp4")
    assert (code, "ffmpeg failed" in err, Path("a.mp4").read_text()) == (1, True, "the last film")


def test_what_cannot_be_filmed_says_why_and_leaves_no_file(command, tmp_path):
    paceline.train(tiny("sac"), "run")
    for name, words in [("a.mp4", "render() gives nothing"), ("a.avi", ".mp4 or .gif")]:
        code, _, err = command("evaluate", "run", "--video", name)
        assert (code, words in err) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
