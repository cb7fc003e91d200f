"""The pieces that policies and critics are built from."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from paceline_core.policy.spec import Activation, Recurrent

# Each may overwrite its argument, so give it a result that nothing else reads.
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "elu": nn.functional.elu_,
    "silu": nn.functional.silu,  # its gradient needs the argument
}

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Mlp(nn.Module):
    """Hidden layers and a linear output; or several such networks, run as one batched product."""

    def __init__(
        self,
        sizes: Sequence[int],
        generator: torch.Generator | None,
        copies: int | None = None,
        activation: Activation = "relu",
        layer_norm: bool = False,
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
        normalised = sizes[1:-1] if layer_norm else []
        self.norms = nn.ModuleList(_layer_norm(size, copies) for size in normalised)
        self._copies = copies
        self._activate = ACTIVATIONS[activation]
        self._product = torch.mm if copies is None else torch.bmm
        # Indexing a ParameterList costs more than a small layer does.
        *self._hidden_layers, last = zip_longest(self.weights, self.biases, self.norms)
        self._last_layer = last[:2]

    def forward(self, x: Tensor) -> Tensor:
        """[B, inputs] -> [B, outputs], or [copies, B, outputs]."""
        return self.output(self.hidden(x))

    def hidden(self, x: Tensor) -> Tensor:
        """All of `forward` but the last layer."""
        if self._copies is not None:
            x = x.expand(self._copies, -1, -1)
        for weight, bias, norm in self._hidden_layers:
            x = self._product(x, weight).add_(bias)  # which beats addmm, by one copy
            x = self._activate(x if norm is None else norm.forward(x))
        return x

    def output(self, hidden: Tensor) -> Tensor:
        """The rest of `forward`."""
        weight, bias = self._last_layer
        return self._product(hidden, weight).add_(bias)


class _StackedLayerNorm(nn.Module):
    """`nn.LayerNorm` of [copies, B, size], with a gain and a bias for each copy."""

    def __init__(self, size: int, copies: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(copies, 1, size))
        self.bias = nn.Parameter(torch.zeros(copies, 1, size))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias, self.weight, nn.functional.layer_norm(x, x.shape[-1:]))


def _layer_norm(size: int, copies: int | None) -> nn.Module:
    return nn.LayerNorm(size) if copies is None else _StackedLayerNorm(size, copies)


class DuelingMlp(Mlp):
    """Its first output is a state's value, and the rest are advantages (Wang et al. 2016)."""

    def output(self, hidden: Tensor) -> Tensor:
        """Action values, [B, outputs - 1]."""
        return _action_values(super().output(hidden))


class QuantileMlp(Mlp):
    """Has `count` quantiles in the place of each action's value, and gives their means."""

    def __init__(
        self,
        sizes: Sequence[int],
        generator: torch.Generator | None,
        count: int,
        dueling: bool,
        **options: Any,
    ) -> None:
        super().__init__(sizes, generator, **options)
        self._shape, self._dueling = (sizes[-1] // count, count), dueling

    def output(self, hidden: Tensor) -> Tensor:
        """Action values, [B, actions]."""
        return self._quantiles(hidden).mean(dim=2)

    def quantiles(self, x: Tensor) -> Tensor:
        """[B, inputs] -> [B, actions, count]."""
        return self._quantiles(self.hidden(x))

    def _quantiles(self, hidden: Tensor) -> Tensor:
        out = super().output(hidden).view(-1, *self._shape)
        return _action_values(out) if self._dueling else out


def _action_values(out: Tensor) -> Tensor:
    """A state's value and then n advantages, [B, 1 + n, ...] -> [B, n, ...]."""
    value, advantages = out[:, :1], out[:, 1:]
    return value + advantages - advantages.mean(dim=1, keepdim=True)


class GaussianMlp(Mlp):
    """Its last `axes` outputs are means, each with a learned spread that no state changes."""

    def __init__(
        self, sizes: Sequence[int], generator: torch.Generator | None, axes: int, **options: Any
    ) -> None:
        super().__init__(sizes, generator, **options)
        self.log_std = nn.Parameter(torch.zeros(axes))

    def output(self, hidden: Tensor) -> Tensor:
        """Any logits, the means and then the log stds, [B, outputs + axes]."""
        out = super().output(hidden)
        return torch.cat([out, self.log_std.expand(out.shape[0], -1)], dim=1)


class Memory(nn.Module):
    """A policy's memory: an LSTM or a GRU, whose whole state is one vector."""

    def __init__(self, kind: Recurrent, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = nn.LSTM(inputs, size) if kind == "lstm" else nn.GRU(inputs, size)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step of each of B episodes: [B, inputs], [B, state] -> [B, size], [B, state]."""
        weights = self.cell.all_weights[0]
        if isinstance(self.cell, nn.GRU):
            return (out := torch.gru_cell(x, state, *weights)), out
        out, cell = torch.lstm_cell(x, state.chunk(2, dim=1), *weights)
        return out, torch.cat([out, cell], dim=1)

    def unroll(self, x: Tensor, state: Tensor, begins: Tensor) -> Tensor:
        """Sequences that lie one after another: [N, inputs] -> [N, size].

        `begins` [N] is True at the first row of each, which alone has its `state` [N, state] read.
        """
        firsts, sequence = begins.nonzero().squeeze(1), begins.cumsum(0) - 1
        place = torch.arange(len(x), device=x.device) - firsts[sequence]
        padded = x.new_zeros(int(place.max()) + 1, len(firsts), x.shape[1])
        return self.forward(padded.index_put((place, sequence), x), state[firsts])[place, sequence]

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """T steps of each of B episodes: [T, B, inputs], [B, state] -> [T, B, size]."""
        start: Any = state.unsqueeze(0)
        if isinstance(self.cell, nn.LSTM):
            start = tuple(half.contiguous() for half in start.chunk(2, dim=2))
        out: Tensor = self.cell(x, start)[0]
        return out

    def state_after(self, x: Tensor, state: Tensor, real: Tensor) -> Tensor:
        """The state that `forward` would end in, if it left out the steps not `real` [T, B]."""
        for each, counts in zip(x, real[:, :, None], strict=True):
            state = self.step(each, state)[1].where(counts, state)
        return state


def critic_values(critics: Mlp, features: Tensor, action: Tensor) -> Tensor:
    """[B, F] and [B, A] in [-1, 1] -> each critic's value of the pair, [copies, B]."""
    values: Tensor = critics(torch.cat([features, action], dim=1))
    return values.squeeze(2)


def pick(values: Tensor, index: Tensor) -> Tensor:
    """[..., B, n] and [B] -> each row's value at its index, [..., B]."""
    return values.gather(-1, index.expand(values.shape[:-1]).unsqueeze(-1)).squeeze(-1)


def rows_of(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, but faster, and also for the dtypes that torch cannot index."""
    if (signed := _SIGNED.get(values.dtype)) is None:
        return values.index_select(0, index)
    return values.view(signed).index_select(0, index).view(values.dtype)


def constant(values: Any) -> Tensor:
    """A buffer that moves with its module to a device, but is no part of the weights."""
    return nn.Buffer(torch.as_tensor(values), persistent=False)
