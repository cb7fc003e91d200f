"""N-step rows, against a loop over whole episodes."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

from paceline_core.data.fragment import LIFE_LOST
from paceline_replay.client.shards import UniformReader
from paceline_replay.server.store import NStep, Store, expected_bytes, expected_slots
from parts.collecting import COUNTER_SCHEMA, collect, layouts
from parts.references import as_table, counter_windows
from parts.serving import FREE, WORKER, permitted, send, serving


def add(store, experience):
    store.add(experience, store.horizon.windows(experience))


def contents(store):
    return as_table(store.transitions(np.arange(len(store))))


def assert_same_rows(found, expected):
    ordered = np.reshape(sorted(expected), (-1, 9))
    np.testing.assert_allclose(np.reshape(sorted(found.tolist()), (-1, 9)), ordered, atol=1e-6)


def completed_by(experience, lengths, horizon, steps_taken):
    """The rows that become complete with this fragment. Notes its steps in `steps_taken`."""
    before = dict(steps_taken)
    for env, episode, t in experience.observations["obs"].astype(int).tolist():
        steps_taken[env, episode] = t
    for key in sorted(steps_taken):
        if steps_taken[key] != before.get(key):
            old, new = (
                list(counter_windows(*key, lengths, steps, horizon.n_step, horizon.gamma))
                for steps in (before.get(key, 0), steps_taken[key])
            )
            yield from new[len(old) :]


@layouts
def test_each_shard_holds_exactly_its_newest_windows(env, envs, length, lengths, data):
    horizon = NStep(data.draw(st.integers(1, 6)), data.draw(st.sampled_from([0, 0.5, 0.9, 1])))
    context = horizon.n_step - 1 + data.draw(st.integers(0, 2))  # more than needed does no harm
    capacities = data.draw(st.lists(st.integers(1, 40) | st.just(999), min_size=1, max_size=3))
    stores = [
        Store(COUNTER_SCHEMA, capacity, expected_slots(capacity, length, context), horizon)
        for capacity in capacities
    ]
    given, steps_taken = [[] for _ in stores], {}
    fragments = itertools.islice(collect(env, envs, length, context, lengths=lengths), 25)
    for shard, experience in zip(itertools.cycle(range(len(stores))), fragments):
        add(stores[shard], experience)
        given[shard] += completed_by(experience, lengths, horizon, steps_taken)
        assert stores[shard].rows_added == len(given[shard])
        assert_same_rows(contents(stores[shard]), given[shard][-capacities[shard] :])


@pytest.mark.parametrize(("n_step", "length"), [(1, 3), (3, 1), (4, 5), (9, 2)])
def test_windows_stop_at_a_lost_life_and_the_episode_goes_on(n_step, length):
    lengths, lost_at = [12, 8, 4, 6], [2, 3, 7]
    store = Store(COUNTER_SCHEMA, 99, 1, NStep(n_step, 0.9))
    fragments = collect(envs=2, length=length, context=n_step - 1, lengths=lengths)
    for experience in itertools.islice(fragments, sum(lengths) // length):
        t = experience.observations["obs"][experience.slices.observation_rows(), 2]
        add(store, replace(experience, steps=experience.steps | {LIFE_LOST: np.isin(t, lost_at)}))
    expected = []
    for env, episode in itertools.product(range(2), range(len(lengths))):
        for t in range(steps := lengths[(env + episode) % len(lengths)]):
            life_left = min((at - t + 1 for at in lost_at if t <= at < steps), default=99)
            windows = counter_windows(env, episode, lengths, 99, min(n_step, life_left), 0.9)
            *row, discount = list(windows)[t]
            expected.append((*row, 0 if life_left <= n_step else discount))
    assert_same_rows(contents(store), expected)


@pytest.mark.parametrize(("n_step", "length"), [(1, 1), (3, 1), (5, 2), (4, 7)])
def test_over_grpc_each_step_of_a_finished_episode_starts_exactly_one_window(n_step, length):
    lengths, horizon = [2, 9, 1, 5, 11], NStep(n_step, 0.9)  # 28 steps, and then again
    with serving(FREE, COUNTER_SCHEMA, [99] * 3, horizon=horizon) as served:
        served.learner.join(WORKER)
        fragments = collect(envs=2, length=length, context=n_step - 1, lengths=lengths)
        send(served, *(permitted(served, next(fragments)) for _ in range(28 // length)))
        reader = UniformReader(
            served.shards, COUNTER_SCHEMA.transitions, [99] * 3, np.random.default_rng(0)
        )
        drawn = as_table(reader.draw(3000, served.stats.shard_rows))
        assert sum(map(len, served.stores)) == sum(served.stats.shard_rows) == 56
    episodes = itertools.product(range(2), range(5))
    expected = [row for key in episodes for row in counter_windows(*key, lengths, 99, n_step, 0.9)]
    assert_same_rows(np.unique(drawn, axis=0), expected)


def rows_by_hand(experience, n_step):
    store = Store(COUNTER_SCHEMA, 99, 99, NStep(n_step, gamma=0.5))
    add(store, experience)
    return contents(store)[:, 4:].tolist()  # reward, next_obs, discount


def test_three_step_rows_of_an_episode_that_terminates_and_one_truncated_after_two_steps():
    expected = [
        [0.1 + 0.2 / 2 + 0.3 / 4, 0, 0, 3, 0],
        [0.2 + 0.3 / 2, 0, 0, 3, 0],
        [0.3, 0, 0, 3, 0],
        [0.1 + 0.2 / 2, 0, 1, 2, 0.25],
        [0.2, 0, 1, 2, 0.5],
    ]
    np.testing.assert_allclose(rows_by_hand(next(collect(length=5, lengths=[3, 2])), 3), expected)


def test_huge_values_in_the_next_episode_change_nothing_in_a_truncated_one():
    experience = next(collect(length=9, lengths=[1, 3, 5]))
    before = rows_by_hand(experience, 3)
    experience.steps["reward"][4:] = experience.observations["obs"][6:] = 1e30
    after = rows_by_hand(experience, 3)
    assert after[:4] == before[:4]
    assert after[3][1:] == [0, 1, 3, 0.5]
    assert all(row[0] > 1e29 for row in after[4:])


@pytest.mark.parametrize(("length", "n_step"), [(1, 1), (16, 1), (1, 5), (16, 5)])
def test_memory_is_what_was_planned_and_stays_so(length, n_step):
    slots = expected_slots(500, length, n_step - 1)
    store = Store(COUNTER_SCHEMA, 500, slots, NStep(n_step, 0.9))
    for experience in collect(length=length, context=n_step - 1, lengths=[200]):
        add(store, experience)
        held = sum(array.nbytes for array in (*store._rows.values(), *store._columns.values()))
        assert held == expected_bytes(COUNTER_SCHEMA, 500, slots)
        if store.rows_added > 2000:
            break
