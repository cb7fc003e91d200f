"""Fetches batches while the learner trains on earlier ones."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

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

    fetcher = ThreadPoolExecutor(1, "prefetch")
    try:
        fetched = 0
        batches = next_batches(fetched)
        while batches:
            fetched += len(batches)
            coming = fetcher.submit(next_batches, fetched)
            yield from batches
            batches = coming.result()
    finally:
        fetcher.shutdown(wait=False)  # its thread ends once the pacer has
