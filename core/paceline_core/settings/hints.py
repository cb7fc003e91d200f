"""Other names for settings: those that are accepted, and advice on those that are not."""

import difflib
from collections.abc import Collection

from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_core.settings.groups import PrioritySettings
from paceline_core.settings.offline_groups import OFFLINE_KEYS, ONLINE_KEYS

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
# Advice for an on-policy key under an off-policy algorithm, and the other way round.
_ON_POLICY_KEYS = {
    "minibatch_size": "did you mean train_batch_size?",
    "sgd_minibatch_size": "did you mean train_batch_size?",
    "num_epochs": "did you mean training_intensity?",
    "num_sgd_iter": "did you mean training_intensity?",
}
_OFF_POLICY_KEYS = {
    "num_steps_sampled_before_learning_starts": "it has no warm-up",
    "replay_capacity": "it keeps steps only until they are trained on; see train_batch_size",
    "checkpoint_replay": "its checkpoints always hold the steps that are still to be trained on",
    "demonstrations": "it trains only on its own steps; see init_from",
    "burn_in": "its sequences start from a fresh state of the worker's, which needs none",
    **dict.fromkeys(["hindsight", "hindsight_ratio"], "its steps must keep their policy's goal"),
    "n_step": "its horizon is set by rollout_fragment_length and lambda_",
    **dict.fromkeys(PrioritySettings.model_fields, "it trains on all steps alike"),
}
# What Stable-Baselines3 and RLlib call each setting. These are refused, since some meanings differ.
_FOREIGN_NAMES = {
    "lr": ["learning_rate", "actor_lr", "alpha_lr", "lr_schedule"],
    "activation": ["activation_fn", "fcnet_activation"],
    "layer_norm": ["fcnet_use_layernorm", "use_layer_norm"],
    "critic_hidden_sizes": ["critic_hiddens", "q_model_config"],
    "replay_capacity": ["buffer_size", "replay_buffer_config"],
    "train_batch_size": ["batch_size", "train_batch_size_per_learner"],
    "hidden_sizes": [
        "net_arch",
        "model",
        "model_config",
        "fcnet_hiddens",
        "policy_kwargs",
        "policy_model",
    ],
    "num_envs_per_worker": ["n_envs"],
    "training_intensity": ["train_freq", "gradient_steps"],
    "total_steps": ["total_timesteps", "n_timesteps", "timesteps_total"],
    "min_sample_timesteps_per_iteration": ["timesteps_per_iteration"],
    "device": ["num_gpus_per_learner", "num_gpus_per_learner_worker"],
    "num_learners": ["num_gpus", "num_learner_workers"],
    "worker_resources": [
        "num_cpus_per_worker",
        "num_cpus_per_env_runner",
        "num_gpus_per_worker",
        "num_gpus_per_env_runner",
        "custom_resources_per_env_runner",
    ],
    "learner_resources": ["num_cpus_per_learner"],
    "ray_runtime_env": ["runtime_env"],
    "n_step": ["n_steps"],
    "hindsight": ["her", "replay_buffer_class", "goal_selection_strategy"],
    "hindsight_ratio": ["n_sampled_goal", "replay_buffer_kwargs"],
    "target_network_update_freq": ["target_update_interval"],
    "num_quantiles": ["n_quantiles", "num_atoms"],
    "epsilon": [
        "exploration_config",
        "exploration_fraction",
        "exploration_initial_eps",
        "exploration_final_eps",
    ],
    "exploration_noise": ["action_noise"],
    "target_noise": ["target_policy_noise", "smooth_target_policy"],
    "evaluation_interval_steps": ["evaluation_interval", "eval_freq"],
    "evaluation_episodes": ["evaluation_duration"],
    "evaluation_env_config": ["evaluation_config"],
    "callbacks": ["callbacks_class"],
    "checkpoint_replay": ["store_buffer_in_checkpoints"],
    "checkpoint_interval_s": ["checkpoint_frequency"],
    "lambda_": ["gae_lambda", "use_gae"],
    "clip_param": ["clip_range"],
    "vf_clip_param": ["clip_range_vf"],
    "entropy_coeff": ["ent_coef", "entropy_coeff_schedule"],
    "vf_loss_coeff": ["vf_coef"],
    "grad_clip": ["max_grad_norm"],
    "kl_stop": ["target_kl"],
    "kl_coeff": ["use_kl_loss"],
    "standardize_advantages": ["normalize_advantage"],
    "observation_filter": ["norm_obs"],
    "reward_scale": ["norm_reward"],
    "recurrent": ["use_lstm"],
    "recurrent_size": ["lstm_cell_size", "lstm_hidden_size"],
    "frame_stack": ["n_stack", "framestack"],
    "encoder": ["custom_model", "features_extractor_class"],
    "encoder_config": ["custom_model_config", "features_extractor_kwargs"],
    "env_config": ["env_kwargs", "terminal_on_life_loss", "screen_size"],
    "env_wrappers": ["env_wrapper", "wrapper_class"],
    "info_keys": ["info_keywords"],
    "metrics_num_episodes_for_smoothing": ["stats_window_size"],
    "tensorboard": ["tensorboard_log"],
    "central_critic": ["centralized_critic", "centralised_critic", "use_centralized_V"],
    "policies": ["share_policy", "parameter_sharing"],
    "q_weight": ["alpha"],
    "beta": ["temperature", "weight_temp"],
}
_FOREIGN_KEYS = {name: own for own, names in _FOREIGN_NAMES.items() for name in names}
_FOREIGN_ON_POLICY_KEYS = _FOREIGN_KEYS | {
    "n_steps": "rollout_fragment_length",
    "n_epochs": "training_intensity",
    "batch_size": "minibatch_size",
}
# RLlib's and the Zoo's names for what has no setting here, each spelt much like one that has.
_FALSE_FRIENDS = frozenset(
    """adam_epsilon config env_runner_cls evaluation_num_env_runners evaluation_num_workers
    grad_clip_by input_config input_read_batch_size logger_config max_num_env_runner_restarts
    microbatch_size min_train_timesteps_per_iteration min_train_timesteps_per_reporting
    minibatch_buffer_size observation_fn observation_space policy_map_capacity
    replay_batch_size sample_timeout_s stop training_iteration vtrace""".split()  # noqa: SIM905
)
_IMPORT = "`paceline import` translates RLlib's and RL Zoo's files"
# Where the value cannot be copied as it is.
_CAVEATS = {
    **dict.fromkeys(
        ["train_freq", "gradient_steps"],
        "It is batch_size x gradient_steps / (train_freq x n_envs)",
    ),
    "target_update_interval": "Give at least train_freq x n_envs, the steps between updates there",
    "num_atoms": "That makes it QR-DQN, which needs no v_min and v_max, and not C51",
    "n_sampled_goal": "For k goals it is k / (k + 1)",
    "goal_selection_strategy": "It is true or false, and the strategy is always future",
    **dict.fromkeys(["share_policy", "parameter_sharing"], "It is shared, separate, or groups"),
    "target_kl": "Multiply by 1.5",
    "num_gpus": "Each learner takes one GPU; for none, set device=cpu",
    "train_batch_size_per_learner": "It is that of all learners, so multiply by num_learners",
    "evaluation_interval": "It counts env steps, not iterations",
    "eval_freq": "It counts the steps of all envs, so multiply by n_envs",
    "checkpoint_frequency": "It counts seconds, not iterations",
    "exploration_fraction": "Its schedule is in env steps, not a share of the run",
    **{key: f"On Atari, set env_config.{key}" for key in ("terminal_on_life_loss", "screen_size")},
    "norm_obs": "Set it to MeanStdFilter",
    "tensorboard_log": "It is true or false, and writes into the run directory",
}
_ON_POLICY_CAVEATS = _CAVEATS | {
    **dict.fromkeys(["train_freq", "gradient_steps"], "On-policy it is the number of passes"),
    "n_steps": "Also set train_batch_size to n_steps x n_envs",
}
# Other libraries' settings for what Paceline does in only one way.
_FIXED_IN_SAC = {
    "twin_q": "SAC always has two critics",
    "ent_coef": "SAC always learns its temperature, starting from initial_alpha",
    "target_update_interval": "SAC moves its targets after every update, by tau",
}
# For RLlib's multi-agent keys.
OF_AGENTS = {
    **dict.fromkeys(
        ["multiagent", "multi_agent", "policy_mapping_fn"],
        "name a PettingZoo env, and set policies to shared, separate, or like {red: [red_*]}",
    ),
    "policies_to_train": "every policy is trained; self_play=true plays against frozen snapshots",
    "count_steps_by": "a step is always one agent's action",
}
_OF_MEMORY = ("recurrent", "recurrent_size", "max_seq_len", "burn_in")
_WITHOUT_CRITIC = {"critic_hidden_sizes": "hidden_sizes", "critic_lr": "lr"}


def aliases_of(algorithm: str) -> dict[str, str]:
    """The other names that are accepted, each with the key that it stands for."""
    return _ALIASES | _ON_POLICY_ALIASES if ALGORITHMS[algorithm].on_policy else _ALIASES


def why_unknown(key: str, algorithm: str, known: Collection[str]) -> str:
    """What to tell someone who gave `key`, when the algorithm takes only the `known` ones."""
    on_policy, offline = ALGORITHMS[algorithm].on_policy, ALGORITHMS[algorithm].offline
    if offline and (own := _FOREIGN_KEYS.get(key, key)) in ONLINE_KEYS.keys() - known:
        return f"not a setting of {algorithm}, which trains from a dataset; {ONLINE_KEYS[own]}"
    if key in OFFLINE_KEYS:
        return f"an offline setting, which {algorithm} would ignore; {OFFLINE_KEYS[key]}"
    if advice := (_OFF_POLICY_KEYS if on_policy else _ON_POLICY_KEYS).get(key):
        family = "off-policy" if on_policy else "on-policy"
        return f"an {family} setting, which {algorithm} would ignore; {advice}"
    if algorithm in ("sac", "flash_sac") and (advice := _FIXED_IN_SAC.get(key)):
        return f"not a setting of {algorithm}; {advice}"
    if advice := OF_AGENTS.get(key.partition(".")[0]):
        return f"not a setting of {algorithm}; {advice}"
    if key in _OF_MEMORY:
        return f"{algorithm} cannot train a policy with memory; give it a frame_stack instead"
    if (parent := key.partition(".")[0]) in known:
        return f"a dotted key cannot set a part of {parent}; give its whole value"
    if key in _WITHOUT_CRITIC:
        return f"{algorithm} has one network and no separate critic; use {_WITHOUT_CRITIC[key]}"
    foreign = _FOREIGN_ON_POLICY_KEYS if on_policy else _FOREIGN_KEYS
    if foreign.get(key) in known:
        caveat = (_ON_POLICY_CAVEATS if on_policy else _CAVEATS).get(key, "")
        return f"not a setting of {algorithm}; did you mean {foreign[key]}? {caveat}".rstrip()
    if owners := [name for name, kind in ALGORITHMS.items() if key in kind.settings.model_fields]:
        return f"not a setting of {algorithm}, which would ignore it; only of {', '.join(owners)}"
    if key in _FALSE_FRIENDS:
        return f"not a setting of {algorithm}; {_IMPORT}"
    aliases = [alias for alias, own in aliases_of(algorithm).items() if own in known]
    meant = difflib.get_close_matches(key[:200].lower(), ["algorithm", *aliases, *known], 1, 0.7)
    advice = f"did you mean {meant[0]}?" if meant else f"`paceline settings {algorithm}` lists them"
    return f"not a setting of {algorithm}; {advice}"
