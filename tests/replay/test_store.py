import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collecting import COUNTER_SCHEMA, action_for, collect
from paceline_replay.sizing import expected_bytes, expected_slots
from paceline_replay.store import Store


def own_observations(experience):
    """The observation of each counted step, found by a plain loop."""
    row = 0
    for context, length in zip(experience.slices.context, experience.slices.length, strict=True):
        yield from experience.observations["obs"][row + context :][:length].tolist()
        row += context + length + 1


@settings(max_examples=150)
@given(
    native=st.booleans(),
    envs=st.integers(1, 3),
    length=st.integers(1, 7),
    context=st.integers(0, 3),
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    capacity=st.integers(1, 40),
)
def test_the_store_holds_exactly_the_newest_steps(native, envs, length, context, lengths, capacity):
    env_name = "toy_envs:NativeCounter-v0" if native else "toy_envs:Counter"
    store, added = Store(COUNTER_SCHEMA, capacity, expected_slots(capacity, length)), []
    for experience in itertools.islice(
        collect(env_name, envs, length, context, lengths=lengths), 25
    ):
        store.add(experience)
        added += own_observations(experience)
        rows = store.transitions(np.arange(len(store)))

        assert sorted(rows["obs"].tolist()) == sorted(added[-capacity:])
        np.testing.assert_array_equal(rows["next_obs"], rows["obs"] + [0, 0, 1])
        np.testing.assert_allclose(rows["action"], action_for(rows["obs"]), atol=1e-6)
        env, episode, step = rows["next_obs"].astype(int).T
        np.testing.assert_array_equal(rows["reward"], step / 10)
        ended = step == np.take(lengths, env + episode, mode="wrap")
        np.testing.assert_array_equal(rows["terminated"], ended & (episode % 2 == 0))


@pytest.mark.parametrize("length", [1, 16])
def test_memory_is_what_was_planned_and_stays_so(length):
    store = Store(COUNTER_SCHEMA, 500, expected_slots(500, length))
    for experience in collect(length=length, lengths=[200]):
        store.add(experience)
        held = sum(array.nbytes for array in (store._rows, *store._columns.values()))
        assert held == expected_bytes(COUNTER_SCHEMA, 500, length)
        if store.rows_added > 2000:
            break
