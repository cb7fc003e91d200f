"""A policy's memory: an LSTM or a GRU, whose whole state is one vector."""

from typing import Any

import torch
from torch import Tensor, nn

from paceline_core.policy_spec import Recurrent


class Memory(nn.Module):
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
        start: Any = state[firsts].unsqueeze(0)
        if isinstance(self.cell, nn.LSTM):
            start = tuple(half.contiguous() for half in start.chunk(2, dim=2))
        out: Tensor = self.cell(padded.index_put((place, sequence), x), start)[0]
        return out[place, sequence]
