"""Action masks, from the forms in which envs give them to one: bool [options]."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline_core.columns import Array, Columns
from paceline_core.errors import BadValueError
from paceline_core.leaves import Box
from paceline_core.spaces import MASK, Spaces


def observation_columns(
    spaces: Spaces, obs: Any, info: Mapping[str, Any], final: bool = False
) -> Columns:
    """One observation's leaves, and its mask. Nothing is chosen from a `final` one."""
    columns = spaces.observation.arrays(obs)
    if spaces.mask_source is None:
        if MASK in info and spaces.can_be_masked:
            raise BadValueError(
                f"this info has an {MASK}, so that of every reset must have one too"
            )
        return columns
    given = (obs if spaces.mask_source == "obs" else info).get(MASK)
    if given is None and not final:
        raise BadValueError(f"the env gave an {MASK} at first, so it must give one at every step")
    mask = np.ones(spaces.action.size, bool) if given is None else _flat(given)
    if mask.size != spaces.action.size:
        options = f"one for each of the {spaces.action.size} options of its actions"
        raise BadValueError(
            f"{MASK}, or action_masks(), has {mask.size} entries, and not {options}"
        )
    if not final and not _leaves_a_choice(spaces, mask):
        raise BadValueError(f"{MASK} allows no action, though the episode goes on")
    return columns | {MASK: mask}


def _flat(mask: Any) -> Array:
    """gymnasium's masks of a MultiDiscrete are tuples, with an array for each choice."""
    if isinstance(mask, tuple | list) and not np.isscalar(mask[0]):
        return np.concatenate([_flat(part) for part in mask])
    allowed: Array = np.greater(mask, 0)
    return allowed.ravel()


def _leaves_a_choice(spaces: Spaces, mask: Array) -> bool:
    action = spaces.action_leaf
    assert not isinstance(action, Box)
    return bool(np.logical_or.reduceat(mask, np.cumsum([0, *action.sizes[:-1]])).all())
