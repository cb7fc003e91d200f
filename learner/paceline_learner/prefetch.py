"""Fetches batches while the learner trains on earlier ones."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from paceline_learner.batch import Batch
from paceline_learner.pacer import Pacer

_MOST_BATCHES_PER_CALL = 32
_MOST_BYTES_PER_CALL = 16 << 20

# Given a number of batches and the rows counted by shard, draws those batches.
Fetch = Callable[[int, Sequence[int]], list[Batch]]


def prefetched(pacer: Pacer, fetch: Fetch, batch_bytes: int) -> Iterator[Batch]:
    """One batch for each update, until the pacer ends the run.

    Only batches that are already earned are drawn, so each can hold the steps that earned it.
    At most two calls' worth are in memory: the one being trained on, and the next.
    """
    per_call = max(1, min(_MOST_BATCHES_PER_CALL, _MOST_BYTES_PER_CALL // batch_bytes))

    def next_batches(fetched: int) -> list[Batch]:
        count, rows_counted = pacer.wait_for_updates(fetched, per_call)
        return fetch(count, rows_counted) if count else []

    def unless_ended(coming: Future[list[Batch]]) -> list[Batch]:
        """A shard that does not answer must not hold up the end of the run."""
        either: list[Future[Any]] = [coming, pacer.ended]
        wait(either, return_when=FIRST_COMPLETED)
        return [] if pacer.ended.done() else coming.result()

    fetcher = ThreadPoolExecutor(1, "prefetch")
    try:
        fetched = 0
        coming = fetcher.submit(next_batches, fetched)
        while batches := unless_ended(coming):
            fetched += len(batches)
            coming = fetcher.submit(next_batches, fetched)
            yield from batches
    finally:
        fetcher.shutdown(wait=False)  # its thread ends once the pacer has
