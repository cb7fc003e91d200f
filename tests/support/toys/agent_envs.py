"""Small, fast PettingZoo envs whose right answers are known."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec


class Cues(ParallelEnv):
    """Learnable: each agent earns 1 for naming the cue that it sees. The best return is `length`.

    A random player gets a third of that. The game is truncated, and has no `state`.
    """

    metadata: ClassVar = {"name": "cues", "render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, agents=2, length=5, render_mode=None):
        self.possible_agents = [f"agent_{index}" for index in range(agents)]
        self.length, self.render_mode = length, render_mode
        self.rng = np.random.default_rng(0)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (3,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.t, self.options = self.possible_agents[:], 0, options
        self.hits = dict.fromkeys(self.agents, 0)
        return self._deal(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        rewards = {agent: self._reward(agent, actions[agent]) for agent in self.agents}
        self.hits = {agent: self.hits[agent] + reward for agent, reward in rewards.items()}
        obs, over = self._deal(), self.t == self.length
        flags = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, over)
        infos = {agent: {"hits": self.hits[agent]} for agent in self.agents}
        self.agents = [] if over else self.agents
        return obs, rewards, *flags, infos

    def render(self):
        return np.full((16, 16, 3), 10 * self.t, np.uint8)

    def _deal(self):
        self.cues = {agent: int(3 * self.rng.random()) for agent in self.agents}
        return {agent: self._show(agent, cue) for agent, cue in self.cues.items()}

    def _show(self, agent, cue):
        return np.eye(3, dtype=np.float32)[cue]

    def _reward(self, agent, action):
        return float(action == self.cues[agent])


class CuesWithState(Cues):
    """Its state is the step and then each agent's cue, as [1, 1 + agents]."""

    def state(self):
        return np.array([[self.t, *self.cues.values()]], np.float64)


class ContinuousCues(Cues):
    """The best action is the cue less 1."""

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,), np.float32)

    def _reward(self, agent, action):
        return 1 - abs(float(action[0]) - (self.cues[agent] - 1))


class Unlike(Cues):
    """The spaces differ: agent_1 sees its cue as a Discrete, and has five actions."""

    def observation_space(self, agent):
        return spaces.Discrete(3) if agent == "agent_1" else super().observation_space(agent)

    def action_space(self, agent):
        return spaces.Discrete(5 if agent == "agent_1" else 3)

    def _show(self, agent, cue):
        return cue if agent == "agent_1" else super()._show(agent, cue)


class Lives(ParallelEnv):
    """Agents join, end and return as `lives` says: for each, a list of [joins, ends] in env steps.

    An obs is [game, env step, the agent's number], always in the same array, and a reward is
    10 x the env step + the action. Those who last to the end are truncated, and the others
    terminate. With `masks`, info allows the living all but action (step % 3), and the dead none.
    """

    metadata: ClassVar = {"name": "lives", "render_modes": []}
    render_mode = None

    def __init__(self, lives=None, masks=False):
        self.lives = lives or {"a": [[0, 1], [3, 5]], "b": [[0, 6]], "c": [[2, 4]]}
        self.possible_agents, self.masks, self.game = list(self.lives), masks, -1
        self.last = max(end for spans in self.lives.values() for _, end in spans)
        self.arrays = {agent: np.zeros(3, np.float32) for agent in self.lives}

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (3,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.game, self.t = self.game + 1, 0
        self.agents = self._living()
        return self._shown(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents), "each live agent acts, and no other"
        assert not self.masks or self.t % 3 not in actions.values(), "that action is masked"
        self.t += 1
        ended = [agent for agent, spans in self.lives.items() for _, end in spans if end == self.t]
        self.agents = self._living()
        shown = [agent for agent in self.lives if agent in self.agents or agent in ended]
        obs, infos = self._shown(shown)
        rewards = {agent: 10.0 * self.t + actions.get(agent, 0) for agent in shown}
        terminations = {agent: agent in ended and self.t < self.last for agent in shown}
        return obs, rewards, terminations, dict.fromkeys(shown, self.t == self.last), infos

    def _living(self):
        return [a for a, spans in self.lives.items() if any(x <= self.t < y for x, y in spans)]

    def _shown(self, agents):
        infos = {agent: {"t": self.t} for agent in agents}
        for agent in agents:
            self.arrays[agent][:] = self.game, self.t, self.possible_agents.index(agent)
            if self.masks:
                alive = agent in self.agents or self.t == self.last
                infos[agent]["action_mask"] = (np.arange(3) != self.t % 3) & alive
        return {agent: self.arrays[agent] for agent in agents}, infos


def lives_in_turns(**config):
    return parallel_to_aec(Lives(**config))


def cues_in_turns(**config):
    return parallel_to_aec(Cues(**config))


class Nim(AECEnv):
    """Two players take 1 to 3 stones in turn, and who takes the last wins 1 from the other.

    Leaving a multiple of 4 wins. The mask is in the obs, or with `mask_in_info` in the info.
    Both players are shown the same arrays.
    """

    metadata: ClassVar = {"name": "nim", "render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, stones=7, mask_in_info=False, render_mode=None):
        self.possible_agents = ["first", "second"]
        self.stones, self.mask_in_info, self.render_mode = stones, mask_in_info, render_mode
        self.heap, self.mask = np.zeros(stones + 1, np.float32), np.zeros(3, np.int8)

    def observation_space(self, agent):
        heap = spaces.Box(0, 1, self.heap.shape, np.float32)
        parts = {"observation": heap, "action_mask": spaces.Box(0, 1, (3,), np.int8)}
        return heap if self.mask_in_info else spaces.Dict(parts)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.left = self.possible_agents[:], self.stones
        self.agent_selection = self.agents[0]
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {
            a: {"action_mask": self.mask} if self.mask_in_info else {} for a in self.agents
        }

    def observe(self, agent):
        self.heap[:] = np.arange(self.stones + 1) == self.left
        self.mask[:] = np.arange(3) < self.left
        parts = {"observation": self.heap, "action_mask": self.mask}
        return self.heap if self.mask_in_info else parts

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action < self.left, "that action is masked"
        self.left -= int(action) + 1
        (self.agent_selection,) = set(self.agents) - {mover}
        if not self.left:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        return None

    def render(self):
        return np.full((16, 16, 3), 10 * self.left, np.uint8)


def best_nim_move(obs):
    """A scripted opponent, for `Nim` with the mask in its obs."""
    return max(int(obs["observation"].argmax()) % 4 - 1, 0)
