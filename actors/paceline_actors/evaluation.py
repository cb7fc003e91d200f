"""Greedy episodes, outside the ledger and replay."""

import contextlib
import math

from paceline_actors.env_batch import EnvBatch, open_envs
from paceline_actors.envs import EnvSource
from paceline_core.errors import RunError
from paceline_core.policy import Policy
from paceline_core.seeds import Stream, derive_seed


def evaluate(policy: Policy, source: EnvSource, episodes: int, seed: int) -> list[float]:
    """The return of each episode. Each has a seed of its own and runs to its end."""
    envs = open_envs(source, policy.spec.spaces, count=1, native=False)
    with contextlib.closing(envs):
        seeds = [derive_seed(seed, Stream.EVALUATION, episode) for episode in range(episodes)]
        return [_play(policy, envs, episode_seed) for episode_seed in seeds]


def _play(policy: Policy, envs: EnvBatch, seed: int) -> float:
    obs, total = envs.reset([seed]), 0.0
    while True:
        outcome = envs.step(policy.act(obs))
        obs, total = outcome.obs, total + float(outcome.reward[0])
        if not math.isfinite(total):
            raise RunError(f"reward is not finite in the episode with env seed {seed}")
        if outcome.terminated[0] or outcome.truncated[0]:
            return total
