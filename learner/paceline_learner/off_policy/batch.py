"""What an off-policy algorithm trains on, and how it is made from the rows of replay."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline_core.columns import Columns
from paceline_core.fragment import DISCOUNT, NEXT, REWARD, WEIGHT
from paceline_core.networks import rows_of
from paceline_core.spaces import ACTION, MASK, Spaces
from paceline_core.stacks import NEW_FRAMES
from paceline_learner.training.devices import to_device


class Batch(NamedTuple):
    """B n-step transitions on the learner's device. Observations and actions are raw."""

    obs: dict[str, Tensor]  # [B, ...] for each leaf, stacked; and any mask
    action: Tensor  # [B, ...]
    reward: Tensor  # [B]; the discounted sum over the window
    discount: Tensor  # [B]; gamma to the window's length, or 0 if it ends in termination
    next_obs: dict[str, Tensor]  # after the window; at an episode's end, its true last observation
    weight: Tensor  # [B]; importance weights, which are 1 in uniform replay


def make_batches(
    rows: Columns, batch_rows: int, spaces: Spaces, device: torch.device
) -> list[Batch]:
    """Moves the rows of several batches to the device in one go, and splits them there."""

    def split_leaves(leaves: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        parts = zip(*(leaf.split(batch_rows) for leaf in leaves.values()), strict=True)
        return [dict(zip(leaves, part, strict=True)) for part in parts]

    numbers = {WEIGHT: np.ones(len(rows[REWARD]))} | rows
    floats = {name: numbers[name].astype(np.float32) for name in (REWARD, DISCOUNT, WEIGHT)}
    moved, names = to_device(rows | floats, device), spaces.observation_layout
    obs, next_obs = ({name: moved[prefix + name] for name in names} for prefix in ("", NEXT))
    if NEW_FRAMES in rows:
        count = moved[NEW_FRAMES]
        next_obs |= {n: _advanced(obs[n], next_obs[n], count) for n in obs if n != MASK}
    action, reward, discount, weight = (moved[name].split(batch_rows) for name in (ACTION, *floats))
    return list(
        map(Batch, split_leaves(obs), action, reward, discount, split_leaves(next_obs), weight)
    )


def _advanced(stack: Tensor, new: Tensor, count: Tensor) -> Tensor:
    """The stacks [B, K, ...] once the first `count` [B] of the `new` frames have come in."""
    frames = torch.cat([stack, new], dim=1)
    rows, room = frames.shape[:2]
    firsts = torch.arange(rows, device=count.device) * room + count
    index = firsts[:, None] + torch.arange(stack.shape[1], device=count.device)
    return rows_of(frames.flatten(0, 1), index.flatten()).view(stack.shape)
