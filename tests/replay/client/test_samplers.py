"""Relabelled rows and sequences against slow references, however replay is cut up."""

import itertools
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_actors.envs.goals import EnvGoalRules
from paceline_actors.envs.source import EnvSource
from paceline_core.data.fragment import Fragment, Schema
from paceline_core.data.stacks import drawn_layout
from paceline_core.data.wire import encode_columns, encode_fragment
from paceline_core.settings.env import EnvSettings
from paceline_core.spaces.columns import ColumnType, concatenate, take
from paceline_core.spaces.goals import Goals
from paceline_protos.v1.replay_pb2 import LookUpRequest
from paceline_replay.client import refill
from paceline_replay.client.hindsight import HindsightSampler
from paceline_replay.client.sequences import SequenceSampler
from paceline_replay.client.shards import UniformReader
from paceline_replay.server.buffer import Buffer
from paceline_replay.server.samplers import Futures, Stretches
from paceline_replay.server.store import NStep, Store
from parts.collecting import COUNTER_SPACES, action_for, collect, spaces_for
from parts.serving import FREE, WORKER, permitted, send, serving

GAMMA = 0.5
ACHIEVED, DESIRED = "obs/achieved_goal", "obs/desired_goal"
MEMORY_SCHEMA = Schema.of(COUNTER_SPACES, memory_size=3)
CAPACITIES = st.lists(st.integers(1, 30) | st.just(999), min_size=1, max_size=4)
replays = given(
    envs=st.integers(1, 3),
    length=st.integers(1, 9),
    lengths=st.lists(st.integers(1, 14) | st.just(999), min_size=1, max_size=3),
    frames=st.integers(1, 3),
    data=st.data(),
)


class Replay:
    """Shards' buffers without gRPC, and the log that they can be refilled from."""

    def __init__(self, schema, horizon, sampler, capacities):
        self.schema, self.horizon, self.sampler, self.log = schema, horizon, sampler, {}
        self.buffers = self.empty(capacities)

    def empty(self, capacities):
        stores = [Store(self.schema, size, 4, self.horizon) for size in capacities]
        return [Buffer(self.sampler(store), None, seed) for seed, store in enumerate(stores)]

    def add(self, experiences):
        for experience in experiences:
            fragment, number = Fragment(0, 0, 0, 0, experience), len(self.log) + 1
            self.log[number] = encode_fragment(fragment).SerializeToString()
            self.buffers[number % len(self.buffers)].add(fragment, number)

    def resume(self, capacities):
        dealt = refill.deal([each.inventory() for each in self.buffers], capacities)
        self.buffers = self.empty(capacities)
        for requests in refill.refill_requests(dealt, self.log.items()):
            for shard, request in requests.items():
                self.buffers[shard].refill(request, self.schema)

    def stages(self, experiences, data):
        """Stops as replay fills, after a resume onto other shards, and once that has gone on."""
        for stage in range(4):
            if stage == 2:
                shards = len(capacities := data.draw(CAPACITIES))
                self.resume([max(capacities)] * shards)
            else:
                self.add(itertools.islice(experiences, data.draw(st.integers(1, 12))))
            if any(len(each.store) for each in self.buffers):
                yield

    def draw_all(self):
        return concatenate([b._sampler.read(b.store.places) for b in self.buffers])

    def held(self, leaf):
        """The (env, episode, step) of every row, in the order of `draw_all`."""
        obs = np.concatenate([b.store.transitions(b.store.places)[leaf] for b in self.buffers])
        return [tuple(row) for row in obs.reshape(len(obs), -1)[:, -3:].astype(int).tolist()]

    def look_up(self, questions):
        request = LookUpRequest(questions=encode_columns(questions))
        return [buffer.look_up(request) for buffer in self.buffers]


def stack(env, episode, step, frames):
    places = [[env, episode, max(0, step - back)] for back in reversed(range(frames))]
    return places if frames > 1 else places[0]


def episode_length(lengths, env, episode):
    return lengths[(env + episode) % len(lengths)]


# Hindsight


def goal_replay(env, frames, ratio=1.0, clip=None):
    spaces, source = spaces_for(env), EnvSource(EnvSettings(env=env))
    schema, stand_ins = Schema.of(spaces), Goals.of(spaces.observation).stand_ins
    rules, rng = EnvGoalRules(source.make(), source, spaces), np.random.default_rng(0)
    layout = drawn_layout(schema, frames, 1)
    return schema, HindsightSampler(layout, stand_ins, rules, ratio, GAMMA, clip, frames, rng)


def goal_experiences(env, envs, length, lengths, frames=1):
    def choose(obs):
        return np.zeros((envs, 1), np.float32)

    return collect(env, envs, length, frames - 1, choose, lengths=lengths)


@settings(max_examples=60)
@replays
def test_relabelled_rows_equal_a_slow_reference(envs, length, lengths, frames, data):
    ends_at_goal, clip = data.draw(st.booleans()), data.draw(st.sampled_from([None, 4]))
    env = "goal_envs:EndsAtItsGoal" if ends_at_goal else "goal_envs:GoalCounter"
    schema, sampler = goal_replay(env, frames, clip=clip)
    futures = partial(Futures, achieved=[ACHIEVED])
    replay = Replay(schema, NStep(1, GAMMA, frames, clip), futures, data.draw(CAPACITIES))

    for _ in replay.stages(goal_experiences(env, envs, length, lengths, frames), data):
        held, rows = replay.held(ACHIEVED), sampler.sample(replay.draw_all, replay.look_up)
        for index, (which, episode, t) in enumerate(held):
            row = take(rows, index)
            goal = row[DESIRED].reshape(-1, 3)[0].astype(int).tolist()
            assert goal[:2] == [which, episode]
            assert goal[2] > t
            assert (which, episode, goal[2] - 1) in held
            for name in (DESIRED, "next_" + DESIRED):
                assert (row[name] == goal).all()
            for name in (ACHIEVED, "obs/observation"):
                assert row[name].tolist() == stack(which, episode, t, frames)
                assert row["next_" + name].ravel().tolist() == [which, episode, t + 1]
            assert row["reward"] == max(t + 1 - 2 * goal[2], -(clip or np.inf))
            fell = t + 1 == episode_length(lengths, which, episode) and episode % 2 == 0
            assert row["discount"] == (0 if fell or (ends_at_goal and goal[2] == t + 1) else GAMMA)


@pytest.mark.parametrize(("length", "shards"), [(1, 3), (2, 2), (5, 2), (12, 1)])
def test_over_grpc_each_later_step_is_as_likely_a_goal_and_a_share_keeps_its_own(length, shards):
    env, count = "goal_envs:GoalCounter", 24_000
    schema, sampler = goal_replay(env, frames=1, ratio=0.75)
    futures, capacities = partial(Futures, achieved=[ACHIEVED]), [99] * shards
    with serving(FREE, schema, capacities, sampler=futures) as served:
        served.learner.join(WORKER)
        fragments = goal_experiences(env, 1, length, [6])
        send(served, *(permitted(served, next(fragments)) for _ in range(-(-6 // length))))
        counted, rng = served.stats.shard_rows, np.random.default_rng(1)
        reader = UniformReader(served.shards, sampler.layout, capacities, rng)
        look_up = partial(served.shards.look_up, rows_counted=counted)
        rows = sampler.sample(partial(reader.draw, count, counted), look_up)

    first = take(rows, rows[ACHIEVED][:, 1] == 0)
    pairs = Counter(zip(first[ACHIEVED][:, 2], first[DESIRED][:, 2], strict=True))
    shares = {(t, goal): 0.75 / (6 - t) for t in range(6) for goal in range(t + 1, 7)}
    shares |= {(t, -1): 0.25 for t in range(6)}
    assert pairs.keys() == shares.keys()
    expected = {pair: share * pairs.total() / 6 for pair, share in shares.items()}
    assert sum((pairs[p] - n) ** 2 / n for p, n in expected.items()) < 54.1  # chi-square(26), 0.999
    own = take(first, first[DESIRED][:, 2] == -1)
    np.testing.assert_array_equal(own["reward"], own[ACHIEVED][:, 2] + 3)


def test_a_row_that_is_overwritten_before_its_future_is_looked_up_keeps_the_goal_it_reached():
    schema, sampler = goal_replay(env := "goal_envs:GoalCounter", frames=1)
    replay = Replay(schema, NStep(1, GAMMA), partial(Futures, achieved=[ACHIEVED]), [4])
    experiences = goal_experiences(env, 1, 4, [4])
    replay.add([next(experiences)])
    drawn = replay.draw_all()
    replay.add([next(experiences)])
    rows = sampler.sample(lambda: drawn, replay.look_up)
    assert rows[DESIRED].tolist() == [[0, 0, step] for step in (1, 2, 3, 4)]


# Sequences


def with_memory(experience, lost_at=()):
    """The memory before a step is its observation plus 100."""
    obs = experience.observations["obs"][experience.slices.observation_rows()]
    added = {"memory": obs + 100} | ({"life_lost": np.isin(obs[:, 2], lost_at)} if lost_at else {})
    return replace(experience, steps=experience.steps | added)


def slow_sequences(anchor, held, sampler):
    """The steps of the burn-in, and those that are trained on, as lists of one or two sequences."""
    *key, t = anchor
    burn_in = list(range(max(0, t - sampler.burn_in), t))
    if not all((*key, step) in held for step in burn_in):
        burn_in = []

    def run(first, most):
        return list(itertools.takewhile(lambda s: (*key, s) in held, range(first, first + most)))

    own = run(t, sampler.length)
    return burn_in, own, run(0, sampler.length - len(own))


def assert_as_the_reference(row, anchor, held, lengths, sampler, lost_at=()):
    (env, episode, t), frames = anchor, sampler.frame_stack
    burn_in, own, start = slow_sequences(anchor, held, sampler)
    end = episode_length(lengths, env, episode)

    def stacks(steps):
        return [stack(env, episode, step, frames) for step in steps]

    def window_end(step):
        return min(end, step + sampler.n_step, *(at + 1 for at in lost_at if at >= step))

    def covered(steps):
        return list(range(steps[0], window_end(steps[-1]) + 1)) if steps else []

    assert row["burn_in_steps"] == len(burn_in)
    assert row["burn_in_obs"][: len(burn_in)].tolist() == stacks(burn_in)
    assert (row["memory"] - 100).tolist() == [env, episode, [*burn_in, t][0]]
    cells = covered(own) + covered(start)
    assert row["obs"][: len(cells)].tolist() == stacks(cells)
    assert row["restart"] == (len(covered(own)) if start else len(row["obs"]))

    places = [(step, step - t) for step in own]
    again = [(step, len(covered(own)) + step) for step in start] or places
    trained = itertools.islice(itertools.chain(places, itertools.cycle(again)), sampler.length)
    for index, (step, cell) in enumerate(trained):
        steps = window_end(step) - step
        assert (row["cell"][index], row["next_cell"][index]) == (cell, cell + steps)
        assert row["action"][index] == pytest.approx(action_for(np.array([env, episode, step])))
        reward = sum(GAMMA**k * (step + k + 1) / 10 for k in range(steps))
        assert row["reward"][index] == pytest.approx(reward)
        terminated = (step + steps == end and episode % 2 == 0) or step + steps - 1 in lost_at
        assert row["discount"][index] == (0 if terminated else GAMMA**steps)


@settings(max_examples=60)
@replays
def test_drawn_sequences_equal_a_slow_reference(envs, length, lengths, frames, data):
    trained, burn_in, n_step = (data.draw(st.integers(*span)) for span in [(1, 6), (0, 7), (1, 4)])
    sampler = SequenceSampler(MEMORY_SCHEMA, trained, burn_in, n_step, frames)
    replay = Replay(MEMORY_SCHEMA, NStep(n_step, GAMMA, frames), Stretches, data.draw(CAPACITIES))
    experiences = collect(envs=envs, length=length, context=n_step + frames - 2, lengths=lengths)

    lost_at = data.draw(st.lists(st.integers(0, 9), max_size=2))
    if lost_at:  # which only the log holds
        lives = {"life_lost": ColumnType("bool")}
        replay.schema = replace(MEMORY_SCHEMA, steps=MEMORY_SCHEMA.steps | lives)

    for _ in replay.stages((with_memory(each, lost_at) for each in experiences), data):
        held, rows = replay.held("obs"), sampler.sample(replay.draw_all, replay.look_up)
        for index in range(0, len(held), 1 + len(held) // 40):
            assert_as_the_reference(
                take(rows, index), held[index], set(held), lengths, sampler, lost_at
            )


@pytest.mark.parametrize(("length", "shards"), [(1, 3), (4, 2), (28, 1)])
def test_each_step_is_stored_once_and_is_in_equally_many_sequences(length, shards):
    lengths, sampler = [2, 9, 1, 5, 11], SequenceSampler(MEMORY_SCHEMA, 4, 3, 1, 1)
    replay = Replay(MEMORY_SCHEMA, NStep(1, GAMMA), Stretches, [99] * shards)
    experiences = list(itertools.islice(collect(length=length, lengths=lengths), 28 // length))
    replay.add(map(with_memory, experiences))
    slices = sum(len(each.slices.length) for each in experiences)
    assert sum(each.store._slots_written for each in replay.buffers) == 28 + slices

    rows = sampler.sample(replay.draw_all, replay.look_up)
    trained = np.take_along_axis(rows["obs"], rows["cell"][..., None], axis=1).reshape(-1, 3)
    assert Counter(map(tuple, trained.tolist())) == dict.fromkeys(replay.held("obs"), 4)


@pytest.mark.parametrize("overwritten", [2, 6])
def test_other_rows_stand_in_for_those_that_are_overwritten_before_their_look_up(overwritten):
    sampler = SequenceSampler(MEMORY_SCHEMA, 3, 2, 1, 1)
    replay = Replay(MEMORY_SCHEMA, NStep(1, GAMMA), Stretches, [6])
    experiences = map(with_memory, collect(length=2, lengths=[99]))
    replay.add(itertools.islice(experiences, 3))
    draws = [replay.draw_all()]
    replay.add(itertools.islice(experiences, overwritten // 2))
    rows = sampler.sample(lambda: draws.pop() if draws else replay.draw_all(), replay.look_up)
    assert len(rows["obs"]) == 6
    held = set(replay.held("obs"))
    for index, anchor in enumerate(rows["obs"][:, 0].astype(int).tolist()):
        assert tuple(anchor) in held
        assert_as_the_reference(take(rows, index), anchor, held, [99], sampler)
