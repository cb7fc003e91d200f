"""Finds a shard's rows by their episode, and by their step in it."""

import itertools

import numpy as np

from paceline_core.spaces.columns import Array, Columns, allocate, put, row_bytes, take
from paceline_replay.client.samplers import EPISODE_ID, STEP, STEP_NAME

_STEP_BITS = 32
_LAST_STEP = (1 << _STEP_BITS) - 1
_ROOM = 1.5  # for each row, since overwritten ones stay listed until the list is full
INDEX_BYTES_PER_ROW = row_bytes(STEP_NAME) + int(16 * _ROOM)


class EpisodeIndex:
    """Lists a store's rows by episode and then by step. Not thread-safe.

    Episodes are ranked as they first appear. New rows therefore belong near the end of the list,
    and only that end is sorted again.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._names = allocate(STEP_NAME, capacity)  # by place in the store's row ring
        self._keys, self._rows = np.zeros((2, int(capacity * _ROOM)), np.int64)
        self._ranks: dict[int, int] = {}  # by episode
        self._size = 0
        self._rows_added = self._rows_listed = 0

    def add(self, episode_id: Array, step: Array) -> None:
        """The store's next rows. Those of one episode must come in the order of their steps."""
        places = (self._rows_added + np.arange(len(step))) % self._capacity
        kept = slice(-self._capacity, None)
        put(self._names, places[kept], take({EPISODE_ID: episode_id, STEP: step}, kept))
        self._rows_added += len(step)

    def names(self, places: Array) -> Columns:
        """The episode and the step of the rows in these places."""
        return take(self._names, places)

    def find(self, episode_id: Array, step: Array, steps: Array | None) -> tuple[Array, Array]:
        """Where the list has each episode's rows from `step` on, and how many of them it has.

        It looks no further than `steps` steps; with None, to the episode's end.
        """
        self._list_new_rows()
        keys, rows = self._keys[: self._size], self._rows
        ranks = map(self._ranks.get, episode_id.tolist(), itertools.repeat(-1))
        first_keys = np.fromiter(ranks, np.int64, len(step)) << _STEP_BITS | step
        stop_keys = first_keys | _LAST_STEP if steps is None else first_keys + steps
        order, (first, stop) = first_keys.argsort(), np.empty((2, len(step)), np.int64)
        # In order, since each search then finds most of its way in the cache.
        first[order], stop[order] = keys.searchsorted([first_keys[order], stop_keys[order]])
        oldest = self._rows_added - self._capacity
        for each in np.flatnonzero((first < stop) & (rows.take(first, mode="clip") < oldest)):
            first[each] += rows[first[each] : stop[each]].searchsorted(oldest)
        return first, stop - first

    def places(self, listed: Array) -> Array:
        """From positions in the list to places in the store's row ring."""
        places: Array = self._rows[listed] % self._capacity
        return places

    def _list_new_rows(self) -> None:
        if not (new := min(self._rows_added - self._rows_listed, self._capacity)):
            return
        if self._size + new > len(self._keys):
            self._size, self._ranks, new = 0, {}, self._capacity
        self._rows_listed = self._rows_added
        rows = np.arange(self._rows_added - new, self._rows_added)
        episode_id, step = self.names(rows % self._capacity).values()
        begins = np.flatnonzero(np.append(True, episode_id[1:] != episode_id[:-1]))
        ranks = [self._ranks.setdefault(e, len(self._ranks)) for e in episode_id[begins].tolist()]
        keys = np.repeat(ranks, np.diff(begins, append=new)) << _STEP_BITS | step

        end = slice(self._keys[: self._size].searchsorted(keys.min()), self._size + new)
        self._keys[self._size : end.stop], self._rows[self._size : end.stop] = keys, rows
        order = self._keys[end].argsort(kind="stable")
        self._keys[end], self._rows[end] = self._keys[end][order], self._rows[end][order]
        self._size += new
