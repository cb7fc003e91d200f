"""`paceline.load_policy`."""

import shutil

import numpy as np
import pytest

import paceline


def test_load_policy_takes_a_checkpoint_or_a_file(run, tmp_path):
    checkpoint = max(run.glob("checkpoints/step-*"))
    alone = shutil.copy(checkpoint / "policy.safetensors", tmp_path / "alone.safetensors")
    observations = np.random.default_rng(0).normal(size=(20, 4))
    wanted = [*map(paceline.load_policy(run).act, observations)]
    for path in (checkpoint, checkpoint / "policy.safetensors", alone):
        assert [*map(paceline.load_policy(path).act, observations)] == wanted


def test_a_policy_refuses_an_observation_of_another_shape(run):
    with pytest.raises(ValueError, match=r"shape \(1, 4\)"):
        paceline.load_policy(run).act(np.zeros((1, 4)))
