import sys

import gymnasium
import numpy as np
import pytest

from collecting import COUNTER_SPACES, collect
from paceline_actors.env_batch import NativeEnvs, PlainEnvs, open_envs
from paceline_actors.envs import EnvSource
from paceline_core.errors import InputError, RunError
from paceline_core.settings.groups import EnvSettings
from toy_envs import Counter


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
        ("CartPole-v1", {"disable_env_checker": False}, PlainEnvs),  # the vector form refuses it
        ("Pendulum-v1", {}, PlainEnvs),
        ("toy_envs:OnlyNativeCounter-v0", {}, NativeEnvs),
        ("toy_envs:SameStepCounter-v0", {}, PlainEnvs),
        ("toy_envs:OtherSpacesCounter-v0", {}, PlainEnvs),
    ],
)
def test_the_native_form_is_used_where_it_is_the_same_env(name, config, form):
    envs = source(name, **config)
    assert isinstance(open_envs(envs, envs.spaces(), range(2)), form)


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
        source(name).spaces()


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
