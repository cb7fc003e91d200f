"""Small envs that are solved only if masks, memory, pixels and several choices all work."""

import numpy as np
import pytest

import paceline
from paceline.results.evaluate import evaluate_run
from running import TINY, TINY_ROUNDS, saved_weights

COMMON = {"num_workers": 0, "reproducible": True, "hidden_sizes": [16], "lr": 0.01, "gamma": 0.5}
COMMON |= {"num_envs_per_worker": 8, "train_batch_size": 64, "min_time_s_per_iteration": 1}
REPLAY = {**TINY, **COMMON, "learning_starts": 64, "training_intensity": 8}
ROUNDS = {**TINY_ROUNDS, **COMMON, "minibatch_size": 64}
DQN = REPLAY | {"target_network_update_freq": 100}
SETTINGS = {
    "sac": REPLAY,
    "dqn": DQN,
    "apex_dqn": DQN | {"epsilon": 0.8, "exploration_spread": 1},  # or few envs try a worse door
    **dict.fromkeys(["ppo", "a2c", "impala", "appo"], ROUNDS),
}


def train(out, algorithm, env, steps, **others):
    config = {**SETTINGS[algorithm], "algorithm": algorithm, "env": f"space_envs:{env}"}
    summary = paceline.train({**config, "total_steps": steps, **others}, out, resume=True).summary
    assert summary["restarts"] == 0  # as there would be, had an env raised


def score(out, algorithm, env, steps, field="return_mean", **others):
    """Of the greedy policy. It trains on, up to eight times as long, until that is a full 1."""
    for times in (1, 2, 4, 8):
        train(out, algorithm, env, times * steps, **others)
        if (found := evaluate_run(out, "latest", episodes=60, seed=1)[field]) == 1:
            break
    return found


@pytest.mark.parametrize("algorithm", SETTINGS)
@pytest.mark.parametrize(("env", "mask_in"), [("Doors", "info"), ("NativeDoors-v0", "obs")])
def test_the_best_open_door_is_found_and_no_shut_one_tried(tmp_path, algorithm, env, mask_in):
    others = {"env_config": {"mask_in": mask_in}, "evaluation_interval_steps": 1000}
    assert score(tmp_path, algorithm, env, 500, "info_best_mean", info_keys=["best"], **others) == 1


def test_a_loaded_policy_needs_and_obeys_the_mask_of_an_info(tmp_path):
    train(tmp_path, "ppo", "NativeDoors-v0", 64, record_transitions=True)
    policy, steps = paceline.load_policy(tmp_path), paceline.read_transitions(tmp_path)
    assert [policy.act(0, mask) for mask in np.eye(4)] == [1, 2, 3, 4]
    assert np.take_along_axis(steps["action_mask"], steps["action"][:, None] - 1, 1).all()
    assert (steps["next_action_mask"].sum(1) == 2 * ~steps["terminated"]).all()
    for mask, why in [(None, "needs the second"), ([0] * 4, "allows no"), ([1], "has 1 entries")]:
        with pytest.raises(ValueError, match=why):
            policy.act(0, mask)


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_several_masked_choices_are_learned_at_once(tmp_path, algorithm):
    assert score(tmp_path, algorithm, "Lock", 500) == 1


@pytest.mark.parametrize(
    ("algorithm", "recurrent"),
    [("ppo", "lstm"), ("impala", "gru"), ("a2c", "gru"), ("appo", "lstm")],
)
def test_a_cue_is_remembered_across_a_fragment_border(tmp_path, algorithm, recurrent):
    """Episodes have four steps. So a border cuts every one."""
    memory = {"recurrent": recurrent, "recurrent_size": 16, "rollout_fragment_length": 3}
    assert score(tmp_path, algorithm, "Cue", 2000, **memory) == 1
    policy = paceline.load_policy(tmp_path)
    for cue in (0, 1, 1, 0):
        policy.reset()
        assert [policy.act([obs]) for obs in (10 * cue - 5, 0, 0, 0)][-1] == cue


@pytest.mark.parametrize(("env", "steps"), [("Cue", 4000), ("Drift", 1000)])
def test_neither_cue_nor_motion_is_learned_from_one_observation(tmp_path, env, steps):
    train(tmp_path, "ppo", env, steps, rollout_fragment_length=3, training_intensity=4)
    assert evaluate_run(tmp_path, "latest", episodes=200, seed=1)["return_mean"] < 0.65


@pytest.mark.parametrize("algorithm", ["sac", "td3", "ddpg", "dqn", "apex_dqn", "apex_ddpg"])
def test_memory_is_refused_by_name_off_policy(tmp_path, algorithm):
    with pytest.raises(paceline.InputError, match=f"recurrent='lstm'.*{algorithm}"):
        paceline.train({"algorithm": algorithm, "env": "Pendulum-v1", "recurrent": "lstm"})


@pytest.mark.parametrize(
    ("algorithm", "shape", "encoder"), [("dqn", (6, 6, 1), "auto"), ("ppo", (1, 6, 6), "impala")]
)
def test_motion_is_learned_from_two_frames(tmp_path, algorithm, shape, encoder):
    others = {"env_config": {"shape": shape}, "encoder": encoder, "frame_stack": 2}
    others |= {"lr": 0.001, "rollout_fragment_length": 3, "training_intensity": 4}
    others |= {"hidden_sizes": [64]} | ({"vf_loss_coeff": 0.05} if algorithm == "ppo" else {})
    assert score(tmp_path, algorithm, "Drift", 1000, **others) == 1


@pytest.mark.parametrize(
    ("algorithm", "own"), [("sac", {"n_step": 2}), ("appo", {"recurrent": "lstm"})]
)
def test_a_resume_goes_on_with_encoder_frames_and_memory(tmp_path, algorithm, own):
    train(tmp_path, algorithm, "Drift", 128, frame_stack=3, lr=1e-3, **own)
    before = saved_weights(tmp_path)
    summary = paceline.resume(tmp_path, total_steps=192, lr=1e-6).summary
    assert (summary["steps_sampled"], summary["updates_skipped"]) == (192, 0)
    assert any("encoder" in name for name in before)
    for name, after in saved_weights(tmp_path).items():
        assert 0 < np.abs(after - before[name]).max() < 1e-4, name
