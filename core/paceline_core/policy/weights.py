"""A policy as safetensors bytes: what the learner sends to workers, and what a run stores."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import torch

from paceline_core.errors import DivergedError, InputError, as_fault_of, fault
from paceline_core.policy.files import policy_file, spec_json_of, split_policies
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import BUILT_IN_ENCODERS, PolicySpec
from paceline_core.spaces.agents import UNNAMED
from paceline_core.spaces.columns import Columns
from paceline_core.user_code import find, search


def dump_policy(policy: Policy) -> bytes:
    return dump_weights(policy, {name: t.cpu().numpy() for name, t in policy.state_dict().items()})


def dump_weights(policy: Policy, arrays: Columns) -> bytes:
    """As `dump_policy`, from a copy of the policy's weights that was taken earlier."""
    refuse_diverged(policy, arrays)
    # safetensors would take the bytes of any other order for this one.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return policy_file(arrays, policy.spec_json)


def refuse_diverged(module: torch.nn.Module, arrays: Columns) -> None:
    """Raises if its state, `arrays`, is not finite. A buffer, such as a mask, may be infinite."""
    if suspects := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        buffers = dict(module.named_buffers())
        if any(name not in buffers or np.isnan(arrays[name]).any() for name in suspects):
            raise DivergedError("the weights are no longer finite")


def load_weights(policy: Policy, data: bytes) -> None:
    arrays = safetensors.numpy.load(data)
    policy.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})


def read_policy(path: Path, encoder: str | None = None, name: str | None = None) -> Policy:
    """The policy in a file. Of several, `name` is that of one, or of an agent that it serves.

    If it has an encoder of the user's, `encoder` may say where that is now.
    """
    stored = _stored(path)
    chosen = chosen_policy({own: spec for own, (spec, _) in stored.items()}, name)
    return _built(path, *stored[chosen], encoder)


def read_policies(path: Path, encoder: str | None = None) -> dict[str, Policy]:
    """As `read_policy`, but all of them by name."""
    return {name: _built(path, *stored, encoder) for name, stored in _stored(path).items()}


def read_specs(path: Path) -> dict[str, PolicySpec]:
    return {name: spec for name, (spec, _) in _stored(path).items()}


def _stored(path: Path) -> dict[str, tuple[PolicySpec, bytes]]:
    with _reading(path):
        files = split_policies(path.read_bytes()).items()
        return {n: (PolicySpec.model_validate_json(spec_json_of(data)), data) for n, data in files}


def chosen_policy(specs: Mapping[str, PolicySpec], name: str | None) -> str:
    """The policy that has this name, or else serves an agent that has. Raises `InputError`."""
    if name is None and len(specs) == 1:
        return next(iter(specs))
    by_agent = {agent: own for own, spec in specs.items() for agent in spec.spaces.agents}
    if name and (name in specs or name in by_agent):
        return name if name in specs else by_agent[name]
    if UNNAMED in specs:
        raise InputError(fault("policy", name, "has no effect, since the run has one agent"))
    choices = f"choose from: {', '.join(specs)}"
    if name is None:
        raise InputError(f"policy: missing, and the run has several; {choices}")
    raise InputError(fault("policy", name, f"no such policy; {choices}"))


def _built(path: Path, spec: PolicySpec, data: bytes, encoder: str | None) -> Policy:
    if spec.encoder not in BUILT_IN_ENCODERS:
        spec = spec.model_copy(update={"encoder": encoder or spec.encoder})
        with as_fault_of("encoder", spec.encoder, "cannot be imported"):
            search(spec.encoder)
            find(spec.encoder)
    with _reading(path):
        load_weights(policy := Policy(spec), data)
    return policy


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: not a readable Paceline policy: {error}") from error
