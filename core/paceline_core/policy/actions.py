"""From a network's output to the action that an env takes, and back.

Networks see the bounds of a Box at -1 and 1. Only `gaussian` goes past them, and is clipped for the
env. The outputs for a MultiDiscrete are [B, D, options], and its actions [B, D].
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from paceline_core.policy.networks import constant
from paceline_core.policy.spec import HeadName
from paceline_core.spaces.codec import MASK
from paceline_core.spaces.leaves import Box, Discrete, Leaf, MultiDiscrete

# Its exponential is exactly 0. Unlike minus infinity, it gives no NaN when multiplied by that.
MASKED = -1e30


def masked(out: Tensor, obs: Mapping[str, Tensor]) -> Tensor:
    """Logits or values [B, options], with `MASKED` for those that `obs` does not allow."""
    return out.where(obs[MASK], MASKED) if MASK in obs else out


def _mean(out: Tensor) -> Tensor:
    return out.chunk(2, dim=1)[0]


def _squashed_mean(out: Tensor) -> Tensor:
    return _mean(out).tanh()


def _highest(out: Tensor) -> Tensor:
    return out.argmax(dim=-1)


# For each head, how a network's output [B, outputs] becomes a greedy action: [B, A], or [B].
GREEDY: dict[HeadName, Callable[[Tensor], Tensor]] = {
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

    def by_choice(self, out: Tensor) -> Tensor:
        return out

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

    def by_choice(self, out: Tensor) -> Tensor:
        return out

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
        sizes, places = torch.tensor(space.sizes)[:, None], torch.arange(max(space.sizes))
        self.starts = constant(space.starts)
        self.option = constant(sizes.cumsum(0) - sizes + places.minimum(sizes - 1))
        self.padding = constant(places >= sizes)

    def by_choice(self, out: Tensor) -> Tensor:
        """Logits [B, options] -> [B, D, most options], in which the places left over are masked."""
        options = out.index_select(1, self.option.flatten()).unflatten(1, self.option.shape)
        return torch.where(self.padding, MASKED, options)

    def to_env(self, index: Tensor) -> Tensor:
        """int64 [B, D] -> [B, *shape] in the space's dtype."""
        return (index + self.starts).to(self._dtype).reshape(-1, *self._shape)

    def from_env(self, action: Tensor) -> Tensor:
        """[B, *shape] as the env received it -> int64 [B, D]."""
        return action.long().reshape(-1, len(self.starts)) - self.starts


def actions_of(space: Leaf) -> ActionBounds | ActionIndex | ActionIndices:
    if isinstance(space, Box):
        return ActionBounds(space)
    return ActionIndex(space) if isinstance(space, Discrete) else ActionIndices(space)
