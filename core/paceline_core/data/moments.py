"""The mean and variance of many vectors, gathered piece by piece."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from paceline_core.data.state import State
from paceline_core.spaces.columns import Array


@dataclass(frozen=True)
class Moments:
    """The count, mean and variance of vectors of F numbers."""

    count: int
    mean: Array  # float64 [F]
    variance: Array  # float64 [F], of the population

    @classmethod
    def of(cls, rows: Array) -> Self:
        """`rows` is [N, F] of any dtype, with N at least 1."""
        return cls(len(rows), rows.mean(0, np.float64), rows.var(0, np.float64))

    @classmethod
    def of_leaves(cls, leaves: Iterable[Array]) -> Self:
        """Those of the leaves of N observations, [N, ...] each, side by side."""
        parts = [leaf.reshape(len(leaf), -1) for leaf in leaves]
        return cls.of(np.concatenate(parts, axis=1, dtype=np.float64))

    @classmethod
    def from_bytes(cls, count: int, data: bytes) -> Self:
        return cls(count, *np.frombuffer(data, "<f8").reshape(2, -1))

    def to_bytes(self) -> bytes:
        return np.array([self.mean, self.variance], "<f8").tobytes()

    @classmethod
    def from_state(cls, state: State | None) -> Self | None:
        return None if state is None else cls(**state)

    def merged(self, other: "Moments") -> "Moments":
        """Chan's update, which stays accurate where the mean dwarfs the spread."""
        count = self.count + other.count
        ours, theirs, gap = self.count / count, other.count / count, other.mean - self.mean
        variance = ours * self.variance + theirs * other.variance + ours * theirs * gap**2
        return Moments(count, self.mean + theirs * gap, variance)
