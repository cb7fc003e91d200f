"""A parallel PettingZoo env whose config lists its agents, and those with unusual spaces."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

ENV = "cast_envs:Troupe"
TEAMS = ("red_0", "red_1", "blue_0")
# What tests change between a run and its resume, as an edit of the env's code would.
EDITS = {}


class Troupe(ParallelEnv):
    """An agent sees its number and the time, and earns what its action is above the mean one."""

    metadata = {"name": "troupe"}  # noqa: RUF012

    def __init__(self, **config):
        config = {"names": TEAMS, "length": 3, "state": 0, "joins": {}} | config | EDITS
        self.possible_agents, self._config = list(config["names"]), config

    def _is(self, kind, agent):
        return agent in self._config.get(kind, ())

    def observation_space(self, agent):
        if self._is("sighted", agent):
            return Box(0, 255, (36, 36, 1), np.uint8)
        return Discrete(99) if self._is("counting", agent) else Box(0, 99, (self._width(agent),))

    def action_space(self, agent):
        return Box(-1, 1, (1,)) if self._is("steering", agent) else Discrete(3)

    def state(self):
        if not self._config["state"]:
            raise NotImplementedError
        return np.full((self._config["state"], 1), self._time + 0.5)

    def reset(self, seed=None, options=None):
        self._time = 0
        self.agents = self._present()
        return self._observations(), self._infos()

    def step(self, actions):
        self._time += 1
        self.agents = agents = self._present()
        bids = {agent: float(np.sum(action)) for agent, action in actions.items()}
        rewards = {agent: bids.get(agent, 0) - np.mean([*bids.values()]) for agent in agents}
        ended = dict.fromkeys(agents, self._time == self._config["length"])
        result = self._observations(), rewards, ended, dict.fromkeys(agents, False), self._infos()
        self.agents = [agent for agent in agents if not ended[agent]]
        return result

    def _width(self, agent):
        return 3 if self._is("wide", agent) else 2

    def _present(self):
        return [a for a in self.possible_agents if self._config["joins"].get(a, 0) <= self._time]

    def _observations(self):
        return {agent: self._observation(agent) for agent in self.agents}

    def _observation(self, agent):
        if self._is("sighted", agent):
            return np.full((36, 36, 1), self._time, np.uint8)
        numbers = np.float32([self.possible_agents.index(agent), self._time, 0])
        return self._time if self._is("counting", agent) else numbers[: self._width(agent)]

    def _infos(self):
        mask = {"action_mask": np.int8([0, 1, 1])}
        return {agent: dict(mask) if self._is("masked", agent) else {} for agent in self.agents}
