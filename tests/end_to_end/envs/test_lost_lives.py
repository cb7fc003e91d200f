"""`terminal_on_life_loss` on real Breakout: the loss sees lives, and all else sees whole games."""

import numpy as np
import pytest

import paceline
from paceline_learner.algorithms.dqn import Dqn
from paceline_learner.on_policy import loop
from running import tiny

GAMMA = 0.9
BREAKOUT = {"env": "ALE/Breakout-v5", "gamma": GAMMA, "record_transitions": True}
BREAKOUT |= {"env_config": {"terminal_on_life_loss": True, "obs_type": "ram"}, "frame_stack": 2}


def expected_rows(steps, n_step):
    """By the observation that it starts from, each row's reward, discount and last observation."""
    rows, count = {}, len(steps["reward"])
    for start in range(count):
        reward = 0.0
        for ahead, row in enumerate(range(start, min(start + n_step, count))):
            reward += GAMMA**ahead * min(steps["reward"][row], 1)
            if ended := steps["life_lost"][row] or steps["terminated"][row]:
                break
        found = round(reward, 4), round(0 if ended else GAMMA**n_step, 4), steps["next_obs"][row]
        rows.setdefault(steps["obs"][start].tobytes(), set()).add((*found[:2], found[2].tobytes()))
    return rows


def assert_drawn_from(expected, batches):
    discounts = []
    for batch in batches:
        columns = batch.obs["obs"], batch.reward, batch.discount, batch.next_obs["obs"]
        for obs, reward, discount, following in zip(*(c.numpy() for c in columns), strict=True):
            row = round(float(reward), 4), round(float(discount), 4), following[-1].tobytes()
            assert row in expected[obs[-1].tobytes()]
            discounts.append(discount)
    assert 0.1 < np.mean(np.equal(discounts, 0)) < 0.5


@pytest.mark.slow
def test_replay_stops_at_lost_lives_also_after_a_resume_and_in_demonstrations(tmp_path, spy):
    batches = spy(Dqn, "update", lambda _, __, batch, ___: batch)
    config = tiny("dqn", **BREAKOUT, n_step=5, epsilon=1, total_steps=400, training_intensity=1)
    paceline.train(config | {"evaluation_interval_steps": 400, "evaluation_episodes": 1}, tmp_path)
    summary = paceline.resume(tmp_path, total_steps=440).summary
    steps = paceline.read_transitions(tmp_path)
    games = steps["episode_id"][steps["terminated"]]
    scores = [steps["reward"][steps["episode_id"] == game].sum() for game in games]
    assert {steps["life_lost"][steps["episode_id"] == game].sum() for game in games} == {5}
    assert (summary["episodes"], summary["episode_return_mean"]) == (len(games), np.mean(scores))
    assert paceline.evaluate(tmp_path, episodes=1)["length_mean"] > 100  # a life takes about 25
    assert_drawn_from(expected_rows(steps, 5), batches)

    batches.clear()
    np.savez(tmp_path / "game.npz", **{k: v[steps["episode_id"] == 0] for k, v in steps.items()})
    shown = {"demonstrations": [str(tmp_path / "game.npz")], "train_batch_size": 256}
    paceline.train(config | shown | {"total_steps": 12, "training_intensity": 64}, tmp_path / "b")
    own = expected_rows(paceline.read_transitions(tmp_path / "b"), 5)
    for obs, rows in expected_rows(steps, 5).items():
        own.setdefault(obs, set()).update(rows)
    assert_drawn_from(own, batches)


def test_on_policy_returns_stop_at_lost_lives(tmp_path, spy):
    discounts = spy(loop, "make_trajectories", lambda made, *_: made.discount.numpy())
    rounds = dict.fromkeys(["rollout_fragment_length", "train_batch_size", "minibatch_size"], 50)
    summary = paceline.train(tiny("ppo", **BREAKOUT, **rounds, total_steps=100), tmp_path).summary
    lost = paceline.read_transitions(tmp_path)["life_lost"]
    assert (summary["episodes"], lost.any()) == (0, True)
    np.testing.assert_allclose(np.concatenate(discounts), GAMMA * ~lost)


@pytest.mark.slow
def test_it_is_refused_for_evaluation_alone():
    own = {"env": "ALE/Breakout-v5", "evaluation_env_config": {"terminal_on_life_loss": True}}
    with pytest.raises(paceline.InputError, match="evaluation plays whole games"):
        paceline.plan(tiny("dqn", **own, num_workers=0, evaluation_interval_steps=10))
