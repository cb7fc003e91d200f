"""Atari games as the published results see them. The policy stacks frames, and the loss clips."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from paceline_core.errors import InputError
from paceline_core.spaces.columns import Array

_FRAMES_PER_STEP = 4
_MOST_NOOPS = 30
_FIRE_STEPS = 2  # sticky actions may swallow all frames of one
_SIDE, _LONGEST_SIDE = 84, 1000
_LIFE_LOSS = "terminal_on_life_loss"


def register_games() -> None:
    try:
        import ale_py
        import cv2  # noqa: F401  (which the preprocessing needs)
    except ImportError as error:
        raise InputError("Atari is an extra: pip install 'paceline[atari]'") from error
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def marks_lost_lives(config: dict[str, Any]) -> bool:
    """Whether training is to take a lost life for an episode's end. The game itself goes on."""
    if (given := config.get(_LIFE_LOSS)) not in (None, True, False):
        raise InputError(f"{_LIFE_LOSS}={given!r:.80} in its config must be true or false")
    return bool(given)


def make_game(env_id: str, config: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """One small grey frame and the game's own score for each step. An episode is a whole game."""
    config.pop(_LIFE_LOSS, None)
    skip = config.pop("frameskip", _FRAMES_PER_STEP)
    steps = config.pop("max_episode_steps", None)
    fires = config.pop("use_fire_reset", True)
    size = config.pop("screen_size", None)
    if config.get("obs_type") == "ram":
        if size is not None:
            raise InputError("screen_size in its config has no effect with obs_type=ram")
        game = gymnasium.make(env_id, frameskip=skip, **config)
    elif config.get("continuous"):
        raise InputError("continuous in its config needs obs_type=ram, since no-ops are discrete")
    else:
        sides = _width_and_height(size)
        emulator = gymnasium.make(env_id, frameskip=1, **{"obs_type": "grayscale", **config})
        grey = config.get("obs_type") != "rgb"
        can_wait = emulator.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
        game = _DirectPreprocessing(
            emulator, _MOST_NOOPS * can_wait, skip, sides, grayscale_obs=grey
        )
    meanings = game.get_wrapper_attr("get_action_meanings")()
    if fires and "FIRE" in meanings and isinstance(game.action_space, gymnasium.spaces.Discrete):
        game = _FiresToStart(game, meanings.index("FIRE"))
    # The emulator ends a game by itself, but evaluation would not know that and cut it short.
    assert game.unwrapped.spec is not None
    frames = game.unwrapped.spec.kwargs["max_num_frames_per_episode"]
    limits = [limit for limit in (steps, frames and frames // skip) if limit and limit > 0]
    return TimeLimit(game, min(limits)) if limits else game


def _width_and_height(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, list | tuple) else [_SIDE if size is None else size] * 2
    if len(sides) != 2 or not all(map(_is_a_side, sides)):
        wanted = f"a number of pixels from 1 to {_LONGEST_SIDE:,}, or two as [width, height]"
        raise InputError(f"screen_size={size!r:.80} in its config must be {wanted}")
    return int(sides[0]), int(sides[1])


def _is_a_side(pixels: Any) -> bool:
    return type(pixels) in (int, float) and 1 <= pixels <= _LONGEST_SIDE and not pixels % 1


class _DirectPreprocessing(AtariPreprocessing):
    """Gives the same steps faster, since it builds no screen and info for each skipped frame.

    ale-py's vector env cannot stand in: it starts games differently, and fires only then.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], *arguments: Any, **keywords: Any) -> None:
        import ale_py

        super().__init__(env, *arguments, **keywords)
        meanings = env.get_wrapper_attr("get_action_meanings")()
        self._actions = [getattr(ale_py.Action, meaning) for meaning in meanings]

    def step(self, action: Any) -> Any:
        import cv2

        ale, pressed, reward, screens = self.ale, self._actions[action], 0.0, self.obs_buffer
        read_screen = ale.getScreenGrayscale if self.grayscale_obs else ale.getScreenRGB
        for frames_left in reversed(range(self.frame_skip)):
            reward += ale.act(pressed)
            if ale.game_over():
                break
            if frames_left < len(screens):
                read_screen(screens[frames_left])
        pooled = np.maximum(screens[0], screens[1], out=screens[0])
        obs = cv2.resize(pooled, self.screen_size, interpolation=cv2.INTER_AREA)
        info = {
            "lives": ale.lives(),
            "episode_frame_number": ale.getEpisodeFrameNumber(),
            "frame_number": ale.getFrameNumber(),
        }
        return obs, reward, ale.game_over(with_truncation=False), ale.game_truncated(), info


class NotesLostLives(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Notes in `lost[index]` whether its last step cost a life.

    It asks the emulator, since the user's wrappers may drop an info or take several steps as one.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], lost: Array, index: int) -> None:
        super().__init__(env)
        self._ale, self._lost, self._index = env.get_wrapper_attr("ale"), lost, index

    def step(self, action: Any) -> Any:
        lives = self._ale.lives()
        result = self.env.step(action)
        self._lost[self._index] = self._ale.lives() < lives
        return result


class _FiresToStart(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE as each life begins. Games such as Breakout would wait for that for ever."""

    def __init__(self, env: gymnasium.Env[Any, Any], fire: int) -> None:
        super().__init__(env)
        self._fire = fire
        self._lives = 0

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**arguments)
        obs, *_, info = self._fired(obs, 0.0, False, False, info)
        return obs, info

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        lives, self._lives = self._lives, result[4]["lives"]
        return self._fired(*result) if self._lives < lives else result

    def _fired(self, obs: Any, reward: Any, terminated: bool, truncated: bool, info: Any) -> Any:
        for _ in range(_FIRE_STEPS):
            if not (terminated or truncated):
                obs, more, terminated, truncated, info = self.env.step(self._fire)
                reward += more
        self._lives = info["lives"]
        return obs, reward, terminated, truncated, info
