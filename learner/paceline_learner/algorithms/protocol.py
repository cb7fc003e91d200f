"""What the learner needs from an algorithm."""

from typing import NamedTuple, Protocol

from torch import Tensor

from paceline_core.policy import Policy
from paceline_learner.batch import Batch


class Update(NamedTuple):
    """What one update found. Everything is detached, and stays on the device."""

    errors: Tensor  # [B]; each row's absolute distance from its target, for prioritized replay
    figures: dict[str, Tensor]  # losses and the like, as scalars


class Algorithm(Protocol):
    policy: Policy

    def update(self, batch: Batch, step: int) -> Update:
        """Trains once. `step` is the env step that earned this update, for schedules."""
