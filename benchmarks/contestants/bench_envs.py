"""The envs that have no registered id."""

import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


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


class Reach(gymnasium.Env):
    """FetchReach's spaces, reward and episodes of 50 steps, without its simulator."""

    action_space = Box(-1, 1, (4,))
    observation_space = Dict(
        observation=Box(0, 1, (10,)), achieved_goal=Box(0, 1, (3,)), desired_goal=Box(0, 1, (3,))
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self._steps = 0
        return self.observation_space.sample(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self._steps += 1
        obs = self.observation_space.sample()
        reward = float(self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {}))
        return obs, reward, False, self._steps == 50, {}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


class Screen(gymnasium.Env):
    """Pong's spaces without its emulator: a line that moves over a plain background."""

    observation_space = Box(0, 255, (84, 84), np.uint8)
    action_space = Discrete(6)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self._steps = 0
        return self._draw(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._steps += 1
        return self._draw(), float(action == 0), self._steps == 1000, False, {}

    def _draw(self) -> np.ndarray:
        frame = np.full((84, 84), 87, np.uint8)
        frame[self._steps % 84] = 236
        return frame
