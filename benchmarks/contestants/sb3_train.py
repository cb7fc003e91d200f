"""Trains with Stable-Baselines3: at a case's sizes, or with the zoo's settings until it is solved.

The zoo's are from hyperparams/ppo.yml and sac.yml of DLR-RM/rl-baselines3-zoo.
"""

import statistics
from typing import Any

import gymnasium
import torch
from reporting import Reporter, given_settings
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

Settings = dict[str, Any]
FOR_EVER = 10**12
FUSED = {"fused": True}  # the same Adam, but faster


def a2c(settings: Settings) -> tuple[BaseAlgorithm, int]:
    """The nearest to IMPALA that it has: one update on each batch of fresh fragments."""
    model = A2C(
        **_common(settings, settings["num_envs_per_worker"]),
        n_steps=settings["rollout_fragment_length"],
        policy_kwargs={"net_arch": settings["hidden_sizes"], "activation_fn": torch.nn.ReLU},
    )
    return model, FOR_EVER


def sac(settings: Settings) -> tuple[BaseAlgorithm, int]:
    length = settings["rollout_fragment_length"]
    model = SAC(
        **_common(settings, 1),
        learning_starts=settings["learning_starts"],
        batch_size=settings["train_batch_size"],
        train_freq=length,
        gradient_steps=length * settings["training_intensity"] // settings["train_batch_size"],
        policy_kwargs={"net_arch": settings["hidden_sizes"], "optimizer_kwargs": FUSED},
    )
    return model, FOR_EVER


def zoo_ppo(settings: Settings) -> tuple[BaseAlgorithm, int]:
    model = PPO(
        **_common(settings, 8),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        ent_coef=0.0,
        learning_rate=lambda remaining: 1e-3 * remaining,
        clip_range=lambda remaining: 0.2 * remaining,
        policy_kwargs={"optimizer_kwargs": FUSED | {"eps": 1e-5}},  # its own default eps
    )
    return model, 100_000


def zoo_sac(settings: Settings) -> tuple[BaseAlgorithm, int]:
    model = SAC(
        **_common(settings, 1), learning_rate=1e-3, policy_kwargs={"optimizer_kwargs": FUSED}
    )
    return model, 20_000


def _common(settings: Settings, envs: int) -> Settings:
    def make() -> gymnasium.Env:
        env = gymnasium.make(settings["env"], disable_env_checker=True)
        return Monitor(env) if "stop_return" in settings else env  # it costs time at every step

    return {
        "policy": "MlpPolicy",
        "env": DummyVecEnv([make] * envs),
        "stats_window_size": settings.get("metrics_num_episodes_for_smoothing", 100),
        "device": settings["device"],
        "seed": settings["seed"],
    }


class Progress(BaseCallback):
    def __init__(self, stop_return: float | None) -> None:
        super().__init__()
        self._stop_return = stop_return
        self._reporter = Reporter()

    def _on_rollout_start(self) -> None:
        """Here it has trained on every step so far."""
        if (updates := self.model._n_updates) and self._reporter.is_due:
            self._reporter.report(updates=updates, steps_trained=self.model.num_timesteps)

    def _on_step(self) -> bool:
        latest = self.model.ep_info_buffer
        if self._stop_return is None or len(latest) < latest.maxlen:
            return True
        mean = statistics.fmean(episode["r"] for episode in latest)
        if solved := mean >= self._stop_return:
            steps = self.model.num_timesteps
            self._reporter.report(
                episodes=len(latest), episode_return_mean=mean, steps_sampled=steps
            )
        return not solved


def main() -> None:
    settings = given_settings()
    torch.set_num_threads(settings["num_threads"])
    torch.set_flush_denormal(True)  # as Paceline's learner does
    torch.distributions.Distribution.set_default_validate_args(False)
    models = {"a2c": a2c, "sac": sac, "zoo_ppo": zoo_ppo, "zoo_sac": zoo_sac}
    model, steps = models[settings["algorithm"]](settings)
    model.learn(steps, Progress(settings.get("stop_return")), log_interval=None)


if __name__ == "__main__":
    main()
