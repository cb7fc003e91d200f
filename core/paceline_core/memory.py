"""A policy's memory: an LSTM or a GRU, whose whole state is one vector."""

import torch
from torch import Tensor, nn

from paceline_core.policy_spec import Recurrent


class Memory(nn.Module):
    def __init__(self, kind: Recurrent, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = nn.LSTM(inputs, size) if kind == "lstm" else nn.GRU(inputs, size)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step of each of B episodes: [B, inputs], [B, state] -> [B, size], [B, state]."""
        out, state = self._run(x.unsqueeze(0), state)
        return out.squeeze(0), state

    def unroll(self, x: Tensor, state: Tensor, begins: Tensor) -> Tensor:
        """Sequences that lie one after another: [N, inputs] -> [N, size].

        `begins` [N] is True at the first row of each, which alone has its `state` [N, state] read.
        """
        firsts, sequence = begins.nonzero().squeeze(1), begins.cumsum(0) - 1
        place = torch.arange(len(x), device=x.device) - firsts[sequence]
        padded = x.new_zeros(int(place.max()) + 1, len(firsts), x.shape[1])
        out, _ = self._run(padded.index_put((place, sequence), x), state[firsts])
        return out[place, sequence]

    def _run(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """[T, B, inputs], [B, state] -> [T, B, size], and the state after the last step."""
        if isinstance(self.cell, nn.GRU):
            out, after = self.cell(x, state.unsqueeze(0))
            return out, after.squeeze(0)
        halves = tuple(half.contiguous() for half in state.unsqueeze(0).chunk(2, dim=2))
        out, after = self.cell(x, halves)
        return out, torch.cat(after, dim=2).squeeze(0)
