"""The inputs and outputs of an exported policy. docs/results.md describes them."""

import math
from dataclasses import dataclass

import numpy as np

from paceline_core.policy.spec import PolicySpec
from paceline_core.spaces.codec import ACTION, MASK, OBS
from paceline_core.spaces.columns import ColumnType, Layout
from paceline_core.spaces.leaves import Box, Leaf

STATE_IN, STATE_OUT = "state_in", "state_out"

_EXACT_IN_FLOAT32 = 1 << 24


@dataclass(frozen=True)
class Signature:
    leaf_inputs: dict[str, str]  # the input of each leaf of the observation
    inputs: Layout  # without the batch axis
    outputs: Layout
    frames: dict[str, int]  # the numbers of each leaf's earlier frames, in the state's order

    @property
    def state(self) -> ColumnType | None:
        return self.inputs.get(STATE_IN)


def signature_of(spec: PolicySpec) -> Signature:
    """The state holds the memory; then with a frame stack, 1 once begun, and the earlier frames."""
    spaces, leaves = spec.spaces, spec.spaces.observation.leaves
    earlier = spec.frame_stack - 1
    frames = {name: earlier * math.prod(leaf.shape) for name, leaf in leaves.items() if earlier}
    size = spec.memory_size + (1 + sum(frames.values()) if frames else 0)
    narrow = not frames or all(map(_fits_float32, leaves.values()))
    state = ColumnType("float32" if narrow else "float64", (size,))

    extra = (
        {MASK: ColumnType("int8", (spaces.action.size,))} if spaces.mask_source == "info" else {}
    )
    extra |= {STATE_IN: state} if size else {}
    names = _input_names(spec, taken={ACTION, STATE_IN, STATE_OUT, "", *extra})
    inputs = {names[name]: kind for name, kind in spaces.observation.layout.items()}
    outputs = spaces.action.layout | ({STATE_OUT: state} if size else {})
    return Signature(names, inputs | extra, outputs, frames)


def _input_names(spec: PolicySpec, taken: set[str]) -> dict[str, str]:
    """A Dict's keys stand for themselves, unless one is taken."""
    codec = spec.spaces.observation
    keys = {name: name.removeprefix(f"{OBS}/") for name in codec.leaves}
    is_dict = codec.nesting is not None and codec.nesting.keys is not None
    return keys if is_dict and taken.isdisjoint(keys.values()) else {name: name for name in keys}


def _fits_float32(leaf: Leaf) -> bool:
    if isinstance(leaf, Box):
        return bool(np.can_cast(leaf.dtype, np.float32))
    return max(map(abs, leaf.starts), default=0) + max(leaf.sizes, default=0) < _EXACT_IN_FLOAT32
