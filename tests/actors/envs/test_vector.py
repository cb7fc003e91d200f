"""Factories of vector envs, which must give the steps that plain envs give."""

import itertools
import json
import os
import signal
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation

import paceline
from paceline.results.video import VideoWriter
from paceline_actors.envs.batch import NativeEnvs, PlainEnvs, open_envs
from paceline_actors.envs.layers import spaces_of
from paceline_actors.envs.source import EnvSource
from paceline_core.errors import RunError
from paceline_core.settings.env import EnvSettings
from parts.collecting import spaces_for
from running import as_arguments, slow, start_training, tiny, wait_for
from toy_envs import Counter
from vector_envs import Counters, Stroll

MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]
PLAIN, STROLLS, COUNTERS = "vector_envs:Stroll", "vector_envs:strolls", "vector_envs:Counters"


def recorded(out, env, config, **others):
    """A run that its seed repeats: its transitions, its summary and its last evaluation."""
    settings = tiny("ppo", env=env, env_config=config, num_envs_per_worker=3, total_steps=48)
    settings |= {"train_batch_size": 24, "minibatch_size": 24, "reproducible": True}
    settings |= {"record_transitions": True, "info_keys": ["last.step"]}
    settings |= {"evaluation_interval_steps": 48, "evaluation_episodes": 4}
    summary = paceline.train(settings | others, out).summary
    evaluation = json.loads((out / "evaluations.jsonl").read_text().splitlines()[-1])
    return {
        "transitions": paceline.read_transitions(out),
        "summary": [summary[key] for key in ("steps_sampled", "episodes", "info_last.step_mean")],
        "evaluation": [evaluation[key] for key in ("returns", "info_last.step_mean")],
    }


@pytest.fixture(scope="module")
def plain_recording(tmp_path_factory):
    known = {}

    def of(config, **others):
        if (key := json.dumps([config, others])) not in known:
            known[key] = recorded(tmp_path_factory.mktemp("plain"), PLAIN, config, **others)
            steps = known[key]["transitions"]
            assert steps["terminated"].any()
            assert steps["truncated"].any()
        return known[key]

    return of


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_recording_equals_that_of_the_same_plain_envs(tmp_path, spy, plain_recording, kind, mode):
    config = {"masks": "info", "reuses": (kind, mode) != ("async", "SAME_STEP")}
    expected = plain_recording(config | {"reuses": False})
    vector_steps = spy(NativeEnvs, "step")
    found = recorded(tmp_path, STROLLS, config | {"kind": kind, "mode": mode})
    np.testing.assert_equal(found, expected)
    assert len(vector_steps) == 48 / 3


@pytest.mark.parametrize(
    ("kind", "mode", "others"),
    [
        ("sync", "NEXT_STEP", {"env_options": {"pay": 3}}),
        ("sync", "SAME_STEP", {"batch_mode": "complete_episodes", "total_steps": 24}),
        slow("async", "NEXT_STEP", {"env_options": {"pay": 3}}),
        slow("wrapped", "NEXT_STEP", {"env_options": {"pay": 3}}),
        slow("piped", "NEXT_STEP", {"batch_mode": "complete_episodes", "total_steps": 24}),
    ],
)
def test_options_and_whole_episodes_work_as_for_plain_envs(
    tmp_path, plain_recording, kind, mode, others
):
    others = others | {"evaluation_interval_steps": others.get("total_steps", 48)}
    found = recorded(tmp_path, STROLLS, {"kind": kind, "mode": mode}, **others)
    np.testing.assert_equal(found, plain_recording({}, **others))


def steps_by_env(env, config, form, count=20):
    """Each env's first real steps. An action depends on the observation alone."""
    settings = EnvSettings(env=env, env_config=config, info_keys=["last.step"])
    spaces = spaces_for(env, **config)
    batch, steps = open_envs(EnvSource(settings), spaces, range(3)), [[], [], []]
    assert isinstance(batch, form)
    obs, lengths = batch.reset([5, 9, 2]), []
    while min(map(len, steps)) < count:
        before = {name: column.copy() for name, column in obs.items()}
        if "obs" in obs:
            action = np.zeros((3, 1), np.float32)
        else:
            action = 1 + obs.get("action_mask", obs["obs/place"] > 0).argmax(1)
        obs = (out := batch.step({"action": action})).obs
        for i in np.flatnonzero(out.stepped):
            after = out.final_obs if (ended := out.terminated[i] or out.truncated[i]) else obs
            rows = [{name: each[name][i].tolist() for name in each} for each in (before, after)]
            steps[i].append([*rows, out.reward[i], out.terminated[i], out.truncated[i]])
            lengths += [after["obs/step"][i]] if ended and "obs/step" in after else []
    batch.close()
    assert batch.episode_info.take().get("last.step", []) == lengths
    return [each[:count] for each in steps]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("masks", [None, "info", "method"])
@pytest.mark.parametrize("kind", ["sync", "wrapped", slow("async"), slow("piped")])
def test_each_env_takes_the_steps_of_a_plain_one(kind, masks, mode):
    is_far = kind in ("async", "piped") and mode == "SAME_STEP"  # so the last state has gone
    config = {"masks": masks, "reuses": not is_far}
    expected = steps_by_env(PLAIN, config, PlainEnvs)
    if is_far and masks == "method":
        for _, after, *_, truncated in itertools.chain(*expected):
            after["action_mask"] = [True] * 3 if truncated else after["action_mask"]
    assert steps_by_env(STROLLS, config | {"kind": kind, "mode": mode}, NativeEnvs) == expected


@pytest.mark.parametrize("mode", MODES)
def test_a_batched_simulator_records_the_episodes_of_plain_envs(tmp_path, mode):
    def episodes(out, env, config):
        settings = tiny("sac", env=env, env_config=config, record_transitions=True)
        settings |= {"num_envs_per_worker": 2, "total_steps": 48, "training_intensity": 0.5}
        summary = paceline.train(settings, out).summary
        steps = paceline.read_transitions(out)
        assert len(steps["t"]) == summary["steps_sampled"]
        columns = ["obs", "next_obs", "t", "reward", "terminated", "truncated"]
        rows = np.column_stack([steps[name] for name in columns])
        return sorted(rows[steps["obs"][:, 1] < 4].tolist())

    expected = episodes(tmp_path / "plain", Counter, {})
    assert len(expected) == 2 * (3 + 5 + 3 + 5)
    assert episodes(tmp_path / "batched", Counters, {"mode": mode}) == expected


@pytest.mark.parametrize(
    ("mode", "declares", "message"),
    [
        ("SAME_STEP", "NEXT_STEP", "to AutoresetMode.SAME_STEP"),
        ("DISABLED", "SAME_STEP", "final_obs"),
    ],
)
def test_a_simulator_that_declares_another_mode_is_stopped(mode, declares, message):
    with pytest.raises(RunError, match=message):
        steps_by_env(COUNTERS, {"mode": mode, "declares": declares}, NativeEnvs)


@pytest.mark.parametrize("mode", [slow("NextStep"), "SameStep"])
def test_ales_vector_env_gives_each_games_last_frames(mode):
    config = {"game": "breakout", "max_num_frames_per_episode": 80, "num_threads": 1, "noop_max": 0}
    reference, actions, ended = AtariVectorEnv(num_envs=1, **config), np.array([2]), False
    frames = [reference.reset(seed=3)[0].copy()]
    while not ended:
        obs, _, _, (ended,), _ = reference.step(actions)
        frames.append(obs.copy())

    settings = EnvSettings(env=AtariVectorEnv, env_config=config | {"autoreset_mode": mode})
    batch = open_envs(EnvSource(settings), spaces_of(reference), range(1))
    assert (batch.reset([3])["obs"] == frames[0]).all()
    *_, last = (batch.step({"action": actions}) for _ in frames[1:])
    assert last.truncated[0]
    assert (last.final_obs["obs"] == frames[-1]).all()
    assert (frames[-1] != frames[0]).any()
    assert batch.step({"action": actions}).stepped[0] == (mode == "SameStep")


def test_gymnasiums_batched_cartpole_trains_with_vector_wrappers_and_is_filmed(command, spy):
    settings = tiny("ppo", env="gymnasium:make_vec", num_envs_per_worker=2)
    settings |= {"env_config": {"id": "CartPole-v1", "max_episode_steps": 3}}
    settings |= {"env_wrappers": ["gymnasium.wrappers.vector:RecordEpisodeStatistics"]}
    arguments = as_arguments(settings | {"info_keys": ["episode.l"]})
    said = "a vector env of 2: CartPoleVectorEnv, with NEXT_STEP autoreset. From the inside out"
    assert said in command("plan", *arguments)[1]
    assert command("train", *arguments, "--out", "run")[0] == 0
    frames = spy(VideoWriter, "add")
    code, out, errors = command("evaluate", "run", "--episodes=2", "--video=a.gif", "--json")
    assert code == 0, errors
    played = json.loads(out)
    assert (played["returns"], played["info_episode.l_mean"], len(frames)) == ([3, 3], 3, 8)


@pytest.mark.parametrize("kind", ["sync", slow("async")])
def test_a_vector_wrapper_sees_which_envs_are_reset(tmp_path, kind):
    settings = tiny("ppo", env=STROLLS, env_config={"kind": kind, "mode": "DISABLED"})
    settings |= {"env_wrappers": ["gymnasium.wrappers.vector:RecordEpisodeStatistics"]}
    settings |= {"info_keys": ["episode.l"], "num_envs_per_worker": 3}
    summary = paceline.train(settings, tmp_path).summary
    assert summary["info_episode.l_mean"] == pytest.approx(summary["episode_length_mean"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["wrapped", slow("piped")])
def test_one_env_of_a_vector_env_acts_as_a_plain_env(kind, mode):
    def played(env):
        with env:
            for seed in [3, None, None, 3, 4]:
                yield env.reset(seed=seed)
                while not any((result := env.step(2))[2:4]):
                    yield result, env.render().tolist()
                yield result

    source = EnvSource(EnvSettings(env=STROLLS, env_config={"kind": kind, "mode": mode}))
    np.testing.assert_equal([*played(source.make())], [*played(Stroll())])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["env=Pendulum-v1"], "2 plain envs."),
        (["env=CartPole-v1"], "a vector env of 2: CartPoleVectorEnv"),
        (["env=CartPole-v1", "batch_mode=complete_episodes"], "2 plain envs."),
        (["env=CartPole-v1", "env_wrappers=gymnasium:Wrapper"], "2 plain envs."),
        ([f"env={COUNTERS}", "env_config={mode: SAME_STEP}"], "Counters, with SAME_STEP autoreset"),
        ([f"env={COUNTERS}", "env_options={a: 1}"], "2 vector envs of one, since"),
        ([f"env={STROLLS}", "env_options={pay: 1}"], "a vector env of 2: SyncVectorEnv"),
    ],
)
def test_plan_says_which_form_is_stepped(command, arguments, said):
    assert said in command("plan", "algorithm=ppo", "num_envs_per_worker=2", *arguments)[1]


def normalised(num_envs):
    return AsyncVectorEnv([lambda: NormalizeObservation(Counter())] * num_envs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": lambda: Counters(2)}, "must set its num_envs; declare that argument"),
        ({"env": Counters, "env_config": {"num_envs": 2}}, "leave that out of env_config"),
        ({"env": lambda num_envs: Counters(7)}, "asked for num_envs=1, and its num_envs is 7"),
        ({"env": lambda num_envs: Counter()}, "gives a Counter, not a gymnasium VectorEnv"),
        ({"env": Counters, "env_wrappers": "gymnasium.wrappers:ClipAction"}, "wrappers.vector"),
        ({"env": normalised}, "each of its envs.*observation_filter"),
        (
            {"env": Counters, "env_wrappers": "gymnasium.wrappers.vector:NormalizeReward"},
            "env_wrappers=.*reward_scale",
        ),
        (
            {"env": STROLLS, "env_config": {"kind": "async", "mode": "SAME_STEP", "reuses": True}},
            "writes over.*use NEXT_STEP or DISABLED",
        ),
    ],
)
def test_a_wrong_vector_env_is_refused_before_the_run(tmp_path, settings, message):
    with pytest.raises(paceline.InputError, match=message):
        paceline.train(tiny("ppo", **settings), tmp_path)


def test_a_factory_of_plain_envs_keeps_a_num_envs_of_its_own():
    source = EnvSource(EnvSettings(env=lambda num_envs=7: Counter([num_envs])))
    assert isinstance(open_envs(source, spaces_for("toy_envs:Counter"), range(2)), PlainEnvs)
    assert source.make().lengths == [7]


@pytest.mark.parametrize("limited", [False, True])
def test_the_time_limit_of_its_envs_is_seen(limited):
    env = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5 if limited else -1)
    source = EnvSource(EnvSettings(env=lambda num_envs: SyncVectorEnv([env] * num_envs)))
    batch = open_envs(source, spaces_for("Pendulum-v1"), range(1), native=False)
    assert batch.has_time_limit == limited


@pytest.mark.parametrize("launcher", [slow("local"), slow("ray")])
def test_subprocesses_end_with_their_worker(tmp_path, launcher):
    def living():
        pids = [int(path.name) for path in (tmp_path / "pids").iterdir()]
        processes = [each for each in psutil.process_iter(["status"]) if each.pid in pids]
        return {each for each in processes if each.info["status"] != psutil.STATUS_ZOMBIE}

    (tmp_path / "pids").mkdir()
    config = {"kind": "async", "pids": str(tmp_path / "pids")}
    settings = tiny("ppo", env=STROLLS, env_config=config, num_workers=1, num_envs_per_worker=2)
    with start_training(settings | {"total_steps": None, "launcher": launcher}, tmp_path) as run:
        first = run.wait_for(lambda: len(found := living()) == 2 and found)
        os.kill(next(iter(first)).ppid(), signal.SIGKILL)
        run.wait_for(lambda: len(found := living()) == 2 and not found & first)
        run.popen.terminate()
        run.wait()
        wait_for(lambda: not run.family())
