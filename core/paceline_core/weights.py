"""A policy as safetensors bytes: what the learner sends to workers, and what a run stores."""

from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import torch

from paceline_core.columns import Columns
from paceline_core.errors import DivergedError, InputError
from paceline_core.policy import Policy
from paceline_core.policy_spec import PolicySpec

POLICY_FORMAT = "1"


def dump_policy(policy: Policy) -> bytes:
    return dump_weights(policy, {name: t.cpu().numpy() for name, t in policy.state_dict().items()})


def dump_weights(policy: Policy, arrays: Columns) -> bytes:
    """`arrays` are its weights, as they are or once were."""
    refuse_diverged(policy, arrays)
    # safetensors would take the bytes of any other order for this one.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"paceline_policy_format": POLICY_FORMAT, "spec": policy.spec_json}
    return safetensors.numpy.save(arrays, metadata)


def refuse_diverged(module: torch.nn.Module, arrays: Columns) -> None:
    """`arrays` are its state. A buffer may be infinite on purpose, as an attention mask is."""
    if suspects := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        buffers = dict(module.named_buffers())
        if any(name not in buffers or np.isnan(arrays[name]).any() for name in suspects):
            raise DivergedError("the weights are no longer finite")


def load_weights(policy: Policy, data: bytes) -> None:
    arrays = safetensors.numpy.load(data)
    policy.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})


def read_policy(path: Path) -> Policy:
    """The policy in a file that holds the bytes of `dump_policy`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        version = metadata.get("paceline_policy_format")
        if version != POLICY_FORMAT:
            raise ValueError(f"its format is {version}, and this Paceline reads {POLICY_FORMAT}")
        policy = Policy(PolicySpec.model_validate_json(metadata.get("spec", "")))
        load_weights(policy, path.read_bytes())
    except (OSError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: not a readable Paceline policy: {error}") from error
    return policy
