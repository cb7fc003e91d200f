"""Other names for settings: those that are accepted, and advice on those that are not."""

import difflib
from collections.abc import Collection

from paceline_core.settings.algorithms import ALGORITHMS

ALIASES = {
    "num_rollout_workers": "num_workers",
    "num_env_runners": "num_workers",
    "num_envs_per_env_runner": "num_envs_per_worker",
    "learning_starts": "num_steps_sampled_before_learning_starts",
}
_ON_POLICY_KEYS = {
    "minibatch_size": "train_batch_size",
    "sgd_minibatch_size": "train_batch_size",
    "num_epochs": "training_intensity",
    "num_sgd_iter": "training_intensity",
}
# What Stable-Baselines3 and RLlib call things. Refused, since the meanings differ in places.
_FOREIGN_KEYS = {
    "learning_rate": "lr",
    "actor_lr": "lr",
    "critic_lr": "lr",
    "buffer_size": "replay_capacity",
    "batch_size": "train_batch_size",
    "net_arch": "hidden_sizes",
    "model": "hidden_sizes",
    "n_envs": "num_envs_per_worker",
    "train_freq": "rollout_fragment_length",
    "gradient_steps": "training_intensity",
    "total_timesteps": "total_steps",
    "num_gpus": "device",
    "n_steps": "n_step",
    "lr_schedule": "lr",
    "target_update_interval": "target_network_update_freq",
    "exploration_config": "epsilon",
    "exploration_fraction": "epsilon",
    "exploration_initial_eps": "epsilon",
    "exploration_final_eps": "epsilon",
    "action_noise": "exploration_noise",
    "target_policy_noise": "target_noise",
    "smooth_target_policy": "target_noise",
    "replay_buffer_config": "replay_capacity",
    "evaluation_interval": "evaluation_interval_steps",
    "evaluation_duration": "evaluation_episodes",
    "evaluation_config": "evaluation_env_config",
    "callbacks_class": "callbacks",
}


def why_unknown(key: str, algorithm: str, known: Collection[str]) -> str:
    """What to tell someone who gave `key`, when the algorithm takes only the `known` ones."""
    if key in _ON_POLICY_KEYS:
        instead = _ON_POLICY_KEYS[key]
        return f"an on-policy setting, which {algorithm} would ignore; did you mean {instead}?"
    if (parent := key.partition(".")[0]) in ("env_config", "evaluation_env_config"):
        return f"give the whole mapping, as in {parent}='{{size: 3}}'"
    if owners := [name for name, kind in ALGORITHMS.items() if key in kind.settings.model_fields]:
        return f"not a setting of {algorithm}, which would ignore it; only of {', '.join(owners)}"
    meant = [_FOREIGN_KEYS[key]] if _FOREIGN_KEYS.get(key) in known else []
    meant += difflib.get_close_matches(key[:200].lower(), ["algorithm", *ALIASES, *known], 1, 0.7)
    advice = f"did you mean {meant[0]}?" if meant else f"`paceline settings {algorithm}` lists them"
    return f"not a setting of {algorithm}; {advice}"
