"""Finds the numbers that would ruin training."""

from typing import NamedTuple

import numpy as np

from paceline_core.columns import Array
from paceline_core.fragment import ACTION_VALUE, VALUE, Experience

_LARGEST = np.finfo(np.float32).max  # networks compute in float32, where more is infinite


class NotFinite(NamedTuple):
    column: str
    step: int
    episode_id: int
    value: float

    def __str__(self) -> str:
        where = f"{self.column} is not finite at step {self.step} of episode {self.episode_id}"
        return f"{where}: {self.value:g} overflows float32" if np.isfinite(self.value) else where


def is_finite(column: Array) -> bool:
    return column.dtype.kind != "f" or np.count_nonzero(finite_places(column)) == column.size


def find_not_finite(experience: Experience) -> list[NotFinite]:
    """The first NaN or infinity of each column. Priorities see to the workers' own estimates."""
    slices, found = experience.slices, []
    for columns, closing_rows in ((experience.observations, 1), (experience.steps, 0)):
        for name, column in columns.items():
            if name in (VALUE, ACTION_VALUE) or is_finite(column):
                continue
            row, *_ = place = tuple(np.argwhere(~finite_places(column))[0])
            rows = slices.step_rows + closing_rows
            starts = np.cumsum(rows) - rows
            index = np.searchsorted(starts, row, side="right") - 1
            step = slices.first_step[index] - slices.context[index] + row - starts[index]
            episode_id = int(slices.episode_id[index])
            found.append(NotFinite(name, int(step), episode_id, float(column[place])))
    return found


def finite_places(column: Array) -> Array:
    finite: Array = np.isfinite(column) if column.itemsize <= 4 else np.abs(column) <= _LARGEST
    return finite
