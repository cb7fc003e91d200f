"""Draws places in proportion to their masses, many at a time."""

import math

import numpy as np

from paceline_core.columns import Array

_FAN_OUT = 16  # few levels, since each costs a handful of numpy calls


class SumTree:
    """A mass for each place; 0 for one that is empty.

    A node is always summed afresh from its children, and never adjusted by a difference. So no
    rounding error builds up, however long the run and however unlike the masses.
    """

    def __init__(self, capacity: int) -> None:
        sizes = [capacity]
        while len(sizes) == 1 or sizes[-1] > 1:
            sizes.append(math.ceil(sizes[-1] / _FAN_OUT))
        # From the leaves to the root. A row of one level holds the children of a node of the next.
        self._sums = [np.zeros((math.ceil(size / _FAN_OUT), _FAN_OUT)) for size in sizes]
        self._minima = [self._sums[0], *(np.zeros(level.shape) for level in self._sums[1:])]

    @property
    def total(self) -> float:
        return float(self._sums[-1][0, 0])

    @property
    def lowest(self) -> float:
        """The lowest mass of a place that is not empty."""
        return float(self._minima[-1][0, 0])

    def masses(self, places: Array) -> Array:
        masses: Array = self._sums[0].ravel()[places]
        return masses

    def set(self, places: Array, masses: Array) -> None:
        """Masses must be positive and finite. Of several for one place, the last counts."""
        self._sums[0].ravel()[places] = masses
        nodes = places
        for level in range(1, len(self._sums)):
            nodes = np.unique(nodes // _FAN_OUT)
            self._sums[level].ravel()[nodes] = self._sums[level - 1][nodes].sum(axis=1)
            below = self._minima[level - 1][nodes]
            self._minima[level].ravel()[nodes] = below.min(1, where=below > 0, initial=np.inf)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """`count` places, independently. The tree must not be empty."""
        nodes = np.zeros(count, np.int64)
        for level in reversed(self._sums[:-1]):
            bounds = level[nodes].cumsum(axis=1)
            # A fresh draw below these very bounds: no rounding can lead to an empty child.
            target = rng.random((count, 1)) * bounds[:, -1:]
            nodes = nodes * _FAN_OUT + (bounds > target).argmax(axis=1)
        return nodes
