"""Off-policy training: one batch from replay for each update that the ledger allows."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from paceline_core.columns import row_bytes
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.off_policy import GreedySettings
from paceline_core.settings.resolved import Settings
from paceline_core.state import State
from paceline_learner.algorithms.protocol import Algorithm
from paceline_learner.off_policy.batch import Batch, make_batches
from paceline_learner.off_policy.prefetch import train_on_prefetched
from paceline_learner.off_policy.sources import Source, open_source
from paceline_learner.pacing.pacer import Books, Due, Pacer
from paceline_learner.training.optimiser import NotFiniteError
from paceline_learner.training.trainer import Trainer
from paceline_protos.v1.learner_pb2 import Status
from paceline_replay.client.shards import Shards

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

        def fetch(due: Due, errors: Sequence[Tensor]) -> list[Batch]:
            return make_batches(source.draw(due, errors), batch_rows, spaces, self._device)

        fitting = _MOST_BYTES_PER_CALL // (batch_rows * row_bytes(layout))
        per_call = max(1, min(source.most_batches, fitting))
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

    def _update(self, batch: Batch) -> Tensor | None:
        trainer = self._trainer
        with trainer.changing():
            if (step := self._pacer.begin_update()) is None:
                return None
            trainer.snapshot_before(step)
            trainer.refresh_filter()  # only here, so that all of one update sees the same
            try:
                with trainer.timing_update():
                    errors, figures = self._algorithm.update(batch, step)
            except NotFiniteError:
                trainer.note_not_finite()
                self._pacer.finish_update(skipped=True)
                return torch.full_like(batch.reward, torch.nan)  # which changes no priority
            trainer.note_update(step, figures)
            self._pacer.finish_update()
            return errors
