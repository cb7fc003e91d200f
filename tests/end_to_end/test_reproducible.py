"""One seed, one set of weights, however the workers are delayed."""

import numpy as np
import pytest

import paceline
from paceline_learner.learner import Learner
from paceline_replay.client.shards import ReplayWriter
from running import (
    TINY,
    TINY_ROUNDS,
    read_json,
    saved_weights,
    slow,
    start_training,
    train_in_threads,
    wait_for,
)

LAYOUT = {
    "env": "toy_envs:jittery",
    "reproducible": True,
    "observation_filter": "MeanStdFilter",
    "num_workers": 3,
    "num_replay_shards": 2,
    "num_envs_per_worker": 2,
    "total_steps": 240,
    "record_transitions": True,
}
APEX = TINY | LAYOUT | {"algorithm": "apex_dqn", "replay_capacity": 100}


def delayed(env_id, jitter):
    return {"env_config": {"env_id": env_id, "seed": jitter}}


def outcome(run):
    return saved_weights(run), paceline.read_transitions(run)


@pytest.mark.parametrize(
    ("settings", "env_id"),
    [
        (APEX, "CartPole-v1"),
        slow(
            TINY | LAYOUT | {"batch_mode": "complete_episodes", "training_intensity": 1},
            "CartPole-v1",
        ),
        slow(TINY_ROUNDS | LAYOUT | {"train_batch_size": 50, "minibatch_size": 16}, "Pendulum-v1"),
        (TINY_ROUNDS | LAYOUT | {"algorithm": "appo", "minibatch_size": 8}, "Pendulum-v1"),
    ],
    ids=["apex_dqn", "sac", "ppo", "appo"],
)
def test_timing_and_checkpoints_change_nothing(tmp_path, monkeypatch, spy, settings, env_id):
    first = train_in_threads(settings | delayed(env_id, 0), tmp_path / "a").path
    cuts, send = (
        spy(Learner, "checkpoint", lambda made, _: made[0].steps_sampled),
        ReplayWriter.send,
    )

    def send_after_a_checkpoint(writer, fragment):
        if (fragment.worker, fragment.unroll_id) == (0, 1):
            wait_for(lambda: any(cuts))
        send(writer, fragment)

    monkeypatch.setattr(ReplayWriter, "send", send_after_a_checkpoint)
    often = {"checkpoint_interval_s": 0.01}
    second = train_in_threads(settings | delayed(env_id, 1) | often, tmp_path / "b").path
    np.testing.assert_equal(outcome(second), outcome(first))
    assert set(outcome(first)[1]["worker"]) == {0, 1, 2}


@pytest.mark.parametrize("base", [TINY, TINY_ROUNDS | {"algorithm": "appo"}], ids=["sac", "appo"])
@pytest.mark.slow
def test_one_worker_in_lockstep_repeats_a_run_too(tmp_path, base):
    settings = base | LAYOUT | {"reproducible": False, "num_workers": 1, "max_lead_steps": 0}
    first, second = (
        train_in_threads(settings | delayed("CartPole-v1", jitter), tmp_path / str(jitter)).path
        for jitter in (0, 1)
    )
    np.testing.assert_equal(outcome(second), outcome(first))


def test_another_seed_gives_other_weights(tmp_path):
    settings = APEX | {"env": "CartPole-v1", "total_steps": 48}
    runs = [train_in_threads(settings | {"seed": seed}, tmp_path / str(seed)) for seed in (0, 1)]
    first, other = (saved_weights(run.path)["network.weights.0"].tolist() for run in runs)
    assert first != other


@pytest.mark.slow
def test_the_launcher_changes_nothing(tmp_path):
    settings = APEX | {"num_workers": 2, "observation_filter": "NoFilter"}
    here = train_in_threads(settings | delayed("CartPole-v1", 0), tmp_path / "here").path
    with start_training(
        settings | delayed("CartPole-v1", 1) | {"launcher": "ray"}, tmp_path
    ) as ray:
        assert ray.wait() == 0, ray.stderr
    np.testing.assert_equal(outcome(tmp_path / "run"), outcome(here))

    # And a run of one launcher goes on under the other.
    summary = paceline.resume(
        tmp_path / "run", launcher="local", num_workers=1, total_steps=300
    ).summary
    assert summary["steps_trained"] == 2 * (summary["steps_sampled"] - 8) // 8 * 8
    assert read_json(tmp_path / "run/summary.json")["replay_size"] == 100


def test_more_workers_than_a_shard_has_threads_do_not_wait_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr("paceline_core.rpc.transport._SERVER_THREADS", 2)
    monkeypatch.setattr("paceline_learner.serving.service._EARLY_WAIT_S", 0.01)
    settings = APEX | delayed("CartPole-v1", 0) | {"num_workers": 6, "num_replay_shards": 1}
    assert train_in_threads(settings | {"total_steps": 96}, tmp_path).summary["updates"] == 22
