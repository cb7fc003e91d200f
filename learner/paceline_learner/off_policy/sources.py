"""Where batches come from: uniform or prioritized replay, behind one interface."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch

from paceline_core.columns import Array, Columns, Layout
from paceline_core.settings.resolved import Settings
from paceline_learner.algorithms.protocol import Update
from paceline_learner.pacing.pacer import Due
from paceline_replay.client.protocol import ROW_ID
from paceline_replay.client.readers import PrioritizedReader, UniformReader
from paceline_replay.client.shards import Shards

Beta = Callable[[int], float]  # by the steps sampled


class Source(Protocol):
    most_batches: int  # in one call

    @property
    def priorities_refused(self) -> int: ...

    def note(self, made: Sequence[Update]) -> None:
        """Of the oldest batches that it has not heard of. Their errors ride on the next draw."""

    def draw(self, due: Due) -> Columns:
        """Rows for the updates that are due."""


class UniformSource:
    most_batches = 32
    priorities_refused = 0

    def __init__(self, reader: UniformReader, batch_rows: int) -> None:
        self._reader = reader
        self._batch_rows = batch_rows

    def note(self, made: Sequence[Update]) -> None:
        pass

    def draw(self, due: Due) -> Columns:
        return self._reader.draw(due.updates * self._batch_rows, due.rows_counted)


class PrioritizedSource:
    most_batches = 8  # fewer, since they are all drawn by the same priorities

    def __init__(self, reader: PrioritizedReader, batch_rows: int, beta: Beta) -> None:
        self._reader = reader
        self._batch_rows = batch_rows
        self._beta = beta
        self._ids_out: Array = np.zeros(0, np.int64)  # of rows whose errors are still to come

    @property
    def priorities_refused(self) -> int:
        return self._reader.refused

    def note(self, made: Sequence[Update]) -> None:
        if made:
            ids, self._ids_out = np.split(self._ids_out, [len(made) * self._batch_rows])
            errors = torch.stack([update.errors for update in made if update.errors is not None])
            kept = torch.stack([update.kept for update in made])[:, None]
            errors = errors.where(kept, torch.nan)  # which changes no priority
            self._reader.update(ids, errors.flatten().cpu().numpy())

    def draw(self, due: Due) -> Columns:
        beta = self._beta(due.steps_sampled)
        rows = self._reader.draw(due.updates * self._batch_rows, due.rows_counted, beta)
        self._ids_out = np.concatenate([self._ids_out, rows[ROW_ID]])
        return rows


def open_source(
    settings: Settings, layout: Layout, shards: Shards, rng: np.random.Generator, beta: Beta
) -> Source:
    batch_rows = settings.pacing.train_batch_size
    if settings.priorities.prioritized_replay:
        return PrioritizedSource(PrioritizedReader(shards, layout, rng), batch_rows, beta)
    capacities = settings.shard_capacities
    return UniformSource(UniformReader(shards, layout, capacities, rng), batch_rows)
