"""`resume` and `train --resume`, as users meet them."""

import errno
import json
import shutil
from unittest import mock

import numpy as np
import pytest

import paceline
from paceline.storage.run_directory import RunDirectory
from paceline.system.directory import HeldPath
from paceline_actors.acting import Actor
from paceline_learner.algorithms.sac import Sac
from paceline_replay.server.buffer import Buffer
from running import TINY, TINY_ROUNDS, contents, read_json, read_reports, saved_weights, wait_for

RECORDED = TINY | {"env": "Pendulum-v1", "record_transitions": True}


pytestmark = pytest.mark.usefixtures("threads")


def test_replay_returns_onto_other_shards_and_workers(tmp_path, spy):
    settings = {"total_steps": 1000, "rollout_fragment_length": 50, "training_intensity": 0.1}
    paceline.train(RECORDED | settings | {"num_replay_shards": 2}, tmp_path)
    recorded = paceline.read_transitions(tmp_path)
    refilled = {}
    spy(
        Buffer, "refill", lambda _, b, *a: refilled.update({b: b.store.transitions(b.store.places)})
    )
    summary = paceline.resume(
        tmp_path, {"num_workers": 3}, num_replay_shards=3, total_steps=1500
    ).summary
    assert [
        len(rows["obs"]) for rows in sorted(refilled.values(), key=lambda r: len(r["obs"]))
    ] == [333, 333, 334]
    for name in ("obs", "action", "reward", "next_obs"):
        held = np.concatenate([rows[name] for rows in refilled.values()])
        assert sorted(held.tolist()) == sorted(recorded[name].tolist())
    assert (summary["steps_sampled"], summary["updates"]) == (1500, 149.2 // 8)

    steps = paceline.read_transitions(tmp_path)
    np.testing.assert_equal({name: column[:1000] for name, column in steps.items()}, recorded)
    assert len(np.unique(steps["obs"], axis=0)) == 1500  # so no env began as one had before
    assert not set(steps["episode_id"][1000:]) & set(recorded["episode_id"])
    assert RunDirectory(tmp_path).read_settings().shards.num_replay_shards == 3


def test_without_replay_the_run_says_so_and_refills_before_any_update(tmp_path, spy, caplog):
    settings = {"checkpoint_replay": False, "learning_starts": 40, "total_steps": 100}
    paceline.train(TINY | settings, tmp_path)
    assert not (tmp_path / "fragments").exists()
    sizes = spy(Buffer, "sample", lambda _, buffer, request: len(buffer.store))
    updates = spy(Sac, "update")
    summary = paceline.resume(tmp_path, total_steps=200).summary
    assert "Replay was not saved" in caplog.text
    assert min(sizes) >= 40
    assert (summary["updates"], len(updates), summary["replay_size"]) == (40, 25, 100)


def test_a_warm_up_whose_replay_was_not_saved_is_made_up_for(tmp_path, spy):
    settings = {"checkpoint_replay": False, "learning_starts": 40, "total_steps": 20}
    paceline.train(TINY | settings, tmp_path)
    sizes = spy(Buffer, "sample", lambda _, buffer, request: len(buffer.store))
    assert paceline.resume(tmp_path, total_steps=80, max_lead_steps=0).summary["updates"] == 10
    assert min(sizes) >= 40


def test_every_worker_goes_on_with_the_saved_epsilon_and_filter(tmp_path, spy):
    settings = {"algorithm": "dqn", "env": "toy_envs:Match", "observation_filter": "MeanStdFilter"}
    settings |= {"epsilon": [[0, 1], [10_000, 0]], "num_workers": 2, "num_envs_per_worker": 25}
    settings |= {"training_intensity": 0.08, "max_lead_steps": 100, "record_transitions": True}
    paceline.train(TINY | settings | {"total_steps": 5000}, tmp_path)
    saved, first = saved_weights(tmp_path), {}

    def explore(actor, obs, levels, rng, explore=Actor.explore):
        state = {name: tensor.numpy().copy() for name, tensor in actor._policy.state_dict().items()}
        first.setdefault(actor, (levels[0].item(), state))
        wait_for(lambda: len(first) == 2)
        return explore(actor, obs, levels, rng)

    with mock.patch.object(Actor, "explore", explore):
        paceline.resume(tmp_path, total_steps=6000)
    # The second worker's fragment starts 100 steps after the first's.
    assert sorted(level for level, _ in first.values()) == pytest.approx([0.49, 0.5])
    for _, state in first.values():
        np.testing.assert_equal(state, saved)
    assert saved["features.filter.count"] == 5000
    final, obs = saved_weights(tmp_path), paceline.read_transitions(tmp_path)["obs"].astype(float)
    assert final["features.filter.count"] == len(obs) == 6000
    np.testing.assert_allclose(final["features.filter.std"], obs.std(0), rtol=1e-9)


def test_a_damaged_checkpoint_falls_back_and_all_that_came_after_is_dropped(run, caplog):
    older, newest = sorted(run.glob("checkpoints/step-*"))
    info, recorded = read_json(older / "cut.json"), paceline.read_transitions(run)
    steps, evaluations = int(info["learner_status"]["steps_sampled"]), info["scores"]["evaluations"]
    (newest / "policy.safetensors").write_bytes((older / "policy.safetensors").read_bytes())
    assert RunDirectory(run).checkpoints.policy_path("latest").parent == older
    with (run / "progress.jsonl").open("a") as file:
        file.write('{"steps_sampled": 1, "upd')

    summary = paceline.resume(run, total_steps=steps, evaluation_interval_steps=None).summary
    assert f"{newest} is damaged: policy.safetensors fails its checksum" in caplog.text
    assert f"falling back to {older.name}" in caplog.text
    assert (newest.exists(), newest.with_name(f"unused-{newest.name}").exists()) == (False, True)
    assert max(report["steps_sampled"] for report in read_reports(run)) == steps
    np.testing.assert_equal(
        paceline.read_transitions(run), {k: v[:steps] for k, v in recorded.items()}
    )
    lines = (run / "evaluations.jsonl").read_text().splitlines()
    assert len(lines) == summary["evaluations"] == evaluations
    assert json.loads(lines[-1])["step"] <= steps
    best = (run / "checkpoints/best/policy.safetensors").read_bytes()
    assert best == (older / "best.safetensors").read_bytes()


def test_with_no_whole_checkpoint_nothing_is_touched(run):
    for path in run.glob("checkpoints/step-*/learner.safetensors"):
        path.write_bytes(b"")
    before = contents(run)
    with pytest.raises(paceline.InputError, match=r"(?s)fails its checksum.*no whole checkpoint"):
        paceline.resume(run, total_steps=999)
    assert contents(run) == before


def test_a_run_whose_checkpoints_have_gone_is_not_started_again(run):
    paceline.resume(run, total_steps=read_json(run / "summary.json")["steps_sampled"] + 1)
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    with pytest.raises(paceline.InputError, match="no whole checkpoint is left"):
        paceline.resume(run, total_steps=999)
    assert contents(run) == before


@pytest.mark.parametrize("pattern", ["checkpoints/step-*/learner.safetensors", "fragments/*"])
def test_a_file_that_cannot_be_read_is_not_taken_for_damage(run, pattern):
    before, forbidden, open_ = contents(run), max(run.glob(pattern)), HeldPath.open

    def refusing(path, *arguments, **keywords):
        if str(path) == str(forbidden):
            raise PermissionError(errno.EACCES, "Permission denied")
        return open_(path, *arguments, **keywords)

    with (
        mock.patch.object(HeldPath, "open", refusing),
        pytest.raises(paceline.InputError, match="Permission denied") as caught,
    ):
        paceline.resume(run, total_steps=999)
    assert len(caught.value.faults) == 1
    assert contents(run) == before


def test_a_users_own_config_is_not_taken_for_a_run(tmp_path):
    (config := tmp_path / "config.yaml").write_text(text := "# mine\n" + json.dumps(TINY))
    with pytest.raises(paceline.InputError, match=r"already holds config\.yaml.*directory$"):
        paceline.train(config, tmp_path, resume=True)
    with pytest.raises(paceline.InputError, match="not a run directory"):
        paceline.resume(tmp_path)
    assert (list(tmp_path.iterdir()), config.read_text()) == ([config], text)


def test_leaving_a_finished_run_alone_asks_nothing_of_the_machine(run):
    assert paceline.resume(run, device="cuda:99").summary == read_json(run / "summary.json")


def test_keys_that_cannot_change_are_refused_by_name_with_all_other_faults(run):
    before = contents(run)
    with pytest.raises(paceline.InputError) as caught:
        paceline.resume(run, n_step=5, hidden_sizes=[9], seed=7, num_workers=-1, total_steps=999)
    keys = {line.partition("=")[0] for line in caught.value.faults}
    assert keys == {"n_step", "hidden_sizes", "seed", "num_workers"}
    why = "cannot change when a run goes on, since it shapes the stored steps"
    assert f"n_step=5: {why}; leave it at 3" in caught.value.faults
    with pytest.raises(paceline.InputError, match=r"^algorithm='ppo': cannot change[^\n]*$"):
        paceline.resume(run, algorithm="ppo")
    assert contents(run) == before


def test_one_lock_keeps_a_second_driver_out(run):
    with RunDirectory(run).locked():
        for second in (
            lambda: paceline.resume(run),
            lambda: paceline.train(TINY, run, resume=True),
        ):
            with pytest.raises(paceline.InputError, match="another driver is at work"):
                second()
    assert paceline.resume(run).summary["status"] == "finished"


def test_train_with_resume_starts_or_carries_on_or_does_nothing(tmp_path):
    settings = TINY | {"seed": None, "training_intensity": "natural", "total_steps": 40}
    first = paceline.train(settings, tmp_path, resume=True).summary
    before = contents(tmp_path)
    assert paceline.train(settings, tmp_path, resume=True).summary == first
    assert contents(tmp_path) == before
    for total in (80, 120):
        more = settings | {"num_workers": 2, "total_steps": total}
        later = paceline.train(more, tmp_path, resume=True).summary
        assert (later["target_intensity"], later["updates"]) == (2, (total - 8) // 4)
    assert later["wall_s"] > first["wall_s"]
    with pytest.raises(paceline.InputError, match=r"'free': cannot change.* to or from free"):
        paceline.train(settings | {"training_intensity": "free"}, tmp_path, resume=True)
    last = paceline.train(
        more | {"training_intensity": 3, "total_steps": 160}, tmp_path, resume=True
    )
    assert last.summary["updates"] == (2 * (120 - 8) + 3 * 40) // 8


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(run, caplog):
    (run / ".checkpointed").unlink(missing_ok=True)
    shutil.rmtree(run / "checkpoints")
    (run / "summary.json").unlink()
    summary = paceline.resume(run, total_steps=20).summary
    assert "starts again from step 0" in caplog.text
    assert len(paceline.read_transitions(run)["t"]) == summary["steps_sampled"] < 30
    assert max(report["steps_sampled"] for report in read_reports(run)) < 30


def test_fragments_that_wait_for_a_round_go_on_to_other_shards_and_workers(tmp_path):
    settings = {"algorithm": "impala", "train_batch_size": 40, "num_replay_shards": 3}
    settings |= {"stop_return": 0, "metrics_num_episodes_for_smoothing": 6}
    first = paceline.train(TINY_ROUNDS | settings, tmp_path).summary
    assert (first["replay_size"], first["updates"]) == (24, 0)
    changes = {"num_replay_shards": 1, "num_workers": 2, "stop_return": None, "total_steps": 60}
    later = paceline.resume(tmp_path, changes).summary
    assert (later["steps_sampled"], later["updates"], later["replay_size"]) == (60, 30, 0)
