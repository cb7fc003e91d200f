"""Several learners against one, on the same batches. Each is a thread, and gloo is real."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map

from paceline.algorithms import Dqn
from paceline_core.data.moments import Moments
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.rpc.transport import LOOPBACK
from paceline_core.spaces.columns import take
from paceline_learner.off_policy.sequences import make_sequence_batches
from paceline_learner.on_policy.loop import RoundWork
from paceline_learner.parallel.batch_norm import pool_batch_norms
from paceline_learner.parallel.group import Group, LostLearnerError
from paceline_learner.parallel.orders import Followers, Orders
from paceline_learner.parallel.share import PartialShare
from paceline_learner.policy_learner import build_replica
from paceline_learner.training.capture import captured as capture
from paceline_learner.training.capture.captured import captured_in
from paceline_learner.training.saving import state_of
from parts.pretend_gpu import GPU, Nccl, pretend_gpu
from parts.update_cases import (
    CASES,
    CPU,
    NOT_FINITE,
    ROWS,
    SEQUENCE_STEPS,
    Replayed,
    assert_alike,
    batch_for,
    configured,
    sequences_for,
)
from running import slow, wait_for

STEPS = range(14, 26)  # among which some batches are not finite, and one stops PPO's round
FAMILIES = ["sac", "flash_sac", "dqn", "ppo", "td3_bc"]


def together(size, work):
    """What `work(group)` gives for each rank."""
    store = dist.HashStore()

    def run(rank):
        with closing(Group(rank, size, CPU, Heartbeat())) as group:
            if size > 1:
                group.join(store, LOOPBACK)
            return work(group)

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))


def share_of(case, step, group):
    """A rank's rows of an off-policy batch. Sequences stay whole."""
    rank, size = group.rank, group.size
    if "recurrent" not in CASES[case][3]:
        rows = slice(rank * ROWS // size, (rank + 1) * ROWS // size)
        return tree_map(lambda column: column[rows], batch_for(case, step))
    first, last = rank * 6 // size, (rank + 1) * 6 // size
    rows = min(ROWS, last * SEQUENCE_STEPS) - first * SEQUENCE_STEPS
    drawn = take(sequences_for(case, step), slice(first, last))
    return make_sequence_batches(drawn, rows, configured(case)[1], CPU)[0]


def train(case, size, after_update=lambda *_: None, **changes):
    """For each rank: its results, its state at the end, and its algorithm."""
    changes = {
        "train_batch_size": ROWS,
        "compile": False,
        "seed": 0,
        "num_learners": size,
    } | changes
    changes |= {"minibatch_size": ROWS} if configured(case)[0].on_policy else {}
    changes |= {"max_seq_len": SEQUENCE_STEPS} if "recurrent" in CASES[case][3] else {}
    settings, spaces = configured(case, **changes)
    for step in STEPS:  # now, since they are drawn from the global generators
        batch_for(case, step)

    def work(group):
        algorithm, share, compiler = build_replica(settings, spaces, group, pytest.fail, [])
        standardiser, found = algorithm.policy.features.filter, []
        for step in STEPS:
            mean = np.full(len(standardiser.mean), step / 30)
            standardiser.adopt(Moments(1, mean, np.full_like(mean, 9)))
            if settings.on_policy:
                work = RoundWork(data := batch_for(case, step), skipping=False)
                work.rows = algorithm.targets(data)
                batch = work.minibatch(np.random.default_rng(step).permutation(ROWS), share)
            else:
                batch = share_of(case, step, group)
            compiler.agree()
            found.append(algorithm.update(batch, step))
            after_update(algorithm, compiler, group.rank, step)
            if settings.on_policy and step % 3 == 2:
                found.append(algorithm.finish_round(data, step))
        return found, state_of(algorithm), algorithm

    return together(size, work)


def assert_as_one(several, one):
    ((expected, expected_state, _),) = one
    results, states, _ = zip(*several, strict=True)
    for state in states[1:]:
        np.testing.assert_equal(state, states[0])
    tree_map(assert_alike, states[0], expected_state)
    for alone, *shared in zip(expected, *results, strict=True):
        if not isinstance(alone, dict):
            assert {(bool(each.kept), bool(each.stopped)) for each in shared} == {
                (bool(alone.kept), bool(alone.stopped))
            }
            if not alone.kept:
                continue
            if alone.errors is not None:
                errors = torch.cat([each.errors for each in shared])
                shared = [each._replace(errors=errors) for each in shared]
        for each in shared:
            torch.testing.assert_close(each, alone, atol=1e-5, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("case", "size"),
    [
        (case, size) if case in FAMILIES and size == 3 else slow(case, size)
        for case in CASES
        for size in (2, 3)
        if "whole" not in case
    ],
)
def test_several_learners_train_as_one(case, size):
    one = train(case, 1)
    assert_as_one(train(case, size), one)
    updates = [each for each in one[0][0] if not isinstance(each, dict)]
    assert sum(bool(each.kept) for each in updates) >= len(STEPS) / 2
    assert case == "bc" or not updates[STEPS.index(min(NOT_FINITE))].kept
    assert any(each.stopped for each in updates) == (case == "ppo")


def assert_fast(several):
    for *_, algorithm in several:
        assert sum(each.fast_calls for each in captured_in(algorithm)) >= len(STEPS) / 2


@pytest.mark.parametrize("case", ["td3_bc", *map(slow, ["sac", "flash_sac", "ppo", "dqn-lstm"])])
def test_learners_take_a_fast_form_at_the_same_update(case, monkeypatch):
    monkeypatch.setattr(capture, "CompiledLibrary", Replayed)

    def load_late(algorithm, _compiler, rank, step):
        for function in captured_in(algorithm):
            if function.recording and not function.is_fast and step >= STEPS[2 * rank]:
                assert function.recording.obstacle is None
                function.use_library(function.recording.program)

    several = train(case, 3, load_late, compile=True)
    assert_as_one(several, train(case, 1))
    assert_fast(several)


@pytest.mark.compiled
@pytest.mark.timeout(900)  # FlashSAC has two long builds
@pytest.mark.parametrize(("case", "size"), [("sac", 2), ("flash_sac", 2), ("ppo", 3)])
def test_compiled_learners_train_as_one_eager_learner(case, size):
    def build(_algorithm, compiler, *_):
        compiler.advance(0, lambda build: build.result())

    several = train(case, size, build, compile=True)
    assert_as_one(several, train(case, 1))
    assert_fast(several)


class Normed(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(3, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh())


class Choosy(Dqn):
    """A masked mean, a layer that only some shares need, and a key that only some log."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rare, self.unused = nn.Linear(1, 1), nn.Linear(1, 1)

    def q_loss(self, q, target, weight):
        mask = (self.batch.reward > 0).float()
        loss = self.batch_mean(mask * (q - target) ** 2) / self.batch_mean(mask)
        self.log("q", q)
        if (is_rare := self.batch.reward > 1.5).any():
            self.log("rare", 7)
            loss = loss + (is_rare * self.rare(q[:, None]).squeeze(1).square()).mean()
        return loss


@pytest.mark.parametrize(
    ("case", "own"),
    [
        ("dqn", {"algorithm": f"{__name__}:Choosy", "base_algorithm": "dqn"}),
        slow("sac", {"encoder": f"{__name__}:Normed"}),
    ],
)
def test_the_users_own_code_trains_as_on_one_learner(case, own):
    assert_as_one(several := train(case, 3, **own), train(case, 1, **own))
    if case == "dqn":
        rare = ["custom_rare" in update.figures for update in several[0][0]]
        assert 0 < sum(rare) < len(rare)


def test_a_learner_that_has_gone_is_a_lost_peer():
    def work(group):
        group.sum_(torch.ones(1))
        if group.rank == 0:
            with pytest.raises(LostLearnerError):
                group.sum_(torch.ones(1))

    together(2, work)


def test_waiting_for_another_learner_is_no_hang_and_ends_with_a_stop():
    groups, ended = {}, []

    def work(group):
        groups[group.rank] = group
        if group.rank == 0:
            group._heartbeat.enter_update()
            with pytest.raises(LostLearnerError, match="stopped"):
                group.sum_(torch.ones(1))
            ended.append(True)
            return
        heartbeat = wait_for(lambda: groups.get(0))._heartbeat
        wait_for(lambda: heartbeat.beats_in_update() > 0)
        wait_for(lambda: heartbeat.beats_in_update() == 0)  # it counts anew
        groups[0].leave("stopped")
        wait_for(lambda: ended)

    together(2, work)


@pytest.fixture
def on_gpu():
    with pretend_gpu(), closing(Group(0, 1, GPU, Heartbeat())) as group:
        group.join(dist.HashStore(), LOOPBACK)
        yield group


def test_a_learner_ends_although_nccls_abort_waits_for_its_graphs(on_gpu, monkeypatch):
    begun, graphs_freed = threading.Event(), threading.Event()
    monkeypatch.setattr(Nccl, "abort", lambda _: (begun.set(), graphs_freed.wait()))
    (ending := threading.Thread(target=on_gpu.close)).start()
    ending.join(20)
    has_ended = not ending.is_alive()
    graphs_freed.set()
    assert has_ended
    assert begun.wait(20)


def test_no_graph_is_replayed_once_a_learner_is_lost(on_gpu):
    """A replay runs no Python, so its collectives would not raise."""
    followers = Followers(on_gpu)
    followers.links.append(link := SimpleNamespace(orders=SimpleQueue()))
    (orders := Orders(followers, 0)).update(1, False, None)
    on_gpu.leave("learner-1 no longer follows")
    with pytest.raises(LostLearnerError, match="learner-1"):
        orders.update(2, False, None)
    assert link.orders.qsize() == 1


def test_batch_norm_takes_its_input_by_name_too():
    rows = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))

    def work(group):
        pool_batch_norms(norm := nn.BatchNorm1d(3), PartialShare(group, len(rows)))
        return norm(input=rows.chunk(2)[group.rank])

    torch.testing.assert_close(torch.cat(together(2, work)), nn.BatchNorm1d(3)(rows))
