"""The leaves of a space: gymnasium's spaces that hold one array, as plain data."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from paceline_core.spaces.columns import Array

_MOST_SHOWN = 8


class PlainData(BaseModel):
    """Immutable, comparable, and the same after a trip through JSON."""

    model_config = ConfigDict(
        defer_build=True, frozen=True, extra="forbid", ser_json_inf_nan="constants"
    )


class Box(PlainData):
    kind: Literal["box"] = "box"
    dtype: str
    shape: tuple[int, ...]
    low: tuple[float, ...]  # flattened; one number where all axes agree, as in images
    high: tuple[float, ...]

    def __str__(self) -> str:
        return f"Box({_brief(self.low)}, {_brief(self.high)}, {self.shape}, {self.dtype})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bounds(self) -> tuple[Array, Array]:
        """Lowest and highest values, as float64 [size]."""
        return np.resize(self.low, self.size), np.resize(self.high, self.size)

    def uniform(self, rng: np.random.Generator, count: int) -> Array:
        """[count, *shape] members of a bounded space of floats."""
        drawn = rng.uniform(*self.bounds(), size=(count, self.size))
        return drawn.astype(self.dtype).reshape(count, *self.shape)


class Discrete(PlainData):
    kind: Literal["discrete"] = "discrete"
    dtype: str
    size: int
    start: int

    def __str__(self) -> str:
        start = f", start={self.start}" if self.start else ""
        return f"Discrete({self.size}{start}{_unless_int64(self.dtype)})"

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def starts(self) -> tuple[int, ...]:
        return (self.start,)

    def bounds(self) -> tuple[Array, Array]:
        return np.array([self.start]), np.array([self.start + self.size - 1])

    def uniform(self, rng: np.random.Generator, count: int, mask: Array | None = None) -> Array:
        """[count] members, each one that its row of `mask` [count, size] allows."""
        if mask is None:
            return rng.integers(self.start, self.start + self.size, count).astype(self.dtype)
        index: Array = np.where(mask, rng.random(mask.shape), -1).argmax(axis=1)
        return (index + self.start).astype(self.dtype)


class MultiDiscrete(PlainData):
    """Several choices at once. As actions, a MultiBinary and an integer Box are these too."""

    kind: Literal["multi_discrete"] = "multi_discrete"
    dtype: str
    shape: tuple[int, ...]
    sizes: tuple[int, ...]  # flattened
    starts: tuple[int, ...]

    def __str__(self) -> str:
        start = f", start={_brief(self.starts)}" if any(self.starts) else ""
        shape = f", shape={self.shape}" if len(self.shape) > 1 else ""
        return f"MultiDiscrete({_brief(self.sizes)}{start}{shape}{_unless_int64(self.dtype)})"

    @property
    def size(self) -> int:
        """The options of all choices together."""
        return sum(self.sizes)

    def bounds(self) -> tuple[Array, Array]:
        return np.array(self.starts), np.add(self.starts, self.sizes) - 1


Leaf = Annotated[Box | Discrete | MultiDiscrete, Field(discriminator="kind")]


def inside(leaf: Leaf, values: Array) -> Array:
    """For any number of values, which of their numbers are in bounds: bool [values, numbers]."""
    low, high = leaf.bounds()
    flat = values.reshape(-1, len(low) or 1)
    within: Array = (low <= flat) & (flat <= high)
    return within


def _brief(numbers: tuple[float, ...]) -> str:
    shown = ", ".join(f"{each:.7g}" for each in numbers[:_MOST_SHOWN])
    return shown if len(numbers) == 1 else f"[{shown}{', ...' * (len(numbers) > _MOST_SHOWN)}]"


def _unless_int64(dtype: str) -> str:
    return "" if dtype == "int64" else f", dtype={dtype}"
