"""Expected values follow from the training steps of RLlib in Ray 2.7, and from its defaults."""

import numpy as np
import pytest

from paceline.cli.importing.rllib_keys import DEFAULTS
from paceline.planning.planner import make_plan
from paceline.planning.preflight import new_run_faults
from paceline.storage.config import settings_from


@pytest.fixture
def rllib(imported):
    def run(algorithm, keys="", stop="", env="Pendulum-v1"):
        text = f"trial: {{env: {env}, run: {algorithm}, stop: {{{stop}}}, config: {{{keys}}}}}"
        return imported("a.yaml", text)

    return run


@pytest.mark.parametrize("algorithm", DEFAULTS)
def test_each_algorithm_with_its_defaults_can_be_planned(rllib, algorithm):
    flat = rllib(algorithm.upper(), env="CartPole-v1" if "dqn" in algorithm else "Pendulum-v1").flat
    plan = make_plan(settings_from(flat, {"num_workers": 0, "num_envs_per_worker": 2}))
    assert new_run_faults(plan) == []


@pytest.mark.parametrize(
    ("algorithm", "keys", "expected"),
    [
        ("PPO", "", {"rollout_fragment_length": 2000, "training_intensity": 30, "grad_clip": None}),
        ("PPO", "lambda: 0.5, num_sgd_iter: 3", {"lambda_": 0.5, "training_intensity": 3}),
        ("PPO", "vf_clip_param: 5, kl_coeff: 0", {"vf_clip_param": None, "kl_coeff": 0}),
        ("PPO", "vf_share_layers: true", {"vf_share_layers": True, "vf_loss_coeff": 1}),
        ("PPO", "lr: 1, lr_schedule: [[0, 0.1], [9, 0]]", {"lr": [[0, 0.1], [9, 0]]}),
        (
            "PPO",
            "num_learners: 4, num_gpus_per_learner: 1, train_batch_size_per_learner: 1000",
            {"num_learners": 4, "train_batch_size": 4000, "minibatch_size": 512, "device": "auto"},
        ),
        ("PPO", "num_learners: 2, train_batch_size: 1000", {"train_batch_size": 1000}),
        (
            "PPO",
            "num_gpus: 2",
            {"num_learners": 2, "train_batch_size": 4000, "minibatch_size": 128},
        ),
        ("PPO", "num_gpus: 0.5", {"num_learners": 1, "device": "auto"}),
        ("PPO", "num_learners: 0, num_gpus_per_learner: 0", {"num_learners": 1, "device": "cpu"}),
        (
            "SAC",
            "num_learners: 2, train_batch_size_per_learner: 64",
            {"num_learners": 2, "num_workers": 1, "train_batch_size": 128},
        ),
        ("PPO", "model: {use_lstm: true}", {"recurrent": "lstm", "recurrent_size": 256}),
        ("IMPALA", "", {"vf_loss_coeff": 0.25, "grad_clip": 40 / 500, "vf_share_layers": True}),
        ("APPO", "vf_loss_coeff: 1", {"vf_loss_coeff": 0.5, "grad_clip": 40}),
        ("APPO", "target_network_update_freq: 2", {"target_network_update_freq": 500}),
        ("DQN", "", {"training_intensity": 32, "hidden_sizes": (256, 256, 256), "num_workers": 0}),
        ("DQN", "n_step: 4", {"rollout_fragment_length": 4, "training_intensity": 8}),
        ("DQN", "exploration_config: {epsilon_timesteps: 9}", {"epsilon": [[0, 1], [9, 0.02]]}),
        ("DQN", "buffer_size: 7", {"replay_capacity": 7, "prioritized_replay_beta": 0.4}),
        ("DQN", "replay_buffer_config: {type: ReplayBuffer}", {"prioritized_replay": False}),
        (
            "APEX",
            "training_intensity: 4, target_network_update_freq: 8000",  # in rows trained on
            {"training_intensity": 4, "target_network_update_freq": 2000, "num_replay_shards": 4},
        ),
        ("SAC", "tau: 1, target_network_update_freq: 32", {"tau": 1 / 32}),
        (
            "SAC",
            "optimization: {critic_learning_rate: 0.1}, policy_model: {fcnet_hiddens: [8]}",
            {"lr": 3e-4, "critic_lr": 0.1, "hidden_sizes": (8,), "critic_hidden_sizes": (256, 256)},
        ),
        ("SAC", "", {"activation": "relu", "critic_lr": "auto", "critic_hidden_sizes": "auto"}),
        ("PPO", "", {"activation": "tanh"}),
        ("PPO", "model: {fcnet_activation: swish}", {"activation": "silu"}),
        ("DQN", "num_atoms: 51", {"num_quantiles": 51}),
        (
            "DDPG",
            "actor_lr: 1e-4, critic_hiddens: [8], actor_hidden_activation: elu",
            {"lr": 1e-4, "critic_lr": 1e-3, "critic_hidden_sizes": (8,), "activation": "elu"},
        ),
        ("TD3", "", {"tau": 0.01, "exploration_noise": 0.1, "target_noise": 0.2}),
        (
            "SAC",
            "horizon: 20",
            {"env_wrappers": [{"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 20}}]},
        ),
        ("SAC", "horizon: 20, soft_horizon: true", {"env_wrappers": []}),
        (
            "PPO",
            "train_batch_size: 200, evaluation_interval: 3, evaluation_num_episodes: 7",
            {"evaluation_interval_steps": 600, "evaluation_episodes": 7},
        ),
    ],
)
def test_a_key_keeps_its_meaning(rllib, algorithm, keys, expected):
    assert rllib(algorithm, keys).differences(**expected) == {}


@pytest.mark.parametrize(("workers", "asked"), [(0, 64), (2, 64), (2, 5), (3, 1000)])
def test_the_intensity_is_the_one_that_rllib_reaches(rllib, workers, asked):
    weight = asked * (workers + 1) * 4 / 256
    rounds, updates = (1, round(weight)) if weight >= 1 else (round(1 / weight), 1)
    keys = f"num_env_runners: {workers}, num_envs_per_env_runner: 4, training_intensity: {asked}"
    intensity = settings_from(rllib("SAC", keys).flat).intensity
    assert intensity * rounds * max(workers, 1) * 4 == updates * 256


def test_gaussian_noise_gets_the_spread_of_the_ornstein_uhlenbeck_process(rllib):
    state, random = np.zeros(20_000), np.random.default_rng(0)
    for _ in range(100):
        state += -0.15 * state + 0.2 * random.normal(size=state.shape)
    (start, first), (end, last) = rllib("DDPG").flat["exploration_noise"]
    assert (start, end) == (1000, 11_000)
    assert [first, last / 0.02] == pytest.approx([(0.1 * state * 2).std()] * 2, rel=0.03)


def test_stopping(rllib):
    stop = "env_runners/episode_return_mean: -300, time_total_s: 60, training_iteration: 5"
    result = rllib("PPO", stop=f"{stop}, timesteps_total: 1e6")
    assert result.differences(stop_return=-300, max_time_s=60, total_steps=20_000) == {}
    timed = rllib("IMPALA", stop=stop)
    assert timed.flat["total_steps"] is None
    assert "stop.training_iteration=5: left out" in timed.notes


def test_atari_still_skips_frames_where_rllib_would_do_so_itself(rllib):
    keys = "hiddens: [512], model: {dim: 42}, env_config: {frameskip: 1, mode: 0}"
    result = rllib("DQN", keys, env="ALE/Pong-v5")
    config = {"mode": 0, "terminal_on_life_loss": True, "screen_size": 42}
    assert result.differences(env_config=config, hidden_sizes=(512,), clip_rewards=1) == {}


def test_a_grid_gives_its_first_value(rllib):
    result = rllib("SAC", "env_config: {g: {grid_search: [1, 2]}}", env="{grid_search: [a.b.C, d]}")
    assert result.differences(env="a.b:C", env_config={"g": 1}) == {}
    assert "env_config.g=[1, 2]: the first is taken" in result.notes


@pytest.mark.parametrize(
    ("algorithm", "keys", "named"),
    [
        ("PPO", "", "vf_clip_param=10.0 (the default there): left out"),
        ("PPO", "vf_loss_coeff: 0.01", "vf_loss_coeff=0.01: left out"),
        ("PPO", "model: {unheard_of: 1}", "model.unheard_of=1: left out"),
        ("PPO", "num_workers: 1, num_env_runners: 3", "num_workers=1: left out"),
        ("PPO", "env: Other-v0", "config.env='Other-v0': left out"),
        ("APPO", "target_network_update_freq: 2", "target_network_update_freq=2: left out"),
        ("DQN", "noisy: true", "noisy=True: left out"),
        ("SAC", "lr: 0.1", "lr=0.1: left out"),
        ("SAC", "alpha_lr: 0.1", "alpha_lr=0.1: the temperature has the actor's rate"),
        ("DQN", "", "hiddens='relu' (the default there): all hidden layers are tanh here"),
        ("DQN", "num_atoms: 51", "stands in for C51"),
        ("PPO", "model: {fcnet_activation: linear}", "'linear': it has no equal here, and relu"),
        ("SAC", "n_step: [2, 5]", "n_step=[2, 5]"),
        ("PPO", "multiagent: {policies: [a]}", "left out; name a PettingZoo env, and set policies"),
    ],
)
def test_what_differs_is_listed(rllib, algorithm, keys, named):
    assert named in rllib(algorithm, keys).notes


@pytest.mark.parametrize(
    ("env", "model", "is_listed"),
    [
        ("ALE/Pong-v5", "", True),
        ("ALE/Pong-v5", "vf_share_layers: true", False),
        ("Pendulum-v1", "vf_share_layers: false", False),
    ],
)
def test_a_critic_with_convolutions_of_its_own_is_listed(rllib, env, model, is_listed):
    assert ("vf_share_layers" in rllib("PPO", f"model: {{{model}}}", env=env).notes) == is_listed


def test_nothing_is_listed_where_nothing_differs(rllib):
    assert rllib("SAC", "framework: torch, twin_q: true, no_done_at_end: false").notes == ""
