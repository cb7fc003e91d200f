"""The pieces that policies and critics are built from."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from paceline_core.spaces import Box, Discrete, SpaceCodec


class Features(nn.Module):
    """Raw observations as one float vector: Boxes flattened, Discretes one-hot."""

    def __init__(self, observation: SpaceCodec) -> None:
        super().__init__()
        self._leaves = observation.leaves
        self.size = observation.size

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        """Leaves of [B, ...] in their own dtypes -> float32 [B, size]."""
        parts = [_leaf_features(leaf, obs[name]) for name, leaf in self._leaves.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _leaf_features(leaf: Box | Discrete, values: Tensor) -> Tensor:
    if isinstance(leaf, Discrete):
        return nn.functional.one_hot(values.long() - leaf.start, leaf.size).float()
    return values.reshape(-1, leaf.size).float()


class Mlp(nn.Module):
    """ReLU layers and a linear output; or several such networks, run as one batched product."""

    def __init__(
        self, sizes: Sequence[int], generator: torch.Generator | None, copies: int | None = None
    ) -> None:
        """`sizes` run from input to output. Without a generator, weights are left to be loaded."""
        super().__init__()
        stack = () if copies is None else (copies,)
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in pairwise(sizes):
            weight, bias = torch.zeros(*stack, inputs, outputs), torch.zeros(*stack, 1, outputs)
            if generator is not None:  # as nn.Linear starts, without the process-wide generator
                bound = 1 / math.sqrt(inputs)
                weight.uniform_(-bound, bound, generator=generator)
                bias.uniform_(-bound, bound, generator=generator)
            self.weights.append(nn.Parameter(weight))
            self.biases.append(nn.Parameter(bias))
        self._copies = copies
        # Indexing a ParameterList costs more than a small layer does.
        self._layers = list(zip(self.weights, self.biases, strict=True))

    def forward(self, x: Tensor) -> Tensor:
        """[B, inputs] -> [B, outputs], or [copies, B, outputs]."""
        affine = torch.addmm if self._copies is None else torch.baddbmm
        if self._copies is not None:
            x = x.expand(self._copies, -1, -1)
        for weight, bias in self._layers[:-1]:
            x = affine(bias, x, weight).relu_()
        weight, bias = self._layers[-1]
        return affine(bias, x, weight)


class ActionBounds(nn.Module):
    """Maps each axis of a bounded Box to [-1, 1] and back."""

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, box: Box) -> None:
        super().__init__()
        low, high = box.bounds()
        # Halving first keeps the widest bounds from overflowing.
        centre, radius = low / 2 + high / 2, high / 2 - low / 2
        precision = np.promote_types(box.dtype, np.float32)
        for name, values in {
            "centre": centre.astype(precision),
            "radius": radius.astype(precision),
            "low": low.astype(box.dtype),
            "high": high.astype(box.dtype),
        }.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)
        self._shape, self.size = box.shape, box.size

    def to_env(self, unit: Tensor) -> Tensor:
        """[B, size] in [-1, 1] -> [B, *shape] in the Box's dtype, inside it despite rounding."""
        scaled = torch.addcmul(self.centre, self.radius, unit).to(self.low.dtype)
        return scaled.clamp(self.low, self.high).reshape(-1, *self._shape)

    def to_unit(self, action: Tensor) -> Tensor:
        """[B, *shape] as the env received it -> float32 [B, size] in [-1, 1]."""
        unit = (action.reshape(-1, self.size) - self.centre) / self.radius
        return unit.nan_to_num(0.0).float()  # 0 / 0 on an axis whose bounds are equal
