"""Whole runs of a policy with memory that trains from replay."""

import numpy as np
import pytest
import torch

import paceline
from paceline_core.policy.history import History
from paceline_learner.algorithms.dqn import Dqn
from paceline_replay.client.shards import PrioritizedReader
from running import saved_weights, tiny

MEMORY = {"recurrent": "lstm", "recurrent_size": 4, "max_seq_len": 5, "burn_in": 3}
CARTPOLE = MEMORY | {"env": "CartPole-v1", "train_batch_size": 13, "total_steps": 96}


def features_in_play(policy, steps):
    """By observation, what the policy makes of it when it follows the episode from its start."""
    found, history = {}, History(policy.spec, 1)

    @torch.no_grad()
    def decide(obs):
        features, memory = policy.features.step({k: torch.tensor(v) for k, v in obs.items()})
        return {"features": features[0], "memory": memory.numpy()}

    for episode in np.unique(steps["episode_id"]):
        rows = np.flatnonzero(steps["episode_id"] == episode)
        rows = rows[np.argsort(steps["t"][rows])]
        for t, obs in enumerate([*steps["obs"][rows], steps["next_obs"][rows[-1]]]):
            chosen = history.choose(decide, {"obs": obs[None]}, np.array([t == 0]))
            found[obs.tobytes()] = chosen["features"]
    return found


@pytest.mark.parametrize(
    ("algorithm", "own"),
    [
        ("dqn", {"burn_in": 0, "learning_starts": 40}),
        ("apex_dqn", {"recurrent": "gru", "num_envs_per_worker": 2, "num_replay_shards": 3}),
    ],
)
def test_the_learner_remembers_what_the_worker_did(tmp_path, spy, built, algorithm, own):
    """The weights stand still, so any stored state, burn-in or restart that is off would show."""
    batches = spy(Dqn, "update", lambda _, dqn, batch, step: batch)
    own = CARTPOLE | {"lr": 1e-12, "frame_stack": 2, "record_transitions": True} | own
    paceline.train(tiny(algorithm, **own), tmp_path)
    steps, policy = paceline.read_transitions(tmp_path), built[0].policy
    assert "memory" not in steps

    wanted = features_in_play(policy, steps)
    assert len(batches) > 5
    for obs in (obs for batch in batches for obs in (batch.obs, batch.next_obs)):
        rows = [wanted[stack[-1].numpy().tobytes()] for stack in obs["obs"]]
        assert len(rows) == 13
        torch.testing.assert_close(policy.features(obs), torch.stack(rows), atol=1e-6, rtol=0)


def test_each_draw_gets_the_priority_of_its_own_steps(tmp_path, spy):
    errors = spy(Dqn, "update", lambda update, *_: update.errors)
    sent = spy(PrioritizedReader, "update", lambda _, reader, ids, priorities: priorities)
    paceline.train(tiny("apex_dqn", **CARTPOLE), tmp_path)
    wanted = [0.9 * draw.max() + 0.1 * draw.mean() for each in errors for draw in each.split(5)]
    sent = np.concatenate(sent)
    assert len(sent) > 6
    np.testing.assert_allclose(sent, wanted[: len(sent)], rtol=1e-5)


def test_a_run_starts_from_anothers_policy_and_steps_and_resumes_on_another_layout(tmp_path):
    first, second, own = tmp_path / "first", tmp_path / "second", MEMORY | {"env": "Pendulum-v1"}
    paceline.train(tiny("td3", **own, record_transitions=True), first)
    warm = {"init_from": first, "demonstrations": [first], "learning_starts": 0, "lr": 1e-5}
    paceline.train(tiny("td3", **own, **warm, prioritized_replay=True), second)
    layout = {"num_replay_shards": 3, "num_envs_per_worker": 2, "max_seq_len": 3, "burn_in": 6}
    summary = paceline.resume(second, layout, total_steps=48).summary

    assert (summary["updates"], summary["updates_skipped"], summary["restarts"]) == (12, 0, 0)
    name = "features.memory.cell.weight_hh_l0"
    assert 0 < np.abs(saved_weights(second)[name] - saved_weights(first)[name]).max() < 1e-3
