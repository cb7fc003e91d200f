"""From raw observations to the vector that a policy's and a critic's layers start from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from paceline_core.data.fragment import BEGINS, MEMORY
from paceline_core.data.moments import Moments
from paceline_core.errors import RunError
from paceline_core.policy.networks.encoders import BuiltInEncoder, UserEncoder
from paceline_core.policy.networks.layers import Memory, constant
from paceline_core.policy.spec import BUILT_IN_ENCODERS, FLAT, PolicySpec
from paceline_core.seeds import TORCH_GENERATOR
from paceline_core.spaces.columns import allocate
from paceline_core.spaces.images import Image
from paceline_core.spaces.leaves import Box, Discrete, MultiDiscrete

# Rows that come from S sequences in replay have these keys in their `obs`, beside their own leaves.
# Memory is unrolled over 2S lanes: the first S from MEMORY [S, state] and a burn-in of b steps, and
# the others from an episode's start.
CELLS = "cells/"  # before a leaf's name: [cells, ...], each observation of the sequences once
LANES = "lanes"  # [T, 2S]; the cell at each step of each lane
PLACE = "place"  # [B]; where in `LANES`, flattened, each row is
BURN_IN = "burn_in/"  # before a leaf's name: [b x S, ...], in the order of time
BURNS_IN = "burns_in"  # bool [b, S]; which of those steps are real

_STD_FLOOR = 1e-8
_MOST_DEVIATIONS = 10.0  # a number that has hardly varied so far would otherwise come out huge


class Features(nn.Module):
    """Turns raw observations into floats on the device, then runs the encoder and any memory."""

    def __init__(self, spec: PolicySpec, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self._leaves, self._images = spec.spaces.observation.leaves, spec.images
        self._filtered = spec.filtered_leaves
        self._leading = (-1,) if spec.frame_stack == 1 else (-1, spec.frame_stack)
        self.filter = MeanStdFilter(sum(self._filtered.values())) if self._filtered else None
        self._one_hots = {
            name: _OneHots(leaf) for name, leaf in self._leaves.items() if not isinstance(leaf, Box)
        }
        self.one_hots = nn.ModuleList(self._one_hots.values())

        self.learns = spec.encoder != FLAT or spec.recurrent is not None
        with drawing_from(generator) if self.learns else contextlib.nullcontext():
            self.encoder = self._build_encoder(spec)
            self.size = spec.recurrent_size if spec.recurrent else self.encoder.size
            self.memory = spec.recurrent and Memory(spec.recurrent, self.encoder.size, self.size)
        self._unrolled: Tensor | None = None

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        """Leaves of [B, ...] in their own dtypes -> float32 [B, size].

        With memory, `obs` also says what came before each row: on-policy by the columns that
        `Memory.unroll` needs, and off-policy by the keys above.
        """
        if PLACE in obs:
            unrolled = self._unroll_lanes(obs) if self._unrolled is None else self._unrolled
            return unrolled.index_select(0, obs[PLACE])
        if self.memory and MEMORY not in obs:
            raise RunError("a policy with memory needs a batch's whole obs, with all its keys")
        encoded = self.encoder.forward(self._as_floats(obs))
        return self.memory.unroll(encoded, obs[MEMORY], obs[BEGINS]) if self.memory else encoded

    def step(self, obs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """As `forward`, for one step of each of B episodes. Also the memory after it, if any."""
        encoded = self.encoder.forward(self._as_floats(obs))
        return self.memory.step(encoded, obs[MEMORY]) if self.memory else (encoded, None)

    @contextlib.contextmanager
    def unrolled(self, obs: Mapping[str, Tensor]) -> Iterator[None]:
        """Within this, one pass of memory serves both `obs` and `next_obs` of the same batch."""
        if PLACE not in obs:
            yield
            return
        self._unrolled = self._unroll_lanes(obs)
        try:
            yield
        finally:
            self._unrolled = None

    def _unroll_lanes(self, obs: Mapping[str, Tensor]) -> Tensor:
        """The memory's output at each step of each lane, [T x 2S, size]."""

        def encoded(prefix: str) -> Tensor:
            leaves = {name: obs[prefix + name] for name in self._leaves}
            return self.encoder.forward(self._as_floats(leaves))

        assert self.memory
        state, lanes = obs[MEMORY], obs[LANES]
        if (real := obs.get(BURNS_IN)) is not None:
            with torch.no_grad():
                state = self.memory.state_after(
                    encoded(BURN_IN).unflatten(0, real.shape), state, real
                )
        steps = encoded(CELLS).index_select(0, lanes.flatten()).unflatten(0, lanes.shape)
        return self.memory.forward(steps, torch.cat([state, torch.zeros_like(state)])).flatten(0, 1)

    def _as_floats(self, obs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Images as [B, channels, height, width], choices one-hot, and Boxes in their shapes."""
        standard = self._standardised(obs) if self._filtered else {}
        floats = {}
        for name, leaf in self._leaves.items():
            if name in self._images:
                floats[name] = _as_image(obs[name], self._images[name])
            elif isinstance(leaf, Box):
                floats[name] = standard[name] if name in standard else obs[name].float()
            else:
                floats[name] = self._one_hots[name](obs[name], self._leading)
        return floats

    def _standardised(self, obs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        assert self.filter is not None
        sizes = self._filtered
        rows = [obs[name].double().reshape(*self._leading, size) for name, size in sizes.items()]
        if len(rows) == 1:
            parts: tuple[Tensor, ...] = (self.filter.forward(rows[0]),)
        else:
            parts = self.filter.forward(torch.cat(rows, dim=-1)).split([*sizes.values()], dim=-1)
        return {name: part.view_as(obs[name]) for name, part in zip(sizes, parts, strict=True)}

    def _build_encoder(self, spec: PolicySpec) -> BuiltInEncoder | UserEncoder:
        if spec.encoder in BUILT_IN_ENCODERS:
            return BuiltInEncoder(spec)
        example = allocate(spec.spaces.observation.layout, 2, *self._leading[1:])
        for name, leaf in self._leaves.items():
            if not isinstance(leaf, Box):
                example[name][...] = np.reshape(leaf.starts, leaf.shape)
        tensors = {name: torch.from_numpy(column) for name, column in example.items()}
        return UserEncoder(spec, self._as_floats(tensors))


class MeanStdFilter(nn.Module):
    """Standardises each number of a vector. Its statistics are weights: acting never moves them."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.std = nn.Buffer(torch.ones(size, dtype=torch.float64))

    def adopt(self, moments: Moments) -> None:
        self.count.fill_(moments.count)
        self.mean.copy_(torch.tensor(moments.mean), non_blocking=True)
        self.std.copy_(torch.from_numpy(np.sqrt(moments.variance)), non_blocking=True)

    def add(self, rows: Tensor) -> None:
        """Takes float64 [N, size] into its statistics. Unlike `adopt`, it waits for no device."""
        ours = self.count.double() / (self.count + len(rows))
        variance, mean = torch.var_mean(rows, dim=0, correction=0)
        spread = (
            torch.lerp(variance, self.std**2, ours) + ours * (1 - ours) * (mean - self.mean) ** 2
        )
        self.count.add_(len(rows))
        self.mean.lerp_(mean, 1 - ours)
        self.std.copy_(spread.sqrt())

    def moments(self) -> Moments | None:
        """The statistics that it last adopted, if any."""
        mean, std = (each.cpu().numpy().copy() for each in (self.mean, self.std))
        return Moments(int(self.count), mean, std**2) if self.count else None

    def forward(self, values: Tensor) -> Tensor:
        """[..., size] in float64 -> in float32, rounded only once the mean is gone."""
        standard = (values - self.mean) / (self.std + _STD_FLOOR)
        return standard.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS).float()


class _OneHots(nn.Module):
    """A leaf's choices, each one-hot, side by side. torch's `one_hot` would read their values."""

    def __init__(self, leaf: Discrete | MultiDiscrete) -> None:
        super().__init__()
        self._choices = len(leaf.sizes)
        choice = np.repeat(np.arange(self._choices), leaf.sizes)
        spans = zip(leaf.starts, leaf.sizes, strict=True)
        value = [each for start, size in spans for each in range(start, start + size)]
        self.choice, self.value = constant(choice), constant(value)

    def forward(self, values: Tensor, leading: tuple[int, ...]) -> Tensor:
        """[*leading, *shape] -> float32 [*leading, options]."""
        chosen = values.long().reshape(*leading, self._choices)
        return (chosen.index_select(-1, self.choice) == self.value).float()


def _as_image(values: Tensor, image: Image) -> Tensor:
    """[B, ...], stacked or not -> float32 [B, channels, height, width]."""
    planes = values.movedim(-1, -3) if image.channels_at == "last" else values
    planes = planes.reshape(values.shape[0], -1, image.height, image.width)
    # Convolutions are faster on this order in memory, and bytes are the cheapest to put in it.
    floats = planes.contiguous(memory_format=torch.channels_last).to(torch.float32, copy=True)
    return floats.mul_(image.scale)


@contextlib.contextmanager
def drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """Seeds torch's global generator, which initialises its layers, and restores it after."""
    with TORCH_GENERATOR, torch.random.fork_rng(devices=[]):
        if generator is not None:
            seed = int(torch.randint(1 << 62, (), generator=generator))
            torch.default_generator.manual_seed(seed)
        yield
