"""Starts an algorithm from an earlier one's networks. Optimisers and counters start anew.

It goes by the names in `SAVED`. A part called `target_X` becomes a copy of the attribute X.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.numpy
from torch import Tensor, nn

from paceline_core.state import State
from paceline_learner.training.optimiser import Polyak
from paceline_learner.training.saving import as_tensors, restored, state_of

_TARGET = "target_"
_CARRIED_CRITICS = "critics."  # inside an Ape-X policy; they are inherited as the algorithm's own


def networks_among(saved: State, whole: Any) -> State:
    """Of an algorithm's saved state, the networks beside the policy that fit those of `whole`."""
    fitting = {}
    for name, part in _sources(whole):
        if hasattr(part, "SAVED"):
            fitting[name] = networks_among(saved.get(name, {}), part)
        elif name in saved and _shapes(saved[name]) == _shapes(state_of(part)):
            fitting[name] = saved[name]
    return fitting


def inherit(algorithm: Any, policy: bytes, others: State) -> list[str]:
    """`others` is from `networks_among`. Returns the names of the networks that it lacks."""
    given, own = as_tensors(safetensors.numpy.load(policy)), algorithm.policy.state_dict()
    algorithm.policy.load_state_dict(
        {name: tensor for name, tensor in given.items() if not name.startswith(_CARRIED_CRITICS)}
        | {name: tensor for name, tensor in own.items() if name.startswith(_CARRIED_CRITICS)}
    )
    return list(_take(algorithm, others))


def _take(whole: Any, others: State) -> Iterator[str]:
    for name, part in _sources(whole):
        if hasattr(part, "SAVED"):
            yield from _take(part, others[name])
        elif name in others:
            restored(part, others[name])
        elif isinstance(part, nn.Module):
            yield name
    for name in whole.SAVED:
        if name.startswith(_TARGET) and (target := getattr(whole, name)) is not None:
            Polyak([target], [getattr(whole, name.removeprefix(_TARGET))]).copy()


def _sources(whole: Any) -> Iterator[tuple[str, Any]]:
    """Its public parts that are trained, but for the policy."""
    for name in whole.SAVED:
        part = getattr(whole, name)
        trained = isinstance(part, nn.Module | Tensor) or hasattr(part, "SAVED")
        if trained and name != "policy" and not name.startswith(("_", _TARGET)):
            yield name, part


def _shapes(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _shapes(part) for name, part in tree.items()}
    return np.shape(tree)
