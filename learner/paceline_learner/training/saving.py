"""Saves an algorithm's state as arrays, and restores it, on any device.

A class lists its state in `SAVED`, a dict from each key in the checkpoint to the name of the
attribute that is stored there. The keys are the format, and must not change. An attribute may be a
network, a tensor, an `Optimiser`, a generator, a plain value, or an object with a `SAVED` too.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Generator, Tensor, nn

from paceline_core.data.state import State
from paceline_core.errors import DivergedError, RunError
from paceline_core.policy.weights import refuse_diverged
from paceline_learner.training.optimiser import Optimiser, Polyak

OWN_LAYERS = "own_layers"  # the key and the attribute of the layers that a user's subclass adds

MAY_BE_NEW = OWN_LAYERS, "diagnostics"  # the first release saved neither
_TARGET = "target_"
_CARRIED_CRITICS = (
    "critics."  # inside an Ape-X policy; a warm start takes them as the algorithm's own
)


def state_of(part: Any) -> Any:
    """A copy on the CPU, so training may go on. Raises `DivergedError` if it is not finite."""
    match part:
        case nn.Module():
            refuse_diverged(part, arrays := as_arrays(dict(part.state_dict())))
            return arrays
        case Tensor():
            return _finite(as_arrays(part))
        case Optimiser():
            return {"adam": _finite(as_arrays({str(n): own for n, own in enumerate(part.moments)}))}
        case Generator():
            return {"device": part.device.type, "state": part.get_state().numpy()}
        case object(SAVED=saved):
            return {key: state_of(getattr(part, name)) for key, name in saved.items()}
    return part


def restored(part: Any, state: Any) -> Any:
    """Loads `state` into `part` in place, and returns it. For a plain value, returns `state`."""
    match part:
        case nn.Module():
            part.load_state_dict(as_tensors(state))
        case Tensor():
            part.data.copy_(as_tensors(state))
        case Optimiser():
            for index, own in state["adam"].items():
                for name, tensor in part.moments[int(index)].items():
                    tensor.copy_(as_tensors(own[name]))
        case Generator() if part.device.type == state["device"]:
            part.set_state(as_tensors(state["state"]))
        case Generator():  # each kind of device has a kind of generator
            part.manual_seed(zlib.crc32(state["state"].tobytes()))
        case object(SAVED=saved):
            if OWN_LAYERS in state.keys() - saved.keys():
                raise RunError(f"it has none of the saved {', '.join(state[OWN_LAYERS])}")
            for key, name in saved.items():
                if key in state or key not in MAY_BE_NEW:
                    setattr(part, name, restored(getattr(part, name), state[key]))
        case _:
            return state
    return part


def parts_of(whole: Any) -> Iterator[Any]:
    """All that `SAVED` names, at any depth."""
    for name in getattr(whole, "SAVED", {}).values():
        yield (part := getattr(whole, name))
        yield from parts_of(part)


def as_arrays(tree: Any) -> Any:
    """Copies a tensor, or nested dicts of them, to the CPU."""
    if isinstance(tree, dict):
        return {key: as_arrays(value) for key, value in tree.items()}
    return tree.detach().to("cpu", copy=True).contiguous().numpy()


def as_tensors(tree: Any, device: torch.device | str = "cpu") -> Any:
    if isinstance(tree, dict):
        return {key: as_tensors(value, device) for key, value in tree.items()}
    return torch.tensor(tree, device=device)


def _finite(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _finite(value) for key, value in tree.items()}
    if not np.isfinite(tree).all():
        raise DivergedError("the weights are no longer finite")
    return tree


# `init_from` starts an algorithm from an earlier one's networks. All else starts anew.


def networks_among(saved: State, whole: Any) -> State:
    """The networks in a saved state, other than the policy, that fit those of `whole`."""
    fitting = {}
    for key, part in _trained_parts(whole):
        if hasattr(part, "SAVED"):
            fitting[key] = networks_among(saved.get(key, {}), part)
        elif key in saved and _shapes(saved[key]) == _shapes(state_of(part)):
            fitting[key] = saved[key]
    return fitting


def inherit(algorithm: Any, policy: bytes, others: State) -> list[str]:
    """Loads a policy and what `networks_among` found. Returns the keys of the networks left new."""
    given, own = as_tensors(safetensors.numpy.load(policy)), algorithm.policy.state_dict()
    algorithm.policy.load_state_dict(
        {name: tensor for name, tensor in given.items() if not name.startswith(_CARRIED_CRITICS)}
        | {name: tensor for name, tensor in own.items() if name.startswith(_CARRIED_CRITICS)}
    )
    return list(_load_networks(algorithm, others))


def _load_networks(whole: Any, others: State) -> Iterator[str]:
    """Yields the keys that `others` lacks. An attribute `target_X` becomes a copy of `X`."""
    for key, part in _trained_parts(whole):
        if hasattr(part, "SAVED"):
            yield from _load_networks(part, others[key])
        elif key in others:
            restored(part, others[key])
        elif isinstance(part, nn.Module):
            yield key
    for name in whole.SAVED.values():
        if name.startswith(_TARGET) and (target := getattr(whole, name)) is not None:
            Polyak([target], [getattr(whole, name.removeprefix(_TARGET))]).copy()


def _trained_parts(whole: Any) -> Iterator[tuple[str, Any]]:
    """Its public networks and tensors by key, without the policy and the target networks."""
    for key, name in whole.SAVED.items():
        part = getattr(whole, name)
        trained = isinstance(part, nn.Module | Tensor) or hasattr(part, "SAVED")
        if trained and name != "policy" and not name.startswith(("_", _TARGET)):
            yield key, part


def _shapes(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _shapes(part) for name, part in tree.items()}
    return np.shape(tree)
