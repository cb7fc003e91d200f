"""An env that takes one config dict, knows its place in the run, and reports a figure.

It is registered in this script alone, and the script needs no `__main__` guard.
"""

import gymnasium
from gymnasium.spaces import Discrete

import paceline


class Corridor(gymnasium.Env):
    """Walk right to the end. Each env of each worker has a corridor of its own length."""

    observation_space = Discrete(20)
    action_space = Discrete(2)

    def __init__(self, config) -> None:
        self.length = config["shortest"] + 2 * config.worker_index + config.env_index

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.place, {}

    def step(self, action):
        self.place = max(0, self.place + (1 if action else -1))
        arrived = self.place == self.length
        return self.place, -1.0, arrived, False, {"length": self.length}


gymnasium.register("Corridor-v0", Corridor, max_episode_steps=100)
result = paceline.train(
    {
        "algorithm": "ppo",
        "env": "Corridor-v0",
        "env_config": {"shortest": 3},
        "info_keys": ["length"],
        "num_workers": 2,
        "num_envs_per_worker": 2,
        "total_steps": 4_000,
    }
)
print("mean length:", result.summary["info_length_mean"])
