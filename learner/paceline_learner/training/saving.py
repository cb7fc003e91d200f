"""An algorithm's state as arrays on the CPU and back, whichever devices lie on either side.

A class names the attributes that make up its state in `SAVED`. Those names, without a leading
underscore, are part of the checkpoint format.

It goes by the names in `SAVED`. A part called `target_X` becomes a copy of the attribute X.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Generator, Tensor, nn

from paceline_core.data.state import State
from paceline_core.errors import DivergedError
from paceline_core.policy.weights import refuse_diverged
from paceline_learner.training.optimiser import Adam, Polyak

_OPTIONAL = {"target_features"}  # missing from some checkpoints of policies that have no encoder

_TARGET = "target_"
_CARRIED_CRITICS = "critics."  # inside an Ape-X policy; they are inherited as the algorithm's own


def state_of(part: Any) -> Any:
    """A copy, so training may go on."""
    match part:
        case nn.Module():
            refuse_diverged(part, arrays := as_arrays(dict(part.state_dict())))
            return arrays
        case Tensor():
            return _finite(as_arrays(part))
        case Adam():
            return _finite(as_arrays({str(place): own for place, own in enumerate(part.moments)}))
        case Generator():
            return {"device": part.device.type, "state": part.get_state().numpy()}
        case object(SAVED=names):
            return {name.lstrip("_"): state_of(getattr(part, name)) for name in names}
    return part


def restored(part: Any, state: Any) -> Any:
    """`part`, changed in place; or the saved value, for a plain one."""
    match part:
        case nn.Module():
            part.load_state_dict(as_tensors(state))
        case Tensor():
            part.data.copy_(as_tensors(state))
        case Adam():
            for place, own in state.items():
                for name, tensor in part.moments[int(place)].items():
                    tensor.copy_(as_tensors(own[name]))
        case Generator() if part.device.type == state["device"]:
            part.set_state(as_tensors(state["state"]))
        case Generator():  # each kind of device has a kind of generator
            part.manual_seed(zlib.crc32(state["state"].tobytes()))
        case object(SAVED=names):
            for name in names:
                if name in state or name not in _OPTIONAL:
                    setattr(part, name, restored(getattr(part, name), state[name.lstrip("_")]))
        case _:
            return state
    return part


def parts_of(whole: Any) -> Iterator[Any]:
    """All that `SAVED` names, at any depth."""
    for name in getattr(whole, "SAVED", ()):
        yield (part := getattr(whole, name))
        yield from parts_of(part)


def as_arrays(tree: Any) -> Any:
    """Of a tensor, or of dicts of them."""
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


# Starts an algorithm from an earlier one's networks. Optimisers and counters start anew.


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
