"""The scale that an off-policy algorithm gives rewards, from the returns of all steps so far."""

import math

import numpy as np
import torch
from torch import nn

from paceline_core.data.moments import Moments
from paceline_core.data.returns import ReturnSizes

_VARIANCE_FLOOR = 1e-8


class ReturnScale(nn.Module):
    """Gives returns a standard deviation of 1; or less, so that none has been past ±`limit`.

    The trainer hands it the statistics. It keeps them beside the critics, whose units they are.
    """

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.factor = nn.Buffer(torch.ones(()))
        self.statistics = nn.Buffer(torch.zeros(4, dtype=torch.float64))
        self._limit = limit

    def adopt(self, sizes: ReturnSizes) -> None:
        moments = sizes.moments
        numbers = np.array([moments.count, *moments.mean, *moments.variance, sizes.largest])
        self.statistics.copy_(torch.from_numpy(numbers), non_blocking=True)
        std = math.sqrt(moments.variance[0] + _VARIANCE_FLOOR)
        self.factor.fill_(1 / max(std, sizes.largest / self._limit))

    def sizes(self) -> ReturnSizes | None:
        """The statistics that it last adopted, if any."""
        count, mean, variance, largest = self.statistics.tolist()
        moments = Moments(int(count), np.array([mean]), np.array([variance]))
        return ReturnSizes(moments, largest) if count else None
