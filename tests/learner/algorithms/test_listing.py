"""What each algorithm must have, and what its author is told of a step that was forgotten."""

import pytest
import torch
from gymnasium.spaces import Box, Discrete

import paceline.algorithms
from paceline_core.errors import RunError
from paceline_core.settings.algorithms.off_policy import DqnSettings
from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import CLASSES, build_algorithm
from paceline_learner.algorithms.actor_critic import ActorCritic
from paceline_learner.algorithms.dqn import Dqn
from paceline_learner.algorithms.impala import Impala
from paceline_learner.algorithms.ppo import Ppo
from paceline_learner.algorithms.sac import Sac
from paceline_learner.algorithms.td3 import Td3
from paceline_learner.training.saving import MAY_BE_NEW
from running import least, tiny

RELEASED_KEYS = {
    Sac: "policy critics target_critics target_features log_alpha noise"
    " critic_optimiser actor_optimiser alpha_optimiser",
    Td3: "policy critics target_actor target_critics target_features noise updates"
    " critic_optimiser actor_optimiser",
    Dqn: "policy target_features target_network optimiser period",
    Ppo: "networks kl_coeff",
    Impala: "networks target_actor target_features period",
    ActorCritic: "policy critic optimiser",
}


def build(name):
    settings = resolve(least(name, hidden_sizes=[2]))
    spec = settings.policy_spec(Spaces.of(Box(0, 1, (1,)), Discrete(2)))
    return build_algorithm(settings.training, spec, torch.device("cpu"), seed=0)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_algorithm_has_a_class_that_users_can_subclass(name):
    settings = ALGORITHMS[name].settings
    assert settings in CLASSES, "add its class to CLASSES, in paceline_learner.algorithms"
    found = CLASSES[settings]
    assert found.__name__ in paceline.algorithms.__all__, "export it from paceline.algorithms"
    assert ALGORITHMS[found.base_algorithm].settings is settings


@pytest.mark.parametrize("owner", RELEASED_KEYS)
def test_the_keys_in_checkpoints_are_those_that_were_released(owner):
    assert owner.SAVED.keys() - set(MAY_BE_NEW) == set(RELEASED_KEYS[owner].split())


def test_a_class_that_is_not_listed_fails_the_run_by_name(tmp_path, monkeypatch):
    monkeypatch.delitem(CLASSES, DqnSettings)
    with pytest.raises(RunError, match=r"no class takes DqnSettings; add it to CLASSES in .*\.py"):
        paceline.train(tiny("dqn", env="CartPole-v1"), tmp_path)


@pytest.mark.parametrize("member", ["SAVED", "base_algorithm", "targets_each_pass", "finish_round"])
def test_a_missing_member_is_named(monkeypatch, member):
    monkeypatch.delattr(Ppo, member)
    with pytest.raises(RunError, match=f"Ppo lacks {member}, which .*RoundAlgorithm"):
        build("ppo")


@pytest.mark.parametrize(
    ("saved", "message"),
    [({"period": "period"}, "Dqn lacks period"), (("policy",), "Dqn.SAVED must be a dict")],
)
def test_a_mistake_in_saved_is_named(monkeypatch, saved, message):
    monkeypatch.setattr(Dqn, "SAVED", saved)
    with pytest.raises(RunError, match=message):
        build("dqn")


def test_prioritized_replay_asks_for_the_errors_that_it_lacks(tmp_path, monkeypatch):
    update = Sac.update
    monkeypatch.setattr(Sac, "update", lambda *given: update(*given)._replace(errors=None))
    with pytest.raises(RunError, match="prioritized replay needs `errors`"):
        paceline.train(tiny("sac", prioritized_replay=True, total_steps=400), tmp_path)
