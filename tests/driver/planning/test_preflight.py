"""What a new run is refused for, since it would not train as its author meant."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn

import paceline
from paceline.algorithms import Ppo, Sac, Td3
from paceline.planning.planner import make_plan
from paceline.planning.preflight import new_run_faults
from paceline.storage.config import settings_from
from running import tiny


def faults(base, /, **settings):
    return "\n".join(new_run_faults(make_plan(settings_from(tiny(base) | settings))))


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def hidden(layer):
    """Behind weights of zero, as in a residual branch that has yet to learn."""
    last = nn.Linear(3, 3)
    nn.init.zeros_(last.weight)
    return nn.Sequential(layer, last)


@pytest.mark.parametrize(
    ("layer", "why"),
    [
        (hidden(nn.Dropout(1e-6)), "as dropout does"),
        (hidden(nn.BatchNorm1d(3)), "its BatchNorm1d 0 depends on the batch; use LayerNorm"),
        (nn.BatchNorm1d(3, track_running_stats=False).eval(), "depends on the batch"),
        (Through(lambda _, x: nn.functional.dropout(x)), "as dropout does"),
        (Through(lambda _, x: x - x.mean(0)), "depend on the batch"),
        (Through(lambda self, x: x * (1 + self.training)), "self.training"),
    ],
)
def test_an_encoder_that_shows_the_loss_another_policy_is_refused_on_policy(layer, why):
    assert why in faults("ppo", encoder=lambda space: layer)
    assert not faults("sac", encoder=lambda space: layer)


@pytest.mark.parametrize("others", [{}, {"frame_stack": 3, "recurrent": "gru"}])
def test_an_encoder_that_is_the_same_in_both_modes_is_taken(others):
    steady = [nn.Dropout(0), nn.Dropout().eval(), nn.BatchNorm1d(3).eval(), nn.LayerNorm(3)]
    assert not faults("ppo", encoder=lambda _: nn.Sequential(*steady, nn.Flatten()), **others)
    dropping = nn.Sequential(nn.Flatten(), nn.Dropout())
    assert "dropout" in faults("ppo", encoder=lambda _: dropping, **others)


def subclass(base, **members):
    return type("Mine", (base,), members)


def adding(base, add):
    def build(self, *arguments):
        base.__init__(self, *arguments)
        add(self)

    return subclass(base, __init__=build)


@pytest.mark.parametrize(
    ("base", "name"),
    [
        (Sac, "policy_loss"),
        (Sac, "_critic_loss"),
        (Ppo, "value_loss"),
        (Ppo, "loss"),
        (Ppo, "training_step"),
        (Td3, "compute_critic_loss"),
    ],
)
def test_a_method_that_training_never_calls_is_refused(base, name):
    own = subclass(base, **{name: lambda self: 0})
    assert f"{name} would never be called" in faults(base.base_algorithm, algorithm=own)


def test_neither_a_local_name_nor_a_plain_getattr_counts_as_a_call():
    class Own(Sac):
        def value_loss(self):
            return 0

        def actor_loss(self, q, entropy, alpha):
            value_loss = getattr(self, "scale", 1)
            return value_loss * q.mean()

    class Choosing(Own):
        def critic_loss(self, q, target, weight, kind="value"):
            return getattr(self, f"{kind}_loss")() + q.mean()

    assert "value_loss would never be called" in faults("sac", algorithm=Own)
    assert not faults("sac", algorithm=Choosing)


def test_a_class_attribute_is_not_taken_for_a_setting():
    assert "give gamma as a setting" in faults("sac", algorithm=subclass(Sac, gamma=0.5))


def passing_on(method):
    return functools.wraps(method)(lambda *arguments: method(*arguments))


def penalty_of(algorithm, q):
    return algorithm.penalty_loss(q)


class WithHelpers(Sac):
    tau = 0.5

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.teacher, self.criterion = nn.Linear(1, 1).requires_grad_(False), nn.HuberLoss()
        self.watched = [self.critics]

    @passing_on
    def critic_loss(self, q, target, weight):
        return sum(self.critics_loss(each, target) for each in q) + penalty_of(self, q)

    def critics_loss(self, q, target):
        return self.tau * self.criterion(q, target)

    @staticmethod
    def penalty_loss(q):
        return q.square().mean()

    def describe(self):
        return "for its author's own use"


class Inheriting(WithHelpers):
    def critic_loss(self, q, target, weight):
        return 2 * super().critic_loss(q, target, weight)


@pytest.mark.parametrize("own", [WithHelpers, Inheriting])
def test_helpers_that_a_hook_calls_and_fixed_networks_are_taken(own):
    assert not faults("sac", algorithm=own)


def with_own_optimiser(algorithm):
    algorithm.scale = nn.Parameter(torch.ones(()))
    algorithm.sgd = torch.optim.SGD([algorithm.scale])


@pytest.mark.parametrize(
    ("own", "name"),
    [
        (adding(Sac, with_own_optimiser), "scale"),
        (adding(Ppo, lambda self: setattr(self, "heads", {"a": [nn.Linear(1, 1)]})), "heads"),
        (adding(Sac, lambda self: self.policy.add_module("extra", nn.Linear(1, 1))), "policy"),
        (subclass(Ppo, weight=torch.ones((), requires_grad=True)), "weight"),
    ],
)
def test_parameters_that_would_be_lost_are_refused(own, name):
    (line,) = faults(own.base_algorithm, algorithm=own).splitlines()
    assert f": {name} has parameters that would never be trained or saved" in line


def test_a_run_that_began_with_such_a_subclass_goes_on(tmp_path):
    own = subclass(Sac, actors_loss=lambda self: 0, weight=nn.Parameter(torch.ones(())))
    with mock.patch("paceline.planning.preflight.own_code_faults", return_value=[]):
        paceline.train(tiny("sac") | {"algorithm": own}, tmp_path)
    assert paceline.resume(tmp_path, total_steps=32).summary["updates"] == 6


def test_vf_loss_coeff_acts_through_an_encoder_and_is_refused_without(tmp_path, built):
    images = {"env": "space_envs:Drift", "grad_clip": None, "total_steps": 16}
    for weight in (0.5, 50):
        paceline.train(tiny("ppo", **images, vf_loss_coeff=weight), tmp_path / str(weight))
    assert not torch.equal(*(next(each.policy.features.parameters()) for each in built))
    kept = settings_from(tiny("ppo", vf_loss_coeff=2), images)
    assert kept.training.vf_loss_coeff == 2

    idle = {"grad_clip": None, "vf_loss_coeff": 2}
    assert not faults("ppo", **idle, encoder=lambda space: nn.Linear(3, 3))
    for others in ({}, images | {"encoder": "flat"}, {"encoder": lambda space: nn.Tanh()}):
        assert faults("ppo", **idle | others).startswith("vf_loss_coeff=2.0: has no effect")
