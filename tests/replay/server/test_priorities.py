"""Prioritized replay: one shard's arithmetic, and several shards as one distribution."""

import contextlib
import itertools
import math

import numpy as np
import pytest

from paceline_core.data.fragment import Experience, Schema
from paceline_replay.client.shards import PrioritizedReader
from paceline_replay.server.priorities import Priorities, SumTree
from paceline_replay.server.store import NStep
from parts.collecting import COUNTER_SCHEMA, COUNTER_SPACES, collect
from parts.references import chi_square_is_plausible, counter_windows
from parts.serving import EPS, FREE, WORKER, permitted, send, serving


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("capacity", [2, 16, 17, 5000, 20_000])
def test_sums_do_not_drift_and_no_empty_place_is_drawn(capacity, rng):
    tree, masses, filled = SumTree(capacity), np.zeros(capacity), capacity // 2
    for _ in range(300):
        places = rng.integers(filled, size=50)
        masses[places] = values = 10 ** rng.uniform(-30, 30, 50)
        tree.set(places, values)
        assert tree.total == pytest.approx(math.fsum(masses), rel=1e-14)
        assert tree.lowest == masses[masses > 0].min()
        assert masses[tree.draw(200, rng)].all()
    tree.set(np.arange(filled), np.full(filled, 2.0**-100))  # nothing of the huge ones may remain
    assert tree.total == filled * 2.0**-100


@pytest.mark.parametrize("extreme", [0.0, 1 - 2**-53])
def test_not_even_the_most_extreme_random_number_draws_an_empty_place(extreme, rng):
    class Stuck:
        def random(self, shape):
            return np.full(shape, extreme)

    for _ in range(200):
        tree = SumTree(int(rng.choice([300, 140_000])))  # searched whole, and descended twice
        places = rng.choice(np.arange(1, 299), 5, replace=False)
        tree.set(places, 10 ** rng.uniform(-9, 9, 5))
        assert tree.draw(1, Stuck()).item() in places


def test_draws_from_a_deep_tree_follow_the_masses(rng):
    tree, places = SumTree(140_000), np.array([0, 1, 15, 16, 255, 256, 70_001, 139_999])
    tree.set(places, masses := np.arange(1.0, 9))
    counts = np.bincount(tree.draw(30_000, rng))[places]
    assert counts.sum() == 30_000
    assert chi_square_is_plausible(counts, masses / masses.sum())


def test_three_equal_priorities_are_each_drawn_a_third_of_the_time(rng):
    priorities = Priorities(capacity=100, alpha=0.6, eps=EPS)
    priorities.add(3, errors=None)
    assert chi_square_is_plausible(np.bincount(priorities.draw(30_000, rng)[0]), [1 / 3] * 3)


def test_a_late_update_leaves_an_overwritten_slot_alone(rng):
    priorities = Priorities(capacity=4, alpha=1, eps=0)
    priorities.add(4, np.array([1.0, 2, 3, 4]))
    priorities.add(2, np.array([5.0, 6]))
    priorities.update(np.array([0, 1, 2, 6, -1]), np.array([0.5, 0.5, 7, 0.5, 0.5]))
    held = dict(zip(*priorities.draw(200, rng), strict=True))
    assert held == {2: 7, 3: 4, 4: 5, 5: 6}


def test_a_fragment_larger_than_the_shard_leaves_its_newest_priorities(rng):
    priorities = Priorities(capacity=2, alpha=1, eps=0)
    priorities.add(5, np.array([1.0, 2, 3, np.nan, 5]))
    assert dict(zip(*priorities.draw(200, rng), strict=True)) == {3: 1, 4: 5}


class Replay:
    """Shards, of which shard s holds the steps of env s."""

    def __init__(self, served, sizes):
        self.served, self.sizes = served, sizes
        self.reader = PrioritizedReader(
            served.shards, COUNTER_SCHEMA.transitions, np.random.default_rng(0)
        )
        served.learner.join(WORKER)
        for shard, size in enumerate(sizes):
            self.insert(next(collect(length=size, lengths=[9999], env_index=shard)))

    def insert(self, experience):
        send(self.served, permitted(self.served, experience))

    def draw(self, count, beta=1.0):
        rows = self.reader.draw(count, self.served.stats.shard_rows, beta)
        assert len(rows["weight"]) == count
        shard, _, step = rows["obs"].astype(int).T
        return rows | {"index": np.cumsum([0, *self.sizes])[shard] + step}

    def set_errors(self, errors):
        """One for each row, shard after shard. They are sent with the next draw."""
        ids = [t * len(self.sizes) + s for s, size in enumerate(self.sizes) for t in range(size)]
        self.reader.update(np.array(ids), np.asarray(errors, np.float32))


@contextlib.contextmanager
def replay_of(*sizes, alpha=1.0):
    with serving(FREE, COUNTER_SCHEMA, [1000] * len(sizes), alpha=alpha) as served:
        yield Replay(served, sizes)


def unequal_errors(rng):
    """For shards of 3, 40 and 400 rows, which get about 70, 3 and 27 percent of the mass."""
    return np.repeat([2e4, 1.5, 1], [3, 40, 400]) * rng.uniform(0.3, 3, 443).astype(np.float32)


@pytest.mark.parametrize("per_call", [100_000, 250])
def test_draws_match_the_priorities_over_three_very_unequal_shards(per_call, rng):
    errors = unequal_errors(rng)
    masses = (errors + EPS) ** 0.6
    with replay_of(3, 40, 400, alpha=0.6) as replay:
        replay.draw(1)
        replay.set_errors(errors)  # so the reader's idea of the masses is out of date
        index = np.concatenate([replay.draw(per_call)["index"] for _ in range(100_000 // per_call)])
    assert chi_square_is_plausible(np.bincount(index), masses / masses.sum())
    assert not chi_square_is_plausible(np.bincount(index), masses**1.05 / (masses**1.05).sum())
    by_shard = np.add.reduceat(masses, [0, 3, 43]) / masses.sum()
    # Each stretch of 250 is a fair batch.
    by_batch = [np.bincount(batch) for batch in np.digitize(index, [3, 43]).reshape(400, 250)]
    assert chi_square_is_plausible(np.ravel(by_batch), np.tile(by_shard, 400) / 400)


@pytest.mark.parametrize("beta", [0, 0.4, 1])
def test_weights_are_the_papers_over_all_shards_together(beta, rng):
    errors = unequal_errors(rng)
    chance = (errors + EPS) ** 0.6 / ((errors + EPS) ** 0.6).sum()
    weights = (443 * chance) ** -beta
    with replay_of(3, 40, 400, alpha=0.6) as replay:
        replay.set_errors(errors)
        rows = replay.draw(2000, beta)
    np.testing.assert_allclose(rows["weight"], (weights / weights.max())[rows["index"]], rtol=1e-6)


def test_errors_reach_the_very_rows_that_were_drawn():
    with replay_of(5, 5, 5) as replay:
        rows = replay.draw(500)
        replay.reader.update(rows["row_id"], (rows["index"] == 7) * 1e6)
        assert set(replay.draw(500)["index"]) == {7}


def test_new_rows_get_the_highest_priority_of_any_shard():
    with replay_of(2, 2) as replay:
        replay.set_errors([1, 1, 1, 50])
        replay.draw(1)  # which learns of it from shard 1
        replay.draw(1)  # which tells shard 0
        replay.insert(next(collect(length=1, env_index=2)))
        rows = replay.draw(500)
    np.testing.assert_allclose(np.unique(rows["weight"][rows["index"] == 4]), [1 / 50], rtol=1e-5)


def test_invalid_errors_are_refused_and_counted_and_sampling_goes_on():
    with replay_of(3, 3) as replay:
        replay.set_errors([np.nan, np.inf, 2, -1, -np.inf, 4])
        rows = replay.draw(500)
        assert replay.reader.refused == 4
        weights = dict(zip(rows["index"], rows["weight"], strict=True))
        assert weights == pytest.approx({0: 1, 1: 1, 2: 1 / 2, 3: 1, 4: 1, 5: 1 / 4})

        replay.set_errors(np.zeros(6))
        rows = replay.draw(6000)
        assert (replay.reader.refused, set(rows["weight"])) == (4, {1})
        assert chi_square_is_plausible(np.bincount(rows["index"]), [1 / 6] * 6)


def test_first_priorities_are_the_n_step_errors_of_the_workers_estimates():
    lengths, sent = [4, 6], Schema.of(COUNTER_SPACES, with_values=True)

    def value(obs):
        return np.cos(np.dot(obs, [1, 2, 3]))

    def action_value(action):
        return 3 * action

    shards = serving(FREE, COUNTER_SCHEMA, [99] * 2, horizon=NStep(3, 0.9), alpha=1, sent=sent)
    with shards as served:
        served.learner.join(WORKER)
        for raw in itertools.islice(collect(length=2, context=2, lengths=lengths), 5):
            observations = raw.observations | {"value": np.float32(value(raw.observations["obs"]))}
            steps = raw.steps | {"action_value": action_value(raw.steps["action"][:, 0])}
            send(served, permitted(served, Experience(raw.slices, observations, steps)))
        reader = PrioritizedReader(
            served.shards, COUNTER_SCHEMA.transitions, np.random.default_rng(0)
        )
        rows = reader.draw(5000, served.stats.shard_rows, beta=1)

    errors = {
        tuple(row[:3]): abs(row[4] + row[8] * value(row[5:8]) - action_value(row[3]))
        for episode in range(2)
        for row in counter_windows(0, episode, lengths, 99, 3, 0.9)
    }
    weights = dict(zip(map(tuple, rows["obs"].tolist()), rows["weight"], strict=True))
    expected = {obs: min(errors.values()) / error for obs, error in errors.items()}
    assert weights == pytest.approx(expected, rel=1e-3)
