"""The critic must learn the known values of a toy env, through the whole pipeline."""

import dataclasses

import numpy as np
import pytest
import torch

import paceline
from paceline_actors.tape import Tape
from paceline_learner import learner
from paceline_learner.algorithms.sac import q_values

GAMMA = 0.8
TRUE_VALUES = pytest.approx([1, GAMMA, -1], abs=0.05)


@pytest.fixture
def learned_values(tmp_path, monkeypatch):
    built, build = [], learner.build_algorithm
    monkeypatch.setattr(learner, "build_algorithm", lambda *a: built.append(build(*a)) or built[0])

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
            return q_values(built[0].critics, torch.eye(3), torch.zeros(3, 1)).mean(0).tolist()

    return train


@pytest.mark.parametrize("env", ["toy_envs:KnownValues", "toy_envs:NativeKnownValues-v0"])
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
        ),
        pytest.param(
            lambda outcome: {"final_obs": outcome.obs},
            [1, 0, -1],
            id="the reset observation taken for the last",
        ),
    ],
)
def test_the_values_are_missed_when_that_is_broken(
    learned_values, monkeypatch, damage, wrong_values
):
    record = Tape.record_outcome
    monkeypatch.setattr(
        Tape, "record_outcome", lambda tape, o: record(tape, dataclasses.replace(o, **damage(o)))
    )
    values = learned_values()
    assert values != TRUE_VALUES
    assert values == pytest.approx(wrong_values, abs=0.3)
