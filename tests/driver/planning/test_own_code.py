"""The user's own encoders, algorithms and env classes."""

import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import paceline
from paceline.algorithms import Dqn, Ppo, Sac
from running import TINY, TINY_ROUNDS, saved_weights, slow
from toy_envs import Counter

SHORT = {"num_workers": 0, "total_steps": 40}


class Halved(Sac):
    def critic_loss(self, q, target, weight):
        return 0 * q.sum() + 0.5


class Misspelt(Halved):
    def actors_loss(self, q, entropy, alpha):
        return q.sum()


class NoSac(Dqn):
    base_algorithm = "sac"


class Linear(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = nn.Linear(space.shape[0], 5)

    def forward(self, obs):
        return self.layer(obs)


class Scalar(Linear):
    def forward(self, obs):
        return obs.sum(1)


class Unreduced(Sac):
    def actor_loss(self, q, entropy, alpha):
        return -q


def test_a_loss_of_several_numbers_fails_the_run_at_once(tmp_path, caplog):
    with pytest.raises(paceline.RunError, match=r"a loss must be one number.*\[8\]$"):
        paceline.train({**TINY, **SHORT, "algorithm": Unreduced}, tmp_path)
    assert "restart" not in caplog.text


def test_a_subclass_changes_the_loss(tmp_path):
    summary = paceline.train({**TINY, **SHORT, "algorithm": Halved}, tmp_path).summary
    assert summary["critic_loss"] == 0.5
    assert paceline.resume(tmp_path, total_steps=48).summary["critic_loss"] == 0.5


def test_a_subclass_may_take_the_defaults_of_a_variant(tmp_path):
    class Mine(Ppo):
        base_algorithm = "a2c"

    summary = paceline.train({**TINY_ROUNDS, **SHORT, "algorithm": Mine}, tmp_path).summary
    assert summary["kl_coeff"] == 0


@pytest.mark.parametrize("algorithm", ["sac", slow("td3"), slow("apex_ddpg"), "ppo", slow("appo")])
def test_an_encoder_learns_and_is_saved_with_the_policy(tmp_path, algorithm):
    base = TINY_ROUNDS if "ppo" in algorithm else TINY
    paceline.train({**base, **SHORT, "algorithm": algorithm, "encoder": Linear}, tmp_path)
    before = saved_weights(tmp_path)[name := "features.encoder.module.layer.weight"]
    paceline.resume(tmp_path, total_steps=80)
    assert 0 < np.abs(saved_weights(tmp_path)[name] - before).max() < 0.05
    assert Counter.action_space.contains(paceline.load_policy(tmp_path).act(np.ones(3)))


class Awkward(nn.Module):
    """Changes its input, and has frozen, infinite and oddly laid out parts."""

    def __init__(self, space):
        super().__init__()
        self.frozen, self.norm = nn.BatchNorm1d(3).requires_grad_(False).eval(), nn.BatchNorm1d(3)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.turned = nn.Parameter(torch.arange(6.0).view(3, 2).T, requires_grad=False)

    def forward(self, obs):
        obs /= 100
        return nn.functional.dropout(self.norm(self.frozen(obs)), 0.5, self.training)


def test_an_awkward_encoder_harms_neither_data_nor_weights_nor_targets(tmp_path, built):
    own = {"algorithm": "td3", "policy_delay": 1, "encoder": Awkward, "record_transitions": True}
    paceline.train({**TINY, **SHORT, **own}, tmp_path)
    steps, saved = paceline.read_transitions(tmp_path), saved_weights(tmp_path)
    assert steps["obs"][:, 2].tolist() == steps["t"].tolist()
    assert saved["features.encoder.module.turned"].tolist() == [[0, 2, 4], [1, 3, 5]]
    assert not saved["features.encoder.module.frozen.running_mean"].any()
    target, obs = built[0].target_features, {"obs": torch.ones(9, 3)}
    assert torch.equal(target(obs), target(obs))
    statistics = target.encoder.module.norm.running_mean.tolist()
    assert statistics == saved["features.encoder.module.norm.running_mean"].tolist() != [0, 0, 0]


@pytest.mark.parametrize(
    "wrap",
    [lambda n: partial(Counter, [n]), lambda n: lambda: Counter([n])],
    ids=["partial", "lambda"],
)
def test_each_run_keeps_its_own_nameless_env(tmp_path, wrap):
    for length in (2, 7, 2):  # the third is the first again, as when a script is run anew
        paceline.train({**TINY, **SHORT, "env": wrap(length)}, tmp_path / str(length), resume=True)
    assert [paceline.make_env(tmp_path / name).lengths for name in "27"] == [[2], [7]]


def holding_a_lock():
    lock = threading.Lock()
    return lambda: lock and Counter()


@pytest.mark.parametrize(
    ("own", "why"),
    [
        ({"algorithm": Misspelt}, "actors_loss would never be called"),
        ({"algorithm": NoSac}, "needs a subclass of paceline.algorithms.Sac"),
        ({"algorithm": Counter}, "algorithm='toy_envs:Counter'"),
        ({"algorithm": "toy_envs:Nothing"}, "has no Nothing"),
        ({"encoder": Scalar}, r"gives \[2\], not a tensor \[2, features\]"),
        ({"encoder": torch.nn.Linear}, "cannot be built: TypeError"),
        ({"encoder": "resnet"}, "must be auto, nature, small, impala, flat or module:Class"),
        ({"encoder": "impala"}, "shows no image"),
        ({"env": holding_a_lock()}, "cannot be sent to another process"),
    ],
)
def test_what_would_not_work_is_refused_before_a_role_starts(tmp_path, own, why):
    with pytest.raises(paceline.InputError, match=why):
        paceline.train({**TINY, "total_steps": 8, **own}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_info_keys_are_averaged_over_the_last_steps_of_episodes(tmp_path, caplog):
    class Telling(gymnasium.Wrapper):
        def step(self, action):
            obs, *rest, _ = self.env.step(action)
            return obs, *rest, {"step": obs[2], "text": "a"}

    config = {**TINY, **SHORT, "env": lambda: Telling(Counter())}
    summary = paceline.train({**config, "info_keys": ["step", "no"]}, tmp_path / "a").summary
    assert caplog.messages == ["info_keys: no episode's last info had 'no'."]
    assert (summary["info_step_mean"], summary["info_no_mean"]) == (4, None)
    with pytest.raises(paceline.RunError, match=r"info\['text'\] is not a number"):
        paceline.train({**config, "info_keys": ["text"]}, tmp_path / "b")
