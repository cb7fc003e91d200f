"""Trains with RLlib, on a private Ray that is guarded as the `ray` launcher's is.

Ray reads some of the guard's variables on import, so it is imported only once they are set.
"""

import importlib.util
import os
import pkgutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reporting import Reporter, given_settings

if TYPE_CHECKING:
    from ray.rllib.algorithms import AlgorithmConfig

GUARD = Path(__file__).resolve().parents[3] / "driver/paceline/launchers/ray/guard.py"
OBJECT_STORE_BYTES = 256 << 20  # ample; the default is 30% of the machine's memory

Settings = dict[str, Any]


@contextmanager
def private_ray() -> Iterator[None]:
    # By its path, since importing `paceline` needs packages that this environment lacks.
    spec = importlib.util.spec_from_file_location("ray_guard", GUARD)
    spec.loader.exec_module(guard := importlib.util.module_from_spec(spec))
    # Not TMPDIR: Ray puts sockets in here, and their paths may have only about 100 bytes.
    with tempfile.TemporaryDirectory("", "rllib-", "/tmp", ignore_cleanup_errors=True) as home:
        os.environ.update(guard.private_ray_variables(Path(home)))
        import ray

        try:
            ray.init(
                address="local",  # never a cluster that RAY_ADDRESS names or that is left over
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                _temp_dir=home,
            )
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


def impala(settings: Settings) -> "AlgorithmConfig":
    from ray.rllib.algorithms.impala import IMPALAConfig

    network = {"fcnet_hiddens": settings["hidden_sizes"], "fcnet_activation": "relu"}
    return (
        IMPALAConfig()
        .environment(settings["env"])
        .env_runners(
            num_env_runners=1,
            num_envs_per_env_runner=settings["num_envs_per_worker"],
            gym_env_vectorize_mode="vector_entry_point",  # the native form, as Paceline uses
        )
        .training(num_epochs=settings["training_intensity"])
        .rl_module(model_config=network | {"vf_share_layers": False})
    )


def sac(settings: Settings) -> "AlgorithmConfig":
    from ray.rllib.algorithms.sac import SACConfig
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from rllib_critic import PlainCritics

    network = {"fcnet_hiddens": settings["hidden_sizes"], "fcnet_activation": "relu"}
    return (
        SACConfig()
        .environment(settings["env"])
        .env_runners(num_env_runners=0)
        .training(
            training_intensity=settings["training_intensity"],
            num_steps_sampled_before_learning_starts=settings["learning_starts"],
            replay_buffer_config={"type": "EpisodeReplayBuffer"},  # uniform, as the others' is
        )
        .rl_module(
            rl_module_spec=RLModuleSpec(catalog_class=PlainCritics),
            model_config=network | {"head_fcnet_hiddens": []},
        )
    )


def ppo(settings: Settings) -> "AlgorithmConfig":
    """With one policy for all agents of a parallel PettingZoo env."""
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
    from ray.tune.registry import register_env

    make = pkgutil.resolve_name(settings["env"])
    register_env("game", lambda _: ParallelPettingZooEnv(make()))
    network = {"fcnet_hiddens": settings["hidden_sizes"], "fcnet_activation": "relu"}
    return (
        PPOConfig()
        .environment("game", disable_env_checking=True)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .env_runners(
            num_env_runners=settings["num_workers"],
            num_envs_per_env_runner=settings["num_envs_per_worker"],
        )
        .training(
            num_epochs=settings["training_intensity"],
            minibatch_size=settings["minibatch_size"],
            use_kl_loss=bool(settings["kl_coeff"]),
            kl_coeff=settings["kl_coeff"],
        )
        .rl_module(model_config=network | {"vf_share_layers": False})
    )


def train(settings: Settings) -> None:
    import torch

    torch.set_num_threads(settings["num_threads"])
    torch.set_flush_denormal(True)  # as Paceline's learner does
    batch, reporter = settings["train_batch_size"], Reporter()
    # Its batches and its samples count env steps, and all else here counts agents' steps.
    agents = settings.get("agents", 1)
    passes = settings["training_intensity"] if settings["algorithm"] == "ppo" else 1
    algorithm = (
        {"impala": impala, "ppo": ppo, "sac": sac}[settings["algorithm"]](settings)
        .env_runners(rollout_fragment_length=settings["rollout_fragment_length"])
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=batch // agents)
        .reporting(
            min_time_s_per_iteration=settings["min_time_s_per_iteration"],
            min_sample_timesteps_per_iteration=0,
        )
        .debugging(seed=settings["seed"], log_sys_usage=False)
        .build_algo()
    )
    while True:
        result = algorithm.train()
        learned = result.get("learners", {}).get("shared" if agents > 1 else "default_policy", {})
        if rows := learned.get("num_module_steps_trained_lifetime"):
            # Its count of rows takes in those that it adds only to bootstrap from.
            steps = min(rows, passes * agents * result["num_env_steps_sampled_lifetime"])
            reporter.report(steps_trained=int(steps), updates=rows / batch)


if __name__ == "__main__":
    with private_ray():
        train(given_settings())
