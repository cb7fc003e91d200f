"""Real Atari games, against gymnasium's preprocessing and plain loops."""

import itertools

import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.wrappers import AtariPreprocessing

from paceline_actors.envs.source import EnvSource
from paceline_core.data.fragment import Fragment
from paceline_core.data.transitions import step_columns
from paceline_core.errors import InputError
from paceline_core.settings.env import EnvSettings
from parts.collecting import collect, spaces_for
from running import slow

BREAKOUT = "BreakoutNoFrameskip-v4"


def game(env=BREAKOUT, **config):
    return EnvSource(EnvSettings(env=env, env_config=config)).make()


@pytest.mark.parametrize(
    ("env", "emulator", "config", "preprocessing"),
    [
        ("ALE/Breakout-v5", {}, {}, {}),
        slow("ALE/Pong-v5", {"max_num_frames_per_episode": 401}, {}, {}),
        slow(BREAKOUT, {"full_action_space": True}, {"screen_size": 44}, {"screen_size": 44}),
        slow(BREAKOUT, {}, {"screen_size": [40, 52.0]}, {"screen_size": (40, 52)}),
        slow(BREAKOUT, {}, {"obs_type": "rgb"}, {"grayscale_obs": False}),
        slow(BREAKOUT, {}, {"frameskip": 1}, {"frame_skip": 1}),
    ],
)
def test_steps_are_those_of_gymnasiums_preprocessing(env, emulator, config, preprocessing):
    ours = game(env, use_fire_reset=False, **emulator, **config)
    theirs = AtariPreprocessing(gymnasium.make(env, frameskip=1, **emulator), **preprocessing)
    assert ours.observation_space == theirs.observation_space
    theirs.action_space.seed(0)
    for seed in (0, None):
        np.testing.assert_equal(ours.reset(seed=seed), theirs.reset(seed=seed))
        ended = False
        while not ended:
            action = theirs.action_space.sample()
            np.testing.assert_equal(found := ours.step(action), theirs.step(action))
            ended = found[2] or found[3]


@pytest.mark.parametrize(("fires", "ends"), [({}, True), ({"use_fire_reset": False}, False)])
def test_breakout_goes_on_after_each_life_for_a_policy_that_never_fires(fires, ends):
    env = game("ALE/Breakout-v5", max_episode_steps=200, **fires)
    env.reset(seed=0)
    while not any((result := env.step(0))[2:4]):
        pass
    assert (result[2], result[4]["lives"]) == (ends, 0 if ends else 5)


@pytest.mark.slow
def test_ale_pys_vector_env_still_plays_another_game():
    """If this fails, see whether workers can now use it."""
    envs = AtariVectorEnv("breakout", 1, num_threads=1)
    starts = [envs.reset()[1]["episode_frame_number"][0] for _ in range(20)]
    envs.reset(seed=0)
    lives = [envs.step(np.array([0]))[4]["lives"][0] for _ in range(200)]
    assert (max(starts) < 30, min(lives)) == (True, 4)  # ours start at frames 9 to 38


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_lost_lives_are_marked_in_games_that_go_on(whole):
    rng, config = np.random.default_rng(0), {"terminal_on_life_loss": True}
    choose, spaces = lambda _: rng.integers(4, size=2), spaces_for(BREAKOUT, **config)
    fragments = collect(BREAKOUT, 2, 50, 0 if whole else 3, choose, whole, **config)
    parts = [
        step_columns(Fragment(0, 0, 0, 0, experience), spaces)
        for experience in itertools.islice(fragments, 1 if whole else 6)
    ]
    steps = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    plain = game()
    for seed in range(2):
        rows = np.flatnonzero(steps["episode_id"] == 100 + seed)
        lives = plain.reset(seed=seed)[1]["lives"]
        for row in rows:
            obs, reward, terminated, _, info = plain.step(steps["action"][row])
            found = [steps[name][row] for name in ("next_obs", "reward", "terminated", "life_lost")]
            np.testing.assert_equal(found, [obs, reward, terminated, info["lives"] < lives])
            lives = info["lives"]
        assert (terminated, steps["life_lost"][rows].sum()) == (True, 5)


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        *(
            ({"screen_size": size}, "screen_size=.* must be a number of pixels")
            for size in (0, 10**6, 42.5, "42", True, [42], [42, None], float("nan"))
        ),
        ({"screen_size": 42, "obs_type": "ram"}, "screen_size .* has no effect"),
        ({"continuous": True}, "continuous .* needs obs_type=ram"),
        ({"terminal_on_life_loss": "never"}, "terminal_on_life_loss='never' .* true or false"),
    ],
)
def test_a_bad_config_is_refused(config, problem):
    with pytest.raises(InputError, match=problem):
        game(**config)
