"""Named arrays that share their first axis: how all data is held, sent and stored."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Columns = dict[str, Array]


@dataclass(frozen=True)
class ColumnType:
    """The dtype and shape of one row."""

    dtype: str
    shape: tuple[int, ...] = ()

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)


Layout = Mapping[str, ColumnType]


def allocate(layout: Layout, *leading: int) -> Columns:
    """Zeroed columns of shape [*leading, ...]. Large ones take memory only as they are filled."""
    return {name: np.zeros((*leading, *kind.shape), kind.dtype) for name, kind in layout.items()}


def row_bytes(layout: Layout) -> int:
    return sum(kind.row_bytes for kind in layout.values())


def take(columns: Columns, rows: Any) -> Columns:
    """Every column indexed by `rows`."""
    return {name: column[rows] for name, column in columns.items()}


def concatenate(parts: Sequence[Columns]) -> Columns:
    """The rows of all parts, in new arrays."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def put(columns: Columns, rows: Any, values: Mapping[str, Any]) -> None:
    """Copies `values` into `rows` of the columns that they name."""
    for name, value in values.items():
        columns[name][rows] = value


def places_within(counts: Array) -> Array:
    """Where each row is in its stretch, for stretches this long: [2, 1] -> [0, 1, 0]."""
    firsts = np.repeat(np.cumsum(counts) - counts, counts)
    places: Array = np.arange(len(firsts)) - firsts
    return places


def equal_shares(rows: int, shards: int) -> list[int]:
    """The first shards get any spare."""
    return [rows // shards + (shard < rows % shards) for shard in range(shards)]
