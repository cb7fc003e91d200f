"""Envs that follow gymnasium-robotics' contract for goals, well or badly."""

import abc

import gymnasium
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


class RowsOnly(GoalCounter):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(achieved_goal[2]) - 2 * float(desired_goal[2])


class WrongInBatches(GoalCounter):
    """Its answer for a batch has the right shape, and scribbles on its arguments."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        reward = super().compute_reward(achieved_goal, desired_goal, info)
        if achieved_goal.ndim == 1:
            return reward
        achieved_goal[:] = 0
        return reward - reward.mean()


class NestedGoals(GoalCounter):
    goal = Dict({"where": PLACE, "parity": Discrete(2)})
    observation_space = Dict({"achieved_goal": goal, "desired_goal": goal})

    def with_goals(self, obs):
        return {
            "achieved_goal": {"where": obs, "parity": int(obs[2]) % 2},
            "desired_goal": {"where": np.full(3, -1, obs.dtype), "parity": 0},
        }

    def compute_reward(self, achieved_goal, desired_goal, info):
        places = achieved_goal["where"], desired_goal["where"]
        return super().compute_reward(*places, info) + desired_goal["parity"] / 2


class PaysAsTold(GoalCounter):
    """Pays only at its goal, as much as the option `pay` says."""

    def reset(self, *, seed=None, options=None):
        self.pay = (options or {}).get("pay", 1)
        return super().reset()

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.pay * (achieved_goal == desired_goal).all(axis=-1)


class CostlyActions(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward - float(action @ action), *rest


class LeftAbstract(GoalCounter):
    @abc.abstractmethod
    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


def vector_of_goal_counters(num_envs):
    return gymnasium.vector.SyncVectorEnv([GoalCounter] * num_envs)


def broken(how):
    """A `GoalCounter` that breaks the contract in one way."""
    env = GoalCounter()
    if how == "scaled":
        return gymnasium.wrappers.TransformReward(env, lambda pay: pay / 10)
    if how == "costly actions":
        return CostlyActions(env)
    if how == "other shape":
        space = Dict({**env.observation_space, "desired_goal": Box(-1, 1, (2,))})
        shorter = {"desired_goal": np.zeros(2, np.float32)}
        return gymnasium.wrappers.TransformObservation(env, lambda obs: obs | shorter, space)
    if how == "always ends":
        env.compute_terminated = lambda *_: True
    else:
        honest = GoalCounter()
        env.reset, env.step = honest.reset, honest.step
        env.compute_reward = {
            "no method": None,
            "reads info": lambda achieved, desired, info: info["effort"],
            "a pair": lambda *_: (1, 2),
            "nothing": lambda *_: None,
        }[how]
    return env
