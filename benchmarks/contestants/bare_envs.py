"""Steps envs with random actions that were drawn beforehand, and does nothing else."""

import itertools
import pkgutil
from collections.abc import Callable
from functools import partial

import gymnasium
import numpy as np
from bench_envs import plain_cartpole
from reporting import Reporter, given_settings

Step = Callable[[np.ndarray], object]


def native(count: int) -> Step:
    envs = gymnasium.make_vec("CartPole-v1", count, "vector_entry_point")
    envs.reset(seed=0)
    return envs.step


def loop(count: int) -> Step:
    envs = [plain_cartpole() for _ in range(count)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def step(actions: np.ndarray) -> None:
        for env, action in zip(envs, actions.tolist(), strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return step


def games(count: int, name: str) -> Step:
    """Parallel envs, whose agents all stay to the end."""
    envs = [pkgutil.resolve_name(name)() for _ in range(count)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def step(actions: np.ndarray) -> None:
        for env, own in zip(envs, actions.reshape(count, -1).tolist(), strict=True):
            env.step(dict(zip(env.agents, own, strict=True)))
            if not env.agents:
                env.reset()

    return step


def main() -> None:
    settings, reporter = given_settings(), Reporter()
    forms = {"native": native, "loop": loop, "games": partial(games, name=settings["env"])}
    step = forms[settings["form"]](settings["num_envs_per_worker"])
    count = settings["num_envs_per_worker"] * settings.get("agents", 1)
    rng = np.random.default_rng(settings["seed"])
    actions = rng.integers(settings.get("actions", 2), size=(1000, count))
    for done, row in enumerate(itertools.cycle(actions), 1):
        step(row)
        if reporter.is_due:  # it trains on nothing, but is compared with those that do
            reporter.report(steps_trained=done * count * settings["training_intensity"])


if __name__ == "__main__":
    main()
