"""The priority of each row in one shard's buffer, in a sum tree."""

import math

import numpy as np

from paceline_core.spaces.columns import Array
from paceline_protos.v1.replay_pb2 import PrioritySummary

PRIORITY_BYTES_PER_ROW = 10  # a double, and its share of the tree above it

_FAN_OUT = 16  # few levels, since each costs a handful of numpy calls
_MOST_SEARCHED = 8192  # a level this small is searched whole, and not from the root

_LARGEST_ERROR = float(np.finfo(np.float32).max)  # so that no sum of priorities overflows


class Priorities:
    """The priorities of a store's rows, whose ids count from its first row. Not thread-safe."""

    def __init__(self, capacity: int, alpha: float, eps: float) -> None:
        self._capacity = capacity
        self._alpha = alpha
        self._eps = eps
        self._tree = SumTree(capacity)
        self._rows_added = 0
        self.highest = 1.0
        self.refused = 0

    def add(self, count: int, errors: Array | None) -> None:
        """New rows get the priorities of their `errors`, or failing that the highest so far."""
        ids = np.arange(self._rows_added, self._rows_added + count)
        self._rows_added += count
        masses = np.full(count, self.highest)
        if errors is not None:
            valid, own = self._priorities_of(errors)
            masses[valid] = own
        self._set(ids, masses)

    def add_saved(self, masses: Array) -> None:
        """New rows, with the priorities that `masses_at` gave for them."""
        self._rows_added += len(masses)
        self._set(np.arange(self._rows_added - len(masses), self._rows_added), masses)

    def masses_at(self, places: Array) -> Array:
        return self._tree.masses(places)

    def update(self, ids: Array, errors: Array) -> None:
        """Sets priorities from errors, but not for rows overwritten since they were drawn."""
        valid, masses = self._priorities_of(errors)
        self._set(ids[valid], masses)

    def raise_highest(self, highest: float) -> None:
        """Takes in the highest priority of the other shards."""
        self.highest = max(self.highest, highest)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """The ids and priorities of `count` rows, drawn in proportion to their priorities."""
        places = self._tree.draw(count, rng)
        newest = self._rows_added - 1
        return newest - (newest - places) % self._capacity, self._tree.masses(places)

    def summary(self) -> PrioritySummary:
        tree = self._tree
        return PrioritySummary(
            mass=tree.total, lowest=tree.lowest, highest=self.highest, refused=self.refused
        )

    def _priorities_of(self, errors: Array) -> tuple[Array, Array]:
        """Which errors are valid, and the priorities of those."""
        valid = (errors >= 0) & (errors <= _LARGEST_ERROR)
        self.refused += len(errors) - int(np.count_nonzero(valid))
        masses = (errors[valid].astype(np.float64) + self._eps) ** self._alpha
        self.highest = float(masses.max(initial=self.highest))
        return valid, masses

    def _set(self, ids: Array, masses: Array) -> None:
        held = (ids >= max(0, self._rows_added - self._capacity)) & (ids < self._rows_added)
        self._tree.set(ids[held] % self._capacity, masses[held])


def _children(level: Array, nodes: Array) -> Array:
    """A copy, [children, nodes]: numpy is far faster along a long axis than along a short one."""
    return level.take(nodes, axis=0).T.copy()


class SumTree:
    """Draws places in proportion to their masses, many at a time. An empty place has mass 0.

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
        self._searched_level = sum(size > _MOST_SEARCHED for size in sizes)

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
        nodes = np.sort(places)
        for level in range(1, len(self._sums)):
            nodes //= _FAN_OUT
            nodes = nodes[np.diff(nodes, prepend=-1) > 0]
            self._sums[level].ravel()[nodes] = _children(self._sums[level - 1], nodes).sum(axis=0)
            below = _children(self._minima[level - 1], nodes)
            below[below == 0] = np.inf
            self._minima[level].ravel()[nodes] = below.min(axis=0)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """`count` places, independently. The tree must not be empty."""
        # Each target is a fresh draw below its very bounds: no rounding leads to an empty node.
        *lower, top = self._sums[: self._searched_level + 1]
        bounds = top.ravel().cumsum()
        nodes: Array = bounds.searchsorted(rng.random(count) * bounds[-1], side="right")
        for level in reversed(lower):
            bounds = _children(level, nodes)
            for child in range(1, _FAN_OUT):
                bounds[child] += bounds[child - 1]
            nodes = nodes * _FAN_OUT + (bounds <= rng.random(count) * bounds[-1]).sum(axis=0)
        return nodes
