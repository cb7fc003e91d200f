"""Off-policy training: one batch from replay for each update that the ledger allows."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from paceline_core.columns import row_bytes
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.off_policy import GreedySettings
from paceline_core.settings.resolved import Settings
from paceline_core.state import State
from paceline_learner.algorithms.protocol import Algorithm, Update
from paceline_learner.off_policy.batch import Batch, make_batches
from paceline_learner.off_policy.sources import Source, open_source
from paceline_learner.pacing.pacer import Books, Due, Pacer
from paceline_learner.training.trainer import Trainer
from paceline_protos.v1.learner_pb2 import Status
from paceline_replay.client.shards import Shards

# Draws the batches that are due, and passes on the errors that earlier updates found.
Fetch = Callable[[Due, Sequence[Update]], list[Batch]]
# Makes one update; or gives None, once the run has ended.
Train = Callable[[Batch], Update | None]

_MOST_BYTES_PER_CALL = 16 << 20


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
