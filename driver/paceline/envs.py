"""Small envs that come with Paceline, whose best returns are known, and a wrapper."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from paceline_core.spaces.columns import Array

_DRIVER, _IRON, _PUTTER = range(3)
_CARRY_M = {_DRIVER: (150, 220), _IRON: (60, 130), _PUTTER: (0, 20)}  # at no power, and at full
_HOLE_M = (270, 330)  # from the tee
_DROPS_WITHIN_M = 2
_GREEN_M = 30
_MOST_STROKES = 12


class Golf(gymnasium.Env[Array, dict[str, Any]]):
    """One straight hole. Each stroke takes a club and a power, and costs 1. The best return is -3.

    The driver is allowed only from the tee, and only a putt can drop. A drive and a putt reach at
    most 242 m, so two strokes are never enough. A drive, an iron and a putt always are.
    """

    def __init__(self) -> None:
        self.action_space = Dict(club=Discrete(len(_CARRY_M)), power=Box(0, 1, (1,)))
        self.observation_space = Box(0, 1, (2,))  # the distance left, coarsely and on the green
        self._distance, self._strokes = 0.0, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._distance, self._strokes = self.np_random.uniform(*_HOLE_M), 0
        return self._obs(), self._info()

    def step(self, action: dict[str, Any]) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        club, (power,) = int(action["club"]), action["power"]
        if club == _DRIVER and self._strokes:
            raise ValueError("the driver is allowed only from the tee; see info['action_mask']")
        shortest, longest = _CARRY_M[club]
        self._distance = abs(self._distance - shortest - float(power) * (longest - shortest))
        self._strokes += 1
        dropped = club == _PUTTER and self._distance <= _DROPS_WITHIN_M
        return self._obs(), -1.0, dropped, self._strokes == _MOST_STROKES, self._info()

    def _obs(self) -> Array:
        shares = self._distance / _HOLE_M[1], min(self._distance / _GREEN_M, 1)
        return np.array(shares, np.float32)

    def _info(self) -> dict[str, Any]:
        return {"action_mask": {"club": np.array([not self._strokes, 1, 1], np.int8)}}


class SelectObservation(gymnasium.ObservationWrapper[Array, Any, Array]):
    """Shows only these `indices` of a flat Box observation, as to hide an env's velocities."""

    def __init__(self, env: gymnasium.Env[Array, Any], indices: Sequence[int]) -> None:
        super().__init__(env)
        if not isinstance(space := env.observation_space, Box) or len(space.shape) != 1:
            raise ValueError(f"it needs a Box observation with one axis, and the env's is {space}")
        self._indices = np.array(indices, ndmin=1)
        self.observation_space = Box(
            space.low[self._indices], space.high[self._indices], dtype=space.dtype.type
        )

    def observation(self, observation: Array) -> Array:
        return np.take(observation, self._indices)


class BitFlipping(gymnasium.Env[Any, Any]):
    """Flip one bit at each step, to reach a random pattern within as many steps as there are bits.

    Each step costs 1, but for the one that reaches it. Chance hardly ever does, so it takes
    `hindsight`. The last info says `is_success`.
    """

    def __init__(self, bits: int = 15) -> None:
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = Dict({key: MultiBinary(bits) for key in keys})
        self.action_space = Discrete(bits)
        self._bits, self._goal = np.zeros((2, bits), np.int8)
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(2, size=(2, len(self._bits)), dtype="int8")
        self._steps = 0
        return self._obs(), {}

    def step(self, action: Any) -> tuple[dict[str, Array], float, bool, bool, dict[str, Any]]:
        self._bits[action] ^= 1
        self._steps += 1
        reward = float(self.compute_reward(self._bits, self._goal, {}))
        reached = bool(self.compute_terminated(self._bits, self._goal, {}))
        return self._obs(), reward, reached, self._steps == len(self._bits), {"is_success": reached}

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Array:
        """Of one pair of goals, or of each in a batch."""
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Array:
        """Likewise."""
        return np.asarray((achieved_goal == desired_goal).all(axis=-1))

    def _obs(self) -> dict[str, Array]:
        now = {key: self._bits.copy() for key in ("observation", "achieved_goal")}
        return now | {"desired_goal": self._goal.copy()}
