"""Off-policy training: one batch from replay for each update that the ledger allows."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from paceline_core.data.fragment import DISCOUNT, NEXT, REWARD, WEIGHT
from paceline_core.data.stacks import NEW_FRAMES
from paceline_core.data.state import State
from paceline_core.policy.networks import rows_of
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.off_policy import GreedySettings
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.codec import ACTION, MASK, Spaces
from paceline_core.spaces.columns import Array, Columns, Layout, row_bytes
from paceline_learner.algorithms.protocol import Algorithm, Update
from paceline_learner.pacing.pacer import Books, Due, Pacer
from paceline_learner.trainer import Trainer
from paceline_learner.training.batches import Batch
from paceline_learner.training.devices import to_device
from paceline_protos.v1.learner_pb2 import Status
from paceline_replay.client.shards import ROW_ID, PrioritizedReader, Shards, UniformReader

# Draws the batches that are due, and passes on the errors that earlier updates found.
Fetch = Callable[[Due, Sequence[Update]], list[Batch]]
# Makes one update; or gives None, once the run has ended.
Train = Callable[[Batch], Update | None]

_MOST_BYTES_PER_CALL = 16 << 20

Beta = Callable[[int], float]  # by the steps sampled


class ReplayLoop:
    def __init__(
        self,
        algorithm: Algorithm,
        trainer: Trainer,
        pacer: Pacer,
        settings: Callable[[], Settings],
        device: torch.device,
    ) -> None:
        """`settings` gives the present ones."""
        self._algorithm = algorithm
        self._trainer = trainer
        self._pacer = pacer
        self._settings = settings
        self._device = device
        self._rng = np.random.default_rng(derive_seed(settings().compute.seed, Stream.SHARD_SPLIT))
        self._source: Source | None = None

    def run(self, shards: Shards) -> None:
        spaces, batch_rows = self._algorithm.policy.spec.spaces, self._settings().pacing.update_rows
        layout = self._settings().drawn_layout(spaces)
        self._source = source = open_source(self._settings(), layout, shards, self._rng, self._beta)

        fitting = _MOST_BYTES_PER_CALL // (batch_rows * row_bytes(layout))
        per_call = max(1, min(source.most_batches, fitting))

        def fetch(due: Due, made: Sequence[Update]) -> list[Batch]:
            with self._trainer.side_work:
                source.note(made)
            rows = source.draw(due)
            with self._trainer.side_work:
                return make_batches(rows, batch_rows, spaces, self._device)

        train_on_prefetched(self._pacer, fetch, per_call, self._update)
        with self._trainer.changing():
            self._trainer.refresh_filter()

    def state(self, shards: Shards, books: Books) -> State:
        return {"random": self._rng.bit_generator.state}

    def restore(self, state: State) -> None:
        self._rng.bit_generator.state = state["random"]

    def describe(self, status: Status) -> None:
        """Adds what only this loop knows, such as the settings that follow sampling."""
        status.priorities_refused = self._source.priorities_refused if self._source else 0
        settings, steps = self._settings(), status.steps_sampled
        if isinstance(settings.training, GreedySettings):
            key, schedule = settings.training.exploration
            status.losses[key] = schedule.at(steps)
        if settings.priorities.prioritized_replay:
            status.losses["prioritized_replay_beta"] = self._beta(steps)

    def _beta(self, steps: int) -> float:
        settings = self._settings()
        return settings.priorities.beta(settings.stop.total_steps).at(steps)

    def _update(self, batch: Batch) -> Update | None:
        trainer = self._trainer
        with trainer.changing():
            if (step := self._pacer.begin_update()) is None:
                return None
            trainer.snapshot_before(step)
            trainer.refresh_filter()  # only here, so that all of one update sees the same
            update = trainer.update(batch, step)
            self._pacer.finish_update()
            trainer.hear()
            return update


def train_on_prefetched(pacer: Pacer, fetch: Fetch, per_call: int, train: Train) -> None:
    """Gives `train` one batch for each update, until the pacer ends the run.

    Only batches that are already earned are drawn, so each can hold the steps that earned it.
    At most two calls' worth are in memory: the one being trained on, and the next. The errors
    of one call's batches ride on the call after the next, whatever the timing.
    """

    def next_batches(fetched: int, made: Sequence[Update]) -> list[Batch]:
        due = pacer.wait_for_updates(fetched, per_call)
        return fetch(due, made) if due.updates else []

    fetcher = ThreadPoolExecutor(1, "prefetch")
    try:
        fetched = pacer.updates
        made: list[Update] = []
        coming = fetcher.submit(next_batches, fetched, made)
        while batches := pacer.wait_unless_ended(coming):
            fetched += len(batches)
            coming = fetcher.submit(next_batches, fetched, made)
            made = [update for update in map(train, batches) if update is not None]
    finally:
        fetcher.shutdown(wait=False)  # its thread ends once the pacer has


# What an off-policy algorithm trains on, and how it is made from the rows of replay.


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


# Where batches come from: uniform or prioritized replay, behind one interface.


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
