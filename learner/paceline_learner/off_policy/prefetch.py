"""Fetches batches while the learner trains on earlier ones."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from paceline_learner.off_policy.batch import Batch
from paceline_learner.pacing.pacer import Due, Pacer

# Draws the batches that are due, and passes on the errors that earlier ones gave.
Fetch = Callable[[Due, Sequence[Tensor]], list[Batch]]
# Makes one update and returns its errors; or None, once the run has ended.
Train = Callable[[Batch], Tensor | None]


def train_on_prefetched(pacer: Pacer, fetch: Fetch, per_call: int, train: Train) -> None:
    """Gives `train` one batch for each update, until the pacer ends the run.

    Only batches that are already earned are drawn, so each can hold the steps that earned it.
    At most two calls' worth are in memory: the one being trained on, and the next. The errors
    of one call's batches ride on the call after the next, whatever the timing.
    """

    def next_batches(fetched: int, errors: Sequence[Tensor]) -> list[Batch]:
        due = pacer.wait_for_updates(fetched, per_call)
        return fetch(due, errors) if due.updates else []

    fetcher = ThreadPoolExecutor(1, "prefetch")
    try:
        fetched = pacer.updates
        errors: list[Tensor] = []
        coming = fetcher.submit(next_batches, fetched, errors)
        while batches := pacer.wait_unless_ended(coming):
            fetched += len(batches)
            coming = fetcher.submit(next_batches, fetched, errors)
            errors = [found for found in map(train, batches) if found is not None]
    finally:
        fetcher.shutdown(wait=False)  # its thread ends once the pacer has
