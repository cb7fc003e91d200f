"""Every algorithm's updates: captured against eager, and restored against uninterrupted.

`make compiled` builds each captured update, and `make test` replays it.
"""

import functools
import json
import re

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch.utils._pytree import tree_flatten_with_path, tree_map

from drawn_sequences import drawn_sequences
from paceline_core.data.moments import Moments
from paceline_core.data.state import pack, unpack
from paceline_core.settings.algorithms import ALGORITHMS
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.off_policy.sequences import make_sequence_batches
from paceline_learner.training import aot, capture
from paceline_learner.training.batches import Batch, Trajectories
from paceline_learner.training.capture import Captured, captured_in
from paceline_learner.training.compiler import Compiler
from paceline_learner.training.saving import restored, state_of
from running import least, slow

CPU = torch.device("cpu")
ROWS, UPDATES, STATE_SIZE = 16, 60, 5
NOT_FINITE = {20: torch.nan, 21: torch.inf}  # by update, a reward in its batch
SAVED_AT, RESTORED_AT = 30, 45

VECTOR, AXES, CHOICE = Box(-5, 5, (3,)), Box(-2, 3, (2,)), Discrete(6, start=-1)
MIXED = Dict(place=Box(-5, 5, (7,), np.float64), room=Discrete(3), dials=MultiDiscrete([2, 3]))
MASKED = Dict(place=VECTOR, action_mask=Box(0, 1, (6,), np.int8))
IMAGE = Dict(place=VECTOR, screen=Box(0, 255, (6, 6, 1), np.uint8))
FALLING = [[0, 0.3], [UPDATES, 0.05]]
TARGETS = {"target_network_update_freq": 7}
NETWORKS = {"layer_norm": True, "critic_hidden_sizes": [12], "critic_lr": [[0, 0.01], [UPDATES, 0]]}
CHOICE_AND_AXES = Dict(axes=AXES, choice=CHOICE)
# The algorithm, its spaces and its settings. On-policy, "whole" has rounds of one update.
CASES = {
    "sac": ("sac", VECTOR, AXES, {}),
    "sac-masked": ("sac", MASKED, CHOICE, {"grad_clip": 0.1}),
    "flash_sac": ("flash_sac", MIXED, AXES, {"hidden_sizes": [8], "num_atoms": 11}),
    "td3": ("td3", MIXED, AXES, {"policy_delay": 3}),
    "ddpg": ("ddpg", VECTOR, AXES, {"grad_clip": 0.1}),
    "apex_ddpg": ("apex_ddpg", VECTOR, AXES, {}),
    "dqn": ("dqn", MASKED, CHOICE, TARGETS),
    "apex_dqn": ("apex_dqn", IMAGE, CHOICE, TARGETS | {"lr": [[0, 1e-5], [UPDATES, 1e-6]]}),
    "dqn-quantiles": ("dqn", MASKED, CHOICE, TARGETS | {"num_quantiles": 5}),
    "dqn-lstm": ("dqn", MASKED, CHOICE, TARGETS | {"recurrent": "lstm", "recurrent_size": 6}),
    "sac-gru": ("sac", VECTOR, AXES, {"recurrent": "gru", "recurrent_size": 6}),
    "ppo": ("ppo", VECTOR, AXES, {"clip_param": FALLING, "kl_stop": 0.7, "vf_clip_param": 0.1}),
    "a2c-whole": ("a2c", MIXED, MultiDiscrete([2, 3]), {"entropy_coeff": FALLING}),
    "ppo-mixed": ("ppo", MASKED, CHOICE_AND_AXES, {}),
    "ppo-central": ("ppo", VECTOR, AXES, {"central_critic": True}),
    "impala": ("impala", MASKED, CHOICE, {"entropy_coeff": FALLING, "vf_share_layers": True}),
    "impala-whole": ("impala", VECTOR, Discrete(2), {}),
    "ppo-networks": ("ppo", VECTOR, AXES, NETWORKS | {"activation": "silu"}),
    "apex_ddpg-networks": ("apex_ddpg", VECTOR, AXES, NETWORKS | {"activation": "elu"}),
    "appo": ("appo", VECTOR, AXES, TARGETS | {"clip_param": FALLING}),
    "pqn": ("pqn", MASKED, CHOICE, {}),
    "pqn-whole": ("pqn", MASKED, CHOICE, {}),
    "iql-masked": ("iql", MASKED, CHOICE, NETWORKS | {"grad_clip": 0.1}),
}


def plain_case(name):
    """An algorithm with its defaults, on the first kind of action that it takes."""
    settings = resolve(least(name)).training
    return name, VECTOR, CHOICE if settings.why_incompatible(Spaces.of(VECTOR, AXES)) else AXES, {}


CASES |= {name: plain_case(name) for name in ALGORITHMS if name not in CASES}


class Replayed:
    """In place of a library: all of the build but the compiler."""

    def __init__(self, program, state, outputs):
        self._program, self._state = json.loads(program), state

    @torch.no_grad()
    def run(self, inputs):
        return aot.replay(self._program, inputs + self._state)


def observations(space, rows):
    drawn = [space.sample() for _ in range(rows)]
    if isinstance(space, Box):
        return {"obs": torch.tensor(np.stack(drawn))}
    obs = {f"obs/{key}": torch.tensor(np.stack([each[key] for each in drawn])) for key in space}
    if "action_mask" in space.spaces:  # the first action, which is the one taken, is allowed
        obs["action_mask"] = (obs["obs/action_mask"] > 0) | (torch.arange(6) == 0)
    return obs


@functools.cache  # no update changes its batch
def batch_for(case, update):
    name, space, actions, own = CASES[case]
    if "recurrent" in own:
        drawn = drawn_sequences(spec := build(case)[2], 6, 3, burn_in=2, n_step=1, seed=update)
        drawn["reward"][1, 0] = NOT_FINITE.get(update, 0)
        return make_sequence_batches(drawn, ROWS, spec.spaces, CPU)[0]
    actions = CHOICE if (is_mixed := actions is CHOICE_AND_AXES) else actions
    torch.manual_seed(update)
    space.seed(update)
    actions.seed(update)
    reward, discount = torch.randn(ROWS), 0.9 * (torch.rand(ROWS) > 0.2)
    reward[3] = NOT_FINITE.get(update, 0)
    action = torch.tensor(np.stack([actions.sample() for _ in range(ROWS)]))
    if not ALGORITHMS[name].on_policy:
        action = torch.full_like(action, -1) if space is MASKED else action
        obs, next_obs = observations(space, ROWS), observations(space, ROWS)
        return Batch(obs, action, reward, discount, next_obs, torch.rand(ROWS))
    steps, outputs = torch.arange(ROWS), 4 if actions is AXES else int(np.sum(_options(actions)))
    behaviour = (0.6 if update % 10 == 4 else 0.1) * torch.randn(ROWS, outputs) - 0.3
    sample = (
        0 * action if space is MASKED else torch.randn(ROWS, 2) / 2 if actions is AXES else action
    )
    obs, last = observations(space, ROWS + 2), steps % 8 == 7
    if "central_critic" in own:
        obs["state"] = torch.randn(ROWS + 2, STATE_SIZE) + update / 10
    if space is MASKED:
        behaviour = behaviour.where(obs["action_mask"][steps + steps // 8], -1e30)
    if is_mixed:
        behaviour = torch.cat([behaviour, 0.1 * torch.randn(ROWS, 4)], dim=1)
        sample = torch.column_stack([sample, torch.randn(ROWS, 2) / 2])
    return Trajectories(obs, steps + steps // 8, sample, behaviour, reward, discount, last)


def _options(actions):
    return actions.n if isinstance(actions, Discrete) else actions.nvec


def build(case, seed=0):
    name, space, actions, own = CASES[case]
    base = least(name, hidden_sizes=[8, 8], compile=True)
    base |= {"observation_filter": "MeanStdFilter", "lr": [[0, 0.003], [UPDATES, 0.0001]]}
    settings = resolve(base, own)
    state = {"state_size": STATE_SIZE} if "central_critic" in own else {}
    spec = settings.policy_spec(Spaces.of(space, actions).model_copy(update=state))
    return build_algorithm(settings.training, spec, CPU, seed), settings, spec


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
@pytest.mark.parametrize("case", [slow(case) if "-" in case else case for case in CASES])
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


def assert_alike(one, other):
    if isinstance(one, np.ndarray | float):
        np.testing.assert_allclose(one, other, atol=2e-5, rtol=1e-4)
    else:
        assert one == other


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
