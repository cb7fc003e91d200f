"""One env, as a plain one and in vector envs of every kind."""

import copy
import os
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space


class Stroll(gymnasium.Env):
    """Episodes of 1 to 5 steps that end either way, with one move in three forbidden.

    All that it shows depends on its seed and on the actions. With `reuses`, it has one observation
    and one mask, which it changes in place.
    """

    observation_space = Dict(place=Box(-99, 99, (2,)), step=Discrete(6))
    action_space = Discrete(3, start=1)
    render_mode = "rgb_array"

    def __init__(self, masks=None, reuses=False, pids=None):
        self.masks, self.shown = masks, (lambda value: value) if reuses else copy.deepcopy
        self.obs, self.mask = {"place": np.zeros(2, np.float32)}, np.ones(3, np.int8)
        self.pids = pids
        if masks == "method":
            self.action_masks = lambda: self.shown(self.mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.pids:
            Path(self.pids, str(os.getpid())).touch()
        self.pay = 1 if options is None else options.pop("pay")
        self.length, self.terminates = self.np_random.integers([1, 0], [6, 2])
        self.obs["place"][:], self.obs["step"] = self.np_random.normal(size=2), 0
        return self._show({"last": {"step": -1}})

    def step(self, action):
        assert not self.masks or self.mask[action - 1]
        self.obs["place"][0] += action
        self.obs["step"] += 1
        ended = self.obs["step"] == self.length
        obs, info = self._show({"last": {"step": self.obs["step"]}})
        reward = float(self.pay * action)
        return obs, reward, bool(ended and self.terminates), ended and not self.terminates, info

    def render(self):
        return np.full((16, 16, 3), 40 * self.obs["step"], np.uint8)

    def _show(self, info):
        self.mask[:] = self.np_random.permutation([0, 1, 1])
        masks = {"action_mask": self.shown(self.mask)} if self.masks == "info" else {}
        return self.shown(self.obs), info | masks


def strolls(num_envs, kind="sync", mode="NEXT_STEP", **config):
    makers, mode = [partial(Stroll, **config)] * num_envs, AutoresetMode[mode]
    if kind == "async":
        return AsyncVectorEnv(makers, autoreset_mode=mode)
    if kind == "piped":
        return AsyncVectorEnv(makers, shared_memory=False, autoreset_mode=mode)
    env = SyncVectorEnv(makers, copy=False, autoreset_mode=mode)
    return gymnasium.vector.VectorWrapper(env) if kind == "wrapped" else env


class Counters(VectorEnv):
    """A batched simulator with the episodes of `toy_envs.Counter`. It reuses all its arrays."""

    single_observation_space = Box(0, np.inf, (3,), np.float32)
    single_action_space = Box(-1, 1, (1,), np.float32)

    def __init__(self, num_envs, mode="NEXT_STEP", declares=None, env_index=0):
        self.num_envs, self.mode = num_envs, AutoresetMode[mode]
        self.metadata = {"autoreset_mode": AutoresetMode[declares or mode]}
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.obs = np.float32([[env_index + index, -1, 0] for index in range(num_envs)])
        self.reward = np.zeros(num_envs)
        self.terminated, self.truncated = np.zeros((2, num_envs), bool)

    def reset(self, *, seed=None, options=None):
        self._begin((options or {}).get("reset_mask", slice(None)))
        return self.obs, {}

    def step(self, actions):
        resetting = self.terminated | self.truncated
        assert self.mode is not AutoresetMode.DISABLED or not resetting.any()
        self.obs[:, 2] += 1
        env, episode, step = self.obs.T.astype(int)
        ended = step == np.take([3, 5], (env + episode) % 2)
        self.reward[:] = step / 10
        self.terminated[:], self.truncated[:] = ended & (episode % 2 == [[0], [1]])
        info = {}
        if self.mode is AutoresetMode.NEXT_STEP:
            self._begin(resetting)
        elif self.mode is AutoresetMode.SAME_STEP and ended.any():
            info = {"final_obs": self.obs.copy()}
            self.obs[ended, 1:] = self.obs[ended, 1:] * [1, 0] + [1, 0]
        return self.obs, self.reward, self.terminated, self.truncated, info

    def _begin(self, which):
        self.obs[which, 1:] = self.obs[which, 1:] * [1, 0] + [1, 0]
        self.reward[which] = self.terminated[which] = self.truncated[which] = 0
