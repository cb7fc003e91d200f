import itertools
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import strategies as st

from paceline_actors import collector
from paceline_core.data.fragment import Ending
from paceline_core.errors import RunError
from paceline_core.spaces.codec import SpaceCodec
from parts.collecting import action_for, collect, layouts
from toy_envs import Offsets


def split(experience):
    """Each slice, read row by row without the help of the code under test."""
    table, step_row = vars(experience.slices), 0
    for index in range(len(table["length"])):
        piece = {name: column[index] for name, column in table.items()}
        rows = piece["context"] + piece["length"]
        piece["obs"] = experience.observations["obs"][step_row + index :][: rows + 1]
        piece |= {name: column[step_row:][:rows] for name, column in experience.steps.items()}
        step_row += rows
        yield piece
    assert len(experience.steps["reward"]) == step_row
    assert len(experience.observations["obs"]) == step_row + len(table["length"])


@layouts
def test_slices_hold_exactly_what_the_envs_produced(env, envs, length, lengths, data):
    native = "Native" in env
    whole = not native and data.draw(st.booleans())
    context = 0 if whole else data.draw(st.integers(0, 4))
    collected = collect(env, envs, length, context, whole=whole, lengths=lengths)
    fragments = list(itertools.islice(collected, 12))
    steps_seen, ids, ended = defaultdict(int), {}, []
    for piece in itertools.chain.from_iterable(map(split, fragments)):
        env, episode = map(int, piece["obs"][0, :2])
        first, end = piece["first_step"], piece["first_step"] + piece["length"]
        assert first == steps_seen[env, episode]  # no step is lost or repeated
        steps_seen[env, episode] = end
        assert ids.setdefault((env, episode), piece["episode_id"]) == piece["episode_id"]
        assert piece["context"] == min(first, context)

        times = range(first - piece["context"], end + 1)
        assert piece["obs"].tolist() == [[env, episode, t] for t in times]
        np.testing.assert_allclose(piece["action"], action_for(piece["obs"][:-1]), atol=1e-6)
        assert piece["reward"].tolist() == [t / 10 for t in times[1:]]
        assert piece["episode_return"] == pytest.approx(sum(range(end + 1)) / 10)
        if end == lengths[(env + episode) % len(lengths)]:
            assert piece["ending"] == (Ending.TRUNCATED if episode % 2 else Ending.TERMINATED)
            ended.append((env, episode))
        else:
            assert piece["ending"] == Ending.UNFINISHED

    assert sorted(ids.values()) == list(range(100, 100 + len(ids)))
    assert all((env, episode - 1) in ended for env, episode in ids if episode)
    if whole:
        for fragment in fragments:
            assert_each_env_paused_at_its_first_end_past(length, envs, fragment)
    elif native:  # a call is a step, or the reset after an episode
        assert all(0 < fragment.num_steps <= envs * length for fragment in fragments)
        assert envs * length * 12 - sum(fragment.num_steps for fragment in fragments) <= len(ended)
    else:
        assert {fragment.num_steps for fragment in fragments} == {envs * length}


def assert_each_env_paused_at_its_first_end_past(quota, envs, experience):
    assert experience.slices.ending.all()
    for env in range(envs):
        own = [piece["length"] for piece in split(experience) if piece["obs"][0, 0] == env]
        assert sum(own[:-1]) < quota <= sum(own)


def test_an_episode_that_outgrows_a_message_fails_clearly(monkeypatch):
    monkeypatch.setattr(collector, "MAX_PAYLOAD_BYTES", 2500)  # a step takes 24, and a slice 53
    assert next(collect(whole=True, lengths=[101])).num_steps == 101
    with pytest.raises(RunError, match=r"outgrown the 1,024 MiB .* use truncate_episodes"):
        next(collect(whole=True, lengths=[102]))


def test_envs_that_pause_take_no_memory_while_a_long_episode_goes_on():
    fragments = collect(envs=200, length=1, whole=True, lengths=[600] + [1] * 199)
    tracemalloc.start()
    assert next(fragments).num_steps == 799
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200 * 600 * 24 / 2  # half of what every env's steps would take


def test_native_cartpole_yields_no_reset_rows():
    push_right = lambda obs: np.ones(len(obs), np.int64)  # noqa: E731
    experience = next(collect("CartPole-v1", envs=4, length=40, choose=push_right))
    assert 4 * 35 <= experience.num_steps < 4 * 40
    assert (experience.steps["reward"] == 1).all()
    for piece in split(experience):
        assert (np.diff(piece["obs"][:, 1]) > 0).all()  # the cart only ever speeds up


def test_offsets_stay_in_raw_data():
    codec, rng = SpaceCodec.of(Offsets.action_space, "action"), np.random.default_rng(0)
    choose = lambda obs: codec.leaves["action"].uniform(rng, len(obs))  # noqa: E731
    experience = next(collect("toy_envs:Offsets", length=50, choose=choose))
    assert set(experience.steps["action"]) == {-1, 0, 1}
    np.testing.assert_array_equal(experience.steps["action"], experience.steps["reward"])
    assert experience.observations["obs"][:2].tolist() == [2, 20]


@pytest.mark.parametrize(
    ("field", "row", "where"),
    [
        ("obs", 3, "step 3 of episode 100"),
        ("obs", 4, "step 0 of episode 101"),
        ("reward", 4, "step 1 of episode 101"),
    ],
)
def test_a_non_finite_value_is_located(field, row, where):
    experience = next(collect(length=6))
    collector.refuse_not_finite(experience)
    (experience.observations | experience.steps)[field][row] = np.inf
    with pytest.raises(RunError, match=f"{field} is not finite at {where}"):
        collector.refuse_not_finite(experience)
