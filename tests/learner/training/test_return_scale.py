"""FlashSAC's reward scale, against the returns that a run's recording gives."""

import numpy as np
import pytest

import paceline
from running import tiny

GAMMA, CLIP = 0.9, 0.35
RUN = tiny("flash_sac", gamma=GAMMA, clip_rewards=CLIP, record_transitions=True, num_workers=0)
RUN |= {"total_steps": 24, "env_config": {"lengths": [7, 2]}, "rollout_fragment_length": 3}


def returns_of(run):
    steps, returns = paceline.read_transitions(run), []
    for episode in set(steps["episode_id"].tolist()):
        own = steps["episode_id"] == episode
        rewards = steps["reward"][own][np.argsort(steps["t"][own])].clip(max=CLIP)
        for last in range(len(rewards)):
            returns.append(sum(GAMMA ** (last - t) * rewards[t] for t in range(last + 1)))
    return returns


def assert_scaled_by(returns, algorithm):
    count, *rest = algorithm.return_scale.statistics.tolist()
    assert count == len(returns)
    assert rest == pytest.approx([np.mean(returns), np.var(returns), max(returns)])
    divisor = max(np.std(returns), max(returns) / 5)
    assert algorithm.return_scale.factor.item() == pytest.approx(1 / divisor)


def test_every_step_counts_once_across_fragments_shards_and_context(tmp_path, built):
    layout = {"num_envs_per_worker": 2, "num_replay_shards": 2, "n_step": 3, "total_steps": 48}
    paceline.train(RUN | layout, tmp_path)
    assert_scaled_by(returns_of(tmp_path), built[-1])


@pytest.mark.slow
def test_a_resume_adds_to_the_returns_so_far(tmp_path, built):
    paceline.train(RUN, tmp_path)
    paceline.resume(tmp_path, total_steps=48)
    returns = returns_of(tmp_path)
    assert len(returns) == 48
    assert_scaled_by(returns, built[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [["init_from"], ["demonstrations"], ["init_from", "demonstrations"]]
)
def test_inherited_critics_and_demonstrations_bring_their_returns(tmp_path, built, keys):
    first, second = tmp_path / "first", tmp_path / "second"
    paceline.train(RUN | {"rollout_fragment_length": 4}, first)
    paceline.train(RUN | dict.fromkeys(keys, str(first)), second)
    assert_scaled_by(len(keys) * returns_of(first) + returns_of(second), built[-1])


@pytest.mark.slow
def test_critics_that_start_anew_inherit_no_returns(tmp_path, built, caplog):
    first, second = tmp_path / "first", tmp_path / "second"
    paceline.train(RUN, first)
    paceline.train(RUN | {"init_from": str(first), "num_atoms": 5}, second)
    assert_scaled_by(returns_of(second), built[-1])
    assert "but for the critics, which" in caplog.text
