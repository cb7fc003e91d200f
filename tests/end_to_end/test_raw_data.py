"""Callbacks and the recording hold what the envs produced, and the filter has seen all of it."""

import errno
import itertools
import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy

import paceline
import toy_callbacks
from paceline.storage import fragment_log
from running import TINY, read_json, read_reports, slow, start_training, train_in_threads, wait_for

RECORDED = TINY | {"record_transitions": True}
WITNESSED = RECORDED | {
    "algorithm": "apex_ddpg",
    "env": "toy_envs:Diary",
    "env_config": {"directory": "."},
    "callbacks": ["toy_callbacks:Vandal", "toy_callbacks:Witness"],
    "num_workers": 2,
    "num_envs_per_worker": 2,
    "rollout_fragment_length": 50,
    "training_intensity": 0.1,
}
PRODUCED = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def episodes_of(steps):
    """Each episode's steps as one table, put together from `episode_id` and `t` alone."""
    order = np.random.default_rng(0).permutation(len(steps["t"]))
    steps = {name: column[order] for name, column in steps.items()}
    table = np.column_stack([steps[name].astype(float) for name in PRODUCED])
    episodes = {}
    for episode in np.unique(steps["episode_id"]).tolist():
        rows = np.flatnonzero(steps["episode_id"] == episode)
        rows = rows[np.argsort(steps["t"][rows])]
        assert steps["t"][rows].tolist() == list(range(len(rows)))
        episodes[episode] = table[rows]
    return episodes


def diary_episodes(directory, width):
    for path in directory.glob("env-*"):
        table = np.fromfile(path).reshape(-1, width)
        yield from filter(len, np.split(table, np.flatnonzero(table[:, -2:].any(1)) + 1))


def check_run(directory, episode_length):
    steps, summary = paceline.read_transitions("run"), read_json(directory / "run/summary.json")
    assert len(steps["t"]) == summary["steps_sampled"]
    assert steps["obs"].dtype == steps["action"].dtype == np.float32

    rebuilt = episodes_of(steps)
    written = diary_episodes(directory, width=10)
    assert sorted(e.tobytes() for e in rebuilt.values()) == sorted(e.tobytes() for e in written)
    finished = {key: table for key, table in rebuilt.items() if len(table) == episode_length}
    assert 0 < len(finished) == summary["episodes"]
    assert steps["terminated"].sum() + steps["truncated"].sum() == len(finished)
    assert (steps["t"][steps["truncated"]] == episode_length - 1).all()

    for worker in np.unique(steps["worker"]):
        own = steps["worker"] == worker
        seen = [np.load(path) for path in sorted(directory.glob(f"steps-{worker}-*.npz"))]
        assert [set(each["unroll_id"]) for each in seen] == [{i} for i in range(len(seen))]
        assert seen[0].keys() == steps.keys()
        for name, column in steps.items():
            joined = np.concatenate([each[name] for each in seen])
            np.testing.assert_array_equal(joined, column[own], strict=True)

    told = lines(directory / "episodes.jsonl")
    assert [e["episode_id"] for e in told] == steps["episode_id"][steps["truncated"]].tolist()
    assert [e["worker"] for e in told] == steps["worker"][steps["truncated"]].tolist()
    for episode in told:
        assert episode["return"] == pytest.approx(finished[episode["episode_id"]][:, 4].sum())
        ending = episode["length"], episode["terminated"], episode["truncated"]
        assert ending == (episode_length, False, True)
    assert lines(directory / "reports.jsonl") == read_reports(directory / "run")
    return steps, summary


@pytest.mark.parametrize(
    ("n_step", "batch_mode"),
    [
        (3, "truncate_episodes"),
        (5, "complete_episodes"),
        slow(1, "truncate_episodes"),
        slow(1, "complete_episodes"),
    ],
)
def test_apex_ddpg_alters_nothing(tmp_path, n_step, batch_mode):
    settings = {"n_step": n_step, "batch_mode": batch_mode, "total_steps": 1300}
    train_in_threads(WITNESSED | settings | {"replay_capacity": 9999}, "run")
    steps, summary = check_run(tmp_path, episode_length=200)
    unfinished = len(np.unique(steps["episode_id"])) - summary["episodes"]
    assert summary["replay_size"] == summary["steps_sampled"] - (n_step - 1) * unfinished
    assert summary["updates"] == (summary["steps_sampled"] - 8) // 80
    if batch_mode == "complete_episodes":
        assert unfinished == 0
        assert summary["steps_sampled"] < 1300 + 2 * 400  # less than a fragment for each worker


@pytest.mark.parametrize("batch_mode", ["truncate_episodes", "complete_episodes"])
@pytest.mark.slow
def test_episodes_of_4001_steps_are_rebuilt_from_fragments_of_50(tmp_path, batch_mode):
    settings = {
        "env_config": {"directory": ".", "max_episode_steps": 4001},
        "num_envs_per_worker": 1,
        "batch_mode": batch_mode,
        "total_steps": 4001 if batch_mode == "complete_episodes" else 8100,
        "learning_starts": 4000,
        "training_intensity": 0.01,
    }
    train_in_threads(WITNESSED | settings, "run")
    check_run(tmp_path, episode_length=4001)


@pytest.mark.slow
def test_three_ray_workers_share_one_filter_and_keep_the_data_raw(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    settings = WITNESSED | {
        "launcher": "ray",
        "env_config": {"directory": ".", "together": 3},
        "num_workers": 3,
        "num_replay_shards": 2,
        "observation_filter": "MeanStdFilter",
        "total_steps": 3000,
        "evaluation_interval_steps": 1000,
        "evaluation_episodes": 2,
        "evaluation_env_config": {"directory": "elsewhere", "together": 1},
    }
    with start_training(settings, tmp_path) as driver:
        assert driver.wait() == 0, driver.stderr
    steps, summary = check_run(tmp_path, episode_length=200)
    assert {episode["pid"] for episode in lines(tmp_path / "episodes.jsonl")} == {driver.popen.pid}
    assert set(steps["worker"]) == {0, 1, 2}

    (path,) = tmp_path.glob("run/checkpoints/step-*/policy.safetensors")
    saved, obs = safetensors.numpy.load_file(path), steps["obs"].astype(float)
    assert saved["features.filter.count"] == len(obs)
    np.testing.assert_allclose(saved["features.filter.mean"], obs.mean(0), rtol=1e-9)
    np.testing.assert_allclose(saved["features.filter.std"], obs.std(0), rtol=1e-9)

    # The evaluator stepped envs of its own, and a loaded policy does just what it did.
    played = np.fromfile(tmp_path / "elsewhere/env-3-0").reshape(-1, 10)
    assert (summary["evaluations"], len(played)) == (3, 3 * 200)
    policy = paceline.load_policy("run")
    actions = [policy.act(obs).item() for obs in np.float32(played[-200:, :3])]
    np.testing.assert_allclose(actions, played[-200:, 3], atol=1e-5)


@pytest.mark.parametrize("env", ["toy_envs:Counter", "toy_envs:NativeCounter-v0"])
def test_a_reused_observation_array_and_resets_leave_no_trace(env):
    settings = {"env": env, "num_envs_per_worker": 2, "rollout_fragment_length": 1, "n_step": 3}
    result = paceline.train(RECORDED | settings | {"num_workers": 0, "total_steps": 64}, "run")
    steps = paceline.read_transitions("run")
    assert (
        len(np.unique(steps["obs"], axis=0)) == len(steps["t"]) == result.summary["steps_sampled"]
    )
    np.testing.assert_array_equal(steps["obs"][:, 2], steps["t"])
    np.testing.assert_array_equal(steps["next_obs"], steps["obs"] + [0, 0, 1])
    assert set(np.diff(steps["unroll_id"], prepend=0)) == {0, 1}
    assert abs(steps["action"]).max() <= 1  # the env wrote 99 over each


def test_an_episode_that_ends_in_both_ways_keeps_both_flags():
    env = {"env": "toy_envs:Chain-v0", "env_config": {"discrete": False, "max_episode_steps": 3}}
    paceline.train(RECORDED | env | {"num_workers": 0, "total_steps": 4}, "run")
    steps = paceline.read_transitions("run")
    assert steps["terminated"].tolist() == steps["truncated"].tolist() == [0, 0, 1, 0]


def test_episode_callbacks_need_no_recording(tmp_path):
    settings = {"callbacks": toy_callbacks.Witness, "num_workers": 0, "total_steps": 16}
    paceline.train(TINY | settings | {"checkpoint_replay": False}, "run")
    told = [(e["length"], e["terminated"], e["pid"]) for e in lines(tmp_path / "episodes.jsonl")]
    assert told == [(3, True, os.getpid()), (5, False, os.getpid())] * 2
    assert not (tmp_path / "run/fragments").exists()
    with pytest.raises(paceline.InputError, match="train with record_transitions=true"):
        paceline.read_transitions("run")


@pytest.mark.parametrize(
    ("hook", "report_s"),
    [
        ("__init__", 0),
        ("on_sample_end", 0),
        ("on_episode_end", 0),
        ("on_report", 0),
        ("on_report", 999),  # only the last report
    ],
)
def test_a_callback_that_raises_fails_the_run_with_its_traceback(
    tmp_path, monkeypatch, hook, report_s
):
    monkeypatch.setenv("RAISE_IN", hook)
    settings = {"callbacks": "toy_callbacks:Raising", "min_time_s_per_iteration": report_s}
    with pytest.raises(paceline.RunError, match=f"(?s)Raising.*in {hook}.*the callback broke"):
        paceline.train(RECORDED | settings | {"num_workers": 0, "total_steps": 200}, "run")
    summary = read_json(tmp_path / "run/summary.json")
    assert (summary["status"], "the callback broke" in summary["error"]) == ("failed", True)
    if hook != "__init__":  # what was learned and counted is kept
        paceline.load_policy("run")
        assert len(paceline.read_transitions("run")["t"]) == summary["steps_sampled"]


def test_a_callback_that_raises_after_training_has_ended_costs_no_step(tmp_path, monkeypatch):
    def late(self, episode):
        wait_for(lambda: list(tmp_path.glob("run/checkpoints/*/policy.safetensors")))
        raise KeyError

    monkeypatch.setattr(toy_callbacks.Witness, "on_episode_end", late)
    settings = {"callbacks": "toy_callbacks:Witness", "num_workers": 0, "total_steps": 60}
    with pytest.raises(paceline.RunError, match="KeyError"):
        paceline.train(RECORDED | settings, "run")
    assert len(paceline.read_transitions("run")["t"]) == 60


@pytest.mark.slow
def test_a_stuck_callback_holds_sampling_back_but_not_a_signal_nor_the_recording(tmp_path):
    settings = RECORDED | {"callbacks": "toy_callbacks:Stuck", "num_workers": 0}
    with start_training(settings, tmp_path) as driver:

        def stalled():
            counts = [report["steps_sampled"] for report in read_reports(tmp_path / "run")]
            return len(counts) > 20 and counts[-1] == counts[-20] > 16 * 4

        driver.wait_for(stalled)
        driver.popen.terminate()
        assert driver.wait() == 143
        assert "a callback was still at work" in driver.stdout
    sampled = read_json(tmp_path / "run/summary.json")["steps_sampled"]
    assert len(paceline.read_transitions("run")["t"]) == sampled < 80 * 4


def test_a_full_disk_fails_the_run_and_leaves_a_recording_without_gaps(monkeypatch):
    calls, append = itertools.count(), fragment_log.LogWriter.append

    def third_fails(log, data):
        if next(calls) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(log, data)

    monkeypatch.setattr(fragment_log.LogWriter, "append", third_fails)
    with pytest.raises(paceline.RunError, match="cannot be written to: No space left"):
        paceline.train(RECORDED | {"num_workers": 0, "total_steps": 40}, "run")
    with pytest.warns(UserWarning, match="holds 8 steps, but the run sampled"):
        assert paceline.read_transitions("run")["unroll_id"].tolist() == [0] * 4 + [1] * 4


@pytest.mark.slow
def test_a_class_that_cannot_be_imported_runs_in_worker_processes(tmp_path):
    class Mine:
        def on_sample_end(self, steps):
            with (tmp_path / "seen").open("ab") as file:
                file.write(b"." * len(steps["t"]))

    paceline.train(TINY | {"callbacks": Mine, "total_steps": 12}, "run")
    assert (tmp_path / "seen").stat().st_size == 12


@pytest.fixture(scope="module")
def segmented_run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fragment_log, "_SEGMENT_BYTES", 2000)
        settings = RECORDED | {"num_workers": 0, "total_steps": 60}
        return paceline.train(settings, tmp_path_factory.mktemp("run")).path


@pytest.fixture
def segments(segmented_run, tmp_path):
    return sorted((shutil.copytree(segmented_run, tmp_path / "run") / "fragments").iterdir())


def flip_a_bit(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda paths: flip_a_bit(paths[1], -5), "fails its checksum"),
        (lambda paths: flip_a_bit(paths[0], 20), "fails its checksum"),
        (lambda paths: flip_a_bit(paths[-1], 3), "fails its checksum"),
        (lambda paths: paths[1].unlink(), "it follows"),
        (lambda paths: paths[-1].unlink(), "but the run sampled 60"),
        (lambda paths: os.truncate(paths[-1], 500), "but the run sampled 60"),
        (lambda paths: shutil.rmtree(paths[0].parent), "is missing"),
    ],
)
def test_a_damaged_recording_is_refused(segments, damage, message):
    assert len(paceline.read_transitions("run")["t"]) == 60
    damage(segments)
    with pytest.raises(paceline.InputError, match=f"fragments.*{message}"):
        paceline.read_transitions("run")


def test_a_killed_run_gives_its_whole_fragments(tmp_path, segments):
    whole = paceline.read_transitions("run")
    (tmp_path / "run/summary.json").unlink()
    os.truncate(segments[-1], segments[-1].stat().st_size - 1)
    np.testing.assert_equal(paceline.read_transitions("run"), {k: v[:56] for k, v in whole.items()})
