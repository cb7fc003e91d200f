"""Infers spaces from the arrays of a file, for a run that has no env."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from paceline_core.data.fragment import NEXT, finite_mask
from paceline_core.errors import InputError
from paceline_core.spaces.codec import ACTION, MASK, OBS, Spaces
from paceline_core.spaces.columns import Array
from paceline_core.spaces.leaves import Discrete

_LOW, _HIGH, _COUNT = DECLARATIONS = ("action_low", "action_high", "num_actions")
_MOST_OPTIONS = 1 << 16

Read = Callable[[str], Array]


def infer_spaces(labels: Mapping[str, str], read: Read, rows: int) -> tuple[Spaces, str]:
    """The spaces, and a sentence that says what they are. `labels` has each array's own name."""

    def numbers(name: str) -> Array:
        array = read(name)
        if array.dtype.kind not in "biuf" or not array.size or array.shape[:1] != (rows,):
            found = f"{labels[name]} is {array.dtype} {array.shape}"
            raise InputError(f"{found}, and must be numbers with {rows:,} rows, as the rewards are")
        return array

    def observed(name: str) -> Space[Any]:
        both = [numbers(each) for each in (name, NEXT + name) if each in labels]
        return _observation_space(labels[name], both)

    if ACTION not in labels:
        raise InputError("its action has parts, so it needs an env to give their spaces")
    declared = {name: read(name) for name in DECLARATIONS if name in labels}
    for mask in (MASK, f"{OBS}/{MASK}"):
        if mask in labels:
            declared.setdefault(_COUNT, np.array(numbers(mask)[0].size))
    action = _action_space(labels[ACTION], numbers(ACTION), declared)
    found = Spaces.of(_nested(OBS, labels, observed), action).given(labels)
    leaves = found.observation.leaves | found.action.leaves
    note = "Its spaces are inferred from its values: " + ", ".join(
        f"{n} is {leaf}" for n, leaf in leaves.items()
    )
    if any(isinstance(leaf, Discrete) for leaf in found.observation.leaves.values()):
        note += ". If the env has more Discrete observations than these, give it to this run"
    if declared:
        return found, f"{note}."
    arrays = f"arrays {_LOW} and {_HIGH}" if found.action.axes else f"array {_COUNT}"
    found = found.model_copy(update={"actions_inferred": True})
    return found, f"{note}. To set the actions yourself, give an env, or add the {arrays}."


def _nested(name: str, names: Collection[str], leaf: Callable[[str], Space[Any]]) -> Space[Any]:
    """Parts that are named 0, 1 and so on make a Tuple, and any others a Dict."""
    if name in names:
        return leaf(name)
    inside = (each.removeprefix(f"{name}/") for each in names if each.startswith(f"{name}/"))
    keys = {each.partition("/")[0] for each in inside}
    if keys == set(map(str, range(len(keys)))):
        return spaces.Tuple(_nested(f"{name}/{key}", names, leaf) for key in range(len(keys)))
    return spaces.Dict({key: _nested(f"{name}/{key}", names, leaf) for key in keys})


def _observation_space(label: str, arrays: list[Array]) -> Space[Any]:
    """One whole number is a category. All else is a Box, as wide as its dtype."""
    dtype, shape = arrays[0].dtype, arrays[0].shape[1:]
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, np.float64 if dtype.itemsize > 4 else np.float32)
    if not shape:
        return _discrete(label, arrays)
    if dtype.kind == "b":
        return spaces.MultiBinary(shape)
    return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)


def _action_space(label: str, actions: Array, declared: Mapping[str, Array]) -> Space[Any]:
    if _LOW in declared or _HIGH in declared:
        return _declared_box(actions.shape[1:] or (1,), declared)
    if _COUNT in declared:
        count = declared[_COUNT]
        if count.size != 1 or count.item() not in range(1, _MOST_OPTIONS + 1):
            raise InputError(f"{_COUNT} must be one whole number, from 1 to {_MOST_OPTIONS:,}")
        return spaces.Discrete(int(count.item()))
    if actions.dtype.kind == "f":
        return _box_around(actions.reshape(len(actions), *(actions.shape[1:] or (1,))))
    if actions.size > len(actions):
        advice = "save continuous actions as floats, and one-hot ones as their indices"
        raise InputError(f"{label} has several whole numbers in a row; {advice}")
    return _discrete(label, [actions])


def _declared_box(shape: tuple[int, ...], declared: Mapping[str, Array]) -> Space[Any]:
    try:
        low, high = (np.full(shape, declared[name], np.float32) for name in (_LOW, _HIGH))
        return spaces.Box(low, high)
    except (KeyError, ValueError):
        form = f"each one number or of shape {shape}, and the first below the second"
        raise InputError(f"it needs both {_LOW} and {_HIGH}, {form}") from None


def _box_around(actions: Array) -> Space[Any]:
    """The range of each axis, rounded outwards, so that -1.9993 to 1.9998 becomes -2 to 2.

    A wider guess would let the policy do what the data never did.
    """
    sound = finite_mask(actions)  # the checks name the rows of the rest
    low = actions.min(0, initial=np.inf, where=sound).astype(np.float64)
    high = actions.max(0, initial=-np.inf, where=sound).astype(np.float64)
    low, high = (np.where(sound.any(0), each, 0) for each in (low, high))
    span = np.where(high > low, high - low, np.maximum(np.abs(high), 1))
    step = 10 ** (np.floor(np.log10(span)) - 1)
    first = _rounded_down(low, step)
    last = np.where(high > low, -_rounded_down(-high, step), first + step)
    return spaces.Box(first.astype(np.float32), last.astype(np.float32))


def _rounded_down(values: Array, step: Array) -> Array:
    """To a multiple of `step`, as float32 sees it: its 0.3 is a little over 0.3."""
    nearest = np.round(values / step) * step
    above = nearest.astype(np.float32) > values.astype(np.float32)
    rounded: Array = nearest - step * above
    return rounded


def _discrete(label: str, arrays: list[Array]) -> Space[Any]:
    start = min(0, *(int(each.min()) for each in arrays))
    last = max(int(each.max()) for each in arrays)
    if last - start >= _MOST_OPTIONS:
        raise InputError(
            f"{label} holds whole numbers from {start:,} to {last:,}, which are too many to be "
            "categories; number those from 0, or save quantities as floats"
        )
    return spaces.Discrete(last - start + 1, start=start)
