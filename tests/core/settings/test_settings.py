from fractions import Fraction

import numpy as np
import pytest

from paceline_core.errors import InputError
from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_core.settings.resolve import resolve
from running import least

BASE = {"algorithm": "sac", "env": "Pendulum-v1", "seed": 0}
PPO = {"algorithm": "ppo"}
IMPALA = {"algorithm": "impala"}


@pytest.mark.parametrize(
    ("given", "exact"),
    [
        (0.3, Fraction(3, 10)),
        ("0.01", Fraction(1, 100)),
        (np.float32(0.3), Fraction(3, 10)),
        (1e3, 1000),
        ("7/3", Fraction(7, 3)),
        (Fraction(1, 3), Fraction(1, 3)),
        ("natural", Fraction(256, 3 * 2 * 5)),
        (None, Fraction(256, 3 * 2 * 5)),
        ("Free", None),
    ],
)
def test_intensity_is_exact_and_is_written_back_exactly(given, exact):
    layout = {"num_workers": 3, "num_envs_per_worker": 2, "rollout_fragment_length": 5}
    settings = resolve(BASE, layout, {"training_intensity": given})
    assert settings.intensity == exact
    assert resolve(settings.flat()) == settings


def test_rllib_names_are_accepted():
    pasted = {
        "algorithm": "SAC",
        "framework": "torch",
        "num_rollout_workers": 3,
        "num_envs_per_env_runner": 4,
        "learning_starts": 5,
    }
    own = {
        "num_workers": 3,
        "num_envs_per_worker": 4,
        "num_steps_sampled_before_learning_starts": 5,
    }
    assert resolve(BASE, pasted) == resolve(BASE, own)


def test_rllib_names_are_accepted_on_policy():
    pasted = {"num_sgd_iter": 2.5, "sgd_minibatch_size": 32, "lambda": 0.9}
    own = {"training_intensity": 2.5, "minibatch_size": 32, "lambda_": 0.9}
    assert resolve(BASE, pasted, PPO) == resolve(BASE, PPO, own)
    assert resolve(BASE, PPO, own, {"num_epochs": 3}).intensity == 3


@pytest.mark.parametrize(
    ("given", "lead", "bound"),
    [
        (PPO, 0, 0),
        ({"algorithm": "a2c", "max_lead_steps": 0}, 0, 0),
        (IMPALA, 500, 1),
        (IMPALA | {"num_workers": 11}, 1100, 3),
        ({"algorithm": "appo", "max_lead_steps": 501}, 501, 2),
        ({}, 50, None),
        ({"num_workers": 3, "rollout_fragment_length": 5}, 30, None),
        ({"max_lead_steps": 0}, 0, None),
    ],
)
def test_the_lag_bound_follows_the_lead(given, lead, bound):
    settings = resolve(BASE, given)
    assert (settings.lead_steps, settings.lag_bound) == (lead, bound)


@pytest.mark.parametrize(("typed", "scale"), [(None, 1), ("Auto", None), ("1e-1", 0.1)])
def test_a_null_reward_scale_is_no_scaling(typed, scale):
    settings = resolve(BASE, PPO, {"reward_scale": typed})
    assert resolve(settings.flat()).training.reward_scale == scale


def test_later_sources_win_under_any_name():
    assert resolve(BASE, {"num_workers": 2}, {"num_env_runners": 3}).rollout.num_workers == 3


def test_an_address_implies_ray():
    settings = resolve(BASE, {"launcher": "local"}, {"ray_address": "head:6379"})
    assert settings.launch.launcher == "ray"


def test_a_missing_seed_is_drawn_and_kept():
    drawn = [resolve(BASE, {"seed": None}) for _ in range(3)]
    assert len({settings.compute.seed for settings in drawn}) > 1
    assert resolve(drawn[0].flat()) == drawn[0]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithms_settings_are_written_back_exactly(algorithm):
    given = {"algorithm": algorithm, "lr": [["1e3", "1e-3"], (2000, 0)], "callbacks": "a.b:C"}
    settings = resolve(least(algorithm), given)
    assert resolve(settings.flat()) == settings
    assert (settings.flat()["lr"], settings.observers.callbacks) == (
        [[1000, 1e-3], [2000, 0]],
        ("a.b:C",),
    )


def test_a_schedule_is_linear_between_its_points_and_level_outside():
    points = [[10, 1.0], [20, 0.0], [120, 0.5]]
    schedule = resolve(BASE, {"lr": points}).training.lr
    expected = np.interp(range(130), *zip(*points, strict=True))
    assert [schedule.at(step) for step in range(130)] == pytest.approx(expected)


def test_a_later_source_may_turn_off_what_an_earlier_one_tuned():
    tuned = {"prioritized_replay": True, "prioritized_replay_alpha": 0.5}
    assert resolve(BASE, tuned, {"prioritized_replay": False}) == resolve(BASE)
    as_apex = resolve(resolve(BASE, {"algorithm": "dqn"}).flat(), {"algorithm": "apex_dqn"})
    assert not as_apex.priorities.prioritized_replay
    assert resolve(BASE, tuned).priorities.prioritized_replay_alpha == 0.5


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"trainig_intensity": 4}, "trainig_intensity=4: .*did you mean training_intensity"),
        ({"clip_param": 0.2}, "clip_param=0.2: not a setting of sac"),
        ({"num_sgd_iter": 3}, "num_sgd_iter=3: an on-policy setting"),
        ({"sgd_minibatch_size": 3}, "sgd_minibatch_size=3: .*did you mean train_batch_size"),
        ({"recurrent": "gru", "max_seq_len": 300}, "max_seq_len=300: is more than train_batch"),
        ({"burn_in": 4}, "burn_in=4: has no effect without recurrent"),
        ({"framework": "tf2"}, "framework='tf2'"),
        ({"algorithm": "sack"}, "algorithm='sack': .*choose from: sac"),
        ({"algorithm": None}, "algorithm: missing"),
        ({"training_intensity": 0}, "training_intensity=0: must be a positive"),
        ({"training_intensity": float("nan")}, "training_intensity=nan"),
        ({"training_intensity": "1e999999999"}, "training_intensity='1e999999999'"),
        ({"training_intensity": True}, "training_intensity=True"),
        ({"num_env_runners": -1}, "num_env_runners=-1: must be greater"),
        ({"num_workers": True}, "num_workers=True: must be a number"),
        ({"num_workers": 1.5}, "num_workers=1.5"),
        ({"num_workers": 1, "num_env_runners": 2}, "another name for num_workers=1"),
        ({"lr": "fast"}, "lr='fast': must be a number"),
        ({"lr": float("inf")}, "lr=inf"),
        ({"gamma": 1.01}, "gamma=1.01"),
        ({"hidden_sizes": "64,64"}, "hidden_sizes='64,64': must be a list"),
        ({"hidden_sizes": [64, 0]}, r"hidden_sizes=\[64, 0\]"),
        ({"activation": "gelu"}, "activation='gelu': must be 'relu', 'tanh', 'elu' or 'silu'"),
        ({"hidden_sizes": [], "activation": "tanh"}, "activation='tanh': has no effect without"),
        ({"algorithm": "dqn", "hidden_sizes": [], "layer_norm": True}, "layer_norm=True: has no"),
        ({"critic_hidden_sizes": 64}, "critic_hidden_sizes=64: must be a list"),
        ({"critic_lr": 0}, "critic_lr=0: must be a number greater than 0"),
        ({"algorithm": "dqn", "critic_lr": 0.1}, "critic_lr=0.1: .*no separate critic; use lr"),
        (
            PPO | {"vf_share_layers": True, "critic_hidden_sizes": [8]},
            r"sizes=\[8\]: has no effect",
        ),
        ({"algorithm": "dqn", "num_quantiles": 0}, "num_quantiles=0: must be greater"),
        ({"device": "gpu"}, "device='gpu': must be auto"),
        ({"launcher": "ray", "num_workers": 0}, "num_workers=0"),
        ({"launcher": "ray", "device": "cuda:1"}, "device='cuda:1'"),
        ({"launcher": "local", "ray_address": "auto"}, "ray_address='auto': has no effect"),
        ({"ray_address": "local"}, "ray_address='local'"),
        ({"training_intensity": "free", "max_lead_steps": 5}, "max_lead_steps=5: has no effect"),
        ({"replay_capacity": 2, "num_replay_shards": 3}, "replay_capacity=2"),
        ({"epsilon": 0.1}, "epsilon=0.1: not a setting of sac, .* only of .*apex_dqn"),
        ({"algorithm": "dqn", "tau": 0.1}, "tau=0.1: not a setting of dqn"),
        ({"algorithm": "dqm", "epsilon": 0.1}, "algorithm='dqm'"),
        ({"algorithm": "dqn", "epsilon": [[0, 1], [9, 2]]}, "epsilon=.*from 0 to 1"),
        ({"lr": 0}, "lr=0: must be a number greater than 0"),
        ({"lr": []}, r"lr=\[\]: must be"),
        ({"lr": [0.1, 0.01]}, "lr=.*schedule of them like"),
        ({"lr": [[0, 0.1], [9, -0.1]]}, "lr=.*greater than 0"),
        ({"lr": [[0.1, 0], [0.01, 9]]}, "lr=.*schedule of them like"),
        ({"lr": [[9, 0.1], [9, 0.2]]}, "lr=.*must rise"),
        ({"n_step": 0}, "n_step=0"),
        ({"batch_mode": "episodes"}, "batch_mode='episodes'.*complete_episodes"),
        ({"observation_filter": "Running"}, "observation_filter='Running'.*MeanStdFilter"),
        ({"callbacks": ["my_module"]}, "callbacks=.*module:Class"),
        ({"callbacks": [{"my_module": "Class"}]}, "callbacks=.*no space"),
        ({"prioritized_replay_alpha": 0.5}, "prioritized_replay_alpha=0.5: has no effect without"),
        ({"evaluation_episodes": 3}, "evaluation_episodes=3: has no effect without"),
        ({"algorithm": "ddpg", "target_noise_clip": 1}, "target_noise_clip=1: has no effect"),
        ({"algorithm": "dqn", "worker_side_prioritization": True}, "prioritization=True: has no"),
        ({"lambda": 0.9}, "lambda=0.9: not a setting of sac, .* only of ppo, a2c, impala, appo"),
        (PPO | {"replay_capacity": 9}, "replay_capacity=9: an off-policy .*train_batch_size"),
        (PPO | {"learning_starts": 9}, "learning_starts=9: an off-policy .*no warm-up"),
        (PPO | {"n_step": 3}, "n_step=3: an off-policy setting"),
        (PPO | {"prioritized_replay": True}, "prioritized_replay=True: an off-policy setting"),
        (PPO | {"n_steps": 9}, "n_steps=9: .*did you mean rollout_fragment_length"),
        (PPO | {"target_kl": 0.1}, "target_kl=0.1: .*did you mean kl_stop"),
        (PPO | {"vtrace_drop_last_ts": True}, "not a setting of ppo, .* only of impala, appo"),
        (PPO | {"num_epochs": "free"}, "num_epochs='free': on-policy it is the number of passes"),
        (PPO | {"num_epochs": 2, "num_sgd_iter": 3}, "another name for num_epochs=2"),
        (PPO | {"max_lead_steps": 5}, "max_lead_steps=5: .*appo and impala run ahead"),
        (PPO | {"train_batch_size": 32}, "minibatch_size=64: is more than train_batch_size=32"),
        (PPO | {"kl_coeff": 0, "kl_target": 0.1}, "kl_target=0.1: has no effect"),
        (PPO | {"hidden_sizes": [], "vf_share_layers": True}, "vf_share_layers=True: has no"),
        (PPO | {"clip_param": 0}, "clip_param=0: must be a number greater than 0"),
        (PPO | {"entropy_coeff": [[0, 1], [9, -1]]}, "entropy_coeff=.*0 or greater"),
        (PPO | {"lambda": 1.5}, "lambda=1.5: must be less"),
        (PPO | {"reward_scale": 0}, "reward_scale=0: must be greater"),
        ({"algorithm": "pop", "num_epochs": 3, "lambda": 0.5}, "algorithm='pop'"),
        ({"image_channels": "middle"}, "image_channels='middle': must be auto, first, last"),
        (
            IMPALA | {"vtrace_drop_last_ts": True, "rollout_fragment_length": 1},
            "vtrace_drop_last_ts=True: .*drops every step",
        ),
        (IMPALA | {"kl_coeff": 1}, "kl_coeff=1: not a setting of impala"),
        (IMPALA | {"target_network_update_freq": 5}, "freq=5: has no effect without clip_param"),
        (
            IMPALA | {"vtrace_drop_last_ts": True, "batch_mode": "complete_episodes"},
            "vtrace_drop_last_ts=True: has no effect",
        ),
        ({7: 1}, "7=1: not a setting"),
    ],
)
def test_a_wrong_setting_is_named_with_its_value(wrong, message):
    with pytest.raises(InputError, match=message) as caught:
        resolve(BASE, wrong)
    assert len(caught.value.faults) == 1


@pytest.mark.parametrize(
    ("algorithm", "key", "advice"),
    [
        ("sac", "gradient_steps", r"training_intensity\? .*x gradient_steps / \(train_freq x n_e"),
        ("dqn", "train_freq", r"training_intensity\? .*x gradient_steps / \(train_freq x n_envs"),
        ("ppo", "gradient_steps", r"training_intensity\? .*number of passes$"),
        ("ppo", "n_steps", r"rollout_fragment_length\? .*train_batch_size to n_steps x n_envs"),
        ("dqn", "n_steps", r"n_step\?$"),
        ("ppo", "target_kl", r"kl_stop\? Multiply by 1\.5"),
        ("sac", "evaluation_interval", r"evaluation_interval_steps\? .*steps, not iterations"),
        ("ppo", "eval_freq", r"evaluation_interval_steps\? .*multiply by n_envs"),
        ("sac", "checkpoint_frequency", r"checkpoint_interval_s\? .*seconds, not iterations"),
        ("dqn", "exploration_fraction", r"epsilon\? .*env steps, not a share"),
        ("sac", "exploration_fraction", "`paceline settings sac` lists them$"),
        ("ppo", "model_config", r"hidden_sizes\?$"),
        ("sac", "twin_q", "SAC always has two critics"),
        ("dqn", "twin_q", "only of td3, ddpg, apex_ddpg"),
        ("sac", "ent_coef", "always learns its temperature.*initial_alpha"),
        ("flash_sac", "ent_coef", "always learns its temperature"),
        ("ppo", "ent_coef", r"entropy_coeff\?$"),
        ("sac", "target_update_interval", "after every update, by tau"),
        ("dqn", "target_update_interval", r"target_network_update_freq\? Give at least"),
        ("dqn", "num_atoms", r"num_quantiles\? .*not C51"),
        ("sac", "alpha_lr", r"mean lr\?$"),
        ("sac", "fcnet_hiddens", r"hidden_sizes\?$"),
        ("td3", "policy_kwargs", r"hidden_sizes\?$"),
        ("ppo", "norm_obs", r"observation_filter\? .*MeanStdFilter"),
        ("ppo", "stats_window_size", r"metrics_num_episodes_for_smoothing\?$"),
        ("ppo", "tensorboard_log", r"tensorboard\? .*true or false"),
    ],
)
def test_a_key_of_another_library_is_refused_with_advice(algorithm, key, advice):
    with pytest.raises(InputError, match=f"{key}=1: not a setting of {algorithm}.*{advice}"):
        resolve(BASE, {"algorithm": algorithm, key: 1})


def test_all_faults_are_named_at_once():
    with pytest.raises(InputError) as caught:
        resolve({"algorithm": "x", "lr": -1, "gamma": 2, "num_workers": "many", "colour": "red"})
    keys = {line.replace(":", "=").partition("=")[0] for line in caught.value.faults}
    assert keys == {"algorithm", "env", "lr", "gamma", "num_workers", "colour"}
