"""FlashSAC's networks: residual blocks with batch norm, whose weights keep a fixed length.

Inside them, C copies of a network hold B rows as [C, width, B]. With the batch as the last axis,
each unit's statistics come from one stretch of memory.
"""

import math
from collections.abc import Sequence

import torch
from torch import Generator, Tensor, nn

from paceline_core.policy.networks.layers import ACTIVATIONS
from paceline_core.policy.spec import BLOCK_EXPANSION, Activation

_MOMENTUM = 0.01
_BATCH_EPS, _RMS_EPS, _LENGTH_EPS = 1e-5, 1e-6, 1e-16
_LOG_STD_CENTRE, _LOG_STD_RADIUS = -4.0, 6.0


class ResidualNetwork(nn.Module):
    """Batch norm, a linear layer, the blocks, RMS norm, and a linear output with a bias."""

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation,
        generator: Generator | None,
        copies: int = 1,
    ) -> None:
        """`sizes` are the inputs, the one width of each block, and the outputs."""
        super().__init__()
        inputs, width, *_, outputs = sizes
        self.norm = UnitBatchNorm(copies, inputs)
        self.embed = _Linear(copies, inputs, width, generator)
        self.blocks = nn.ModuleList(
            _Block(copies, width, activation, generator) for _ in sizes[1:-1]
        )
        self.gain = nn.Parameter(torch.ones(copies, width, 1))
        self.head = _Linear(copies, width, outputs, generator)
        self.bias = nn.Parameter(torch.zeros(copies, 1, outputs))

    def forward(self, x: Tensor, beside: Tensor | None = None) -> Tensor:
        """[B, inputs] -> [C, B, outputs], by the running statistics.

        With more rows `beside`, it goes by the statistics of all the rows, as in training.
        """
        by_batch, rows = beside is not None, x if beside is None else torch.cat([x, beside])
        hidden = self.embed(self.norm(rows.T.expand(len(self.gain), -1, -1), by_batch))
        for block in self.blocks:
            hidden = block(hidden, by_batch)
        hidden = hidden[..., : x.shape[0]] if by_batch else hidden
        rms = ((hidden * hidden).mean(dim=1, keepdim=True) + _RMS_EPS).sqrt()
        out: Tensor = (hidden / rms * self.gain).mT @ self.head.weight.mT + self.bias
        return out

    @torch.no_grad()
    def finish_step(self, kept: Tensor) -> None:
        """Renormalises the weights, and takes in the batch's statistics, if `kept`, a bool []."""
        _rescale([self.gain], math.sqrt(self.gain.shape[1]), 1, kept)
        for part in self.modules():
            if isinstance(part, _Linear | UnitBatchNorm):
                part.finish_step(kept)


class ResidualActor(ResidualNetwork):
    """One network, whose outputs are the means and then the log stds of a Gaussian."""

    def forward(self, x: Tensor, beside: Tensor | None = None) -> Tensor:
        """[B, inputs] -> [B, 2A]. Log stds are squashed, so that none loses its gradient."""
        mean, spread = super().forward(x, beside)[0].chunk(2, dim=1)
        return torch.cat([mean, spread.tanh() * _LOG_STD_RADIUS + _LOG_STD_CENTRE], dim=1)


class _Block(nn.Module):
    def __init__(
        self, copies: int, width: int, activation: Activation, generator: Generator | None
    ) -> None:
        super().__init__()
        inner = BLOCK_EXPANSION * width
        self.widen = _Linear(copies, width, inner, generator)
        self.inner_norm = UnitBatchNorm(copies, inner)
        self.narrow = _Linear(copies, inner, width, generator)
        self.outer_norm = UnitBatchNorm(copies, width)
        self._activation = ACTIVATIONS[activation]

    def forward(self, x: Tensor, by_batch: bool) -> Tensor:
        inner = self._activation(self.inner_norm(self.widen(x), by_batch))
        return x + self._activation(self.outer_norm(self.narrow(inner), by_batch))


class _Linear(nn.Module):
    """It has no bias, and each unit's incoming weights have the length 1."""

    def __init__(self, copies: int, inputs: int, outputs: int, generator: Generator | None) -> None:
        super().__init__()
        weight = torch.zeros(copies, outputs, inputs)
        for copy in weight if generator is not None else ():
            nn.init.orthogonal_(copy, generator=generator)
        self.weight = nn.Parameter(nn.functional.normalize(weight, dim=2))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight.bmm(x)

    def finish_step(self, kept: Tensor) -> None:
        _rescale([self.weight], 1, 2, kept)


class UnitBatchNorm(nn.Module):
    """Its scales and shifts together keep the length that they start with."""

    def __init__(self, copies: int, width: int) -> None:
        super().__init__()
        shape = copies, width, 1
        self.scale, self.shift = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.mean, self.variance = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self._latest: list[Tensor] = []  # the last batch's mean and variance

    def forward(self, x: Tensor, by_batch: bool) -> Tensor:
        if not by_batch:
            factor = self.scale / (self.variance + _BATCH_EPS).sqrt()
            return (x - self.mean) * factor + self.shift
        units = self.mean.numel()
        self._latest = mean, variance = [x.new_zeros(units), x.new_zeros(units)]
        weights = self.scale.flatten(), self.shift.flatten()
        normed = nn.functional.batch_norm(
            x.reshape(1, units, -1), mean, variance, *weights, True, 1.0, _BATCH_EPS
        )
        return normed.view(x.shape)

    def finish_step(self, kept: Tensor) -> None:
        _rescale([self.scale, self.shift], math.sqrt(self.scale.shape[1]), 1, kept)
        for running, latest in zip((self.mean, self.variance), self._latest, strict=True):
            running.add_((_MOMENTUM * (latest.view_as(running) - running)).where(kept, 0))


def _rescale(parts: Sequence[Tensor], length: float, axis: int, kept: Tensor) -> None:
    """Gives the vectors along `axis`, of all parts joined, that length."""
    squares = torch.stack([part.square().sum(axis, keepdim=True) for part in parts]).sum(dim=0)
    factor = (length * (squares + _LENGTH_EPS).rsqrt()).where(kept, 1)
    for part in parts:
        part.mul_(factor)
