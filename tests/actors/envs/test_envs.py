import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from paceline_actors.envs.batch import NativeEnvs, PlainEnvs, open_envs
from paceline_actors.envs.source import EnvSource
from paceline_core.errors import EnvError, InputError, RunError
from paceline_core.settings.env import EnvSettings
from parts.collecting import COUNTER_SPACES, collect, spaces_for
from toy_envs import Counter, vector_form


def source(env, **config):
    return EnvSource(EnvSettings(env=env, env_config=config))


@pytest.mark.parametrize("name", ["toy_envs:Counter", "toy_envs:Counter-v0"])
def test_a_class_or_an_id_gets_the_config(name):
    assert source(name, lengths=[7]).make().unwrapped.lengths == [7]


def test_a_factory_in_the_current_directory_is_found_and_told_its_place(tmp_path, monkeypatch):
    (tmp_path / "my_own_env.py").write_text(
        "from toy_envs import Counter\n"
        "def make(worker_index, env_index, extra):\n"
        "    return Counter([worker_index, env_index, extra])\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert source("my_own_env:make", extra=9).make(worker_index=2, env_index=3).lengths == [2, 3, 9]


@pytest.mark.parametrize(
    ("name", "config", "form"),
    [
        ("CartPole-v1", {}, NativeEnvs),
        ("CartPole-v1", {"max_episode_steps": -1}, NativeEnvs),
        ("CartPole-v1", {"disable_env_checker": False}, PlainEnvs),  # the vector form refuses it
        ("Pendulum-v1", {}, PlainEnvs),
        ("toy_envs:OnlyNativeCounter-v0", {}, NativeEnvs),
        ("toy_envs:SameStepCounter-v0", {}, PlainEnvs),
        ("toy_envs:OtherSpacesCounter-v0", {}, PlainEnvs),
    ],
)
def test_the_native_form_is_used_where_it_is_the_same_env(name, config, form):
    envs = source(name, **config)
    assert isinstance(open_envs(envs, spaces_for(name, **config), range(2)), form)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Pendulm-v1", "Did you mean: `Pendulum`.*module:Id-v0"),
        ("no_such_module:Env", "cannot import no_such_module"),
        ("toy_envs:Nothing", "toy_envs neither defines nor registers Nothing"),
        ("fractions:Fraction", "gives a Fraction, not a gymnasium.Env"),
    ],
)
def test_a_name_that_is_no_env_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        spaces_for(name)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("misdeclared", r"shape \(3,\), but the env declares \(2, 3\)"),
        ("scalar steps", r"shape \(\), but the env declares \(3,\)"),
        ("fractions as bytes", "does not fit the uint8"),
        ("old gym", "returns 4 values"),
    ],
)
def test_an_env_that_breaks_its_word_is_not_silently_mended(kind, message):
    with pytest.raises((ValueError, RunError), match=message):
        next(collect("toy_envs:with_spaces", kind=kind))


class Days(gymnasium.Env):
    """Counts on from the first day, past the end of its space."""

    action_space = Counter.action_space

    def __init__(self, several, last):
        self.several, self.last = several, last
        spaces = gymnasium.spaces
        self.observation_space = (
            spaces.MultiDiscrete([9, 3], start=[0, 1]) if several else spaces.Discrete(3, start=1)
        )

    def reset(self, *, seed=None, options=None):
        self.day = 0
        return self.step(None)[0], {}

    def step(self, action):
        self.day += 1
        return [0, self.day] if self.several else self.day, 0, self.day == self.last, False, {}


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("length", [3, 4, 9])
def test_a_choice_outside_its_space_is_named_even_if_it_is_the_last(several, length):
    def still(obs):
        return np.zeros((len(obs), 1), np.float32)

    fragments = collect(f"{__name__}:Days", length=8, choose=still, several=several, last=length)
    if length == 3:
        assert next(fragments).observations["obs"].max() == 3
        return
    with pytest.raises(ValueError, match=r"obs holds 4, outside the \w*Discrete\(.*3.*start="):
        next(fragments)


def test_envs_are_closed_when_a_later_one_cannot_be_made(monkeypatch):
    envs, closed = source("toy_envs:Counter"), []
    make = envs.make
    monkeypatch.setattr(envs, "make", lambda worker, index: make(worker, index // (2 - index)))
    monkeypatch.setattr(Counter, "close", lambda env: closed.append(env.obs[0]))
    with pytest.raises(ZeroDivisionError):
        open_envs(envs, COUNTER_SPACES, range(3))
    assert sorted(closed) == [0, 1]


class Turns(gymnasium.Env):
    """Sound until it has taken `at` steps, in episodes of two. Then it shows `CASES[case]`."""

    action_space = Counter.action_space

    def __init__(self, case, at, where="step", env_index=0):
        self.observation_space, self.late = CASES[case][:2]
        self.at, self.where, self.steps = at, where, 0

    def reset(self, *, seed=None, options=None):
        return self._obs("reset"), {}

    def step(self, action):
        self.steps += 1
        return self._obs("step"), 0.0, self.steps % 2 == 0, False, {}

    def _obs(self, where):
        is_late = where == self.where and self.steps == self.at
        return self.late if is_late else self.observation_space.sample()


BYTES, FLOATS = Box(0, 255, (2,), np.uint8), Box(0, 1, (2,))
# A space, a value, and what is wrong with that, if anything.
CASES = {
    "300": (BYTES, np.array([1, 300]), "obs does not fit the uint8"),
    "-1": (BYTES, [1, -1], "obs does not fit the uint8"),
    "0.4": (BYTES, np.float32([0.4, 1]), "obs does not fit the uint8"),
    "NaN": (BYTES, np.array([np.nan, 1]), "obs does not fit the uint8"),
    "short": (FLOATS, np.float32([1]), r"obs has shape \(1,\)"),
    "scalar": (FLOATS, np.float32(1), r"obs has shape \(\)"),
    "None": (FLOATS, [1, None], "obs does not fit the float32"),
    "text": (FLOATS, ["1", "0"], "obs does not fit the float32"),
    "complex": (FLOATS, np.array([1j, 0]), "obs does not fit the float32"),
    "ragged": (FLOATS, [1, [1, 2]], "obs is not one array"),
    "2.7": (Discrete(5), 2.7, "obs does not fit the int64"),
    "bits": (MultiBinary(2), np.array([0, 256]), "obs does not fit the int8"),
    "nested": (Dict(a=FLOATS, b=BYTES), {"a": [0, 1], "b": [0, 256]}, "obs/b does not fit"),
    "whole floats": (BYTES, np.array([3.0, 255.0]), None),
    "float64": (FLOATS, np.array([0.5, 7.0]), None),
    "objects": (FLOATS, np.array([0.5, 1], object), None),
}


@pytest.mark.parametrize(("where", "at"), [("step", 5), ("step", 6), ("reset", 6)])
@pytest.mark.parametrize("case", CASES)
def test_every_observation_is_kept_as_it_was_or_named(case, where, at):
    still = {"action": np.zeros((1, 1), np.float32)}
    settings = {"case": case, "at": at, "where": where}
    batch = open_envs(
        source(name := f"{__name__}:Turns", **settings), spaces_for(name, **settings), range(1)
    )
    batch.reset([0])
    for _ in range(at - 1):
        batch.step(still)
    _, value, problem = CASES[case]
    if problem:
        with pytest.raises(EnvError, match=problem):
            batch.step(still)
    else:
        out = batch.step(still)
        shown = out.final_obs if (where, at) == ("step", 6) else out.obs
        assert shown["obs"].tolist() == [value.tolist()]


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(("limit", "length"), [(None, 500), (-1, None), (7, 7), (2e1, 20)])
def test_a_time_limit_means_the_same_in_both_forms(native, limit, length):
    envs = source("CartPole-v1", max_episode_steps=limit)
    batch = open_envs(envs, spaces_for("CartPole-v1"), range(1), native=native)
    obs, ends = batch.reset([0]), []
    for step in range(1, 502):
        balancing = obs["obs"] @ [0.1, 0.5, 10, 2] > 0
        obs = (out := batch.step({"action": balancing.astype(np.int64)})).obs
        ends += [step] * bool(out.terminated[0] or out.truncated[0])
    assert isinstance(batch, NativeEnvs) == native
    assert (next(iter(ends), None), batch.has_time_limit) == (length, length is not None)


@pytest.mark.parametrize("limit", [0, -2, 2.5, "no", False])
def test_any_other_time_limit_is_refused(limit):
    with pytest.raises(InputError, match=r"max_episode_steps=.* -1 for no limit"):
        source("CartPole-v1", max_episode_steps=limit)


def test_a_vector_form_that_cannot_be_told_its_worker_is_not_used():
    def plain(worker_index):
        return Counter([worker_index])

    gymnasium.register(
        "ByWorker-v0", plain, vector_entry_point=lambda num_envs: vector_form(Counter)(num_envs)
    )
    batch = open_envs(source("ByWorker-v0"), COUNTER_SPACES, range(1), worker_index=1)
    batch.reset([0])
    assert batch.step({"action": np.zeros((1, 1), np.float32)}).terminated[0]
