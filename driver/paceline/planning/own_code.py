"""Builds the user's encoder and algorithm once, so that no role has to find them wrong."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from paceline.planning.plan import Plan
from paceline.planning.planner import too_large
from paceline.storage.checkpoints import Checkpoint
from paceline_core.data.state import LEARNER_FILE, split_states, unpack
from paceline_core.errors import InputError, as_fault_of, fault
from paceline_core.policy.spec import BUILT_IN_ENCODERS

if TYPE_CHECKING:
    from paceline_core.policy.networks.features import Features


def build_faults(plan: Plan | None) -> list[str]:
    """Why the user's encoder or algorithm cannot be built. Without either, torch is not loaded."""
    return list(plan.faults_of_each(_build_faults)) if plan else []


def _build_faults(plan: Plan) -> list[str]:
    if plan.settings.training.why_incompatible(plan.spaces):
        return []
    encoder, algorithm = plan.policy_spec.encoder, plan.settings.algorithm_class
    try:
        if encoder not in BUILT_IN_ENCODERS:
            with as_fault_of("encoder", encoder, "cannot be built"):
                _check_policy(plan)
        if algorithm:
            with as_fault_of("algorithm", algorithm, "cannot be built"):
                build_on_cpu(plan, algorithm)
    except InputError as error:
        return list(error.faults)
    return []


def own_code_faults(plan: Plan) -> Iterator[str]:
    """Finds code of the user's that would train, but not as its author meant."""
    settings = plan.settings
    if settings.on_policy and plan.policy_spec.encoder not in BUILT_IN_ENCODERS:
        yield from _unsteady_encoder(plan)
    if pair := _own_and_plain(plan):
        yield from _ignored_members(plan, *pair)
        yield from _unread_config(plan, *pair)


def unused_algorithm_config(plan: Plan) -> Iterator[str]:
    if plan.settings.training.algorithm_config and (pair := _own_and_plain(plan)):
        yield from _unread_config(plan, *pair)


def refuse_unfit_checkpoint(plan: Plan, checkpoint: Checkpoint) -> None:
    """Raises if the user's algorithm now has other layers than those that were saved."""
    if not (name := plan.settings.algorithm_class):
        return
    from paceline_learner.training.saving import restored

    states = split_states(unpack(checkpoint.files[LEARNER_FILE]))
    with as_fault_of("algorithm", name, "as it is built now, it does not fit the checkpoint"):
        for policy, own in plan.policies.items():
            restored(build_on_cpu(own, name), states[policy]["trainee"]["algorithm"])


def encoder_learns(plan: Plan) -> bool:
    if plan.policy_spec.encoder in BUILT_IN_ENCODERS:
        return bool(plan.policy_spec.images)
    features = _features(plan)
    return features is None or any(each.requires_grad for each in features.parameters())


def _check_policy(plan: Plan) -> None:
    from paceline_core.policy.policy import Policy

    size = sum(each.nbytes for each in Policy(plan.policy_spec).state_dict().values())
    if problem := too_large("set of weights", size):
        raise InputError(problem)


def build_on_cpu(plan: Plan, subclass: str | None) -> object:
    import torch

    from paceline_learner.algorithms import build_algorithm

    cpu = torch.device("cpu")
    return build_algorithm(plan.settings.training, plan.policy_spec, cpu, 0, subclass)


def _features(plan: Plan) -> "Features | None":
    """The policy's features without memory. None if they fail, which `build_faults` reports."""
    from paceline_core.policy.networks.features import Features

    with contextlib.suppress(Exception, SystemExit):
        return Features(plan.policy_spec.model_copy(update={"recurrent": None}))
    return None


def _unsteady_encoder(plan: Plan) -> Iterator[str]:
    from paceline_core.policy.steadiness import why_unsteady

    if (features := _features(plan)) and (why := why_unsteady(features, plan.policy_spec)):
        problem = f"an on-policy loss must see the very policy that acted, and {why}"
        yield fault("encoder", plan.policy_spec.encoder, problem)


def _ignored_members(plan: Plan, own: object, plain: object) -> Iterator[str]:
    from paceline_learner.algorithms.extending.subclasses import ignored_members

    for problem in ignored_members(own, plain, plan.settings.training):
        yield fault("algorithm", plan.settings.algorithm_class, problem)


def _unread_config(plan: Plan, own: object, plain: object) -> Iterator[str]:
    from paceline_learner.algorithms.extending.subclasses import why_config_is_unread

    name, config = plan.settings.algorithm_class, plan.settings.training.algorithm_config
    if config and (why := why_config_is_unread(own, plain)):
        yield fault("algorithm_config", config, f"has no effect, since {name} {why}")


def _own_and_plain(plan: Plan) -> tuple[object, object] | None:
    """The user's algorithm and the built-in one. None if they fail, as `build_faults` reports."""
    settings = plan.settings
    if settings.algorithm_class and not settings.training.why_incompatible(plan.spaces):
        with contextlib.suppress(Exception, SystemExit):
            return build_on_cpu(plan, settings.algorithm_class), build_on_cpu(plan, None)
    return None
