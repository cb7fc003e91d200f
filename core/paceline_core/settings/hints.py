"""Other names for settings: those that are accepted, and advice on those that are not."""

import difflib
from collections.abc import Collection

from paceline_core.settings.algorithms import ALGORITHMS
from paceline_core.settings.groups import PrioritySettings

_ALIASES = {
    "num_rollout_workers": "num_workers",
    "num_env_runners": "num_workers",
    "num_envs_per_env_runner": "num_envs_per_worker",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "lambda": "lambda_",
}
_ON_POLICY_ALIASES = {
    "sgd_minibatch_size": "minibatch_size",
    "num_epochs": "training_intensity",
    "num_sgd_iter": "training_intensity",
}
# For the keys of one family, what to say under the other.
_ON_POLICY_KEYS = {
    "minibatch_size": "did you mean train_batch_size?",
    "sgd_minibatch_size": "did you mean train_batch_size?",
    "num_epochs": "did you mean training_intensity?",
    "num_sgd_iter": "did you mean training_intensity?",
    **dict.fromkeys(
        ["recurrent", "recurrent_size", "max_seq_len"],
        "for memory use ppo, a2c, appo or impala, or give this one a frame_stack",
    ),
}
_OFF_POLICY_KEYS = {
    "num_steps_sampled_before_learning_starts": "it has no warm-up",
    "replay_capacity": "it keeps steps only until they are trained on; see train_batch_size",
    "checkpoint_replay": "its checkpoints always hold the steps that are still to be trained on",
    "demonstrations": "it trains only on its own steps; see init_from",
    "n_step": "its horizon is set by rollout_fragment_length and lambda_",
    **dict.fromkeys(PrioritySettings.model_fields, "it trains on all steps alike"),
}
# What Stable-Baselines3 and RLlib call things. Refused, since the meanings differ in places.
_FOREIGN_KEYS = {
    "learning_rate": "lr",
    "actor_lr": "lr",
    "critic_lr": "lr",
    "alpha_lr": "lr",
    "buffer_size": "replay_capacity",
    "batch_size": "train_batch_size",
    "net_arch": "hidden_sizes",
    "model": "hidden_sizes",
    "model_config": "hidden_sizes",
    "fcnet_hiddens": "hidden_sizes",
    "policy_kwargs": "hidden_sizes",
    "n_envs": "num_envs_per_worker",
    "train_freq": "training_intensity",
    "gradient_steps": "training_intensity",
    "total_timesteps": "total_steps",
    "num_gpus": "device",
    "num_cpus_per_worker": "worker_resources",
    "num_cpus_per_env_runner": "worker_resources",
    "num_gpus_per_env_runner": "worker_resources",
    "custom_resources_per_env_runner": "worker_resources",
    "num_cpus_per_learner": "learner_resources",
    "runtime_env": "ray_runtime_env",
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
    "eval_freq": "evaluation_interval_steps",
    "evaluation_duration": "evaluation_episodes",
    "evaluation_config": "evaluation_env_config",
    "callbacks_class": "callbacks",
    "store_buffer_in_checkpoints": "checkpoint_replay",
    "checkpoint_frequency": "checkpoint_interval_s",
    "gae_lambda": "lambda_",
    "use_gae": "lambda_",
    "clip_range": "clip_param",
    "clip_range_vf": "vf_clip_param",
    "ent_coef": "entropy_coeff",
    "entropy_coeff_schedule": "entropy_coeff",
    "vf_coef": "vf_loss_coeff",
    "max_grad_norm": "grad_clip",
    "target_kl": "kl_stop",
    "use_kl_loss": "kl_coeff",
    "normalize_advantage": "standardize_advantages",
    "norm_obs": "observation_filter",
    "norm_reward": "reward_scale",
    "train_batch_size_per_learner": "train_batch_size",
    "use_lstm": "recurrent",
    "lstm_cell_size": "recurrent_size",
    "lstm_hidden_size": "recurrent_size",
    "n_stack": "frame_stack",
    "framestack": "frame_stack",
    "custom_model": "encoder",
    "features_extractor_class": "encoder",
    "info_keywords": "info_keys",
    "stats_window_size": "metrics_num_episodes_for_smoothing",
    "tensorboard_log": "tensorboard",
}
_FOREIGN_ON_POLICY_KEYS = _FOREIGN_KEYS | {
    "n_steps": "rollout_fragment_length",
    "n_epochs": "training_intensity",
    "batch_size": "minibatch_size",
}
# Where the value cannot be copied as it is.
_CAVEATS = {
    **dict.fromkeys(
        ["train_freq", "gradient_steps"],
        "It is batch_size x gradient_steps / (train_freq x n_envs)",
    ),
    "target_kl": "Multiply by 1.5",
    "evaluation_interval": "It counts env steps, not iterations",
    "eval_freq": "It counts the steps of all envs, so multiply by n_envs",
    "checkpoint_frequency": "It counts seconds, not iterations",
    "exploration_fraction": "Its schedule is in env steps, not a share of the run",
    "norm_obs": "Set it to MeanStdFilter",
    "tensorboard_log": "It is true or false, and writes into the run directory",
}
_ON_POLICY_CAVEATS = _CAVEATS | {
    **dict.fromkeys(["train_freq", "gradient_steps"], "On-policy it is the number of passes"),
    "n_steps": "Also set train_batch_size to n_steps x n_envs",
}
# What is not a choice here.
_FIXED = {"num_learners": "a run has one learner; multiply train_batch_size by this instead"}
_FIXED_IN_SAC = _FIXED | {
    "twin_q": "SAC always has two critics",
    "ent_coef": "SAC always learns its temperature, starting from initial_alpha",
    "target_update_interval": "SAC moves its targets after every update, by tau",
}


def aliases_of(algorithm: str) -> dict[str, str]:
    """The other names that are accepted, each with the key that it stands for."""
    return _ALIASES | _ON_POLICY_ALIASES if ALGORITHMS[algorithm].on_policy else _ALIASES


def why_unknown(key: str, algorithm: str, known: Collection[str]) -> str:
    """What to tell someone who gave `key`, when the algorithm takes only the `known` ones."""
    on_policy = ALGORITHMS[algorithm].on_policy
    if advice := (_OFF_POLICY_KEYS if on_policy else _ON_POLICY_KEYS).get(key):
        family = "off-policy" if on_policy else "on-policy"
        return f"an {family} setting, which {algorithm} would ignore; {advice}"
    if advice := (_FIXED_IN_SAC if algorithm == "sac" else _FIXED).get(key):
        return f"not a setting of {algorithm}; {advice}"
    parent, dot, child = key.partition(".")
    if dot and parent in known and parent.endswith(("_config", "_options", "_resources", "_env")):
        return f"give the whole mapping, as in {parent}='{{{child}: ...}}'"
    if owners := [name for name, kind in ALGORITHMS.items() if key in kind.settings.model_fields]:
        return f"not a setting of {algorithm}, which would ignore it; only of {', '.join(owners)}"
    foreign = _FOREIGN_ON_POLICY_KEYS if on_policy else _FOREIGN_KEYS
    if foreign.get(key) in known:
        caveat = (_ON_POLICY_CAVEATS if on_policy else _CAVEATS).get(key, "")
        return f"not a setting of {algorithm}; did you mean {foreign[key]}? {caveat}".rstrip()
    aliases = [alias for alias, own in aliases_of(algorithm).items() if own in known]
    meant = difflib.get_close_matches(key[:200].lower(), ["algorithm", *aliases, *known], 1, 0.7)
    advice = f"did you mean {meant[0]}?" if meant else f"`paceline settings {algorithm}` lists them"
    return f"not a setting of {algorithm}; {advice}"
