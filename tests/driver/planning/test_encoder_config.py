"""`encoder_config`: keywords for the user's own encoder."""

import datetime
import math

import numpy as np
import pytest
from torch import nn

import paceline
from paceline.storage.config import settings_from
from running import saved_weights, slow, tiny

LAYER = "features.encoder.module.0.weight"


class Sized(nn.Sequential):
    def __init__(self, space, widths=(2,), *, limit=1):
        super().__init__(nn.Linear(space.shape[0], widths.pop()), nn.Hardtanh(-limit, limit))


OWN = {"encoder": Sized, "encoder_config": {"widths": (np.int64(7),), "limit": math.inf}}


@pytest.mark.parametrize(("algorithm", "workers"), [("td3", 0), slow("ppo", 1)])
@pytest.mark.slow
def test_every_builder_of_the_encoder_gets_the_keywords(tmp_path, algorithm, workers):
    settings = tiny(algorithm, **OWN, num_workers=workers, evaluation_interval_steps=24)
    first = paceline.train(settings, tmp_path / "first").path
    paceline.resume(first, total_steps=32)
    second = paceline.train(settings | {"init_from": first}, tmp_path / "second").path
    assert saved_weights(second)[LAYER].shape == (7, 3)
    alone = max(second.glob("checkpoints/step-*/policy.safetensors")).rename(tmp_path / "alone")
    assert paceline.load_policy(alone)._policy.features.encoder.module[1].max_val == math.inf

    other = {"encoder_config": {"widths": [7], "limit": 3}}
    with pytest.raises(paceline.InputError, match=r'it has encoder_config={"widths": \[7\], "'):
        paceline.train(settings | other | {"init_from": first}, tmp_path / "third")
    with pytest.raises(paceline.InputError, match=r"encoder_config=.*cannot change"):
        paceline.resume(first, total_steps=40, **other)


def test_a_keyword_that_the_encoder_does_not_take_is_refused_before_the_run(tmp_path):
    why = "does not take the width of encoder_config; after the space it takes widths, limit"
    with pytest.raises(paceline.InputError, match=why):
        paceline.train(tiny("sac", encoder=Sized, encoder_config={"width": 3}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("encoder", [{}, {"encoder": "impala"}])
def test_it_is_refused_without_an_own_encoder(encoder):
    with pytest.raises(paceline.InputError, match=r"encoder_config=.*unless encoder is your own"):
        settings_from(tiny("sac", encoder_config={"width": 3}, **encoder))


@pytest.mark.parametrize("value", [nn.ReLU, {1: 2}, datetime.date(2020, 1, 1), [{3}]])
def test_a_value_that_a_policy_could_not_store_is_refused(value):
    with pytest.raises(paceline.InputError, match=r"encoder_config=.*may hold only numbers"):
        settings_from(tiny("sac", encoder=Sized, encoder_config={"limit": value}))
