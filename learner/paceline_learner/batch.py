"""What an off-policy algorithm trains on, and how it is made from the rows of replay."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from paceline_core.columns import Array, Columns
from paceline_core.fragment import DISCOUNT, NEXT, REWARD, WEIGHT
from paceline_core.spaces import ACTION, Spaces


@dataclass(frozen=True)
class Batch:
    """B n-step transitions on the learner's device. Observations and actions are raw."""

    obs: dict[str, Tensor]  # [B, ...] for each leaf
    action: Tensor  # [B, ...]
    reward: Tensor  # [B]; the discounted sum over the window
    discount: Tensor  # [B]; gamma to the window's length, or 0 if it ends in termination
    next_obs: dict[str, Tensor]  # after the window; at an episode's end, its true last observation
    weight: Tensor  # [B]; importance weights, which are 1 in uniform replay


def make_batches(
    rows: Columns, batch_rows: int, spaces: Spaces, device: torch.device
) -> list[Batch]:
    """Moves the rows of several batches to the device in one go, and splits them there."""

    def split(column: Array) -> tuple[Tensor, ...]:
        return torch.split(torch.from_numpy(column).to(device), batch_rows)

    def split_leaves(prefix: str) -> list[dict[str, Tensor]]:
        names = spaces.observation.leaves
        parts = zip(*(split(rows[prefix + name]) for name in names), strict=True)
        return [dict(zip(names, part, strict=True)) for part in parts]

    numbers = rows[REWARD], rows[DISCOUNT], rows.get(WEIGHT, np.ones(len(rows[REWARD])))
    reward, discount, weight = (split(column.astype(np.float32)) for column in numbers)
    obs, next_obs = split_leaves(""), split_leaves(NEXT)
    return list(map(Batch, obs, split(rows[ACTION]), reward, discount, next_obs, weight))
