"""Checks the observations and masks that a caller gives a policy, and makes columns of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline_actors.envs.infos import info_of_one
from paceline_core.data.fragment import finite_mask, is_finite
from paceline_core.errors import BadValueError
from paceline_core.spaces.codec import MASK, Spaces, observation_columns
from paceline_core.spaces.columns import Columns, allocate, put, take


def one_observation(spaces: Spaces, obs: Any, mask: Any) -> Columns:
    """A batch of one. Raises `ValueError`."""
    _require_mask_as_in_training(spaces, mask)
    return _checked(spaces, _row_by_row(spaces, [obs], [mask]))


def many_observations(spaces: Spaces, observations: Any, masks: Any) -> Columns:
    """From a list of observations, or from one whose leaves have a batch axis."""
    _require_mask_as_in_training(spaces, masks)
    codec = spaces.observation
    if not isinstance(observations, list):
        name, first = next(iter(codec.flatten(observations).items()))
        if len(shape := np.shape(first)) <= len(one := codec.leaves[name].shape):
            raise BadValueError(
                f"{name} has shape {shape}, and a batch needs an axis in front of {one}; "
                "`act` takes one observation"
            )
        leaves = codec.arrays(observations, count := shape[0])
        if spaces.mask_source is None:
            with np.errstate(over="ignore"):  # what overflows is refused as not finite
                put(columns := allocate(codec.layout, count), ..., leaves)
            return _checked(spaces, columns)
        observations = [codec.unflatten(take(leaves, row)) for row in range(count)]
    each_mask = _rows_of(masks, len(observations))
    return _checked(spaces, _row_by_row(spaces, observations, each_mask))


def _require_mask_as_in_training(spaces: Spaces, mask: Any) -> None:
    if (mask is not None) != (spaces.mask_source == "info"):
        how = "needs" if mask is None else "was trained without"
        masks = f"info[{MASK!r}] or env.action_masks()"
        raise ValueError(f"this policy {how} the second argument, {masks}")


def _rows_of(masks: Any, count: int) -> list[Any]:
    if masks is None:
        return [None] * count
    if not _has_rows(masks, count):
        raise BadValueError(f"{MASK} must hold a mask for each of the {count} observations")
    return [info_of_one({MASK: masks}, row)[MASK] for row in range(count)]


def _has_rows(masks: Any, count: int) -> bool:
    """A vector env's info holds dicts of masks as a dict of batches."""
    if isinstance(masks, Mapping):
        return all(part is None or _has_rows(part, count) for part in masks.values())
    return bool(np.iterable(masks)) and len(masks) == count


@np.errstate(over="ignore")
def _row_by_row(spaces: Spaces, observations: list[Any], masks: list[Any]) -> Columns:
    columns = allocate(spaces.observation_layout, len(observations))
    for row, (obs, mask) in enumerate(zip(observations, masks, strict=True)):
        try:
            put(
                columns, row, observation_columns(spaces, obs, {} if mask is None else {MASK: mask})
            )
        except BadValueError as error:
            raise BadValueError(f"{error}{_in_row(row, len(observations))}") from None
    return columns


def _checked(spaces: Spaces, columns: Columns) -> Columns:
    spaces.observation.check_choices(columns)
    for name, column in columns.items():
        if not is_finite(column):
            place = tuple(np.argwhere(~finite_mask(column))[0])
            where = _in_row(place[0], len(column))
            raise BadValueError(
                f"{name} is not finite as a float32: it holds {column[place]}{where}"
            )
    return columns


def _in_row(row: int, rows: int) -> str:
    return f", in row {row}" if rows > 1 else ""
