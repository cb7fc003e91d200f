"""Returns each update's TD errors to prioritized replay, as the new priorities of its rows."""

from collections.abc import Sequence

import numpy as np
import torch

from paceline_core.errors import RunError
from paceline_core.spaces.columns import Array
from paceline_learner.algorithms.protocol import Update
from paceline_learner.off_policy.sequences import sequence_errors
from paceline_replay.client.shards import PrioritizedReader


class PriorityFeedback:
    """Pairs errors with the ids of their rows. Batches are trained on in the order of drawing."""

    def __init__(self, reader: PrioritizedReader, steps_per_draw: int) -> None:
        self.reader = reader
        self._steps_per_draw = steps_per_draw
        self._awaited: Array = np.zeros(0, np.int64)

    def expect(self, ids: Array) -> None:
        """Notes rows that were just drawn, and whose errors are still to come."""
        self._awaited = np.concatenate([self._awaited, ids])

    def report(self, updates: Sequence[Update]) -> None:
        """Gives the reader the errors of the oldest batches. They ride on its next draw."""
        if not updates:
            return
        found = [each.errors for each in updates if each.errors is not None]
        if len(found) < len(updates):
            raise RunError("prioritized replay needs `errors` in each `Update` of the algorithm")
        kept = torch.stack([each.kept for each in updates])[:, None]
        errors = torch.stack(found).where(kept, torch.nan)  # NaN changes no priority
        if self._steps_per_draw > 1:
            errors = sequence_errors(errors, self._steps_per_draw)
        ids, self._awaited = np.split(self._awaited, [errors.numel()])
        self.reader.update(ids, errors.flatten().cpu().numpy())
