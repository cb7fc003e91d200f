"""From any source to the shards: recordings, fragments, ids, shares and the progress bar."""

import contextlib
import io
import sys
from unittest import mock

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import paceline
from paceline.datasets import episodes as cutting
from paceline.datasets.dataset import open_dataset
from paceline.datasets.episodes import Episodes
from paceline.storage.fragment_log import LogReader
from paceline_core.data.fragment import Fragment, Schema
from paceline_core.data.transitions import episodes_ended_in, step_columns
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.columns import concatenate, equal_shares
from paceline_replay.client.refill import first_requests
from running import tiny

SPACES = Spaces.of(spaces.Box(0, 99, (2,)), spaces.Discrete(9))


def counting(lengths, endings):
    """Each observation is [episode, step], and each step pays its index plus 1."""
    obs = np.float32([(episode, t) for episode, n in enumerate(lengths) for t in range(n)])
    steps = {"obs": obs, "action": np.int64(obs[:, 1]), "reward": np.float64(obs[:, 1] + 1)}
    finals = {"obs": np.float32([*enumerate(lengths)])}
    return Episodes(SPACES, steps, finals, np.array(lengths), np.uint8(endings))


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3)), min_size=1, max_size=6),
    st.integers(1, 12),
    st.integers(0, 4),
)
def test_fragments_hold_each_step_once_with_its_place_and_context(shapes, most, context):
    episodes = counting(*zip(*shapes, strict=True))
    with mock.patch.object(cutting, "_FRAGMENT_STEPS", most):
        cut = [*episodes.cut(Schema.of(SPACES, memory_size=2), context, first_id=-5)]
    rows = concatenate([step_columns(Fragment(0, 0, 0, 0, each), SPACES) for each in cut])
    np.testing.assert_equal({name: rows[name] for name in episodes.steps}, episodes.steps)
    np.testing.assert_equal(np.stack([-5 - rows["episode_id"], rows["t"]], 1), rows["obs"])
    np.testing.assert_equal(rows["next_obs"], rows["obs"] + [0, 1])
    ended = [
        (each["length"], each["return"], each["terminated"] + 2 * each["truncated"])
        for experience in cut
        for each in episodes_ended_in(experience.slices, 0)
    ]
    assert ended == [(n, n * (n + 1) / 2, ending or 2) for n, ending in shapes]
    for experience in cut:
        table = experience.slices
        spans = zip(table.first_step, table.first_step + table.length, strict=True)
        places = [t for first, stop in spans for t in range(max(0, first - context), stop + 1)]
        assert experience.observations["obs"][:, 1].tolist() == places
        assert not experience.steps["memory"].any()


def test_the_moments_are_those_of_all_steps(monkeypatch):
    monkeypatch.setattr(cutting, "_FRAGMENT_BYTES", 3 * 16)
    episodes = counting([4, 1, 6], [1, 1, 1])
    moments, obs = episodes.moments(["obs"]), episodes.steps["obs"].astype(float)
    assert moments.count == 11
    np.testing.assert_allclose([moments.mean, moments.variance], [obs.mean(0), obs.var(0)])


@given(st.lists(st.integers(0, 9), max_size=8), st.integers(1, 4), st.booleans())
def test_shards_get_equal_shares_of_the_first_rows(counts, shards, prioritized):
    shares, held = equal_shares(sum(counts), shards), [[] for _ in range(shards)]
    for requests in first_requests([(b"x", rows) for rows in counts], shares, prioritized):
        for shard, request in requests.items():
            rows = [(p.number, p.first_row + i) for p in request.pieces for i in range(p.rows)]
            assert np.frombuffer(request.priorities).tolist() == [1] * len(rows) * prioritized
            held[shard] += rows
    assert [*map(len, held)] == [len(each) for each in np.array_split(range(sum(counts)), shards)]
    assert all(own == sorted(own) for own in held)
    wanted = [(number, row) for number, rows in enumerate(counts, 1) for row in range(rows)]
    assert sorted(row for own in held for row in own) == wanted


def test_a_recording_is_read_by_episode_and_its_ids_collide_with_none(tmp_path, capsys):
    settings = tiny("sac", num_envs_per_worker=3, n_step=3, record_transitions=True, total_steps=36)
    paceline.train(settings, tmp_path / "a")
    steps, episodes = (
        paceline.read_transitions(tmp_path / "a"),
        open_dataset(f"{tmp_path}/a").take(),
    )
    order, lasts = np.lexsort([steps["t"], steps["episode_id"]]), np.cumsum(episodes.length) - 1
    np.testing.assert_equal(episodes.steps, {name: steps[name][order] for name in episodes.steps})
    np.testing.assert_equal(episodes.length, np.unique(steps["episode_id"], return_counts=True)[1])
    np.testing.assert_equal(episodes.finals["obs"], steps["next_obs"][order][lasts])
    flags = steps["terminated"] + 2 * steps["truncated"]
    np.testing.assert_equal(episodes.ending, flags[order][lasts])
    assert {*episodes.ending} == {0, 1, 2}
    assert not capsys.readouterr().err

    paceline.train(
        settings | {"demonstrations": [tmp_path / "a"] * 2}, tmp_path / "b", progress=True
    )
    log = [*LogReader(tmp_path / "b/fragments")]
    loaded = [i for each in log if not each.serial for i in each.experience.slices.episode_id]
    assert loaded == [*range(-1, -1 - 2 * len(lasts), -1)]
    assert paceline.read_transitions(tmp_path / "b")["episode_id"].min() == 0
    shown = capsys.readouterr().err
    for task in ("Reading the demonstrations", "Filling replay"):
        assert f"100% {'█' * 20} {task}\n" in shown


@pytest.mark.parametrize("fails", [False, True])
def test_a_terminal_shows_a_bar_that_is_gone_afterwards(run, monkeypatch, fails):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with pytest.raises(paceline.InputError) if fails else contextlib.nullcontext():
        open_dataset(str(run), room=1 if fails else None)
    _, *lines, last = terminal.getvalue().split("\r\x1b[K")
    percents = [int(line[:3]) for line in lines]
    assert (percents[0], percents[-1] == 100, last) == (0, not fails, "")
    assert len(percents) > 5
    assert percents == sorted(set(percents))
