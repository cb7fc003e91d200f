"""Saved state as safetensors bytes: JSON, with arrays, bytes and fractions among its values."""

import json
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import safetensors.numpy

from paceline_core.spaces.agents import UNNAMED
from paceline_core.spaces.columns import Columns

State = dict[str, Any]

# The files of a checkpoint that the learner makes.
POLICY_FILE = "policy.safetensors"
LEARNER_FILE = "learner.safetensors"
REPLAY_FILE = "replay.safetensors"

_TREE = "tree"


def join_states(by_policy: Mapping[str, State]) -> State:
    """One state from those of each policy. A single-agent run's stands for itself."""
    return by_policy[UNNAMED] if UNNAMED in by_policy else {"policies": list(by_policy.items())}


def split_states(state: State) -> dict[str, State]:
    return dict(state.get("policies") or {UNNAMED: state})


def pack(state: State) -> bytes:
    arrays: Columns = {}

    def encode(value: Any) -> dict[str, str]:
        if isinstance(value, Fraction):
            return {"$fraction": str(value)}
        key, is_bytes = str(len(arrays)), isinstance(value, bytes)
        arrays[key] = np.frombuffer(value, np.uint8) if is_bytes else np.asarray(value, order="C")
        return {"$bytes" if is_bytes else "$array": key}

    tree = json.dumps(state, default=encode).encode()
    return safetensors.numpy.save(arrays | {_TREE: np.frombuffer(tree, np.uint8)})


def unpack(data: bytes) -> State:
    """Tuples come back as lists."""
    arrays = safetensors.numpy.load(data)

    def decode(found: State) -> Any:
        match found:
            case {"$fraction": text}:
                return Fraction(text)
            case {"$bytes": key}:
                return arrays[key].tobytes()
            case {"$array": key}:
                return arrays[key]
        return found

    state: State = json.loads(arrays[_TREE].tobytes(), object_hook=decode)
    return state
