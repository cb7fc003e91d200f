"""The spaces that hold one array, as plain data."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from paceline_core.columns import Array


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

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def starts(self) -> tuple[int, ...]:
        return (self.start,)

    def uniform(self, rng: np.random.Generator, count: int, mask: Array | None = None) -> Array:
        """[count] members, each one that its row of `mask` [count, size] allows."""
        if mask is None:
            return rng.integers(self.start, self.start + self.size, count).astype(self.dtype)
        index: Array = np.where(mask, rng.random(mask.shape), -1).argmax(axis=1)
        return (index + self.start).astype(self.dtype)


class MultiDiscrete(PlainData):
    """Several choices at once. A MultiBinary action is one of these, with two options in each."""

    kind: Literal["multi_discrete"] = "multi_discrete"
    dtype: str
    shape: tuple[int, ...]
    sizes: tuple[int, ...]  # flattened
    starts: tuple[int, ...]

    @property
    def size(self) -> int:
        """The options of all choices together."""
        return sum(self.sizes)


Leaf = Annotated[Box | Discrete | MultiDiscrete, Field(discriminator="kind")]
