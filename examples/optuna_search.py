"""Optuna searches for a learning rate, and prunes weak trials. Needs `optuna`.

Each trial is one run from start to end. Pruning raises an exception in the `with` block, which
saves a checkpoint and ends the run's processes.
"""

import optuna

import paceline

SETTINGS = {
    "algorithm": "ppo",
    "env": "CartPole-v1",
    "total_steps": 20_000,
    "train_batch_size": 500,
    "metrics_num_episodes_for_smoothing": 20,
    "min_time_s_per_iteration": 0.1,
    "seed": 0,
}
STAGE = 2_000  # env steps; a pruner compares trials only at the very same stage


def objective(trial: optuna.Trial) -> float:
    settings = SETTINGS | {"lr": trial.suggest_float("lr", 1e-7, 1e-2, log=True)}
    with paceline.start(settings | {"name": f"trial-{trial.number}"}) as run:
        stage = 0
        for report in run:
            while report["steps_sampled"] >= (stage + 1) * STAGE:
                stage += 1
                trial.report(report["episode_return_mean"], stage)
                if trial.should_prune():
                    raise optuna.TrialPruned
    return run.result.summary["episode_return_mean"]


pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=2)
study = optuna.create_study(direction="maximize", pruner=pruner)
study.enqueue_trial({"lr": 1e-3})  # a good guess,
study.enqueue_trial({"lr": 1e-7})  # a hopeless one, and then one that Optuna draws
study.optimize(objective, n_trials=3)
print("trials:", *(trial.state.name for trial in study.trials))
print("best lr:", study.best_params["lr"])
