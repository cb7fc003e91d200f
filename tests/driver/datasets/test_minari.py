"""Minari datasets, written and read through Minari's own library."""

import getpass
import json
import sys
import warnings

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset._storages.hdf5_storage import HDF5Storage

import paceline
from paceline.datasets.dataset import open_dataset
from paceline_core.spaces.codec import Spaces
from running import contents, slow, tiny, tiny_offline
from space_envs import leaves_in, sampler

NESTED = spaces.Dict(
    [
        ("view", spaces.Box(0, 255, (32, 32, 3), np.uint8)),  # which Minari would make a JPEG
        ("arms", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)])),
        ("count", spaces.Box(0, np.inf, (1,), np.int64)),
        ("dials", spaces.MultiDiscrete([2, 3], start=[1, 0])),
        ("force", spaces.Box(-np.inf, np.inf, (), np.float64)),
    ]
)
MIXED = spaces.Dict(gear=spaces.Discrete(3), pedal=spaces.Box(-0.3, 0.7, (2,)))
LINE, PAIR = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


def assert_holds_the_recording(dataset, run):
    steps = paceline.read_transitions(run)
    ids = np.unique(steps["episode_id"])
    assert (dataset.total_episodes, dataset.total_steps) == (len(ids), len(steps["t"]))
    marks = dataset.storage.get_episode_metadata(range(len(ids)))
    for episode, mark, rows in zip(
        dataset, marks, steps["episode_id"] == ids[:, None], strict=True
    ):
        for space, held, name, part in [
            (dataset.observation_space, episode.observations, "obs", slice(-1)),
            (dataset.observation_space, episode.observations, "next_obs", slice(1, None)),
            (dataset.action_space, episode.actions, "action", slice(None)),
        ]:
            pairs = zip(leaves_in(space, held), leaves_in(space, steps[name]), strict=True)
            for (_, found), (_, wanted) in pairs:
                np.testing.assert_array_equal(found[part], wanted[rows], strict=True)
        terminated, truncated = steps["terminated"][rows], steps["truncated"][rows]
        assert mark["unfinished"] == (not terminated[-1] and not truncated[-1])
        truncated[-1] |= mark["unfinished"]
        np.testing.assert_array_equal(episode.rewards, steps["reward"][rows], strict=True)
        np.testing.assert_array_equal(episode.terminations, terminated, strict=True)
        np.testing.assert_array_equal(episode.truncations, truncated, strict=True)


def assert_read_alike(name, run):
    ours, theirs = open_dataset(str(run)).take(), open_dataset(name).take()
    assert ours.spaces == theirs.spaces
    for part in ("steps", "finals", "length"):
        np.testing.assert_equal(getattr(theirs, part), getattr(ours, part))
    np.testing.assert_equal(theirs.ending, np.where(ours.ending, ours.ending, 2))


def test_a_resumed_run_reads_back_equal(command, run, root):
    status, out, _ = command("export-minari", run, "tests/cartpole/short-v0")
    assert (status, out) == (0, f"Wrote {root}/tests/cartpole/short-v0\n")
    steps = paceline.read_transitions(run)
    unfinished = len({*steps["episode_id"]}) - steps["terminated"].sum()
    dataset = minari.load_dataset("tests/cartpole/short-v0")
    assert_holds_the_recording(dataset, run)
    assert_read_alike("minari:tests/cartpole/short-v0", run)
    assert [*minari.list_local_datasets()] == ["tests/cartpole/short-v0"]
    assert minari.namespace.list_local_namespaces() == ["tests", "tests/cartpole"]

    env = dataset.recover_environment()
    assert (env.spec.id, env.spec.max_episode_steps) == ("CartPole-v1", 500)
    assert env.observation_space == dataset.observation_space
    assert env.action_space == dataset.action_space
    metadata = (root / "tests/cartpole/short-v0/data/metadata.json").read_text()
    assert not any(word in metadata for word in ("author", str(run.parent), getpass.getuser()))

    paceline.export_minari(run, "minari:whole-v0", finished_only=True, author="A. Person")
    whole = minari.load_dataset("whole-v0")
    assert len(whole) == len(dataset) - unfinished
    assert all(episode.terminations[-1] for episode in whole)
    assert whole.storage.metadata["author"] == {"A. Person"}


def test_nested_spaces_and_images_read_back_equal(tmp_path, caplog):
    settings = tiny("ppo", env=sampler(NESTED, MIXED, []), num_envs_per_worker=2, total_steps=8)
    paceline.train(settings | {"record_transitions": True, "encoder": "flat"}, tmp_path / "a")
    paceline.export_minari(tmp_path / "a", "nested-v0")
    dataset = minari.load_dataset("nested-v0")
    assert (dataset.observation_space, dataset.action_space) == (NESTED, MIXED)
    assert [*dataset.observation_space] == [*NESTED]
    assert_holds_the_recording(dataset, tmp_path / "a")
    assert_read_alike("minari:nested-v0", tmp_path / "a")
    assert (dataset.env_spec, "no env spec" in caplog.text) == (None, True)
    assert "Unfinished episodes, which are marked as truncated: 2." in caplog.text
    paceline.export_minari(tmp_path / "a", "whole-v0", finished_only=True)
    assert [len(episode) for episode in minari.load_dataset("whole-v0")] == [3, 3]


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "space_envs:Doors"},
        {"env": "space_envs:Doors", "env_config": {"mask_in": "obs"}},
        slow({"env": "ALE/Breakout-v5", "env_config": {"terminal_on_life_loss": True}}),
    ],
)
def test_masks_and_lost_lives_come_back(tmp_path, settings):
    steps = 100 if "ALE" in settings["env"] else 8
    recorded = tiny("dqn", **settings, record_transitions=True, total_steps=steps)
    paceline.train(recorded | {"learning_starts": steps}, tmp_path / "a")
    paceline.export_minari(tmp_path / "a", "doors-v0")
    assert_read_alike("minari:doors-v0", tmp_path / "a")


def test_the_env_spec_has_the_config_and_wrappers_but_no_path(tmp_path, caplog):
    settings = tiny("sac", env="Pendulum-v1", record_transitions=True, total_steps=4)
    clipped = {"gymnasium.wrappers:ClipReward": {"min_reward": -0.001, "max_reward": 0}}
    changes = {"env_config": {"g": 3, "max_episode_steps": 7}, "env_wrappers": [clipped]}
    paceline.train(settings | changes, tmp_path / "a")
    paceline.export_minari(tmp_path / "a", "light-v0")
    env = minari.load_dataset("light-v0").recover_environment()
    env.reset(seed=0)
    assert (env.unwrapped.g, env.spec.max_episode_steps) == (3, 7)
    assert env.step(np.float32([2]))[1] == -0.001

    gymnasium.register("Filed-v0", "toy_envs:Counter")
    changes = {"env": "Filed-v0", "env_config": {"step_file": str(tmp_path / "steps")}}
    paceline.train(settings | changes, tmp_path / "b")
    path = paceline.export_minari(tmp_path / "b", "filed-v0")
    del gymnasium.registry["Filed-v0"]
    assert "env_spec" not in json.loads((path / "data/metadata.json").read_text())
    assert "may hold a path" in caplog.text


def test_a_dataset_is_replaced_only_if_asked_and_only_by_a_whole_one(run, root, monkeypatch):
    paceline.export_minari(run, "tests/a-v0", finished_only=True)
    before, names = contents(root), sorted(root.rglob("*"))
    with pytest.raises(paceline.InputError, match="it exists, in"):
        paceline.export_minari(run, "tests/a-v0")

    def fail(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(HDF5Storage, "update_episode_metadata", fail)
        for name in ("tests/a-v0", "others/b-v0"):
            with pytest.raises(paceline.InputError, match=r"cannot be written: .*No space"):
                paceline.export_minari(run, name, overwrite=True)
    assert (contents(root), sorted(root.rglob("*"))) == (before, names)

    paceline.export_minari(run, "tests/a-v0", overwrite=True)
    assert_holds_the_recording(minari.load_dataset("tests/a-v0"), run)
    (root / "notes-v0").mkdir()
    with pytest.raises(paceline.InputError, match="is no dataset"):
        paceline.export_minari(run, "notes-v0", overwrite=True)


@pytest.mark.parametrize("name", ["plain", "../up-v0", "/top-v0", "", "a b-v0"])
def test_a_malformed_id_is_refused(run, name):
    with pytest.raises(paceline.InputError, match="looks like name-v0"):
        paceline.export_minari(run, name)
    with pytest.raises(paceline.InputError, match="looks like name-v0"):
        open_dataset(f"minari:{name}")


def test_a_missing_dataset_or_extra_says_what_to_do(run, monkeypatch):
    with pytest.raises(paceline.InputError, match="`minari download door/human-v2`"):
        open_dataset("minari:door/human-v2")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(paceline.InputError, match=r"^dataset=.*pip install 'paceline\[minari\]'"):
        open_dataset("minari:door/human-v2")
    with pytest.raises(paceline.InputError, match=r"pip install 'paceline\[minari\]'"):
        paceline.export_minari(run, "a-v0")


def written_by_minari(**changes):
    """Three episodes. The second has the changes, and the third goes on after a termination."""
    episodes = [
        {
            "observations": np.float32(np.arange(length + 1)[:, None] + index / 2),
            "actions": np.arange(length) % 2,
            "rewards": [10.0 * index + t for t in range(length)],
            "terminations": [(index, t) in ((0, 1), (2, 0)) for t in range(length)],
            "truncations": [(index, t) == (1, 2) for t in range(length)],
        }
        for index, length in enumerate([2, 3, 3])
    ]
    episodes[1] |= changes
    buffers = [EpisodeBuffer(**each) for each in episodes]
    with warnings.catch_warnings(action="ignore"):  # that it has no author, and so on
        minari.create_dataset_from_buffers(
            "own-v0", buffers, observation_space=LINE, action_space=PAIR
        )
    return "minari:own-v0"


def test_a_dataset_that_minari_wrote_is_read_and_trained_on(tmp_path, root):
    episodes = open_dataset(name := written_by_minari()).take()
    assert episodes.spaces == Spaces.of(LINE, PAIR)
    assert episodes.steps["obs"][:, 0].tolist() == [0, 1, 0.5, 1.5, 2.5, 1, 2, 3]
    assert episodes.steps["action"].tolist() == [0, 1, 0, 1, 0, 0, 1, 0]
    assert episodes.steps["reward"].tolist() == [0, 1, 10, 11, 12, 20, 21, 22]
    assert episodes.finals["obs"][:, 0].tolist() == [2, 3.5, 2, 4]
    assert (episodes.length.tolist(), episodes.ending.tolist()) == ([2, 3, 1, 2], [1, 2, 1, 0])
    with pytest.raises(paceline.InputError, match=r"action was Discrete\(2\), and is now"):
        open_dataset(name, Spaces.of(LINE, spaces.Discrete(3)))
    with pytest.raises(paceline.InputError, match=r"raise replay_capacity by 1$"):
        open_dataset(name, room=7)
    with pytest.raises(paceline.InputError, match="as minari:ID, and not by its path"):
        open_dataset(str(root / "own-v0"))
    assert paceline.train(tiny_offline("bc", name), tmp_path / "a").summary["replay_size"] == 8


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rewards": [0, 0, np.nan]}, "rewards is not finite at step 2 of episode 1"),
        ({"actions": np.array([0, 2, 0])}, r"actions is outside Discrete\(2\) at step 1 of ep"),
        ({"observations": np.float32([[0], [0], [0], [np.inf]])}, "at step 3 of episode 1"),
        ({"observations": np.zeros((3, 1))}, r"observations of episode 1 is float64 \(3, 1\)"),
    ],
)
def test_a_bad_step_is_named(changes, words):
    with pytest.raises(paceline.InputError, match=f"^dataset='minari:own-v0': .*{words}"):
        open_dataset(written_by_minari(**changes))
