"""Reading .npz files: names, inferred spaces, bad rows and memory."""

import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from paceline.datasets.dataset import open_dataset
from paceline_core.data.fragment import Schema
from paceline_core.spaces.codec import Spaces

ROWS = np.arange(7)
# Episodes that terminate after two steps, time out after three, and break off after two.
STEPS = {
    "obs": np.float32([0, 1, 10, 11, 12, 20, 21])[:, None],
    "next_obs": np.float32([1, 2, 11, 12, 13, 21, 22])[:, None],
    "action": np.linspace(-1, 1, 7)[:, None],
    "reward": 100.0 + ROWS,
    "terminated": ROWS == 1,
    "truncated": ROWS == 4,
}
D4RL = ["observations", "next_observations", "actions", "rewards", "terminals", "timeouts"]


@pytest.fixture
def load(tmp_path):
    def load(changes, base=STEPS, env=None):
        np.savez(tmp_path / "a.npz", **{k: v for k, v in (base | changes).items() if v is not None})
        return open_dataset(str(tmp_path / "a.npz"), env)

    return load


def outline(dataset):
    episodes = dataset.take()
    parts = episodes.steps["reward"] - 100, episodes.finals["obs"][:, 0], episodes.length
    return [each.tolist() for each in (*parts, episodes.ending)]


def test_d4rls_names_and_columns_of_one_number_are_read_as_ours(load):
    wanted = [[*ROWS], [2, 13, 22], [2, 3, 2], [1, 2, 0]]
    assert outline(load({})) == wanted
    theirs = dict(zip(D4RL, STEPS.values(), strict=True))
    changes = {"rewards": STEPS["reward"][:, None], "terminals": np.float32(ROWS == 1)}
    dataset = load(changes | {"actions": STEPS["action"][:, 0], "infos/qpos": ROWS}, theirs)
    assert outline(dataset) == wanted
    assert "These arrays are not used: infos/qpos." in dataset.notes


def test_our_own_name_wins_over_another_librarys(load):
    dataset = load({"rewards": -ROWS})
    assert outline(dataset)[0] == [*ROWS]
    assert "These arrays are not used: rewards." in dataset.notes


@pytest.mark.parametrize("changes", [{}, {"next_obs": None}])
def test_joined_logs_that_share_their_ids_are_not_mixed(load, changes):
    ids = {"episode_id": 0 * ROWS, "t": np.array([0, 1, 0, 1, 2, 0, 1])}
    assert outline(load(changes | ids)) == outline(load(changes))


def test_without_truncated_episodes_end_where_the_observations_break_off(load):
    dataset = load({"truncated": None})
    assert outline(dataset) == [[*ROWS], [2, 13, 22], [2, 3, 2], [1, 0, 0]]
    assert "count as truncated: 1." in dataset.notes[-1]


def test_without_next_obs_no_step_leads_into_another_episode(load):
    dataset = load({"next_obs": None})
    assert outline(dataset) == [[0, 1, 2, 3, 5], [1, 12, 21], [2, 2, 1], [1, 2, 0]]
    assert "serve only as a final observation: 2." in dataset.notes[-1]
    lone = load({"next_obs": None, "truncated": (ROWS == 2) | (ROWS == 4)})
    assert outline(lone) == [[0, 1, 3, 5], [1, 12, 21], [2, 1, 1], [1, 2, 0]]


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({"action": np.linspace(-1.9993, 1.9998, 7)}, spaces.Box(-2, 2, (1,))),
        ({"action": np.float32(np.linspace(0.1, 0.3, 7))}, spaces.Box(0.1, 0.3, (1,))),
        (
            {"action": np.linspace([0.002, -0.999, 5], [99.7, 1, 5], 7)},
            spaces.Box(np.float32([0, -1, 5]), np.float32([100, 1, 5.1])),
        ),
        ({"action_low": -3, "action_high": [4]}, spaces.Box(-3, 4, (1,))),
        ({"action": ROWS % 3 + 1}, spaces.Discrete(4)),
        ({"action": np.int8(ROWS % 3 - 1)[:, None]}, spaces.Discrete(3, start=-1)),
        ({"action": ROWS > 3}, spaces.Discrete(2)),
        ({"action": ROWS % 2 * 1.0, "num_actions": 5}, spaces.Discrete(5)),
    ],
)
def test_the_action_space_is_inferred_and_said(load, changes, wanted):
    dataset = load(changes)
    assert dataset.spaces.declared_alike(Spaces.of(spaces.Box(-np.inf, np.inf, (1,)), wanted))
    assert dataset.spaces.actions_inferred == (not changes.keys() & {"action_low", "num_actions"})
    assert f"action is {dataset.spaces.action_leaf}" in dataset.notes[0]
    given = (STEPS | changes)["action"].astype(wanted.dtype).ravel()
    np.testing.assert_array_equal(dataset.take().steps["action"].ravel(), given)


def test_nested_observations_and_masks_are_inferred(load):
    parts = {
        "view": np.zeros((7, 4, 4), np.uint8),
        "arms/0": ROWS,
        "arms/1": np.zeros((7, 2)),
        "action_mask": np.ones((7, 6), bool),
    }
    named = {f"{side}/{name}": part for name, part in parts.items() for side in D4RL[:2]}
    named["next_observations/arms/0"] = ROWS + 1
    dataset = load(named | {"obs": None, "next_obs": None, "action": ROWS % 2})
    arms = spaces.Tuple([spaces.Discrete(8), spaces.Box(-np.inf, np.inf, (2,), np.float64)])
    view, mask = spaces.Box(0, 255, (4, 4), np.uint8), spaces.MultiBinary(6)
    wanted = spaces.Dict({"view": view, "arms": arms, "action_mask": mask})
    assert dataset.spaces == Spaces.of(wanted, spaces.Discrete(6))
    assert dataset.take().steps["action_mask"].shape == (7, 6)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"action": np.where(ROWS == 5, np.nan, 0.5)}, "action is not finite in row 5"),
        ({"action": np.full(7, np.inf)}, "action is not finite in row 0, which holds inf"),
        (
            {"obs": None, "observations": np.where(np.arange(14) == 9, np.inf, 0).reshape(7, 2)},
            "observations is not finite in row 4",
        ),
        (
            {"reward": np.where(ROWS == 0, np.nan, 0), "episode_id": -ROWS},
            "reward is not finite in row 0",
        ),
        ({"action_low": -1, "action_high": 0.5}, r"outside Box.* in row 5, which holds 0.666"),
        ({"action": ROWS / 2, "num_actions": 9}, "action does not fit int64 in row 1"),
        ({"action": ROWS, "num_actions": 2.5}, "num_actions must be one whole number"),
        ({"action_low": -1}, "needs both action_low and action_high"),
        ({"action": ROWS * 10**6}, "too many to be categories"),
        ({"action": np.eye(7, dtype=int)}, "one-hot ones as their indices"),
        ({"action": np.array([*"abcdefg"])}, "action is <U1 .* must be numbers"),
        ({"obs": np.zeros((8, 1))}, "must be numbers with 7 rows"),
        ({"truncated": None, "timeouts": ROWS, "truncations": ROWS}, "both timeouts and trunc"),
        ({"terminated": None, "dones": ROWS}, "terminated, which is dones but .*obs, .*dones"),
        ({"next_obs": None, "truncated": None}, "must show where episodes end"),
        ({"next_obs": None, "truncated": ROWS >= 0, "terminated": ROWS < 0}, "no step of it"),
    ],
)
def test_bad_files_are_refused_in_their_own_terms(load, changes, words):
    with pytest.raises(paceline.InputError, match=f"^dataset='.*{words}"):
        load(changes)


def test_a_dataset_is_read_again_for_a_second_attempt_unless_it_has_changed(load):
    dataset = load({})
    assert outline(dataset) == outline(dataset)
    load({}, {name: column[:5] for name, column in STEPS.items()})
    with pytest.raises(paceline.InputError, match="has changed since the run began"):
        dataset.take()


def test_loading_takes_little_more_memory_than_the_file_holds(tmp_path):
    rows = np.arange(300_000)
    obs = np.float32(np.stack([rows, rows, rows], axis=1))
    arrays = obs, obs + 1, np.float32(rows % 2), np.float32(rows), rows < 0, rows % 200 == 199
    np.savez(tmp_path / "a.npz", **dict(zip(D4RL, arrays, strict=True)))
    tracemalloc.start()
    try:
        dataset = open_dataset(str(tmp_path / "a.npz"))
        fragments = dataset.take().cut(Schema.of(dataset.spaces), 0, -1)
        assert sum(each.num_steps for each in fragments) == len(rows)
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    size = sum(each.nbytes for each in arrays)
    assert peak < 1.7 * size
    assert left < 0.2 * size
