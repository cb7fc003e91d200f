"""Replay comes back from its inventories and the log, whatever the shards were and are."""

import itertools
from unittest import mock

import numpy as np
from hypothesis import strategies as st

from paceline_core.data.fragment import Fragment
from paceline_core.data.wire import encode_fragment
from paceline_replay.client import refill
from paceline_replay.client.refill import Inventory
from paceline_replay.server.buffer import Buffer
from paceline_replay.server.priorities import Priorities
from paceline_replay.server.samplers import Steps
from paceline_replay.server.store import NStep, Store
from parts.collecting import COUNTER_SCHEMA, collect, layouts
from parts.references import as_table


def make_buffers(capacity, shards, n_step, seed):
    capacities = [len(part) for part in np.array_split(range(capacity), shards)]
    return [
        Buffer(
            Steps(Store(COUNTER_SCHEMA, size, 4, NStep(n_step, 0.9))), Priorities(size, 1, 0), seed
        )
        for size in capacities
    ]


def contents(buffer):
    """Each row with its origin and priority, oldest first."""
    inventory, rows = buffer.inventory(), buffer.store.transitions(buffer.store.places)
    return np.column_stack([inventory.origins, inventory.priorities, as_table(rows)]).tolist()


@layouts
def test_the_newest_rows_come_back_with_their_priorities(env, envs, length, lengths, data):
    n_step, count = data.draw(st.integers(1, 4)), data.draw(st.integers(0, 12))
    layout = st.tuples(st.integers(3, 40), st.integers(1, 3))
    before = data.draw(layout)
    after = data.draw(st.just(before) | layout)
    old, new = make_buffers(*before, n_step, seed=0), make_buffers(*after, n_step, seed=1)

    rng, log = np.random.default_rng(0), {}
    experiences = collect(env, envs, length, context=n_step - 1, lengths=lengths)
    for number, experience in enumerate(itertools.islice(experiences, count), start=1):
        fragment, buffer = Fragment(0, 0, 0, 0, experience), old[rng.integers(len(old))]
        log[number] = encode_fragment(fragment).SerializeToString()
        buffer.add(fragment, number)
        ids = np.arange(buffer.store.rows_added)
        buffer._priorities.update(ids, 1 + rng.random(len(ids)))

    saved = [Inventory.from_bytes(buffer.inventory().to_bytes()) for buffer in old]
    with mock.patch.multiple(refill, _ROWS_PER_TURN=3, PIECE_BYTES=1500):
        dealt = refill.deal(saved, [buffer.store.capacity for buffer in new])
        needed = [(n, log[n]) for stretch in refill.fragments_needed(dealt) for n in stretch]
        for requests in refill.refill_requests(dealt, needed):
            for shard, request in requests.items():
                new[shard].refill(request, COUNTER_SCHEMA)

    had, has = ([row for buffer in buffers for row in contents(buffer)] for buffers in (old, new))
    assert sorted(has) == sorted(had)[-after[0] :]
    assert max(b._priorities.highest for b in new) == max(b._priorities.highest for b in old)
    if after == before:
        assert has == had
        assert [b.inventory().extras for b in new] == [b.inventory().extras for b in old]
