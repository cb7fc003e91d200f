"""Atari games as the published results see them. The policy stacks frames, and the loss clips."""

from typing import Any

import gymnasium
from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from paceline_core.errors import InputError

_FRAMES_PER_STEP = 4
_MOST_NOOPS = 30
_FIRE_STEPS = 2  # sticky actions may swallow all frames of one


def register_games() -> None:
    try:
        import ale_py
        import cv2  # noqa: F401  (which the preprocessing needs)
    except ImportError as error:
        raise InputError("Atari is an extra: pip install 'paceline[atari]'") from error
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def make_game(env_id: str, config: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """One grey 84 x 84 frame and the game's own score for each step. An episode is a whole game."""
    skip = config.pop("frameskip", _FRAMES_PER_STEP)
    steps = config.pop("max_episode_steps", None)
    fires = config.pop("use_fire_reset", True)
    if config.get("obs_type") == "ram":
        game = gymnasium.make(env_id, frameskip=skip, **config)
    else:
        emulator = gymnasium.make(env_id, frameskip=1, **{"obs_type": "grayscale", **config})
        grey = config.get("obs_type") != "rgb"
        can_wait = emulator.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
        game = AtariPreprocessing(emulator, _MOST_NOOPS * can_wait, skip, grayscale_obs=grey)
    meanings = game.get_wrapper_attr("get_action_meanings")()
    if fires and "FIRE" in meanings and isinstance(game.action_space, gymnasium.spaces.Discrete):
        game = _FiresToStart(game, meanings.index("FIRE"))
    # The emulator ends a game by itself, but evaluation would not know that and cut it short.
    assert game.unwrapped.spec is not None
    frames = game.unwrapped.spec.kwargs["max_num_frames_per_episode"]
    limits = [limit for limit in (steps, frames and frames // skip) if limit and limit > 0]
    return TimeLimit(game, min(limits)) if limits else game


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
