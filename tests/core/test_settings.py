from fractions import Fraction

import numpy as np
import pytest

from paceline_core.errors import InputError
from paceline_core.settings.resolve import resolve

BASE = {"algorithm": "sac", "env": "Pendulum-v1", "seed": 0}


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


def test_later_sources_win_under_any_name():
    assert resolve(BASE, {"num_workers": 2}, {"num_env_runners": 3}).rollout.num_workers == 3


def test_an_address_implies_ray():
    settings = resolve(BASE, {"launcher": "local"}, {"ray_address": "head:6379"})
    assert settings.launch.launcher == "ray"


def test_the_default_lead_follows_the_workers():
    assert resolve(BASE, {"num_workers": 3, "rollout_fragment_length": 5}).lead_steps == 30
    assert resolve(BASE, {"max_lead_steps": 0}).lead_steps == 0


def test_a_missing_seed_is_drawn_and_kept():
    drawn = [resolve(BASE, {"seed": None}) for _ in range(3)]
    assert len({settings.compute.seed for settings in drawn}) > 1
    assert resolve(drawn[0].flat()) == drawn[0]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"trainig_intensity": 4}, "trainig_intensity=4: .*did you mean training_intensity"),
        ({"clip_param": 0.2}, "clip_param=0.2: not a setting of sac"),
        ({"num_sgd_iter": 3}, "num_sgd_iter=3: an on-policy setting"),
        ({"sgd_minibatch_size": 3}, "sgd_minibatch_size=3: .*did you mean train_batch_size"),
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
        ({"device": "gpu"}, "device='gpu': must be auto"),
        ({"launcher": "ray", "num_workers": 0}, "num_workers=0"),
        ({"launcher": "ray", "device": "cuda:1"}, "device='cuda:1'"),
        ({"launcher": "local", "ray_address": "auto"}, "ray_address='auto': has no effect"),
        ({"ray_address": "local"}, "ray_address='local'"),
        ({"training_intensity": "free", "max_lead_steps": 5}, "max_lead_steps=5: has no effect"),
        ({"replay_capacity": 2, "num_replay_shards": 3}, "replay_capacity=2"),
        ({7: 1}, "7=1: not a setting"),
    ],
)
def test_a_wrong_setting_is_named_with_its_value(wrong, message):
    with pytest.raises(InputError, match=message) as caught:
        resolve(BASE, wrong)
    assert len(caught.value.faults) == 1


def test_all_faults_are_named_at_once():
    with pytest.raises(InputError) as caught:
        resolve({"algorithm": "x", "lr": -1, "gamma": 2, "num_workers": "many", "colour": "red"})
    keys = {line.replace(":", "=").partition("=")[0] for line in caught.value.faults}
    assert keys == {"algorithm", "env", "lr", "gamma", "num_workers", "colour"}
