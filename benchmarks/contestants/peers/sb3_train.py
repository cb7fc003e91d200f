"""Trains with Stable-Baselines3, or with SBX, which is that in JAX: at a case's sizes, or until an
env is solved.

The zoo's are from hyperparams/ppo.yml of DLR-RM/rl-baselines3-zoo.
"""

import statistics
from typing import Any

import gymnasium
import torch
from reporting import Reporter, given_settings
from stable_baselines3 import A2C
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

Settings = dict[str, Any]
FOR_EVER = 10**12
IN_JAX = given_settings()["library"] == "sbx"

if IN_JAX:
    from flax.linen import relu
    from sbx import PPO, SAC

    RELU, ADAM, PPO_ADAM = relu, {}, {}
else:
    from stable_baselines3 import PPO, SAC

    RELU = torch.nn.ReLU
    ADAM = {"optimizer_kwargs": {"fused": True}}  # the same Adam, but faster
    PPO_ADAM = {"optimizer_kwargs": {"fused": True, "eps": 1e-5}}  # its own default eps


def impala(settings: Settings) -> tuple[BaseAlgorithm, int]:
    """The nearest that each has: one update on each batch of fresh fragments."""
    if IN_JAX:
        return ppo(settings | {"minibatch_size": settings["train_batch_size"]})
    model = A2C(
        **_common(settings, settings["num_envs_per_worker"]),
        n_steps=settings["rollout_fragment_length"],
        policy_kwargs={"net_arch": settings["hidden_sizes"], "activation_fn": RELU},
    )
    return model, FOR_EVER


def ppo(settings: Settings) -> tuple[BaseAlgorithm, int]:
    model = PPO(
        **_common(settings, settings["num_envs_per_worker"]),
        n_steps=settings["rollout_fragment_length"],
        batch_size=settings["minibatch_size"],
        n_epochs=settings["training_intensity"],
        policy_kwargs={"net_arch": settings["hidden_sizes"], "activation_fn": RELU, **PPO_ADAM},
    )
    return model, FOR_EVER


def sac(settings: Settings, **rates: float) -> tuple[BaseAlgorithm, int]:
    length = settings["rollout_fragment_length"]
    model = SAC(
        **_common(settings, 1),
        **rates,
        learning_starts=settings["learning_starts"],
        batch_size=settings["train_batch_size"],
        train_freq=length,
        gradient_steps=length * settings["training_intensity"] // settings["train_batch_size"],
        policy_kwargs={"net_arch": settings["hidden_sizes"], **ADAM},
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
        policy_kwargs=PPO_ADAM,
    )
    return model, 100_000


def preset_sac(settings: Settings) -> tuple[BaseAlgorithm, int]:
    """With the networks and all other settings of Paceline's preset."""
    rates = {"learning_rate": settings["lr"], "gamma": settings["gamma"], "tau": settings["tau"]}
    return sac(settings, **rates)[0], 20_000


def _common(settings: Settings, envs: int) -> Settings:
    def make() -> gymnasium.Env:
        env = gymnasium.make(settings["env"], disable_env_checker=True)
        return Monitor(env) if "stop_return" in settings else env  # it costs time at every step

    return {
        "policy": "MlpPolicy",
        "env": DummyVecEnv([make] * envs),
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
            rows = self.model.num_timesteps * getattr(self.model, "n_epochs", 1)
            self._reporter.report(updates=updates, steps_trained=rows)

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
    models = {each.__name__: each for each in (impala, ppo, sac, zoo_ppo, preset_sac)}
    model, steps = models[settings["algorithm"]](settings)
    model._stats_window_size = settings.get("metrics_num_episodes_for_smoothing", 100)
    model.learn(steps, Progress(settings.get("stop_return")), log_interval=None)


if __name__ == "__main__":
    main()
