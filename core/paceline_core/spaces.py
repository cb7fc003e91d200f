"""The space codec: gymnasium spaces as plain data, and their values as columns.

Everything past the envs sees a space as named leaves, one column each. A Box or a Discrete is one
leaf. Nested spaces need only give `SpaceCodec` more leaves.
"""

import math
from typing import Annotated, Any, Literal, Self

import gymnasium
import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from paceline_core.columns import Array, Columns, ColumnType
from paceline_core.errors import InputError

OBS = "obs"
ACTION = "action"


class PlainData(BaseModel):
    """Immutable, comparable, and the same after a trip through JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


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

    def uniform(self, rng: np.random.Generator, count: int) -> Array:
        """[count] members."""
        return rng.integers(self.start, self.start + self.size, count).astype(self.dtype)


Leaf = Annotated[Box | Discrete, Field(discriminator="kind")]


class SpaceCodec(PlainData):
    """Turns the values of one space into columns and back. Values stay raw, offsets included."""

    leaves: dict[str, Leaf]  # by column name

    @classmethod
    def of(cls, space: gymnasium.Space[Any], name: str) -> Self:
        return cls(leaves={name: _describe(space, name)})

    @property
    def layout(self) -> dict[str, ColumnType]:
        return {name: ColumnType(leaf.dtype, leaf.shape) for name, leaf in self.leaves.items()}

    @property
    def size(self) -> int:
        """How many numbers a network needs for one value, with a Discrete as one-hot."""
        return sum(leaf.size for leaf in self.leaves.values())

    def flatten(self, value: Any) -> dict[str, Any]:
        """The leaves of one value, or of a batch of values."""
        (name,) = self.leaves
        return {name: value}

    def unflatten(self, columns: Columns) -> Any:
        """The value, or batch of values, whose leaves are in `columns`."""
        (name,) = self.leaves
        return columns[name]

    def check(self, value: Any, *leading: int) -> None:
        """Refuses what numpy would broadcast, round or wrap into a column without a word."""
        for name, leaf_value in self.flatten(value).items():
            leaf, array = self.leaves[name], np.asarray(leaf_value)
            if array.shape != (declared := (*leading, *leaf.shape)):
                raise ValueError(f"{name} has shape {array.shape}, but the env declares {declared}")
            converted = array.dtype != leaf.dtype and not leaf.dtype.startswith("float")
            if converted and (array.astype(leaf.dtype) != array).any():
                raise ValueError(f"{name} does not fit the {leaf.dtype} that the env declares")

    def uniform(self, rng: np.random.Generator, count: int) -> Columns:
        return {name: leaf.uniform(rng, count) for name, leaf in self.leaves.items()}


class Spaces(PlainData):
    """What one env observes and accepts."""

    observation: SpaceCodec
    action: SpaceCodec

    @classmethod
    def of(cls, observation: gymnasium.Space[Any], action: gymnasium.Space[Any]) -> Self:
        return cls(
            observation=SpaceCodec.of(observation, OBS), action=SpaceCodec.of(action, ACTION)
        )


def _describe(space: gymnasium.Space[Any], name: str) -> Box | Discrete:
    if isinstance(space, gymnasium.spaces.Discrete):
        return Discrete(dtype=str(space.dtype), size=int(space.n), start=int(space.start))
    if isinstance(space, gymnasium.spaces.Box):
        low, high = _compact(space.low), _compact(space.high)
        return Box(dtype=str(space.dtype), shape=space.shape, low=low, high=high)
    advice = "; gymnasium.wrappers.FlattenObservation makes a Box of it" if name == OBS else ""
    raise InputError(f"its {name} space is a {type(space).__name__}, not a Box or Discrete{advice}")


def _compact(bounds: Array) -> tuple[float, ...]:
    flat = bounds.astype(np.float64).ravel()
    return tuple((flat[:1] if (flat == flat[:1]).all() else flat).tolist())
