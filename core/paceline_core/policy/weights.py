"""A policy as safetensors bytes: what the learner sends to workers, and what a run stores."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import torch

from paceline_core.errors import DivergedError, InputError, as_fault_of
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import BUILT_IN_ENCODERS, PolicySpec
from paceline_core.spaces.columns import Columns
from paceline_core.user_code import find, search

_POLICY_FORMAT = "1"


def dump_policy(policy: Policy) -> bytes:
    return dump_weights(policy, {name: t.cpu().numpy() for name, t in policy.state_dict().items()})


def dump_weights(policy: Policy, arrays: Columns) -> bytes:
    """As `dump_policy`, from a copy of the policy's weights that was taken earlier."""
    refuse_diverged(policy, arrays)
    # safetensors would take the bytes of any other order for this one.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"paceline_policy_format": _POLICY_FORMAT, "spec": policy.spec_json}
    return safetensors.numpy.save(arrays, metadata)


def refuse_diverged(module: torch.nn.Module, arrays: Columns) -> None:
    """Raises if its state, `arrays`, is not finite. A buffer, such as a mask, may be infinite."""
    if suspects := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        buffers = dict(module.named_buffers())
        if any(name not in buffers or np.isnan(arrays[name]).any() for name in suspects):
            raise DivergedError("the weights are no longer finite")


def load_weights(policy: Policy, data: bytes) -> None:
    arrays = safetensors.numpy.load(data)
    policy.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})


def read_policy(path: Path, encoder: str | None = None) -> Policy:
    """The policy in a file that holds the bytes of `dump_policy`.

    If it has an encoder of the user's, `encoder` may say where that is now.
    """
    if (spec := read_spec(path)).encoder not in BUILT_IN_ENCODERS:
        spec = spec.model_copy(update={"encoder": encoder or spec.encoder})
        with as_fault_of("encoder", spec.encoder, "cannot be imported"):
            search(spec.encoder)
            find(spec.encoder)
    with _reading(path):
        load_weights(policy := Policy(spec), path.read_bytes())
    return policy


def read_spec(path: Path) -> PolicySpec:
    with _reading(path):
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        version = metadata.get("paceline_policy_format")
        if version != _POLICY_FORMAT:
            raise ValueError(f"its format is {version}, and this Paceline reads {_POLICY_FORMAT}")
        return PolicySpec.model_validate_json(metadata.get("spec", ""))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: not a readable Paceline policy: {error}") from error
