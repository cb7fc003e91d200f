"""gymnasium's spaces and their members, as the messages of simulator.proto."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from paceline_protos.v1 import simulator_pb2 as pb


def space_message(space: Space[Any]) -> pb.Space:
    if isinstance(space, spaces.Box):
        low, high = _compact(space.low), _compact(space.high)
        box = pb.BoxSpace(shape=space.shape, low=low, high=high, dtype=str(space.dtype))
        return pb.Space(box=box)
    if isinstance(space, spaces.Discrete):
        return pb.Space(discrete=pb.DiscreteSpace(n=int(space.n), start=int(space.start)))
    if isinstance(space, spaces.MultiDiscrete):
        n, start = space.nvec.ravel().tolist(), space.start.ravel().tolist()
        return pb.Space(multi_discrete=pb.MultiDiscreteSpace(n=n, start=start, shape=space.shape))
    if isinstance(space, spaces.MultiBinary):
        return pb.Space(multi_binary=pb.MultiBinarySpace(shape=space.shape))
    if isinstance(space, spaces.Tuple):
        return pb.Space(tuple=pb.CompositeSpace(parts=map(space_message, space.spaces)))
    if isinstance(space, spaces.Dict) and all(isinstance(key, str) for key in space.spaces):
        parts = map(space_message, space.spaces.values())
        return pb.Space(dict=pb.CompositeSpace(parts=parts, keys=space.spaces))
    raise ValueError(f"a simulator's spaces need a fixed size, and a Dict text keys: {space}")


def value_message(space: Space[Any], value: Any) -> pb.Value:
    """The run checks the numbers, so they are not rounded or wrapped into the space's dtype."""
    if isinstance(space, spaces.Dict):
        return pb.Value(parts=[value_message(own, value[key]) for key, own in space.items()])
    if isinstance(space, spaces.Tuple):
        return pb.Value(parts=[value_message(*each) for each in zip(space, value, strict=True)])
    if (array := np.asarray(value)).shape != space.shape:  # which a flat message would hide
        raise ValueError(f"an observation has shape {array.shape}, and its space is {space}")
    if isinstance(space, spaces.Box) and array.dtype == space.dtype:
        return pb.Value(data=array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return pb.Value(numbers=array.ravel().tolist())


def value_of(space: Space[Any], message: pb.Value) -> Any:
    if isinstance(space, spaces.Dict):
        return dict(zip(space, map(value_of, space.values(), message.parts), strict=True))
    if isinstance(space, spaces.Tuple):
        return tuple(map(value_of, space, message.parts))
    array = np.array(message.numbers).astype(space.dtype).reshape(space.shape or ())
    return array[()] if isinstance(space, spaces.Discrete) else array


def flat_mask(space: Space[Any], mask: Any) -> list[bool]:
    """A mask may be flat already, or nested as the action is, with None for a part left open."""
    if isinstance(space, spaces.Dict) and (mask is None or isinstance(mask, Mapping)):
        return [x for key, own in space.items() for x in flat_mask(own, (mask or {}).get(key))]
    if isinstance(space, spaces.Tuple) and (mask is None or _is_nested(mask)):
        each = zip(space, mask or [None] * len(space), strict=True)
        return [x for own, part in each for x in flat_mask(own, part)]
    if mask is None:
        return [True] * _options(space)
    if _is_nested(mask):
        return [x for part in mask for x in flat_mask(space, part)]
    return list(np.greater(mask, 0).ravel().tolist())


def numbers_in(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Those of an info, by paths such as `episode.r`."""
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{key}.")
        elif isinstance(value, numbers.Real | np.bool_):
            yield f"{prefix}{key}", float(value)
        elif isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
            yield f"{prefix}{key}", float(value.item())


def _is_nested(mask: Any) -> bool:
    return isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))


def _options(space: Space[Any]) -> int:
    if isinstance(space, spaces.Box):
        is_whole = space.low.dtype.kind != "f"
        return int((space.high.astype(float) - space.low + 1).sum()) if is_whole else 0
    return spaces.flatdim(space) * (2 if isinstance(space, spaces.MultiBinary) else 1)


def _compact(bounds: np.ndarray[Any, Any]) -> list[float]:
    flat = bounds.astype(np.float64).ravel()
    return list((flat[:1] if (flat == flat[:1]).all() else flat).tolist())
