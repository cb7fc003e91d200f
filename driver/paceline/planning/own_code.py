"""Builds the user's encoder and algorithm once, so that no role has to find them wrong."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from paceline.planning.plan import Plan
from paceline.planning.planner import too_large
from paceline_core.errors import InputError, blaming, fault
from paceline_core.policy.spec import BUILT_IN_ENCODERS

if TYPE_CHECKING:
    from paceline_core.policy.features import Features


def trial_faults(plan: Plan | None) -> list[str]:
    """Imports torch only where the user's own code does."""
    if plan is None or plan.settings.training.misfit(plan.spaces):
        return []
    encoder, algorithm = plan.policy_spec.encoder, plan.settings.algorithm_class
    if encoder not in BUILT_IN_ENCODERS and (found := _tried("encoder", encoder, _policy, plan)):
        return found
    return _tried("algorithm", algorithm, _algorithm, plan) if algorithm else []


def own_code_faults(plan: Plan) -> Iterator[str]:
    """What would train, but not as its author meant."""
    settings = plan.settings
    if settings.on_policy and plan.policy_spec.encoder not in BUILT_IN_ENCODERS:
        yield from _unsteady_encoder(plan)
    if settings.algorithm_class and not settings.training.misfit(plan.spaces):
        yield from _ignored_members(plan)


def encoder_learns(plan: Plan) -> bool:
    if plan.policy_spec.encoder in BUILT_IN_ENCODERS:
        return bool(plan.policy_spec.images)
    features = _features(plan)
    return features is None or any(each.requires_grad for each in features.parameters())


def _tried(key: str, name: str, build: Callable[[Plan], object], plan: Plan) -> list[str]:
    try:
        with blaming(key, name, "cannot be built"):
            build(plan)
    except InputError as error:
        return list(error.faults)
    return []


def _policy(plan: Plan) -> None:
    from paceline_core.policy.policy import Policy

    size = sum(each.nbytes for each in Policy(plan.policy_spec).state_dict().values())
    if problem := too_large("set of weights", size):
        raise InputError(problem)


def _algorithm(plan: Plan, built_in: bool = False) -> object:
    import torch

    from paceline_learner.algorithms import build_algorithm

    name = None if built_in else plan.settings.algorithm_class
    return build_algorithm(plan.settings.training, plan.policy_spec, torch.device("cpu"), 0, name)


def _features(plan: Plan) -> "Features | None":
    """Without memory. None if they cannot be built, which `trial_faults` says."""
    from paceline_core.policy.features import Features

    with contextlib.suppress(Exception, SystemExit):
        return Features(plan.policy_spec.model_copy(update={"recurrent": None}))
    return None


def _unsteady_encoder(plan: Plan) -> Iterator[str]:
    from paceline_core.policy.steadiness import why_unsteady

    if (features := _features(plan)) and (why := why_unsteady(features, plan.policy_spec)):
        problem = f"an on-policy loss must see the very policy that acted, and {why}"
        yield fault("encoder", plan.policy_spec.encoder, problem)


def _ignored_members(plan: Plan) -> Iterator[str]:
    from paceline_learner.algorithms.subclasses import ignored_members

    try:
        own, plain = _algorithm(plan), _algorithm(plan, built_in=True)
    except (Exception, SystemExit):  # which `trial_faults` names
        return
    for problem in ignored_members(own, plain, plan.settings.training):
        yield fault("algorithm", plan.settings.algorithm_class, problem)
