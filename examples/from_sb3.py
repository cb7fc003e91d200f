"""A typical Stable-Baselines3 script, ported. Needs the `tensorboard` extra."""

import gymnasium
import numpy as np
from gymnasium.wrappers import FrameStackObservation, TimeLimit

import paceline


class ReportDrift(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"drift": abs(obs[0])}


class StopWhenStale:  # as StopTrainingOnNoModelImprovement
    best, stale = -np.inf, 0

    def on_evaluation(self, result):
        self.stale = 0 if result["return_mean"] > self.best else self.stale + 1
        self.best = max(self.best, result["return_mean"])
        if self.stale == 3:
            raise paceline.Stop


settings = {"algorithm": "ppo", "env": "CartPole-v1", "total_steps": 200_000, "seed": 0}
settings["env_wrappers"] = [
    ReportDrift,
    {TimeLimit: {"max_episode_steps": 200}},
    {FrameStackObservation: {"stack_size": 2}},
]
settings |= {"lr": [[0, 1e-3], [200_000, 0]], "train_batch_size": 1_000}
settings |= {"evaluation_interval_steps": 3_000, "callbacks": [StopWhenStale()]}
run = paceline.train(settings | {"info_keys": ["drift"], "tensorboard": True}, progress=True).path

env, policy = paceline.make_env(run), paceline.load_policy(run, "best")  # as EvalCallback keeps it
batch = np.stack([env.reset(seed=seed)[0] for seed in range(64)])
print("drawn actions:", policy.act_batch(batch, deterministic=False).tolist())
