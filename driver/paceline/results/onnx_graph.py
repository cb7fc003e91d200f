"""Traces a policy, with its frame stack, memory and mask, into an ONNX graph."""

import contextlib
import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from onnxscript import ir
from torch import Tensor, nn

from paceline.results.onnx_distribution import parameter_layout, parameters_in
from paceline_core.data.fragment import MEMORY
from paceline_core.errors import RunError
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.spaces.codec import MASK, OBS
from paceline_core.spaces.columns import ColumnType, Layout, allocate
from paceline_core.spaces.leaves import Box, Leaf

STATE_IN, STATE_OUT = "state_in", "state_out"

_OPSET = 18
_EXAMPLE_ROWS = 3  # the exporter would take 0 or 1 for a constant
_EXACT_IN_FLOAT32 = 1 << 24


@dataclass(frozen=True)
class Signature:
    """The inputs and outputs of an exported policy. docs/results.md describes them."""

    leaf_inputs: dict[str, str]  # the input of each leaf of the observation
    inputs: Layout  # without the batch axis
    outputs: Layout
    frames: dict[str, int]  # the numbers of each leaf's earlier frames, in the state's order
    parameters: Layout  # the outputs that describe the distribution, if they were asked for

    @property
    def state(self) -> ColumnType | None:
        return self.inputs.get(STATE_IN)


def signature_of(spec: PolicySpec, distribution: bool) -> Signature:
    """The state holds the memory; then with a frame stack, 1 once begun, and the earlier frames."""
    spaces, leaves = spec.spaces, spec.spaces.observation.leaves
    earlier = spec.frame_stack - 1
    frames = {name: earlier * math.prod(leaf.shape) for name, leaf in leaves.items() if earlier}
    size = spec.memory_size + (1 + sum(frames.values()) if frames else 0)
    narrow = not frames or all(map(_fits_float32, leaves.values()))
    state = ColumnType("float32" if narrow else "float64", (size,))

    mask = ColumnType("int8", (spaces.action.options,))
    extra = {MASK: mask} if spaces.mask_source == "info" else {}
    extra |= {STATE_IN: state} if size else {}
    parameters = parameter_layout(spec) if distribution else {}
    names = _input_names(
        spec, {*spaces.action.leaves, *parameters, STATE_IN, STATE_OUT, "", *extra}
    )
    inputs = {names[name]: kind for name, kind in spaces.observation.layout.items()}
    outputs = spaces.action.layout | ({STATE_OUT: state} if size else {}) | parameters
    return Signature(names, inputs | extra, outputs, frames, parameters)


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


class Standalone(nn.Module):
    """Does in tensors what `History` and `observation_columns` do around a live policy."""

    def __init__(self, policy: Policy, signature: Signature) -> None:
        super().__init__()
        self.policy = policy
        self._signature = signature

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The signature's inputs -> its outputs. Each is [B, ...]."""
        spec, signature = self.policy.spec, self._signature
        inputs = dict(zip(signature.inputs, tensors, strict=True))
        obs = {leaf: inputs[name] for leaf, name in signature.leaf_inputs.items()}
        given = {MASK: self._mask(inputs, obs)} if spec.spaces.mask_source else {}
        frames: list[Tensor] = []
        if spec.recurrent:
            given[MEMORY] = inputs[STATE_IN][:, : spec.memory_size].float()
        if signature.frames:
            obs, frames = self._stacked(obs, inputs[STATE_IN][:, spec.memory_size :])
        out, memory = self.policy.outputs(obs | given)
        outputs = self.policy.actions.to_env(self.policy.actions.greedy(out))
        if signature.state:
            kept = [each.to(inputs[STATE_IN].dtype) for each in memory.values()]
            outputs[STATE_OUT] = torch.cat([*kept, *frames], dim=1)
        if signature.parameters:
            outputs |= parameters_in(self.policy, out)
        return tuple(outputs[name] for name in signature.outputs)

    def _mask(self, inputs: Mapping[str, Tensor], obs: Mapping[str, Tensor]) -> Tensor:
        """bool [B, options]."""
        spaces, parts = self.policy.spec.spaces, []
        if spaces.mask_source == "info":
            return inputs[MASK].float() > 0
        rows = next(iter(obs.values())).shape[0]
        for leaves, options in spaces.mask_pieces:
            parts += [_flat(obs[name].float()) for name in leaves] or [torch.ones(rows, options)]
        return torch.cat(parts, dim=1) > 0

    def _stacked(
        self, obs: Mapping[str, Tensor], state: Tensor
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Each leaf as [B, frames, ...], and the pieces of the state that follows."""
        count, sizes = self.policy.spec.frame_stack, self._signature.frames
        begun, *earlier = state.split([1, *sizes.values()], dim=1)
        stacks, following = {}, [torch.ones_like(begun)]
        for (name, newest), before in zip(obs.items(), earlier, strict=True):
            frame = _flat(newest.to(state.dtype))
            before = torch.where(begun > 0, before, frame.repeat(1, count - 1))
            stack = torch.cat([before, frame], dim=1)
            stacks[name] = stack.reshape(-1, count, *newest.shape[1:]).to(newest.dtype)
            following.append(stack[:, math.prod(newest.shape[1:]) :])
        return stacks, following


def to_onnx(policy: Policy, signature: Signature) -> bytes:
    example = allocate(signature.inputs, _EXAMPLE_ROWS)
    for name, leaf in policy.spec.spaces.observation.leaves.items():
        if not isinstance(leaf, Box):
            example[signature.leaf_inputs[name]].reshape(_EXAMPLE_ROWS, -1)[:] = leaf.starts
    names = [*signature.inputs, *signature.outputs]
    # Those come last, since one may be `view` or `mean`, as torch calls its own values.
    stand_ins = [f"paceline.outer.{place}" for place in range(len(names))]
    batch = {0: torch.export.Dim("batch")}
    try:
        with _quietly():
            program = torch.onnx.export(
                Standalone(policy, signature).eval(),
                tuple(map(torch.from_numpy, example.values())),
                input_names=stand_ins[: len(example)],
                output_names=stand_ins[len(example) :],
                dynamic_shapes=(tuple(batch for _ in example),),
                opset_version=_OPSET,
                optimize=False,  # it takes the 1e-8 that guards a division for 0, and drops it
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:  # the user's encoder may do anything
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise RunError(f"torch cannot export this policy: {cause}") from error
    assert program is not None
    graph = program.model.graph
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
        if node.op_type == "CastLike" and (like := node.inputs[1]) and like.dtype:
            node.op_type = "Cast"  # or onnxruntime warns that it cannot fold it
            node.attributes.add(ir.AttrInt64("to", like.dtype))
            node.resize_inputs(1)
        for value in node.outputs:
            if value.name in names:
                value.name = f"paceline.inner.{value.name}"
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        value.name = name
    return bytes(program.model_proto.SerializeToString())


def _flat(values: Tensor) -> Tensor:
    return values.unsqueeze(-1).flatten(1)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter talks of its own internals, and the check afterwards is what counts."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
