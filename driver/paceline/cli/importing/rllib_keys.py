"""RLlib's keys: their other names, and their defaults in Ray 2.7, which has all ten algorithms."""

from typing import Any

from paceline_core.settings.hints import OF_AGENTS

RUNS = {name: name for name in ("ppo", "a2c", "impala", "appo", "dqn", "sac", "ddpg", "td3")} | {
    "apex": "apex_dqn",
    "apex_dqn": "apex_dqn",
    "apex_ddpg": "apex_ddpg",
}

REPLAY, EXPLORATION = "replay_buffer_config", "exploration_config"
FIRST_LOG_STD = "the first log std"  # for which RLlib has no key
HEAD_ACTIVATION = "the activation of hiddens"  # nor for this
_MODELS = {
    "model_config": "model",
    "model_config_dict": "model",
    "policy_model": "policy_model_config",
    "Q_model": "q_model_config",
}
NESTED = {*_MODELS, *_MODELS.values(), REPLAY, EXPLORATION, "stop", "evaluation_config"}
NESTED |= {"optimization", "optimizer"}

_OLDER = {
    "num_workers": ["num_rollout_workers", "num_env_runners"],
    "num_envs_per_worker": ["num_envs_per_env_runner"],
    "rollout_fragment_length": ["sample_batch_size"],
    "train_batch_size": ["train_batch_size_per_learner"],
    "num_learners": ["num_learner_workers"],
    "num_gpus_per_learner": ["num_gpus_per_learner_worker"],
    "minibatch_size": ["sgd_minibatch_size"],
    "num_epochs": ["num_sgd_iter"],
    "lambda_": ["lambda"],
    "model.vf_share_layers": ["vf_share_layers"],
    "learning_starts": ["num_steps_sampled_before_learning_starts", f"{REPLAY}.learning_starts"],
    f"{REPLAY}.capacity": ["buffer_size"],
    f"{REPLAY}.alpha": ["prioritized_replay_alpha", f"{REPLAY}.prioritized_replay_alpha"],
    f"{REPLAY}.beta": ["prioritized_replay_beta", f"{REPLAY}.prioritized_replay_beta"],
    f"{REPLAY}.eps": ["prioritized_replay_eps", f"{REPLAY}.prioritized_replay_eps"],
    "prioritized_replay": [f"{REPLAY}.prioritized_replay"],
    "worker_side_prioritization": [f"{REPLAY}.worker_side_prioritization"],
    f"{EXPLORATION}.final_epsilon": ["exploration_final_eps"],
    "actor_lr": ["optimization.actor_learning_rate"],
    "critic_lr": ["optimization.critic_learning_rate"],
    "alpha_lr": ["optimization.entropy_learning_rate"],
    "evaluation_duration": ["evaluation_num_episodes"],
    "metrics_num_episodes_for_smoothing": ["metrics_smoothing_episodes"],
    "min_time_s_per_iteration": ["min_iter_time_s", "min_time_s_per_reporting"],
    "min_sample_timesteps_per_iteration": [
        "timesteps_per_iteration",
        "min_sample_timesteps_per_reporting",
    ],
    "stop.timesteps_total": [
        "stop.num_env_steps_sampled",
        "stop.num_env_steps_sampled_lifetime",
        "stop.env_runners/num_env_steps_sampled_lifetime",
    ],
    "stop.episode_reward_mean": [
        "stop.sampler_results/episode_reward_mean",
        "stop.episode_return_mean",
        "stop.env_runner_results/episode_return_mean",
        "stop.env_runners/episode_return_mean",
    ],
    "policy_model_config.fcnet_hiddens": ["policy_model.hidden_layer_sizes"],
    "policy_model_config.fcnet_activation": ["policy_model.hidden_activation"],
    "q_model_config.fcnet_hiddens": ["Q_model.hidden_layer_sizes"],
    "q_model_config.fcnet_activation": ["Q_model.hidden_activation"],
}
_RENAMED = {old: new for new, olds in _OLDER.items() for old in olds}


def usual_name(key: str) -> str:
    parent, dot, child = key.partition(".")
    return _RENAMED.get(key, _MODELS.get(parent, parent) + dot + child)


def _under(parent: str, **values: Any) -> dict[str, Any]:
    return {f"{parent}.{key}": value for key, value in values.items()}


_ALL = {
    "num_workers": 0,
    "num_envs_per_worker": 1,
    "rollout_fragment_length": "auto",
    "gamma": 0.99,
    "evaluation_duration": 10,
}
_MODEL = _under(
    "model", fcnet_hiddens=[256, 256], fcnet_activation="tanh", post_fcnet_activation="relu"
)
_ON_POLICY = {
    **_ALL,
    **_MODEL,
    **_under("model", vf_share_layers=True, lstm_cell_size=256, max_seq_len=20, free_log_std=False),
    FIRST_LOG_STD: 0.0,
    "num_workers": 2,
    "num_epochs": 1,
    "lambda_": 1.0,
    "use_gae": True,
    "vf_loss_coeff": 0.5,
    "entropy_coeff": 0.01,
    "grad_clip": 40.0,
    "min_time_s_per_iteration": 10,
}
_IMPALA = _ON_POLICY | {"rollout_fragment_length": 50, "train_batch_size": 500, "lr": 5e-4}
_OFF_POLICY = {
    **_ALL,
    **_under(REPLAY, type="Prioritized", capacity=50_000, alpha=0.6, beta=0.4, eps=1e-6),
    "n_step": 1,
    "train_batch_size": 256,
    "learning_starts": 1500,
    "target_network_update_freq": 0,
    "min_sample_timesteps_per_iteration": 1000,
}
_DQN = {
    **_OFF_POLICY,
    **_MODEL,
    **_under(EXPLORATION, type="EpsilonGreedy", initial_epsilon=1.0, final_epsilon=0.02),
    **_under(EXPLORATION, epsilon_timesteps=10_000, warmup_timesteps=0),
    "hiddens": [256],
    HEAD_ACTIVATION: "relu",
    "num_atoms": 1,
    "train_batch_size": 32,
    "learning_starts": 1000,
    "target_network_update_freq": 500,
    "lr": 5e-4,
    "grad_clip": 40.0,
    "double_q": True,
    "dueling": True,
}
_DDPG = {
    **_OFF_POLICY,
    **_under(EXPLORATION, type="OrnsteinUhlenbeckNoise", random_timesteps=1000, stddev=0.1),
    **_under(EXPLORATION, ou_base_scale=0.1, ou_theta=0.15, ou_sigma=0.2),
    **_under(EXPLORATION, initial_scale=1.0, final_scale=0.02, scale_timesteps=10_000),
    "actor_hiddens": [400, 300],
    "critic_hiddens": [400, 300],
    **dict.fromkeys(["actor_hidden_activation", "critic_hidden_activation"], "relu"),
    "actor_lr": 1e-3,
    "critic_lr": 1e-3,
    "tau": 0.002,
    "l2_reg": 1e-6,
    "twin_q": False,
    "policy_delay": 1,
    "target_noise": 0.2,
    "target_noise_clip": 0.5,
}
_APEX = {
    "num_workers": 32,
    "rollout_fragment_length": 50,
    "train_batch_size": 512,
    "training_intensity": 1,
    "n_step": 3,
    "learning_starts": 50_000,
    "target_network_update_freq": 500_000,
    "worker_side_prioritization": True,
    "optimizer.num_replay_buffer_shards": 4,
    f"{REPLAY}.capacity": 2_000_000,
    "min_time_s_per_iteration": 30,
    "min_sample_timesteps_per_iteration": 25_000,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": {
        **_ON_POLICY,
        "train_batch_size": 4000,
        "minibatch_size": 128,
        "num_epochs": 30,
        "lr": 5e-5,
        "clip_param": 0.3,
        "use_kl_loss": True,
        "kl_coeff": 0.2,
        "kl_target": 0.01,
        "vf_loss_coeff": 1.0,
        "vf_clip_param": 10.0,
        "entropy_coeff": 0.0,
        "grad_clip": None,
        "model.vf_share_layers": False,
        "min_time_s_per_iteration": None,
    },
    "a2c": _ON_POLICY | {"train_batch_size": 32, "lr": 1e-4},
    "impala": _IMPALA,
    "appo": _IMPALA | {"clip_param": 0.4},
    "dqn": _DQN,
    "apex_dqn": _DQN | _APEX | _under(EXPLORATION, type="PerWorkerEpsilonGreedy"),
    "sac": {
        **_OFF_POLICY,
        **_under("policy_model_config", fcnet_hiddens=[256, 256], fcnet_activation="relu"),
        **_under("q_model_config", fcnet_hiddens=[256, 256], fcnet_activation="relu"),
        **dict.fromkeys(["actor_lr", "critic_lr", "alpha_lr"], 3e-4),
        f"{REPLAY}.capacity": 1_000_000,
        "tau": 0.005,
        "min_time_s_per_iteration": 1,
        "min_sample_timesteps_per_iteration": 100,
    },
    "ddpg": _DDPG,
    "td3": {
        **_DDPG,
        **_under(REPLAY, type="Uniform", capacity=1_000_000),
        **_under(EXPLORATION, type="GaussianNoise", random_timesteps=10_000),
        **_under(EXPLORATION, final_scale=1.0, scale_timesteps=1),
        "train_batch_size": 100,
        "learning_starts": 10_000,
        "tau": 0.005,
        "l2_reg": 0.0,
        "twin_q": True,
        "policy_delay": 2,
        "smooth_target_policy": True,
    },
    "apex_ddpg": _DDPG | _APEX | _under(EXPLORATION, type="PerWorkerOrnsteinUhlenbeckNoise"),
}

# The values with which these keys ask for what Paceline does anyway.
SAME = {
    **dict.fromkeys(["noisy", "use_huber", "no_done_at_end", "soft_horizon"], False),
    **dict.fromkeys(["use_kl_loss", "model.use_attention", "model.use_lstm"], False),
    **dict.fromkeys(["vtrace", "use_critic", "normalize_actions", "explore", "twin_q"], True),
    **dict.fromkeys(["num_atoms", "num_samples", "tau"], 1),
    **dict.fromkeys(["num_gpus_per_worker", "replay_proportion"], 0),
    "framework": "torch",
    "opt_type": "adam",
    "grad_clip_by": "global_norm",
    "evaluation_config.explore": False,
    "model.dim": 84,
}
_RESOURCES = "under launcher: ray, see worker_resources"
REASONS = {
    **OF_AGENTS,
    "policies": OF_AGENTS["multiagent"],
    **dict.fromkeys(
        [f"{REPLAY}.{name}" for name in ("alpha", "beta", "eps")],
        "replay is not prioritized",
    ),
    **dict.fromkeys(
        [f"{m}.fcnet_{key}" for m in _MODELS.values() for key in ("hiddens", "activation")],
        "it is not read for this algorithm and env",
    ),
    **dict.fromkeys(["v_min", "v_max"], "no range of returns is needed here"),
    "evaluation_duration": "it needs evaluation_interval_steps; see evaluation_episodes",
    "framework": "Paceline uses torch",
    "num_samples": "`paceline sweep --grid seed=0,1,2` repeats a run",
    "callbacks": "RLlib's callbacks cannot run here; see the setting callbacks",
    "model.custom_model": "see the setting encoder",
    "model.conv_filters": "see the setting encoder",
    "model.dim": "only Atari's frames are resized here",
    "lr": "this algorithm does not read it there either",
    "no_done_at_end": "values are bootstrapped where the env truncates, not where it terminates",
    "vtrace": "V-trace is always on here",
    "opt_type": "the optimiser is always Adam here",
    "checkpoint_freq": "checkpoints go by time here; see checkpoint_interval_s",
    "num_cpus_per_worker": _RESOURCES,
    "num_gpus_per_worker": _RESOURCES,
}
