"""Two figures of a training round: how good its values were, and how much of it was clipped."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from paceline_learner.parallel.share import ALONE


class Diagnostics:
    """Gathers them in place, so that a captured update can add to them."""

    SAVED: ClassVar = {"values": "values"}  # as numbers, since a saved tensor must be finite
    learner_share = ALONE

    def __init__(self, device: torch.device) -> None:
        self._explained = torch.full((), math.nan, device=device)
        self._clipped = torch.zeros((), device=device)  # the sum of the updates' fractions
        self._updates = torch.zeros((), device=device)

    @property
    def values(self) -> list[float]:
        return [each.item() for each in (self._explained, self._clipped, self._updates)]

    @values.setter
    def values(self, saved: list[float]) -> None:
        for each, value in zip((self._explained, self._clipped, self._updates), saved, strict=True):
            each.fill_(value)

    @torch.no_grad()
    def note_targets(self, value: Tensor, target: Tensor) -> None:
        """Both are [N], for a whole round. Targets that are all equal leave nothing to explain."""
        spread, missed = target.var(correction=0), (target - value).var(correction=0)
        self._explained.copy_(torch.where(spread > 0, 1 - missed / spread, math.nan))

    @torch.no_grad()
    def note_ratios(self, log_prob: Tensor, old_log_prob: Tensor, clip: Tensor) -> None:
        """The log-probabilities are [B], of one update."""
        self._clipped += self.learner_share.mean(
            ((log_prob - old_log_prob).expm1().abs() > clip).float()
        )
        self._updates += 1

    def take(self) -> dict[str, Tensor]:
        """The figures of the round that has ended."""
        figures = {
            "explained_variance": self._explained.clone(),
            "clip_fraction": self._clipped / self._updates.clamp(min=1),
        }
        self._clipped.zero_()
        self._updates.zero_()
        return figures
