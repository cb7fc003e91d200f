"""Every space of fixed size goes through unchanged; what an algorithm cannot take is refused."""

import tempfile
from unittest import mock

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

import paceline
from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_learner.algorithms.sac import Sac
from paceline_learner.trainer import SkipCounter
from running import ACTOR_CRITICS, OFFLINE, saved_weights, slow, tiny, tiny_on
from space_envs import EVERY_ACTION, leaves_in, sampler

CONTINUOUS = ["sac", "flash_sac", "td3", "ddpg", "apex_ddpg", *ACTOR_CRITICS, *OFFLINE]
DISCRETE = ["sac", "dqn", "apex_dqn", "pqn", *ACTOR_CRITICS, "iql", "bc"]
WHOLE = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
offsets = st.integers(-5, 5)
leaves = st.one_of(
    st.builds(Box, st.just(-np.inf), st.just(np.inf), shapes, st.sampled_from(["f2", "f4", "f8"])),
    st.builds(Box, st.just(3), st.just(120), shapes, st.sampled_from(WHOLE)),
    st.builds(Box, st.just(0), st.just(1), shapes, st.just(bool)),
    st.builds(Box, st.just(0), st.just(255), st.permutations([3, 7, 7]).map(tuple), st.just("u1")),
    st.builds(Discrete, st.integers(1, 4), start=offsets, dtype=st.sampled_from(["i1", "i8"])),
    st.builds(MultiBinary, shapes.filter(bool)),
    st.builds(
        lambda shape, start: MultiDiscrete(np.full(shape, 3), start=np.full(shape, start)),
        shapes.filter(bool),
        offsets,
    ),
)
keys = st.sampled_from(["a", "b.c", "reward", "next_obs", "größe", "0"])
nested = st.recursive(
    leaves,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(keys, parts, min_size=1, max_size=3).map(Dict)
    ),
    max_leaves=6,
)


def assert_rows_are(columns, space, values):
    for column, *rows in zip(columns, *(leaves_in(space, each) for each in values), strict=True):
        expected = np.array([value for _, value in rows], rows[0][0].dtype)
        np.testing.assert_array_equal(column, expected, strict=True)


def assert_samples_reach_batch_and_recording(space):
    diary, batches, update = [], [], Sac.update
    config = tiny("sac", env=sampler(space, Discrete(3, start=-1), diary), record_transitions=True)
    noting = lambda self, batch, step: batches.append(batch) or update(self, batch, step)  # noqa: E731
    unjudged = mock.patch.object(
        SkipCounter, "note_not_finite"
    )  # the largest numbers overflow in a loss
    with tempfile.TemporaryDirectory() as out, mock.patch.object(Sac, "update", noting), unjudged:
        paceline.train(config, out)
        steps = paceline.read_transitions(out)
        action = paceline.load_policy(out).act(diary[0][0])
    assert action in (-1, 0, 1)
    obs, actions, next_obs = zip(*diary, strict=True)
    assert (len(diary), len(batches), steps["action"].tolist()) == (24, 4, list(actions))
    for key, values in {"obs": obs, "next_obs": next_obs}.items():
        assert_rows_are([column for _, column in leaves_in(space, steps[key])], space, values)
        for batch in batches:
            drawn = [values[int(number)] for number in batch.reward]
            assert_rows_are([leaf.numpy() for leaf in getattr(batch, key).values()], space, drawn)


EVERY_OBSERVATION = Dict(
    {
        "first": Box(0, 255, (3, 7, 7), np.uint8),
        "last": Box(0, 255, (7, 7, 3), np.uint8),
        "grid": MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [-2, 0]]),
        "rest": Tuple([Discrete(19, start=2), MultiBinary(3), Dict({"x": Box(-1, 1, (2, 2))})]),
        "unsigned": Tuple([Box(0, 9, (), np.uint16), Discrete(5, dtype=np.uint64)]),
    }
)
WIDE_INTEGERS = Tuple([Box(0, 2**62, (2,), np.uint64), Box(0, 1, ()), Box(0, 9, (1,), np.uint16)])


@pytest.mark.parametrize("space", [EVERY_OBSERVATION, WIDE_INTEGERS], ids=["every", "wide"])
def test_samples_reach_batch_and_recording_unchanged(space):
    assert_samples_reach_batch_and_recording(space)


@pytest.mark.slow
@settings(max_examples=25)
@given(nested)
def test_samples_of_any_space_reach_batch_and_recording_unchanged(space):
    assert_samples_reach_batch_and_recording(space)


# The action space, the algorithms that take it, and what the others say.
ACTIONS = {
    "Box": (Box(0, 10, (2, 1)), CONTINUOUS, "needs Discrete"),
    "unbounded": (Box(-np.inf, np.inf, (2,)), ACTOR_CRITICS, "finite low and high|needs Discrete"),
    "Discrete": (Discrete(3, start=-1), DISCRETE, "needs continuous"),
    "MultiDiscrete": (
        MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [-2, 0]]),
        ACTOR_CRITICS,
        "ppo",
    ),
    "MultiBinary": (MultiBinary([2, 2]), ACTOR_CRITICS, "ppo"),
    "integers": (Box(-10, 10, (3,), np.int64), ACTOR_CRITICS, "int64 choices; use ppo"),
    "bools": (Box(0, 1, (), bool), ACTOR_CRITICS, "bool choices; use ppo"),
    "many integers": (Box(-np.inf, np.inf, (1,), np.int64), [], "int64.*narrow its bounds"),
    "mixed": (EVERY_ACTION, ACTOR_CRITICS, "no Dict or Tuple actions; use ppo"),
    "choices": (Dict({"a": Discrete(2)}), ACTOR_CRITICS, "no Dict or Tuple actions; use ppo"),
    "Boxes": (Tuple([Box(0, 1, ()), Box(2, 3, (2,))]), ACTOR_CRITICS, "no Dict or Tuple actions"),
    "empty part": (Tuple([Discrete(2), Box(0, 1, (0,))]), [], "action/1 space is empty"),
    "Text": (spaces.Text(3), [], "no fixed size"),
}


TAKEN = [(kind, algorithm) for kind, (_, takers, _) in ACTIONS.items() for algorithm in takers]
QUICK = [("Box", "sac"), ("Box", "apex_ddpg"), ("unbounded", "a2c"), ("Discrete", "apex_dqn")]
QUICK += [("MultiDiscrete", "ppo"), ("MultiBinary", "appo"), ("integers", "impala")]


def test_every_algorithm_has_a_case():
    assert {*CONTINUOUS, *DISCRETE} == ALGORITHMS.keys(), "list it in CONTINUOUS or DISCRETE"


@pytest.mark.parametrize("kind", ACTIONS)
def test_an_algorithm_that_cannot_take_an_action_space_says_why(tmp_path, kind):
    action, takers, reason = ACTIONS[kind]
    refusers = sorted(ALGORITHMS.keys() - takers - {*OFFLINE})  # test_offline.py has theirs
    assert refusers
    for algorithm in refusers:
        config = tiny(algorithm, env=sampler(Discrete(2), action, []))
        with pytest.raises(paceline.InputError, match=reason):
            paceline.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "algorithm"), [case if case in QUICK else slow(*case) for case in TAKEN]
)
def test_each_algorithm_trains_on_the_spaces_that_it_takes(tmp_path, kind, algorithm):
    action = ACTIONS[kind][0]
    config = tiny_on(algorithm, tmp_path, sampler(EVERY_OBSERVATION, action, []), frame_stack=2)
    config |= {"observation_filter": "MeanStdFilter"}
    config |= {} if algorithm in OFFLINE else {"total_steps": 16}
    summary = paceline.train(config, run := tmp_path / "run").summary
    assert (summary["updates"] > 0, summary["updates_skipped"], summary["restarts"]) == (True, 0, 0)
    assert action.contains(paceline.load_policy(run).act(EVERY_OBSERVATION.sample()))


@pytest.mark.parametrize(
    "space",
    [spaces.Sequence(Discrete(2)), spaces.Graph(Discrete(2), None), spaces.OneOf([Discrete(2)])],
    ids=lambda space: type(space).__name__,
)
def test_an_observation_of_no_fixed_size_is_refused_by_name(tmp_path, space):
    env = sampler(Tuple([Discrete(2), space]), Discrete(2), [])
    with pytest.raises(paceline.InputError, match=f"obs/1 space is a {type(space).__name__}"):
        paceline.train(tiny("dqn", env=env), tmp_path)


@pytest.mark.parametrize("algorithm", ["sac", "ppo", slow("apex_ddpg"), slow("appo")])
def test_pendulum_trains_the_same_whole_and_split(tmp_path, algorithm):
    weights = []
    for nesting in (None, "dict", "tuple"):
        split = {"env": "space_envs:split_pendulum", "env_config": {"nesting": nesting}}
        env = split if nesting else {"env": "Pendulum-v1"}
        run = paceline.train(tiny(algorithm, reproducible=True, **env), tmp_path / str(nesting))
        weights.append(saved_weights(run.path))
    np.testing.assert_equal(weights[1:], weights[:1] * 2)


def test_an_array_that_is_reused_inside_a_dict_is_copied(tmp_path):
    paceline.train(tiny("dqn", env="space_envs:CountsInPlace", record_transitions=True), tmp_path)
    steps = paceline.read_transitions(tmp_path)
    assert steps["obs"]["count"].ravel().tolist() == list(range(24))
    assert steps["next_obs"]["count"].ravel().tolist() == list(range(1, 25))
    assert steps["action"].tolist() == steps["reward"].tolist()
