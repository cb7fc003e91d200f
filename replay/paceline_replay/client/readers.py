"""The learner's way out of replay: draws from all shards as from one buffer."""

from collections.abc import Mapping, Sequence

import numpy as np

from paceline_core.columns import Array, Columns, Layout, concatenate, take
from paceline_core.fragment import WEIGHT
from paceline_core.wire import decode_columns, encode_columns
from paceline_protos.v1.replay_pb2 import SampleRequest, SampleResponse
from paceline_replay.client.protocol import ERROR, PRIORITY, PRIORITY_LAYOUT, ROW_ID
from paceline_replay.client.shards import Shards

# How many standard deviations more than its likely share a shard is asked for.
_MARGIN = 3.0


class UniformReader:
    def __init__(
        self, shards: Shards, layout: Layout, capacities: Sequence[int], rng: np.random.Generator
    ) -> None:
        self._shards = shards
        self._layout = layout
        self._capacities = capacities
        self._rng = rng

    def draw(self, count: int, rows_counted: Sequence[int]) -> Columns:
        """`count` independent draws, so that any stretch of them is a fair batch.

        `rows_counted` is how many rows each shard has been given since it started.
        """
        sizes = np.minimum(rows_counted, self._capacities)
        shares = self._rng.multinomial(count, sizes / sizes.sum()).tolist()
        responses = self._shards.sample(_requests(shares, rows_counted))
        parts = [decode_columns(r.columns, self._layout, shares[s]) for s, r in responses.items()]
        return _shuffled(parts, self._rng)


class PrioritizedReader:
    """Draws each row of any shard in proportion to its priority.

    A shard's mass is known only from its answer. So each is asked for a little more than its last
    mass suggests, and the draws are then split by the masses that came back. One that turns out to
    owe more is asked again.
    """

    def __init__(self, shards: Shards, layout: Layout, rng: np.random.Generator) -> None:
        self._shards = shards
        self._layout = {**layout, **PRIORITY_LAYOUT}
        self._rng = rng
        self._masses = np.zeros(len(shards))
        self._highest = 0.0
        self._errors: list[tuple[Array, Array]] = []
        self.refused = 0

    def update(self, ids: Array, errors: Array) -> None:
        """Notes the absolute errors of rows that `draw` gave. They ride on its next calls."""
        self._errors.append((ids, errors))

    def draw(self, count: int, rows_counted: Sequence[int], beta: float) -> Columns:
        """As `UniformReader.draw`, with a `row_id` and an importance `weight` for each row."""
        quotas = self._quotas(count, np.array(rows_counted) > 0)
        requests = _requests(quotas, rows_counted)
        self._attach_priorities(requests)
        responses = self._shards.sample(requests)
        summaries = [response.priorities for response in responses.values()]
        self._masses[list(responses)] = [summary.mass for summary in summaries]
        self._highest = max(summary.highest for summary in summaries)
        self.refused = sum(summary.refused for summary in summaries)

        shares = self._rng.multinomial(count, self._masses / self._masses.sum()).tolist()
        owed = np.maximum(0, np.subtract(shares, quotas)).tolist()
        more = self._shards.sample(_requests(owed, rows_counted))
        parts = [take(self._rows(s, r, quotas[s]), slice(shares[s])) for s, r in responses.items()]
        parts += [self._rows(shard, response, owed[shard]) for shard, response in more.items()]
        drawn = _shuffled(parts, self._rng)

        # (N x P)^-beta over its largest value in any shard, in which N and the total mass cancel.
        lowest = min(each.priorities.lowest for each in (*responses.values(), *more.values()))
        drawn[WEIGHT] = (lowest / drawn.pop(PRIORITY)) ** beta
        return drawn

    def _quotas(self, count: int, has_rows: Array) -> list[int]:
        guess = self._masses if self._masses[has_rows].all() else has_rows
        expected = count * (guess / guess.sum())
        quotas = np.minimum(count, expected + _MARGIN * np.sqrt(expected) + 1) * has_rows
        return [int(quota) for quota in quotas]

    def _attach_priorities(self, requests: Mapping[int, SampleRequest]) -> None:
        for request in requests.values():
            request.highest_priority = self._highest
        if not self._errors:
            return
        ids, errors = map(np.concatenate, zip(*self._errors, strict=True))
        self._errors.clear()
        own_ids, owner = np.divmod(ids, len(self._shards))
        table = {ROW_ID: own_ids, ERROR: errors.astype(np.float32)}
        for shard, request in requests.items():
            request.errors.extend(encode_columns(take(table, owner == shard)))

    def _rows(self, shard: int, response: SampleResponse, count: int) -> Columns:
        """With ids that also say which shard each row is from."""
        rows = decode_columns(response.columns, self._layout, count)
        return rows | {ROW_ID: rows[ROW_ID] * len(self._shards) + shard}


def _requests(rows: Sequence[int], rows_counted: Sequence[int]) -> dict[int, SampleRequest]:
    return {
        shard: SampleRequest(rows=count, rows_counted=rows_counted[shard])
        for shard, count in enumerate(rows)
        if count
    }


def _shuffled(parts: Sequence[Columns], rng: np.random.Generator) -> Columns:
    """The rows of all parts in writable arrays, in an order that favours no part."""
    joined = concatenate(parts)
    if len(parts) == 1:
        return joined
    order = rng.permutation(len(next(iter(joined.values()))))
    return {name: column.take(order, axis=0) for name, column in joined.items()}
