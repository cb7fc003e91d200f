"""What an off-policy algorithm trains on, and how it is made from raw rows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from paceline_core.columns import Array, Columns
from paceline_core.fragment import NEXT, REWARD, TERMINATED
from paceline_core.spaces import ACTION, Spaces


@dataclass(frozen=True)
class Batch:
    """B transitions on the learner's device. Observations and actions are raw."""

    obs: dict[str, Tensor]  # [B, ...] for each leaf
    action: Tensor  # [B, ...]
    reward: Tensor  # [B]
    discount: Tensor  # [B]; 0 where the episode terminated, but not where it was truncated
    next_obs: dict[str, Tensor]  # at an episode's end, its true last observation


def make_batches(
    rows: Columns, batch_rows: int, spaces: Spaces, gamma: float, device: torch.device
) -> list[Batch]:
    """Moves the rows of several batches to the device in one go, and splits them there."""

    def split(column: Array) -> tuple[Tensor, ...]:
        return torch.split(torch.from_numpy(column).to(device), batch_rows)

    def split_leaves(prefix: str) -> list[dict[str, Tensor]]:
        names = spaces.observation.leaves
        parts = zip(*(split(rows[prefix + name]) for name in names), strict=True)
        return [dict(zip(names, part, strict=True)) for part in parts]

    reward = rows[REWARD].astype(np.float32)
    discount = np.where(rows[TERMINATED], np.float32(0), np.float32(gamma))
    fields = split_leaves(""), split(rows[ACTION]), split(reward), split(discount)
    return list(map(Batch, *fields, split_leaves(NEXT)))
