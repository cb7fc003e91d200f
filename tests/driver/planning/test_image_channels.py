"""Which axis of an image holds its channels."""

import re
from unittest import mock

import numpy as np
import pytest
import torch

import paceline
from paceline.planning.explain import explain_plan
from paceline.planning.planner import make_plan
from paceline.planning.preflight import new_run_faults
from paceline.storage.config import settings_from
from paceline_core.policy.networks.features import Features
from running import saved_weights, tiny

TURNED = (32, 10, 20)


def config(shape, **others):
    return tiny("dqn", env="space_envs:Noise", env_config={"shape": shape}, **others)


def plan_of(shape, **others):
    return make_plan(settings_from(config(shape, **others)))


@pytest.mark.parametrize(
    ("shape", "setting", "read_as", "at"),
    [
        (TURNED, "auto", (32, 10, 20), "first"),
        (TURNED, "last", (20, 32, 10), "last"),
        (TURNED, {"obs": "last"}, (20, 32, 10), "last"),
        ((21, 16, 3), "auto", (3, 21, 16), "last"),
        ((8, 8, 111), "auto", (111, 8, 8), "last"),
        ((8, 8, 111), "First", (8, 8, 111), "first"),
        ((64, 8, 8), None, (64, 8, 8), "first"),
        ((2, 9, 7, 3), "auto", (6, 9, 7), "last"),
    ],
)
def test_the_encoder_gets_the_axes_that_plan_names(shape, setting, read_as, at):
    spaces = []
    encoder = lambda space: spaces.append(space) or torch.nn.Flatten()  # noqa: E731
    plan = plan_of(shape, image_channels=setting, encoder=encoder)
    Features(plan.policy_spec)
    assert spaces[-1].shape == read_as
    assert f"{shape}, is read with the channels {at}." in " ".join(explain_plan(plan))
    assert not new_run_faults(plan)


def test_plan_says_when_such_a_shape_is_no_image():
    for plan in (plan_of((4, 4, 16)), plan_of((4, 8, 8), encoder="flat")):
        assert "uint8), read as 256 numbers." in " ".join(explain_plan(plan))


@pytest.mark.parametrize(
    ("shape", "others", "why"),
    [
        ((9, 9), {}, "shows no image with channels"),
        (TURNED, {"encoder": "flat"}, "no effect under encoder=flat"),
        ((9, 9, 3), {}, "a side of under 5"),
        (TURNED, {"image_channels": {"obs/map": "last"}}, "obs/map is not among obs"),
    ],
)
def test_it_is_refused_where_it_cannot_act(shape, others, why):
    (fault,) = new_run_faults(plan_of(shape, **{"image_channels": "first"} | others))
    assert re.match(f"image_channels=.*{why}", fault)


def test_a_run_from_before_the_setting_keeps_the_reading_that_it_was_trained_with(tmp_path):
    run = tmp_path / "run"
    with mock.patch("paceline_core.settings.resolved.channels_of", return_value={}):
        paceline.train(config(TURNED, total_steps=12), run)
    stored = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(stored.replace("image_channels: auto\n", ""))

    with pytest.raises(paceline.InputError, match="it reads obs with image_channels=last"):
        paceline.train(config(TURNED, init_from=run), tmp_path / "next")
    assert not new_run_faults(plan_of(TURNED, init_from=run, image_channels="last"))
    assert paceline.load_policy(run).act(np.zeros(TURNED, np.uint8)) in (0, 1)
    paceline.resume(run, total_steps=16)
    assert saved_weights(run)["features.encoder.networks.0.0.weight"].shape[1] == 20
    assert "image_channels: last\n" in (run / "config.yaml").read_text()
