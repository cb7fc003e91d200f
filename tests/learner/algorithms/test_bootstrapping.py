"""The critic must learn the known values of a toy env, through the whole pipeline."""

import numpy as np
import pytest
import torch

import paceline
from paceline_actors.collector import RolloutBuffer
from paceline_core.policy.networks.layers import critic_values

GAMMA = 0.8
TRUE_VALUES = pytest.approx([1, GAMMA, -1], abs=0.05)
SLOW = pytest.mark.slow


@pytest.fixture
def learned_values(tmp_path, built):
    def train(env="toy_envs:KnownValues"):
        settings = {
            "algorithm": "sac",
            "env": env,
            "num_workers": 0,
            "num_envs_per_worker": 4,
            "max_lead_steps": 0,
            "learning_starts": 256,
            "total_steps": 512,
            "train_batch_size": 64,
            "training_intensity": 96,
            "hidden_sizes": [32],
            "gamma": GAMMA,
            "lr": 0.01,
            "tau": 0.1,
            "initial_alpha": 1e-8,  # so that entropy adds nothing to the values
            "device": "cpu",
            "seed": 0,
        }
        paceline.train(settings, tmp_path)
        with torch.no_grad():
            values = critic_values(built[0].critics, torch.eye(3), torch.zeros(3, 1))
        return values.mean(0).tolist()

    return train


@pytest.mark.parametrize(
    "env", ["toy_envs:KnownValues", pytest.param("toy_envs:NativeKnownValues-v0", marks=SLOW)]
)
def test_the_critic_bootstraps_through_truncation_and_not_termination(learned_values, env):
    assert learned_values(env) == TRUE_VALUES


@pytest.mark.parametrize(
    ("damage", "wrong_values"),
    [
        pytest.param(
            lambda outcome: {"terminated": outcome.terminated | outcome.truncated},
            [1, 0, -1],
            id="truncation taken for termination",
        ),
        pytest.param(
            lambda outcome: {"terminated": np.zeros(4, bool), "truncated": np.ones(4, bool)},
            [5, 4, 3],
            id="termination taken for truncation",
            marks=SLOW,
        ),
        pytest.param(
            lambda outcome: {"final_obs": outcome.obs},
            [1, 0, -1],
            id="the reset observation taken for the last",
            marks=SLOW,
        ),
    ],
)
def test_the_values_are_missed_when_that_is_broken(
    learned_values, monkeypatch, damage, wrong_values
):
    record = RolloutBuffer.record_result
    monkeypatch.setattr(
        RolloutBuffer,
        "record_result",
        lambda rollout_buffer, o: record(rollout_buffer, o._replace(**damage(o))),
    )
    values = learned_values()
    assert values != TRUE_VALUES
    assert values == pytest.approx(wrong_values, abs=0.3)


@pytest.mark.parametrize(
    ("algorithm", "discrete", "others"),
    [
        pytest.param("dqn", True, {"target_network_update_freq": 10}, marks=SLOW),
        ("apex_dqn", True, {"target_network_update_freq": 10, "n_step": 2}),
        pytest.param(
            "sac", True, {"tau": 0.2, "initial_alpha": 1e-8, "prioritized_replay": True}, marks=SLOW
        ),
        ("td3", False, {"tau": 0.2, "n_step": 2}),
        pytest.param("apex_ddpg", False, {"tau": 0.2, "n_step": 5}, marks=SLOW),
    ],
)
def test_a_chain_that_pays_at_its_end_is_worth_gamma_squared_gamma_and_1(
    tmp_path, built, algorithm, discrete, others
):
    settings = {
        "algorithm": algorithm,
        "env": "toy_envs:Chain",
        "env_config": {"discrete": discrete},
        "num_workers": 0,
        "rollout_fragment_length": 20,
        "reproducible": True,
        "max_lead_steps": 0,
        "learning_starts": 100,
        "total_steps": 500,
        "train_batch_size": 32,
        "training_intensity": 32,
        "hidden_sizes": [32],
        "gamma": GAMMA,
        "lr": [[100, 0.02], [500, 0]],
        "device": "cpu",
        "seed": 0,
    }
    paceline.train(settings | others, tmp_path)
    states, networks = torch.eye(4)[:3], built[0]
    if not discrete:
        values = critic_values(networks.critics, states, networks.actor(states).tanh()).mean(0)
    else:
        values = (
            networks.critics(states).mean(0) if algorithm == "sac" else networks.network(states)
        )
        values = values.amax(1)
    assert values.tolist() == pytest.approx([GAMMA**2, GAMMA, 1], abs=0.04)
