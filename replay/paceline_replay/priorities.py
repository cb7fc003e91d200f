"""The priority of each row in one shard's store."""

import numpy as np

from paceline_core.columns import Array
from paceline_protos.v1.replay_pb2 import PrioritySummary
from paceline_replay.sum_tree import SumTree

_LARGEST_ERROR = float(np.finfo(np.float32).max)  # so that no sum of priorities overflows


class Priorities:
    """Follows the store's row ring. Row ids count from the first. Not thread-safe."""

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
        """A row that has been overwritten since it was drawn is passed over."""
        valid, masses = self._priorities_of(errors)
        self._set(ids[valid], masses)

    def hear_of(self, highest: float) -> None:
        """Takes in the highest priority of the other shards."""
        self.highest = max(self.highest, highest)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """The ids of `count` rows, drawn in proportion to their priorities; and those."""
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
