"""Trains with Sample Factory's APPO."""

from typing import Any

import gymnasium
from reporting import Reporter, given_settings
from sample_factory.algo.runners.runner import AlgoObserver, Runner
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner


def make_env(name: str, *_: Any, **__: Any) -> gymnasium.Env:
    return gymnasium.make(name, disable_env_checker=True)


class Progress(AlgoObserver):
    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._reporter = Reporter()

    def on_training_step(self, runner: Runner, training_iteration_since_resume: int) -> None:
        if self._reporter.is_due:
            updates = training_iteration_since_resume
            self._reporter.report(updates=updates, steps_trained=updates * self._batch)


def main() -> None:
    settings = given_settings()
    options = {
        "env": settings["env"],
        "device": settings["device"],
        "seed": settings["seed"],
        "serial_mode": True,  # on two cores, one process is faster than its pipeline
        "async_rl": False,
        "num_workers": 1,
        "num_envs_per_worker": settings["num_envs_per_worker"],
        "worker_num_splits": 1,
        "rollout": settings["rollout_fragment_length"],
        "batch_size": settings["train_batch_size"],
        "num_batches_per_epoch": 1,
        "num_epochs": settings["training_intensity"],
        "use_rnn": False,
        "nonlinearity": "relu",
        "actor_critic_share_weights": False,
        "normalize_input": False,
        "normalize_returns": False,
        "decorrelate_envs_on_one_worker": False,
    }
    arguments = [f"--{key}={value}" for key, value in options.items()]
    arguments += ["--encoder_mlp_layers", *map(str, settings["hidden_sizes"])]
    register_env(settings["env"], make_env)
    parser, _ = parse_sf_args(arguments)
    _, runner = make_runner(parse_full_cfg(parser, arguments))
    runner.register_observer(Progress(settings["train_batch_size"]))
    runner.init()
    runner.run()


if __name__ == "__main__":
    main()
