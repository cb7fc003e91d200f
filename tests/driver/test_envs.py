"""The envs that come with Paceline have the best returns that they claim."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import paceline
from paceline.envs import BitFlipping, Golf, SelectObservation
from paceline.storage.config import settings_from


def stroke(env, club, power):
    """The distance left, and whether the ball dropped."""
    obs, reward, dropped, *_ = env.step({"club": club, "power": np.float32([np.clip(power, 0, 1)])})
    assert reward == -1
    assert obs in env.observation_space
    return 330 * obs[0], dropped


@pytest.mark.parametrize("seed", range(0, 200, 40))
def test_golf_can_be_played_in_three_strokes_and_not_in_two(seed):
    env = Golf()
    env.reset(seed=seed)
    left, _ = stroke(env, 0, 0.5)
    left, dropped = stroke(env, 1, (left - 70) / 70)
    assert not dropped
    assert stroke(env, 2, left / 20)[1]

    env.reset(seed=seed)
    stroke(env, 0, 1)
    assert stroke(env, 2, 1)[0] > 2  # after the longest drive and the longest putt


def test_golf_keeps_gymnasiums_rules_but_for_its_mask():
    class AnyClub(Golf):
        def step(self, action):
            return super().step(action | {"club": 1})

    check_env(AnyClub(), skip_render_check=True)
    (env := Golf()).reset()
    assert env.step({"club": 0, "power": [1]})[4]["action_mask"]["club"].tolist() == [0, 1, 1]
    with pytest.raises(ValueError, match="only from the tee"):
        stroke(env, 0, 1)


@pytest.mark.slow
def test_ppo_learns_golf(tmp_path):
    settings = {"seed": 0, "num_workers": 0, "num_envs_per_worker": 16, "reproducible": True}
    paceline.train(settings_from("ppo-golf", settings).flat(), tmp_path)
    assert paceline.evaluate(tmp_path, episodes=100)["return_mean"] == -3


def test_select_observation_shows_only_the_given_numbers():
    whole, blind = gymnasium.make("Pendulum-v1"), gymnasium.make("Pendulum-v1")
    blind = SelectObservation(blind, indices=[2, 0])
    assert blind.observation_space.high.tolist() == [8, 1]
    assert blind.reset(seed=1)[0].tolist() == whole.reset(seed=1)[0][[2, 0]].tolist()
    with pytest.raises(ValueError, match="needs a Box"):
        SelectObservation(gymnasium.make("FrozenLake-v1"), [0])


def test_bit_flipping_ends_at_its_goal_or_after_as_many_steps_as_bits():
    env = BitFlipping(bits=6)
    obs, _ = env.reset(seed=1)
    *others, last = np.flatnonzero(obs["achieved_goal"] != obs["desired_goal"])
    assert [env.step(bit)[1:3] for bit in others] == [(-1, False)] * len(others)
    assert env.step(last)[1:] == (0, True, False, {"is_success": True})
    env.reset(seed=1)
    assert [env.step(0)[2:4] for _ in range(6)] == [(False, False)] * 5 + [(False, True)]
