"""Reads and checks what simulators send, and writes their actions. Raises `BadValueError`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

from paceline_core.errors import BadValueError, InputError
from paceline_core.spaces.codec import ACTION, MASK, OBS, SpaceCodec, Spaces, observation_columns
from paceline_core.spaces.columns import Array, Columns, row_bytes
from paceline_core.spaces.leaves import Leaf
from paceline_core.spaces.nesting import Branch
from paceline_protos.v1 import simulator_pb2 as pb

LARGEST = 1e15  # sound weights may overflow on more, and one simulator would then end the run
MOST_REQUEST_BYTES = 16 << 20

_MOST_PARTS = 256  # of one space
_MOST_AXES = 8
_MOST_NUMBERS = 1 << 22  # of one space, with each option of a choice as one
_WHOLE = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = ["float32", "float64", "float16", "bool", *_WHOLE]


def declared_spaces(hello: pb.Hello) -> Spaces:
    observation = _SpaceReader().read(hello.observation_space, OBS)
    action = _SpaceReader().read(hello.action_space, ACTION)
    try:
        spaces = Spaces.of(observation, action)
    except InputError as error:
        raise BadValueError(str(error)) from None
    if (size := row_bytes(spaces.observation.layout)) >= MOST_REQUEST_BYTES:
        raise BadValueError(f"an {OBS} would take {size:,} bytes, more than a request can carry")
    if hello.action_masks and (spaces.mask_source or not spaces.can_be_masked):
        why = f"the obs has its own {MASK}" if spaces.mask_source else "no action is a choice"
        raise BadValueError(f"action_masks must be false, since {why}")
    return spaces.given({MASK: None}) if hello.action_masks else spaces


def observation_of(spaces: Spaces, shown: pb.Reset | pb.Step, final: bool = False) -> Columns:
    codec, mask = spaces.observation, shown.action_mask
    if mask and spaces.mask_source != "info":
        raise BadValueError(f"it has an {MASK}, though its hello declared no action_masks")
    if not (mask or final) and spaces.mask_source == "info":
        raise BadValueError(f"it lacks an {MASK}, though its hello declared action_masks")
    leaves = dict(_arrays(codec, _root(codec), shown.observation, OBS))
    codec.check_choices(leaves)
    if not spaces.mask_source:
        return leaves
    info = {MASK: np.array(mask)} if mask else {}
    return observation_columns(spaces, codec.unflatten(leaves), info, final)


def reward_of(step: pb.Step) -> float:
    if not abs(step.reward) <= LARGEST:
        raise BadValueError(f"the reward is {step.reward:g}; it must be within {LARGEST:g} of 0")
    return step.reward


def action_message(codec: SpaceCodec, action: Columns, number: int) -> pb.PlayResponse:
    def value(part: Branch | str) -> pb.Value:
        if isinstance(part, str):
            return pb.Value(numbers=action[part].ravel().tolist())
        return pb.Value(parts=map(value, part.parts))

    return pb.PlayResponse(action=pb.Action(number=number, value=value(_root(codec))))


def _root(codec: SpaceCodec) -> Branch | str:
    return codec.nesting or next(iter(codec.leaves))


def _arrays(
    codec: SpaceCodec, part: Branch | str, value: pb.Value, name: str
) -> Iterator[tuple[str, Array]]:
    if isinstance(part, str):
        yield part, _array(part, codec.leaves[part], value)
        return
    if len(value.parts) != len(part.parts) or value.numbers or value.data:
        wanted = f"{len(part.parts)} parts and nothing else"
        raise BadValueError(f"{name} must have {wanted}, and it has {len(value.parts)} parts")
    keys = part.keys or range(len(part.parts))
    for key, inner, own in zip(keys, part.parts, value.parts, strict=True):
        yield from _arrays(codec, inner, own, f"{name}/{key}")


def _array(name: str, leaf: Leaf, value: pb.Value) -> Array:
    dtype, count, data = np.dtype(leaf.dtype), math.prod(leaf.shape), value.data
    if value.parts or (data and value.numbers):
        raise BadValueError(f"{name} must have either numbers or data, and no parts")
    unit = "bytes" if data else "numbers"
    wanted = count * dtype.itemsize if data else count
    if (found := len(data or value.numbers)) != wanted:
        raise BadValueError(f"{name} has {found:,} {unit}, and its {leaf} has {wanted:,}")
    if data:
        given = np.frombuffer(data, np.uint8 if dtype.kind == "b" else dtype.newbyteorder("<"))
    else:
        given = np.fromiter(value.numbers, np.float64, count)
    with np.errstate(invalid="ignore", over="ignore"):
        array = given.astype(dtype, copy=False)
        fits = np.isfinite(array) if dtype.kind == "f" else array == given
    if dtype.itemsize > 2:
        fits &= (array >= -LARGEST) & (array <= LARGEST)
    if np.count_nonzero(fits) < count:
        rule = f"a finite {dtype} within {LARGEST:g} of 0"
        raise BadValueError(f"{name} holds {given[fits.argmin()]:g}, which is not {rule}")
    return array.reshape(leaf.shape)


class _SpaceReader:
    """Reads one space. It checks each size before anything of that size is made."""

    def __init__(self) -> None:
        self._parts = self._numbers = 0

    def read(self, space: pb.Space, name: str) -> gymnasium.Space[Any]:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise BadValueError(f"a space may have at most {_MOST_PARTS} parts")
        if (kind := space.WhichOneof("kind")) in ("dict", "tuple"):
            return self._composite(getattr(space, kind), name, named=kind == "dict")
        try:
            return self._leaf(space)
        except (ValueError, AssertionError) as error:  # gymnasium's checks raise either
            raise BadValueError(f"the {name} space is malformed: {error!s:.300}") from None

    def _composite(self, space: pb.CompositeSpace, name: str, named: bool) -> gymnasium.Space[Any]:
        keys, count = list(space.keys), len(space.parts)
        if not count or len(keys) != count * named or len(set(keys) - {""}) < len(keys):
            wanted = "a key of its own for each" if named else "no keys"
            raise BadValueError(f"the {name} space must have parts, and {wanted}")
        each = zip(keys or range(count), space.parts, strict=True)
        parts = [self.read(part, f"{name}/{key}") for key, part in each]
        if named:  # as pairs, which gymnasium leaves in their order
            return gymnasium.spaces.Dict(list(zip(keys, parts, strict=True)))
        return gymnasium.spaces.Tuple(parts)

    def _leaf(self, space: pb.Space) -> gymnasium.Space[Any]:
        match space.WhichOneof("kind"):
            case "box":
                return self._box(space.box)
            case "discrete":
                self._count(space.discrete.n)
                return gymnasium.spaces.Discrete(space.discrete.n, start=space.discrete.start)
            case "multi_discrete":
                own = space.multi_discrete
                self._count(sum(own.n))
                sizes = np.reshape(own.n, list(own.shape) or -1)
                start = np.reshape(own.start, sizes.shape) if own.start else None
                return gymnasium.spaces.MultiDiscrete(sizes, start=start)
            case "multi_binary":
                return gymnasium.spaces.MultiBinary(self._shape(space.multi_binary.shape))
        raise ValueError("it is missing, or of no kind")

    def _box(self, box: pb.BoxSpace) -> gymnasium.spaces.Box:
        if (name := box.dtype or "float32") not in _DTYPES:
            raise ValueError(f"its dtype must be one of {', '.join(_DTYPES)}")
        shape, dtype = self._shape(box.shape), np.dtype(name)
        widest: tuple[float, float] = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
        if name in _WHOLE:
            widest = np.iinfo(dtype).min, np.iinfo(dtype).max
        low, high = (
            _bounds(given, np.full(shape, limit, dtype), widest)
            for given, limit in zip((box.low, box.high), widest, strict=True)
        )
        return gymnasium.spaces.Box(low, high, shape, dtype.type)

    def _shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if len(shape) > _MOST_AXES:
            raise ValueError(f"it may have at most {_MOST_AXES} axes")
        self._count(math.prod(shape))
        return tuple(shape)

    def _count(self, numbers: int) -> None:
        self._numbers += numbers
        if not numbers or self._numbers > _MOST_NUMBERS:
            raise ValueError(f"a space must have from 1 to {_MOST_NUMBERS:,} numbers or options")


def _bounds(given: Sequence[float], bounds: Array, widest: tuple[float, float]) -> Array:
    """Fills `bounds`, which holds the dtype's own limit, with those that are given."""
    if len(given) not in (0, 1, bounds.size):
        raise ValueError(f"low and high must each have 0, 1 or {bounds.size:,} numbers")
    if given:
        numbers = np.resize(np.array(given), bounds.shape)
        if np.isnan(numbers).any():
            raise ValueError("a bound is NaN")
        # A double cannot hold the limits of the 64-bit integers, so those are left as they are.
        inner = np.clip(numbers, float(widest[0]), float(widest[1]))
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(bounds, inner, "unsafe", where=inner != bounds.astype(np.float64))
    return bounds
