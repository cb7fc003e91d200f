"""Every algorithm's updates: captured against eager, and restored against uninterrupted.

`make compiled` builds each captured update, and `make test` replays it.
"""

import re

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten_with_path, tree_map

from paceline_core.data.moments import Moments
from paceline_core.data.state import pack, unpack
from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_learner.training.capture import captured as capture
from paceline_learner.training.capture.captured import Captured, captured_in
from paceline_learner.training.capture.compiler import Compiler
from paceline_learner.training.saving import restored, state_of
from parts.update_cases import (
    CASES,
    CPU,
    NOT_FINITE,
    UPDATES,
    Replayed,
    assert_alike,
    batch_for,
    build,
)
from running import slow

SAVED_AT, RESTORED_AT = 30, 45
USUAL = ("sac", "td3", "dqn", "ppo", "impala")


def train(case, make_compiler=None, updates=UPDATES, moved_at=None):
    """Meanwhile the filter, the schedules and the KL weight move.

    Before the update `moved_at`, the state moves into an algorithm that began with another seed.
    """
    algorithm, settings, spec = build(case)
    after_update = make_compiler(captured_in(algorithm), settings, spec) if make_compiler else bool
    size, found, saved = len(algorithm.policy.features.filter.mean), [], None
    for step in range(updates):
        if step == moved_at:
            algorithm = restored(build(case, seed=1)[0], unpack(pack(state_of(algorithm))))
        algorithm.policy.features.filter.adopt(
            Moments(1, np.full(size, step / 30), np.ones(size) * 9)
        )
        data = batch = batch_for(case, step)
        if settings.on_policy:
            batch = algorithm.bootstrapped(data) if "whole" in case else algorithm.targets(data)
        found.append(algorithm.update(batch, step))
        after_update()
        if settings.on_policy and step % 3 == 2:
            found.append(algorithm.finish_round(data, step))
        saved = state_of(algorithm) if step == SAVED_AT else saved
        if step == RESTORED_AT:
            restored(algorithm, saved)
    return found, state_of(algorithm), captured_in(algorithm)


def replaying(functions, *_):
    def after_update():
        for function in functions:
            if function.recording and not function.is_fast:
                assert function.recording.obstacle is None
                function.use_library(function.recording.program)

    for function in functions:
        function.record_next_call()
    return after_update


def compiling(functions, settings, spec):
    compiler = Compiler(functions, settings, spec, CPU, notify=pytest.fail)
    return lambda: compiler.advance(0, lambda build: build.result())


@pytest.mark.parametrize("form", [replaying, pytest.param(compiling, marks=pytest.mark.compiled)])
@pytest.mark.parametrize("case", [case if case in USUAL else slow(case) for case in CASES])
def test_captured_updates_agree_with_eager_ones(case, form, monkeypatch):
    if form is replaying:
        monkeypatch.setattr(capture, "CompiledLibrary", Replayed)
    eager, eager_state, _ = train(case)
    captured, state, functions = train(case, form)
    assert [each.is_fast for each in functions] == [bool(each.recording) for each in functions]
    assert sum(each.fast_calls for each in functions) >= UPDATES - 2

    updates = [each for each in captured if not isinstance(each, dict)]
    left_out = {step for step, update in enumerate(updates) if not update.kept}
    stopped = {step for step, update in enumerate(updates) if update.stopped}
    # FlashSAC clips infinity to its highest atom, and cloning reads no rewards.
    clipped = {"flash_sac": {21}, "bc": NOT_FINITE.keys()}.get(case, set())
    assert left_out == stopped | NOT_FINITE.keys() - clipped
    assert (0 < len(stopped) < UPDATES / 2) == (case == "ppo")
    for one, other in zip(captured, eager, strict=True):
        if isinstance(one, dict) or other.kept:
            torch.testing.assert_close(one, other, atol=1e-5, rtol=1e-4, equal_nan=True)
    tree_map(assert_alike, state, eager_state)


@pytest.mark.parametrize("case", [*ALGORITHMS, "ppo-central"])
def test_saved_names_all_that_later_updates_depend_on(case):
    np.testing.assert_equal(train(case, updates=13, moved_at=9)[1], train(case, updates=13)[1])


@pytest.mark.parametrize("case", ["sac", "td3", "dqn", "appo", "impala-whole"])
def test_an_update_that_is_not_finite_changes_no_weight_and_no_moment(case):
    def learned(updates):
        paths, _ = tree_flatten_with_path(train(case, updates=updates)[1])
        moving = re.compile("filter|noise|period|diagnostics|'updates'")  # whatever an update does
        return [np.asarray(leaf).tobytes() for path, leaf in paths if not moving.search(str(path))]

    first = min(NOT_FINITE)
    assert learned(first - 1) != learned(first) == learned(first + 1)


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (lambda x: x * x.sum().item(), "reads a tensor's value"),
        (lambda x: x.nonzero(), "shape that depends on values"),
        (lambda x: x + torch.randn(3), "draws random numbers"),
        (lambda x: sum([x] * 5001), "has 5,001 operations"),
    ],
)
def test_a_recording_names_what_cannot_be_repeated(function, obstacle):
    captured = Captured(function)
    captured.record_next_call()
    captured(torch.ones(3))
    assert obstacle in captured.recording.obstacle


def test_inputs_of_another_shape_run_eagerly(monkeypatch):
    monkeypatch.setattr(capture, "CompiledLibrary", Replayed)
    captured = Captured(lambda x: x.view(len(x), 1) * len(x))
    captured.record_next_call()
    captured(torch.ones(3))
    captured.use_library(captured.recording.program)
    assert [captured(torch.ones(n)).sum() for n in (3, 2)] == [9, 4]
