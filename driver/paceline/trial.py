"""Builds the user's encoder and algorithm once, so that no role has to find them wrong."""

import difflib
from collections.abc import Callable
from typing import Any

from paceline.plan import Plan
from paceline.planning import too_large
from paceline_core.errors import InputError
from paceline_core.policy_spec import BUILT_IN_ENCODERS
from paceline_core.settings.faults import blaming


def trial_faults(plan: Plan | None) -> list[str]:
    """Imports torch only where the user's own code does."""
    if plan is None or plan.settings.training.misfit(plan.spaces):
        return []
    encoder, algorithm = plan.policy_spec.encoder, plan.settings.algorithm_class
    if encoder not in BUILT_IN_ENCODERS and (found := _tried("encoder", encoder, _policy, plan)):
        return found
    return _tried("algorithm", algorithm, _algorithm, plan) if algorithm else []


def _tried(key: str, name: str, build: Callable[[Plan], None], plan: Plan) -> list[str]:
    try:
        with blaming(key, name, "cannot be built"):
            build(plan)
    except InputError as error:
        return list(error.faults)
    return []


def _policy(plan: Plan) -> None:
    from paceline_core.policy import Policy

    size = sum(each.nbytes for each in Policy(plan.policy_spec).state_dict().values())
    if problem := too_large("set of weights", size):
        raise InputError(problem)


def _algorithm(plan: Plan) -> None:
    import torch

    from paceline_learner.algorithms import build_algorithm, class_for

    training, name = plan.settings.training, plan.settings.algorithm_class
    _refuse_misspelt_losses(class_for(training, name), class_for(training, None))
    build_algorithm(training, plan.policy_spec, torch.device("cpu"), 0, name)


def _refuse_misspelt_losses(own: type[Any], built_in: type[Any]) -> None:
    """It would train as the built-in class does, without a word. Helpers start with `_`."""
    losses = [name for name in vars(built_in) if name.endswith("_loss")]
    kept = [name for name in losses if getattr(own, name) is getattr(built_in, name)]
    for name in sorted(set(dir(own)) - set(dir(built_in))):
        if not name.startswith("_") and difflib.get_close_matches(name, kept, cutoff=0.8):
            raise InputError(f"{name} would never be called; only {', '.join(losses)} are")
