"""The learner's threads follow what its updates take, and what the workers leave."""

from collections import Counter

import pytest
import torch

from paceline_core.settings.resolve import resolve
from paceline_learner.training.threads import Threads
from running import TINY


@pytest.fixture
def used(monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    return calls


def mostly(threads, used, seconds, busy=0, updates=3000):
    """The number of threads in at least nine of ten updates. `seconds` is by that number."""
    counts = Counter()
    for _ in range(updates):
        counts[used[-1]] += 1
        threads.note_update(seconds(used[-1]), lambda: busy)
    ((number, count),) = counts.most_common(1)
    assert count >= 0.9 * updates
    return number


def make(cores, **changes):
    return Threads(resolve(TINY, changes), cores, torch.device("cpu"))


@pytest.mark.parametrize(
    ("cores", "busy", "seconds", "best"),
    [
        (2, 0, lambda n: 0.01 / n, 2),
        (2, 0.4, lambda n: 0.01 / n, 2),
        (2, 1, lambda n: 0.01 / n, 1),
        (2, 0, lambda n: 0.01 * n, 1),
        (2, 0, lambda n: 0.01 - 0.0002 * n, 1),
        (16, 2, lambda n: 0.1 / n, 14),
        (16, 0, lambda n: 0.04 / n + 0.01 * n, 2),
        (16, 0, lambda n: 0.01 * n, 1),
    ],
)
def test_it_takes_the_free_cores_that_help(used, cores, busy, seconds, best):
    assert mostly(make(cores), used, seconds, busy) == best
    assert max(used[1:], default=1) <= cores - round(busy)


def test_it_gives_cores_up_when_others_need_them_and_takes_them_back(used):
    threads = make(2)
    assert mostly(threads, used, lambda n: 0.01 / n) == 2
    assert mostly(threads, used, lambda n: 0.01 * n, updates=400) == 1  # another program's
    threads.reconsider()
    assert mostly(threads, used, lambda n: 0.01 / n, updates=400) == 2
    assert mostly(threads, used, lambda n: 0.01 / n, busy=1, updates=400) == 1


def test_cores_are_tried_as_soon_as_workers_leave_them(used):
    threads = make(2)
    assert mostly(threads, used, lambda n: 0.01 / n, busy=256, updates=100) == 1
    assert mostly(threads, used, lambda n: 0.01 / n, updates=400) == 2


@pytest.mark.parametrize(
    ("changes", "number"),
    [({"num_threads": 3}, 3), ({"reproducible": True}, 1), ({"max_lead_steps": 0}, 4)],
)
def test_a_number_that_is_fixed_stays(used, changes, number):
    mostly(make(8, **changes), used, lambda n: 0.01 / n)
    assert used == [number]


def test_one_slow_update_costs_no_thread(used):
    threads = make(2)
    mostly(threads, used, lambda n: 0.01 / n, updates=400)
    calls = len(used)
    threads.note_update(5.0, lambda: 0)  # as when the machine sleeps
    mostly(threads, used, lambda n: 0.01 / n, updates=400)
    assert (len(used), used[-1], threads.speedup) == (calls, 2, pytest.approx(2))


def test_reserved_cores_are_the_learners_own(used):
    threads = make(64, launcher="ray", learner_resources={"CPU": 3})
    assert mostly(threads, used, lambda n: 0.01 / n, busy=50) == 3
