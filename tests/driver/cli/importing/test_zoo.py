"""Expected values follow from Stable-Baselines3's training loops, and from its defaults."""

from pathlib import Path

import gymnasium
import pytest

from paceline.cli.importing.envs import has_box_actions
from paceline.cli.importing.zoo import DEFAULTS
from paceline.planning.planner import make_plan
from paceline.planning.preflight import new_run_faults
from paceline.storage.config import settings_from


@pytest.fixture
def zoo(imported):
    def run(algorithm, keys="", env="Pendulum-v1"):
        text = f"{env}: {{n_timesteps: !!float 1e4, policy: MlpPolicy, {keys}}}"
        return imported(f"{algorithm}.yml", text)

    return run


def test_the_lunarlander_preset_is_the_zoos_entry_with_relu_and_an_evaluation(imported):
    entry = """LunarLander-v3: {policy: MlpPolicy, n_timesteps: 1e6, n_envs: 16, n_steps: 1024,
        batch_size: 64, n_epochs: 4, gamma: 0.999, gae_lambda: 0.98, ent_coef: 0.01}"""
    added = imported("ppo.yml", entry).differences(**settings_from("ppo-lunarlander").flat())
    assert added.pop("activation") == "tanh"
    assert set(added) == {"name", "seed", "evaluation_interval_steps", "evaluation_episodes"}


@pytest.mark.parametrize("algorithm", DEFAULTS)
def test_each_algorithm_with_its_defaults_can_be_planned(zoo, algorithm):
    flat = zoo(algorithm, env="CartPole-v1" if "dqn" in algorithm else "Pendulum-v1").flat
    assert new_run_faults(make_plan(settings_from(flat, {"num_workers": 0}))) == []


@pytest.mark.parametrize(
    ("algorithm", "keys", "expected"),
    [
        ("ppo", "", {"kl_coeff": 0, "log_std_init": 0, "rollout_fragment_length": 2048}),
        ("ppo", "n_envs: 4, n_steps: 8", {"train_batch_size": 32, "minibatch_size": 32}),
        ("ppo", "target_kl: 0.02, clip_range_vf: -1", {"kl_stop": 0.03, "vf_clip_param": None}),
        ("ppo", "clip_range: lin_0.2", {"clip_param": [[0, 0.2], [10_000, 0]]}),
        ("ppo", "normalize: yes", {"observation_filter": "MeanStdFilter", "reward_scale": "auto"}),
        (
            "ppo",
            "normalize: \"{'norm_obs': False}\"",
            {"observation_filter": "NoFilter", "reward_scale": "auto"},
        ),
        (
            "ppo",
            "policy_kwargs: 'dict(log_std_init=-2, net_arch=dict(pi=[8, 4], vf=[8, 4]))'",
            {"log_std_init": -2, "hidden_sizes": (8, 4)},
        ),
        ("ppo", "use_sde: True, policy_kwargs: 'dict(log_std_init=-3)'", {"log_std_init": -0.5}),
        ("ppo", "", {"activation": "tanh", "critic_hidden_sizes": "auto"}),
        ("sac", "policy_kwargs: 'dict(activation_fn=th.nn.SiLU)'", {"activation": "silu"}),
        ("ppo", "policy_kwargs: {net_arch: {pi: [], vf: []}}", {"activation": "relu"}),
        (
            "ppo",
            "policy_kwargs: {net_arch: {vf: [9]}}",
            {"hidden_sizes": (), "critic_hidden_sizes": (9,), "activation": "tanh"},
        ),
        ("td3", "policy_kwargs: {net_arch: {pi: [8], qf: [9]}}", {"critic_hidden_sizes": (9,)}),
        ("a2c", "policy_kwargs: {net_arch: [8, {pi: [], vf: []}]}", {"vf_share_layers": True}),
        ("qrdqn", "", {"algorithm": "dqn", "num_quantiles": 200, "grad_clip": None, "lr": 5e-5}),
        ("qrdqn", "policy_kwargs: 'dict(n_quantiles=10)'", {"num_quantiles": 10}),
        ("ppo_lstm", "", {"algorithm": "ppo", "recurrent": "lstm", "recurrent_size": 256}),
        ("a2c", "n_envs: 8", {"train_batch_size": 40, "entropy_coeff": 0, "lr": 7e-4}),
        ("dqn", "", {"double_q": False, "dueling": False, "grad_clip": 10, "lr": 1e-4}),
        ("dqn", "exploration_fraction: 0.16", {"epsilon": [[0, 1], [1600, 0.05]]}),
        ("dqn", "n_envs: 4, target_update_interval: 30", {"target_network_update_freq": 28}),
        ("dqn", "train_freq: 256, target_update_interval: 9", {"target_network_update_freq": 256}),
        ("sac", "target_update_interval: 2", {"tau": 0.005}),
        ("sac", "target_update_interval: 2, gradient_steps: 4", {"tau": 0.0025}),
        ("td3", "train_freq: [1, episode], gradient_steps: -1", {"training_intensity": 256}),
        ("dqn", "batch_size: 64, train_freq: 256, gradient_steps: 128", {"training_intensity": 32}),
        ("sac", "n_envs: 3, train_freq: [2, step]", {"training_intensity": "128/3"}),
        ("sac", "n_envs: 3, train_freq: 9, gradient_steps: -1", {"training_intensity": 256}),
        ("sac", "ent_coef: auto_0.1, n_steps: 3", {"initial_alpha": 0.1, "n_step": 3}),
        ("td3", "", {"exploration_noise": 0, "hidden_sizes": (400, 300), "lr": 1e-3}),
        ("ddpg", "noise_type: normal, noise_std: 0.3", {"exploration_noise": 0.3}),
        (
            "sac",
            "env_kwargs: {g: 1, n: off}, monitor_kwargs: \"dict(info_keywords=('won',))\"",
            {"env_config": {"g": 1, "n": False}, "info_keys": ("won",)},
        ),
    ],
)
def test_a_key_keeps_its_meaning(zoo, algorithm, keys, expected):
    assert zoo(algorithm, keys).differences(**expected) == {}


@pytest.mark.parametrize(
    ("algorithm", "keys", "named"),
    [
        ("ppo", "policy_kwargs: 'dict(activation_fn=nn.GELU)'", "'nn.GELU': it has no equal"),
        ("qrdqn", "", "Adam's epsilon"),
        ("a2c", "", "use_rms_prop=True (the default there)"),
        ("ppo", "unheard_of: 3", "unheard_of=3: left out"),
        ("ppo", "policy_kwargs: 'dict(unheard_of=3)'", "policy_kwargs.unheard_of=3: left out"),
        ("ppo", "policy_kwargs: 'make()'", "policy_kwargs='make()': left out"),
        ("ppo", "policy_kwargs: {net_arch: [7, {pi: [8], vf: [9]}]}", "the critic has its own"),
        ("ppo", "vec_env_wrapper: [my.Wrapper]", "vec_env_wrapper='my:Wrapper': left out"),
        ("sac", "use_sde: True", "use_sde=True: left out"),
        ("sac", "normalize: true", "only on-policy algorithms scale rewards"),
        ("sac", "ent_coef: 0.1", "always learned"),
        ("td3", "noise_type: ornstein-uhlenbeck, noise_std: 0.5", "Gaussian"),
        ("dqn", "tau: 0.5", "tau=0.5: left out"),
    ],
)
def test_what_differs_is_listed(zoo, algorithm, keys, named):
    assert named in zoo(algorithm, keys).notes


def test_nothing_is_listed_where_nothing_differs(zoo):
    assert zoo("sac", "use_sde: False, ent_coef: auto, normalize: false").notes == ""


def test_an_env_without_an_entry_takes_a_shared_one_as_in_the_zoo(imported):
    text = """
        default: &usual {n_timesteps: 10, policy: MlpPolicy}
        CartPole-v1: {<<: *usual, n_timesteps: 20}
        atari:
          <<: *usual
          policy: CnnPolicy
          frame_stack: 2
          env_wrapper:
            - stable_baselines3.common.atari_wrappers.AtariWrapper: {frame_skip: 3, screen_size: 64}
            - my.wrappers.Crop: {shape: [64, 64]}
    """
    assert imported("dqn.yml", text, "--entry=CartPole-v1").flat["total_steps"] == 20
    typo = imported("dqn.yml", text, "--entry=Cartpole-v1")
    assert "default is used; did you mean CartPole-v1?" in typo.notes
    pong = imported("dqn.yml", text, "--entry=ALE/Pong-v5")
    assert pong.differences(env="ALE/Pong-v5", frame_stack=2, clip_rewards=1, hidden_sizes=()) == {}
    assert list(pong.flat["env_wrappers"]) == [{"my.wrappers:Crop": {"shape": [64, 64]}}]
    assert "frame_skip=3: left out" in pong.notes
    assert pong.flat["env_config"] == {"terminal_on_life_loss": True, "screen_size": 64}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("LunarLander-v2", "LunarLander-v3"),
        ("Hopper-v3", "Hopper-v4"),
        ("CartPole-v0", "CartPole-v0"),
        ("AntBulletEnv-v0", "pybullet_envs_gymnasium:AntBulletEnv-v0"),
    ],
)
def test_an_env_gets_a_name_that_can_be_made(zoo, theirs, ours):
    result = zoo("sac", env=theirs)
    assert result.flat["env"] == ours
    assert ("stands in" in result.notes) == (theirs not in ours)


@pytest.mark.parametrize(
    "env",
    ["Acrobot-v1", "FrozenLake-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"],
)
def test_a_name_tells_the_actions_truly(env):
    is_box = isinstance(gymnasium.make(env).action_space, gymnasium.spaces.Box)
    assert has_box_actions(env) is is_box


def test_the_spread_of_an_unknown_envs_actions_is_left_to_the_user(zoo):
    assert "add log_std_init: 0" in zoo("ppo", env="Mine-v0").notes


def test_no_code_in_the_file_runs(command):
    Path("mine.py").write_text("open('ran', 'w')")
    code = "open('ran', 'w')"
    Path("ppo.yml").write_text(f"""mine:Mine-v0:
        n_timesteps: 10
        policy: mine.Policy
        env_wrapper: mine.Wrapper
        callback: mine.Callback
        normalize: "dict(clip_obs={code})"
        monitor_kwargs: "{code}"
        policy_kwargs: "dict(net_arch=[{code}], activation_fn={code})"
    """)
    status, _, err = command("import", "ppo.yml")
    assert (status, err.count("open(")) == (0, 4)
    Path("ppo.yml").write_text("a: !!python/object/apply:builtins.open [ran, w]")
    assert command("import", "ppo.yml")[0] == command("import", "mine.py")[0] == 2
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("keywords", "ratio"),
    [
        ("", 0.8),
        (
            ", replay_buffer_kwargs: \"dict(n_sampled_goal=3, goal_selection_strategy='future')\"",
            0.75,
        ),
    ],
)
def test_her_becomes_hindsight(zoo, keywords, ratio):
    flat = zoo("sac", f"replay_buffer_class: HerReplayBuffer{keywords}", env="FetchPush-v4").flat
    assert flat["env"] == "gymnasium_robotics:FetchPush-v4"
    assert (flat["hindsight"], flat["hindsight_ratio"]) == (True, ratio)
