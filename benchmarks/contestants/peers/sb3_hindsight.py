"""The hindsight case on Stable-Baselines3's HerReplayBuffer, in this process."""

import numpy as np
from bench_envs import Reach
from replay_phases import run_phases
from reporting import given_settings
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv


def main() -> None:
    settings = given_settings()
    count, rows = settings["envs"], settings["batch_size"] * settings["batches_per_call"]
    envs = DummyVecEnv([Reach] * count)
    spaces = envs.observation_space, envs.action_space
    buffer = HerReplayBuffer(settings["capacity"], *spaces, envs, "cpu", count)  # relabels 80%
    obs, actions, episode = envs.reset(), np.zeros((count, 4), np.float32), []
    for _ in range(settings["fragment_length"]):
        following, *results = envs.step(actions)
        episode.append((obs, obs := following, actions, *results))

    def insert() -> int:
        for step in episode:
            buffer.add(*step)
        return count * len(episode)

    run_phases(settings, insert, lambda: len(buffer.sample(rows).rewards))


if __name__ == "__main__":
    main()
