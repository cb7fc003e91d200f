"""Atari games as the published results see them. The policy stacks frames, and the loss clips."""

from typing import Any

import gymnasium
from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from paceline_core.errors import InputError

_FRAMES_PER_STEP = 4
_MOST_NOOPS = 30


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
    if config.get("obs_type") == "ram":
        game = gymnasium.make(env_id, frameskip=skip, **config)
    else:
        emulator = gymnasium.make(env_id, frameskip=1, **{"obs_type": "grayscale", **config})
        grey = config.get("obs_type") != "rgb"
        can_wait = emulator.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
        game = AtariPreprocessing(emulator, _MOST_NOOPS * can_wait, skip, grayscale_obs=grey)
    # The emulator ends a game by itself, but evaluation would not know that and cut it short.
    assert game.spec is not None
    frames = game.spec.kwargs["max_num_frames_per_episode"]
    limits = [limit for limit in (steps, frames and frames // skip) if limit]
    return TimeLimit(game, min(limits)) if limits else game
