"""Action masks, from the forms that envs give them in to one bool for each option.

The options are those of the action's choices, in the order of its leaves. A Box of floats has none.
A mask lists them all, or is nested as the action is, and may then leave out any part.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from paceline_core.errors import BadValueError
from paceline_core.spaces.columns import Array
from paceline_core.spaces.leaves import Box, Leaf
from paceline_core.spaces.nesting import Branch, names_in

MASK = "action_mask"  # the key that envs give it under, and its column


class Piece(NamedTuple):
    """What a mask says of one part of an action."""

    given: Any  # None allows every option
    options: int
    names: list[str]  # of the leaves that an error names


def pieces_of(mask: Any, part: Branch | str, leaves: Mapping[str, Leaf]) -> Iterator[Piece]:
    """Follows `mask` into the action for as far as it is nested alike."""
    if isinstance(part, Branch) and (inner := _by_part(mask, part)) is not None:
        for given, each in zip(inner, part.parts, strict=True):
            yield from pieces_of(given, each, leaves)
    else:
        names = names_in(part)
        choices = [name for name in names if not isinstance(leaves[name], Box)]
        yield Piece(mask, sum(leaves[name].size for name in choices), choices or names)


def _by_part(mask: Any, branch: Branch) -> Sequence[Any] | None:
    if branch.keys is not None and isinstance(mask, Mapping):
        if stray := [key for key in mask if key not in branch.keys]:
            raise BadValueError(f"{MASK} has the key {stray[0]!r}, which the action has not")
        return [mask.get(key) for key in branch.keys]
    if branch.keys is None and isinstance(mask, tuple | list) and len(mask) == len(branch.parts):
        return None if all(map(_is_entry, mask)) else mask
    return None


def _is_entry(part: Any) -> bool:
    return isinstance(part, int | float | np.number | np.bool_)


def allowed_by(mask: Any, options: int, names: Sequence[str] = ()) -> Array:
    """bool [options], for the leaves that are named or for the whole action."""
    allowed = np.ones(options, bool) if mask is None else _flat(mask)
    if allowed.size != options:
        wanted = f"one for each of the {options} options of {', '.join(names) or 'its actions'}"
        if not options:
            wanted = f"None, since {', '.join(names)} is continuous"
        raise BadValueError(
            f"{MASK}, or action_masks(), has {allowed.size} entries, and not {wanted}"
        )
    return allowed


def _flat(mask: Any) -> Array:
    """gymnasium's masks of a MultiDiscrete are tuples, with an array for each choice."""
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flat(part) for part in mask])
    try:
        allowed: Array = np.greater(mask, 0)
    except TypeError:
        problem = f"must hold numbers, or be nested as the action is: {mask!r:.80}"
        raise BadValueError(f"{MASK} {problem}") from None
    return allowed.ravel()


def leaves_each_an_option(mask: Array, choice_sizes: Sequence[int]) -> bool:
    firsts = [*accumulate(choice_sizes[:-1], initial=0)]
    return bool(np.logical_or.reduceat(mask, firsts).all())
