"""Returns each update's TD errors to prioritized replay, as the new priorities of its rows."""

from collections.abc import Sequence

import numpy as np
import torch

from paceline_core.errors import RunError
from paceline_core.spaces.columns import Array
from paceline_learner.algorithms.protocol import Update
from paceline_replay.client.shards import PrioritizedReader


class PriorityFeedback:
    """Pairs errors with the ids of their rows. Batches are trained on in the order of drawing."""

    def __init__(self, reader: PrioritizedReader, batch_rows: int) -> None:
        self.reader = reader
        self._batch_rows = batch_rows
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
        ids, self._awaited = np.split(self._awaited, [len(updates) * self._batch_rows])
        self.reader.update(ids, errors.flatten().cpu().numpy())
