"""Whole runs with hindsight, on envs whose goals say which step achieved them."""

import numpy as np
import pytest
import torch

import paceline
from goal_envs import GoalCounter
from paceline.storage.config import settings_from
from paceline_learner.off_policy import loop
from running import read_reports, saved_weights, slow, tiny, train_in_threads

ACHIEVED, DESIRED = "obs/achieved_goal", "obs/desired_goal"


def with_goals(algorithm="sac", env=None, **others):
    env = env or ("DiscreteGoalCounter" if "dqn" in algorithm else "EndsAtItsGoal")
    settings = {"env": f"goal_envs:{env}", "hindsight": True, "training_intensity": 16}
    return tiny(algorithm, **settings | others)


@pytest.fixture
def trained(spy):
    """All rows that have been trained on, as a `Batch`'s fields."""
    fetches = spy(loop, "make_batches")

    def rows(read):
        return torch.cat([read(batch) for batches in fetches for batch in batches]).numpy()

    rows.forget = fetches.clear
    return rows


def assert_relabelled(trained, ratio=0.8):
    after, goal = trained(lambda b: b.next_obs[ACHIEVED]), trained(lambda b: b.obs[DESIRED])
    new = goal[:, 0] >= 0
    assert abs(new.mean() - ratio) <= 5 * np.sqrt(ratio * (1 - ratio) / len(new))
    np.testing.assert_array_equal(goal[new, :2], after[new, :2])  # the same env and episode
    assert (goal[new, 2] >= after[new, 2]).all()
    np.testing.assert_array_equal(trained(lambda b: b.reward), after[:, 2] - 2 * goal[:, 2])
    return (goal - after)[new, 2]


@pytest.mark.parametrize(
    "algorithm", ["sac", "apex_dqn", *map(slow, ["flash_sac", "td3", "ddpg", "dqn", "apex_ddpg"])]
)
def test_each_algorithm_trains_on_goals_from_other_fragments_and_shards(
    tmp_path, trained, algorithm
):
    layout = {"num_workers": 2, "num_replay_shards": 3, "rollout_fragment_length": 2}
    settings = with_goals(algorithm, total_steps=80, env_config={"lengths": [9]}, **layout)
    summary = train_in_threads(settings | {"record_transitions": True}, tmp_path).summary
    assert summary["updates"] == (summary["steps_sampled"] - 8) * 16 // 8
    assert assert_relabelled(trained).max() >= 6
    assert (paceline.read_transitions(tmp_path)["obs"]["desired_goal"] == -1).all()


def test_a_resume_onto_other_shards_keeps_episodes_apart_and_takes_a_new_ratio(tmp_path, trained):
    first = with_goals(env_config={"lengths": [7], "env_index": 5}, record_transitions=True)
    paceline.train(first, tmp_path / "first")  # whose episodes have the ids of the next run's
    settings = with_goals(env_config={"lengths": [3]}, demonstrations=[tmp_path / "first"])
    trained.forget()
    paceline.train(settings, tmp_path / "run")
    assert assert_relabelled(trained).max() == 6
    trained.forget()
    paceline.resume(tmp_path / "run", total_steps=60, num_replay_shards=3, hindsight_ratio=1)
    assert assert_relabelled(trained, ratio=1).max() == 6


def test_a_seed_repeats_a_run_and_hindsight_changes_it(tmp_path):
    settings = with_goals(reproducible=True, num_replay_shards=2, frame_stack=2)
    changes = [{}, {}, {"hindsight": False}]
    runs = [paceline.train(settings | c, tmp_path / str(i)).path for i, c in enumerate(changes)]
    first, same, other = (saved_weights(run)["network.weights.0"].tolist() for run in runs)
    assert first == same != other


def test_goals_may_be_nested(tmp_path, trained):
    paceline.train(with_goals(env="NestedGoals"), tmp_path)
    after = trained(lambda b: b.next_obs[ACHIEVED + "/where"])[:, 2]
    goal, parity = (trained(lambda b, k=k: b.obs[f"{DESIRED}/{k}"]) for k in ("where", "parity"))
    np.testing.assert_array_equal(parity, np.maximum(0, goal[:, 2]) % 2)
    np.testing.assert_array_equal(trained(lambda b: b.reward), after - 2 * goal[:, 2] + parity / 2)
    assert parity.any()


def test_the_filter_tells_goals_apart_though_the_env_desires_only_one(tmp_path, built):
    paceline.train(with_goals(observation_filter="MeanStdFilter"), tmp_path)
    names = list(built[0].policy.spec.filtered_leaves)
    assert (built[0].policy.features.filter.std.view(3, 3)[names.index(DESIRED)] > 0.4).all()


def test_flash_sac_has_room_for_the_returns_of_goals_that_no_episode_reaches(tmp_path):
    paceline.train(with_goals("flash_sac", "PaysAsTold", gamma=0.9), tmp_path)
    assert read_reports(tmp_path)[-1]["reward_scale"] == pytest.approx(5 / 10)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_step": 3}, "n_step=3: cannot be with hindsight"),
        ({"recurrent": "gru"}, "recurrent='gru': cannot be with hindsight"),
        ({"hindsight": False, "hindsight_ratio": 0.5}, "has no effect without hindsight=true"),
        ({"hindsight_ratio": 0}, "hindsight_ratio=0: must be greater than 0"),
        ({"algorithm": "ppo"}, "hindsight=.*an off-policy setting"),
        (
            {"env": "Pendulum-v1"},
            "hindsight=.*lacks achieved_goal and desired_goal; make it a Dict",
        ),
        *[
            ({"env": "goal_envs:broken", "env_config": {"how": how}}, message)
            for how, message in {
                "no method": r"add the method compute_reward\(achieved_goal, desired_goal, info\)",
                "other shape": "give achieved_goal and desired_goal one space",
                "scaled": "a reward of 0.3 where compute_reward gives 3",
                "reads info": "an empty info, and fails with KeyError: 'effort'",
                "costly actions": "may depend on nothing but the goals",
                "a pair": r"must give one number, not \(1, 2\)",
                "nothing": "gives None, and must give a number",
                "always ends": "goes on where compute_terminated says",
            }.items()
        ],
    ],
)
def test_what_does_not_suit_hindsight_is_refused_by_name(changes, message):
    with pytest.raises(paceline.InputError, match=message):
        paceline.plan(with_goals() | changes)


def test_demonstrations_must_show_the_goal_that_an_episode_ends_in(tmp_path):
    arrays = {f"obs/{key}": np.zeros((2, 3)) for key in GoalCounter.observation_space}
    arrays |= {"action": [[0], [0]], "reward": [0, 0], "terminated": [0, 1], "truncated": [0, 0]}
    np.savez(path := tmp_path / "shown.npz", **arrays)
    paceline.plan(with_goals(demonstrations=[path], hindsight=False))
    with pytest.raises(paceline.InputError, match="hindsight needs its next_obs"):
        paceline.plan(with_goals(demonstrations=[path]))


@pytest.mark.parametrize(("switch", "n_step"), [(True, 1), ("yes", 1), ("false", 3), (False, 3)])
def test_ape_x_looks_one_step_ahead_under_hindsight(switch, n_step):
    assert settings_from(with_goals("apex_ddpg", hindsight=switch)).replay.n_step == n_step


@pytest.mark.slow
def test_in_processes_the_learner_builds_an_env_that_only_the_script_knows(tmp_path):
    settings = with_goals(num_workers=1) | {"env": lambda: GoalCounter()}
    assert paceline.train(settings, tmp_path).summary["updates"] == 32


@pytest.mark.slow
def test_each_learners_env_has_a_worker_index_of_its_own(tmp_path):
    def noted(worker_index):
        (tmp_path / f"env-{worker_index}").touch()
        return GoalCounter()

    paceline.train(with_goals(num_workers=1, num_learners=2) | {"env": noted}, tmp_path / "run")
    assert sorted(path.name for path in tmp_path.glob("env-*")) == ["env-0", "env-3", "env-4"]
