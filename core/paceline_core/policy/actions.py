"""From a network's output to the action that an env takes, and back.

Networks see the bounds of a Box at -1 and 1. Only `gaussian` goes past them, and is clipped for the
env. A sample is what a head chooses: [B] for a Discrete, [B, D] for D choices, [B, A] for A axes,
and float32 [B, D + A] for both. The outputs for both are logits, then means, then log stds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paceline_core.policy.networks.layers import constant
from paceline_core.policy.spec import HeadName
from paceline_core.spaces.codec import ACTION, MASK, SpaceCodec
from paceline_core.spaces.leaves import Box, Discrete, Leaf, MultiDiscrete

# Its exponential is exactly 0. Unlike minus infinity, it gives no NaN when multiplied by that.
MASKED = -1e30


def masked(out: Tensor, obs: Mapping[str, Tensor]) -> Tensor:
    """Outputs [B, options or more], with `MASKED` for the options that `obs` does not allow."""
    if MASK not in obs:
        return out
    if (options := obs[MASK].shape[-1]) == out.shape[-1]:
        return out.where(obs[MASK], MASKED)
    return torch.cat([out[:, :options].where(obs[MASK], MASKED), out[:, options:]], dim=1)


def _mean(out: Tensor) -> Tensor:
    return out.chunk(2, dim=1)[0]


def _squashed_mean(out: Tensor) -> Tensor:
    return _mean(out).tanh()


def _highest(out: Tensor) -> Tensor:
    return out.argmax(dim=-1)


# For each head, how a network's output [B, outputs] becomes a greedy action: [B, A], or [B].
_GREEDY: dict[HeadName, Callable[[Tensor], Tensor]] = {
    "gaussian": _mean,
    "squashed_gaussian": _squashed_mean,
    "deterministic": torch.tanh,
    "categorical": _highest,
    "q_values": _highest,
}


class ActionBounds(nn.Module):
    """Maps each axis of a Box to [-1, 1] and back. One that lacks a bound keeps its own scale."""

    def __init__(self, box: Box) -> None:
        super().__init__()
        low, high = box.bounds()
        bounded, origin = np.isfinite(low) & np.isfinite(high), np.clip(0, low, high)
        # Halving first keeps the widest bounds from overflowing.
        lower, upper = np.where(bounded, low, origin) / 2, np.where(bounded, high, origin) / 2
        centre, radius = lower + upper, np.where(bounded, upper - lower, 1)
        precision = np.promote_types(box.dtype, np.float32)
        self.centre = constant(centre.astype(precision))
        self.radius = constant(radius.astype(precision))
        self.low, self.high = constant(low.astype(box.dtype)), constant(high.astype(box.dtype))
        self._shape, self.size = box.shape, box.size

    def to_env(self, unit: Tensor) -> Tensor:
        """[B, size] -> [B, *shape] in the Box's dtype, and clipped to lie inside it."""
        scaled = torch.addcmul(self.centre, self.radius, unit).to(self.low.dtype)
        return scaled.clamp(self.low, self.high).reshape(-1, *self._shape)

    def from_env(self, action: Tensor) -> Tensor:
        """[B, *shape] as the env received it -> float32 [B, size] in [-1, 1]."""
        unit = (action.reshape(-1, self.size) - self.centre) / self.radius
        return unit.nan_to_num(0.0).float()  # 0 / 0 on an axis whose bounds are equal


class ActionIndex(nn.Module):
    """Maps the members of a Discrete to 0, 1, 2, ... and back."""

    def __init__(self, space: Discrete) -> None:
        super().__init__()
        self._start, self.size = space.start, space.size
        self._dtype: torch.dtype = getattr(torch, space.dtype)

    def to_env(self, index: Tensor) -> Tensor:
        """int64 [B] -> [B] in the space's dtype."""
        return (index + self._start if self._start else index).to(self._dtype)

    def from_env(self, action: Tensor) -> Tensor:
        """[B] as the env received it -> int64 [B]."""
        return action.long() - self._start


class ActionIndices(nn.Module):
    """As `ActionIndex`, for each of the D choices of a MultiDiscrete."""

    def __init__(self, space: MultiDiscrete) -> None:
        super().__init__()
        self._shape = space.shape
        self._dtype: torch.dtype = getattr(torch, space.dtype)
        self.starts = constant(space.starts)

    def to_env(self, index: Tensor) -> Tensor:
        """int64 [B, D] -> [B, *shape] in the space's dtype."""
        return (index + self.starts).to(self._dtype).reshape(-1, *self._shape)

    def from_env(self, action: Tensor) -> Tensor:
        """[B, *shape] as the env received it -> int64 [B, D]."""
        return action.long().reshape(-1, len(self.starts)) - self.starts


class ByChoice(nn.Module):
    """Gives each of D choices a row of logits."""

    def __init__(self, choice_sizes: Sequence[int]) -> None:
        super().__init__()
        sizes, places = torch.tensor(choice_sizes)[:, None], torch.arange(max(choice_sizes))
        self.option = constant(sizes.cumsum(0) - sizes + places.minimum(sizes - 1))
        self.padding = constant(places >= sizes)

    def forward(self, out: Tensor) -> Tensor:
        """[B, options or more] -> [B, D, most options], with the places left over masked."""
        options = out.index_select(1, self.option.flatten()).unflatten(1, self.option.shape)
        return torch.where(self.padding, MASKED, options)


class Part(NamedTuple):
    """A leaf of an action space, and its places along the second axis of outputs and samples."""

    leaf: Leaf
    mapping: ActionBounds | ActionIndex | ActionIndices
    outputs: slice  # its logits, or its means
    sample: slice


class Actions(nn.Module):
    """A whole action space. A Dict or Tuple counts as all its choices, and then all its axes."""

    def __init__(self, codec: SpaceCodec, head: HeadName) -> None:
        super().__init__()
        self.heads: list[HeadName] = ["categorical", "gaussian"] if head == "mixed" else [head]
        self._is_nested = codec.nesting is not None
        self.options, self.choices, self.axes = codec.options, len(codec.choice_sizes), codec.axes
        self.parts = _parts_of(codec)
        self.mappings = nn.ModuleList(part.mapping for part in self.parts.values())
        has_several = self.choices and not isinstance(codec.leaves.get(ACTION), Discrete)
        self.by_choice = ByChoice(codec.choice_sizes) if has_several else None

    def by_head(self, out: Tensor) -> dict[str, Tensor]:
        """A network's output [B, outputs], as each of `heads` reads it."""
        first = out if self.by_choice is None else self.by_choice.forward(out)
        if len(self.heads) == 1:
            return {self.heads[0]: first}
        return {"categorical": first, "gaussian": out[:, self.options :]}

    def greedy(self, out: Tensor) -> Tensor:
        """A network's output [B, outputs] -> the sample that it favours."""
        by_head = self.by_head(out)
        parts = [_GREEDY[head](by_head[head]) for head in self.heads]
        return parts[0] if len(parts) == 1 else torch.cat([each.float() for each in parts], dim=1)

    def to_env(self, sample: Tensor) -> dict[str, Tensor]:
        """Each leaf of the action, as the env takes it."""
        if not self._is_nested:
            return {ACTION: self.parts[ACTION].mapping.to_env(sample)}
        leaves = {}
        for name, (leaf, mapping, _, places) in self.parts.items():
            own = sample[:, places.start if isinstance(leaf, Discrete) else places]
            leaves[name] = mapping.to_env(own if isinstance(leaf, Box) else own.long())
        return leaves

    def from_env(self, action: Tensor) -> Tensor:
        """The way back, for a space that is no Dict or Tuple."""
        return self.parts[ACTION].mapping.from_env(action)


def _parts_of(codec: SpaceCodec) -> dict[str, Part]:
    parts, outputs, sample = {}, slice(0), slice(0)
    for name, leaf in sorted(codec.leaves.items(), key=lambda item: isinstance(item[1], Box)):
        drawn = leaf.size if isinstance(leaf, Box) else len(leaf.sizes)
        outputs = slice(outputs.stop, outputs.stop + leaf.size)
        sample = slice(sample.stop, sample.stop + drawn)
        parts[name] = Part(leaf, _mapping_of(leaf), outputs, sample)
    return parts


def _mapping_of(space: Leaf) -> ActionBounds | ActionIndex | ActionIndices:
    if isinstance(space, Box):
        return ActionBounds(space)
    return ActionIndex(space) if isinstance(space, Discrete) else ActionIndices(space)
