"""The envs that have no registered id."""

import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box


def plain_cartpole() -> gymnasium.Env:
    """A factory has no native vector form, so whoever is given it must step plain envs."""
    return gymnasium.make("CartPole-v1", disable_env_checker=True)


def sleepy_cartpole() -> gymnasium.Env:
    """Like a simulator on another machine: each step takes 10 ms, and next to no CPU."""
    return gymnasium.wrappers.TransformReward(plain_cartpole(), lambda pay: time.sleep(0.01) or pay)


class Noise(gymnasium.Env):
    """Random observations, in episodes that never end."""

    def __init__(self, observation_size: int, action_size: int) -> None:
        self.observation_space = Box(-np.inf, np.inf, (observation_size,), np.float32)
        self.action_space = Box(-1, 1, (action_size,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self._observe(), self.np_random.random(), False, False, {}

    def _observe(self) -> np.ndarray:
        return self.np_random.standard_normal(self.observation_space.shape, np.float32)
