"""Envs that follow gymnasium-robotics' contract for goals, well or badly."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from toy_envs import Counter

PLACE = Box(-1, np.inf, (3,), np.float32)


class GoalCounter(Counter):
    """Achieves [env, episode, step], and desires what it never achieves. Episodes end as ever."""

    observation_space = Dict({"observation": PLACE, "achieved_goal": PLACE, "desired_goal": PLACE})

    def reset(self, **arguments):
        return self.with_goals(super().reset(**arguments)[0]), {}

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(np.zeros(1))
        obs = self.with_goals(obs)
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {})
        return obs, reward, terminated, truncated, {}

    def with_goals(self, obs):
        return {"observation": obs, "achieved_goal": obs, "desired_goal": np.full(3, -1, obs.dtype)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return achieved_goal[..., 2] - 2 * desired_goal[..., 2]


class EndsAtItsGoal(GoalCounter):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        """One answer for a whole batch, as in gymnasium-robotics' mazes."""
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)


class DiscreteGoalCounter(GoalCounter):
    action_space = Discrete(2)
