"""Ray Tune searches for a learning rate, and stops weak trials early. Needs `ray[tune]`.

Each stage carries the trial's run on from its checkpoint, so Tune can end it between any two.
"""

from pathlib import Path

from ray import tune

import paceline

HOME = Path("runs/tune").absolute()
STAGES = (1_000, 2_000)  # env steps; CartPole takes about 20,000 to solve


def trial(config):
    settings = {"algorithm": "ppo", "env": "CartPole-v1", "train_batch_size": 500, **config}
    settings["num_workers"] = 0  # one process, for the one CPU that Tune gives a trial
    out = HOME / tune.get_context().get_trial_id()
    for total_steps in STAGES:
        result = paceline.train(settings | {"total_steps": total_steps}, out, resume=True)
        tune.report({"return": result.summary["episode_return_mean"], "run": str(result.path)})


with paceline.private_ray(num_cpus=2):  # on a cluster, ray.init() instead
    results = tune.Tuner(
        trial,
        param_space={"lr": tune.grid_search([1e-7, 1e-3]), "seed": 0},
        tune_config=tune.TuneConfig(
            metric="return", mode="max", scheduler=tune.schedulers.ASHAScheduler()
        ),
        run_config=tune.RunConfig(storage_path=str(HOME), verbose=0),
    ).fit()
    print("best lr:", results.get_best_result().config["lr"])
