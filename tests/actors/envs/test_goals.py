"""An env's rules for goals, asked about many rows at once."""

from unittest import mock

import gymnasium
import numpy as np
import pytest

from goal_envs import GoalCounter
from paceline_actors.envs.goals import EnvGoalRules
from paceline_actors.envs.source import EnvSource
from paceline_core.settings.env import EnvSettings
from parts.collecting import spaces_for

ACHIEVED, DESIRED = "obs/achieved_goal", "obs/desired_goal"


def rules_of(env, **settings):
    source = EnvSource(EnvSettings(env=env, **settings))
    return EnvGoalRules(source.make(), source, spaces_for(env))


def random_goals(rows, size=3):
    achieved, desired = np.random.default_rng(rows).integers(2, size=(2, rows, size)).astype("f4")
    return {ACHIEVED: achieved, DESIRED: desired}


@pytest.mark.parametrize(
    "env", ["GoalCounter", "RowsOnly", "LeftAbstract", "WrongInBatches", "vector_of_goal_counters"]
)
def test_rewards_are_those_of_single_rows_whatever_a_batch_would_give(env):
    rules = rules_of(f"goal_envs:{env}")
    for rows in (0, 1, 3, 500, 40):
        goals = random_goals(rows)
        expected = [
            achieved[2] - 2 * desired[2] for achieved, desired in zip(*goals.values(), strict=True)
        ]
        assert rules.reward(goals).tolist() == expected
        assert not rules.terminated(goals).any()
        np.testing.assert_equal(goals, random_goals(rows))


def test_a_method_that_takes_batches_is_not_called_for_every_row(spy):
    calls = spy(GoalCounter, "compute_reward")
    rules = rules_of("goal_envs:GoalCounter")
    for _ in range(2):
        calls.clear()
        rules.reward(random_goals(5000))
    assert len(calls) < 10


@mock.patch.dict(gymnasium.registry)  # its import replaces some of gymnasium's own ids
def test_the_mazes_one_termination_for_a_whole_batch_is_not_believed():
    maze = {"env_config": {"continuing_task": False}}
    rules, goals = rules_of("gymnasium_robotics:PointMaze_UMaze-v3", **maze), random_goals(50, 2)
    reached = (goals[ACHIEVED] == goals[DESIRED]).all(axis=1)
    assert 0 < reached.sum() < 50
    np.testing.assert_array_equal(rules.terminated(goals), reached)
    np.testing.assert_array_equal(rules.reward(goals), reached)
    assert rules.return_at_goal(0.9) == 1


def test_the_rules_follow_the_envs_options():
    rules = rules_of("goal_envs:PaysAsTold", env_options={"pay": 3})
    assert rules.return_at_goal(0.9) == pytest.approx(30)
    rules.use_options({"pay": -1})
    assert rules.return_at_goal(1) == pytest.approx(-1000)
