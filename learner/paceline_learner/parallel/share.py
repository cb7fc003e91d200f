"""One learner's share of each batch, and the sums that make all shares train as one batch.

A loss is a mean over rows. So the whole batch's is the sum of the shares' own, each times its
fraction of the rows, and likewise its gradient.
"""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Generator, Tensor

from paceline_core.spaces.columns import Array

Gradients = dict[int, Tensor]  # by the index of the parameter
Firsts = Callable[[], Array | None]  # gives the rows that begin sequences, if there is memory


class Collectives(Protocol):
    rank: int
    size: int
    device: torch.device

    @property
    def sum_(self) -> Callable[[Tensor], None]: ...


class Share:
    """That of a lone learner, which is all of the batch."""

    is_whole = True

    def mean(self, values: Tensor) -> Tensor:
        """The whole batch's mean, [], of `values` that each row has equally many of."""
        return values.mean()

    def noise(self, shape: tuple[int, int], generator: Generator) -> Tensor:
        """Standard normal, for its own rows: their part of what a lone learner would draw."""
        return torch.randn(shape, generator=generator, device=generator.device)

    def weighted(self, loss: Tensor) -> Tensor:
        """What the loss of its own rows adds to that of the batch."""
        return loss

    def summed(
        self, gradients: Gradients, loss: Tensor, parameters: Sequence[Tensor]
    ) -> tuple[Gradients, Tensor]:
        """The batch's gradients and loss, [], from those of each learner's `weighted` loss."""
        return gradients, loss

    def figures(self, own: dict[str, Tensor], logged: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The batch's figures. Learners may have `logged` different keys."""
        return {**own, **logged}

    def rows_in(self, count: int) -> int:
        """How many of a batch's `count` rows are its own."""
        return count

    def choose(self, index: Array, starts: Firsts) -> Array:
        """Its own rows of the next minibatch."""
        return index

    def across(
        self, compute: Callable[[slice], list[Tensor]], count: int, firsts: Firsts
    ) -> list[Tensor]:
        """What `compute` gives for `count` rows. Each learner's begin at one of any `firsts`."""
        return compute(slice(0, count))

    def count(self, flags: Sequence[bool]) -> list[int]:
        """For each flag, the learners for which it holds."""
        return list(map(int, flags))


ALONE = Share()


class PartialShare(Share):
    """That of one among several learners."""

    is_whole = False

    def __init__(
        self, group: Collectives, rows: int, unit: int = 1, own_code: bool = False
    ) -> None:
        """A batch has `rows`, in sequences of `unit`.

        With `own_code`, which is the user's, a loss may take another branch for each share.
        """
        self._group = group
        self._own_code = own_code
        self._logged: list[str] = []  # the keys that any learner has logged so far
        self._batch_rows = rows
        self._rows, self._fraction = slice(0, rows), 1.0
        whole_sequences = -(-rows // unit) >= group.size
        self._take(self._part(rows, np.arange(0, rows, unit) if whole_sequences else None), rows)

    def total(self, values: Tensor) -> Tensor:
        """The sum of all learners' `values`. Gradients pass through."""
        total: Tensor = _Total.apply(values, self._group)  # type: ignore[no-untyped-call]
        return total

    def mean(self, values: Tensor) -> Tensor:
        return self.total(self.weighted(values.mean()))

    def noise(self, shape: tuple[int, int], generator: Generator) -> Tensor:
        return super().noise((self._batch_rows, shape[1]), generator)[self._rows]

    def weighted(self, loss: Tensor) -> Tensor:
        return loss * self._fraction

    def summed(
        self, gradients: Gradients, loss: Tensor, parameters: Sequence[Tensor]
    ) -> tuple[Gradients, Tensor]:
        if self._own_code:
            used = self.count([index in gradients for index in range(len(parameters))])
            gradients = {
                index: gradients[index] if index in gradients else torch.zeros_like(parameter)
                for index, parameter in itertools.compress(enumerate(parameters), used)
            }
        with torch.no_grad():  # in one collective, since each has a cost of its own
            own = [*gradients.values(), loss.float()]
            self._group.sum_(joined := torch.cat([each.flatten() for each in own]))
            *parts, total = map(_shaped_like, own, joined.split([each.numel() for each in own]))
        return dict(zip(gradients, parts, strict=True)), total

    def figures(self, own: dict[str, Tensor], logged: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self._group.sum_(means := self.weighted(torch.stack([v.double() for v in own.values()])))
        figures = {key: mean.to(own[key].dtype) for key, mean in zip(own, means, strict=True)}
        return figures | self._logged_means(logged) if self._own_code else figures

    def rows_in(self, count: int) -> int:
        return len(range(count)[self._rows])

    def choose(self, index: Array, starts: Firsts) -> Array:
        firsts = None
        if (known := starts()) is not None:  # a sequence that was cut would lose its memory
            firsts = np.flatnonzero(
                np.isin(index, known) | (np.diff(index, prepend=index[:1]) != 1)
            )
        self._take(own := self._part(len(index), firsts), len(index))
        return index[own] if self._fraction else index[:1]  # which then weighs nothing

    def across(
        self, compute: Callable[[slice], list[Tensor]], count: int, firsts: Firsts
    ) -> list[Tensor]:
        own = self._part(count, firsts())
        rows, wholes = own.stop - own.start, []
        for part in compute(own if rows else slice(0, 1)):
            wholes.append(whole := part.new_zeros(count, *part.shape[1:]))
            whole[own] = part[:rows]
            self._group.sum_(whole)
        return wholes

    def count(self, flags: Sequence[bool]) -> list[int]:
        return self._totals(list(map(int, flags)), torch.int32)

    def _part(self, count: int, firsts: Array | None) -> slice:
        """About an even share of `count` rows, from one of `firsts` to another."""
        rank, size = self._group.rank, self._group.size
        bounds = [rank * count // size, (rank + 1) * count // size]
        if firsts is not None:
            cuts = np.append(firsts, count)
            if len(firsts) >= size:  # by their number, so that each learner has one
                bounds = [cuts[at * len(firsts) // size] for at in (rank, rank + 1)]
            else:
                bounds = [cuts[min(at, len(firsts))] for at in (rank, rank + 1)]
        return slice(*map(int, bounds))

    def _take(self, rows: slice, count: int) -> None:
        self._rows, self._fraction = rows, (rows.stop - rows.start) / count

    def _logged_means(self, logged: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each key's mean over the rows of the learners that have logged it."""
        if self.count([not logged.keys() <= set(self._logged)])[0]:
            self._logged = sorted({*self._logged, *self._keys_of_all(list(logged))})
        if not self._logged:
            return {}
        sums = [[float(logged.get(key, 0)), key in logged] for key in self._logged]
        totals = self._totals(np.multiply(sums, self._fraction).tolist(), torch.float64)
        return {
            key: torch.tensor(total / weight, dtype=torch.float64)
            for key, (total, weight) in zip(self._logged, totals, strict=True)
            if weight
        }

    def _keys_of_all(self, keys: list[str]) -> list[str]:
        group, text = self._group, json.dumps(keys).encode()
        is_own = [rank == group.rank for rank in range(group.size)]
        lengths = self._totals([len(text) * own for own in is_own], torch.int32)
        table = [list((text * own).ljust(max(lengths), b"\0")) for own in is_own]
        texts = (bytes(row).rstrip(b"\0") for row in self._totals(table, torch.uint8))
        return [key for each in texts for key in json.loads(each)]

    def _totals(self, numbers: list[Any], dtype: torch.dtype) -> list[Any]:
        """It waits for a GPU."""
        self._group.sum_(tensor := torch.tensor(numbers, dtype=dtype, device=self._group.device))
        return tensor.tolist()


class _Total(torch.autograd.Function):
    """Every learner's loss depends on the sum, so the gradient is a sum too."""

    @staticmethod
    def forward(context: Any, values: Tensor, group: Collectives) -> Tensor:
        context.group = group
        group.sum_(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        context.group.sum_(total := gradients[0].clone(memory_format=torch.contiguous_format))
        return total, None


def _shaped_like(example: Tensor, flat: Tensor) -> Tensor:
    """Also in its dtype and its order in memory, which fused Adam needs."""
    if example.is_contiguous() and example.dtype == flat.dtype:
        return flat.view(example.shape)
    return torch.empty_like(example).copy_(flat.view(example.shape))
