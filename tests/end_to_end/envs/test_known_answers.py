"""Small envs that are solved only if masks, memory, pixels and several choices all work.

Each case is one reproducible run. Another processor rounds differently, which acts like another
seed, so each budget is well above the steps that other seeds needed.
"""

import numpy as np
import pytest

import paceline
from paceline.results.evaluate import evaluate_run
from running import TINY, TINY_ROUNDS, saved_weights, slow

COMMON = {"num_workers": 0, "reproducible": True, "hidden_sizes": [16], "lr": 0.01, "gamma": 0.5}
COMMON |= {"num_envs_per_worker": 8, "train_batch_size": 64, "min_time_s_per_iteration": 1}
REPLAY = {**TINY, **COMMON, "learning_starts": 64, "training_intensity": 8}
ROUNDS = {**TINY_ROUNDS, **COMMON, "minibatch_size": 64, "entropy_coeff": 0.05}
DQN = REPLAY | {"target_network_update_freq": 100}
SETTINGS = {
    "sac": REPLAY,
    "dqn": DQN,
    "apex_dqn": DQN | {"epsilon": 0.8, "exploration_spread": 1},  # or few envs try a worse door
    **dict.fromkeys(["ppo", "a2c", "impala", "appo"], ROUNDS),
    "pqn": {**TINY_ROUNDS, **COMMON, "minibatch_size": 32, "epsilon": 0.5},
}


def train(out, algorithm, env, steps, **others):
    config = {**SETTINGS[algorithm], "algorithm": algorithm, "env": f"space_envs:{env}"}
    summary = paceline.train({**config, "total_steps": steps, **others}, out).summary
    assert summary["restarts"] == 0  # as there would be, had an env raised


def score(out, algorithm, env, steps, field="return_mean", episodes=60, **others):
    """Trains for `steps`, and plays the greedy policy. The best score is 1."""
    train(out, algorithm, env, steps, **others)
    return evaluate_run(out, "latest", episodes, seed=1)[field]


@pytest.mark.parametrize(
    ("algorithm", "mask_in"),
    [
        *[("sac", "info"), ("dqn", "obs"), ("ppo", "obs"), ("appo", "info")],
        *[slow("apex_dqn", "info"), slow("a2c", "info"), slow("impala", "obs")],
        slow("pqn", "info"),
    ],
)
@pytest.mark.slow
def test_the_best_open_door_is_found_and_no_shut_one_tried(tmp_path, algorithm, mask_in):
    env = "Doors" if mask_in == "info" else "NativeDoors-v0"
    others = {"env_config": {"mask_in": mask_in}, "evaluation_interval_steps": 1000}
    others |= {"info_keys": ["best"], "rollout_fragment_length": 8}
    others |= {"entropy_coeff": 0.3} if SETTINGS[algorithm] is ROUNDS else {}  # to try every door
    assert score(tmp_path, algorithm, env, 2048, "info_best_mean", **others) == 1


def test_a_loaded_policy_needs_and_obeys_the_mask_of_an_info(tmp_path):
    train(tmp_path, "ppo", "NativeDoors-v0", 64, record_transitions=True)
    policy, steps = paceline.load_policy(tmp_path), paceline.read_transitions(tmp_path)
    assert [policy.act(0, mask) for mask in np.eye(4)] == [1, 2, 3, 4]
    assert np.take_along_axis(steps["action_mask"], steps["action"][:, None] - 1, 1).all()
    assert (steps["next_action_mask"].sum(1) == 2 * ~steps["terminated"]).all()
    for mask, why in [(None, "needs the second"), ([0] * 4, "allows no"), ([1], "has 1 entries")]:
        with pytest.raises(ValueError, match=why):
            policy.act(0, mask)


@pytest.mark.parametrize("algorithm", ["ppo", slow("impala")])
def test_several_masked_choices_are_learned_at_once(tmp_path, algorithm):
    assert score(tmp_path, algorithm, "Lock", 1024, episodes=1, rollout_fragment_length=8) == 1


def wide_rounds(length):
    """Each round is one fragment from 32 envs."""
    sizes = dict.fromkeys(["train_batch_size", "minibatch_size"], 32 * length)
    return {"num_envs_per_worker": 32, "rollout_fragment_length": length, **sizes}


@pytest.mark.parametrize(
    ("algorithm", "drop_last"),
    [("impala", True), slow("impala", False), slow("appo", True), slow("appo", False)],
)
def test_a_reward_on_the_last_step_of_a_fragment_is_learned(tmp_path, algorithm, drop_last):
    others = wide_rounds(5) | {"vtrace_drop_last_ts": drop_last}
    assert score(tmp_path, algorithm, "LastStepPays", 4800, **others) == 1


@pytest.mark.parametrize(
    ("algorithm", "recurrent"),
    [
        ("ppo", "lstm"),
        ("impala", "gru"),
        slow("a2c", "gru"),
        slow("appo", "lstm"),
        slow("pqn", "gru"),
    ],
)
def test_a_cue_is_remembered_across_a_fragment_border(tmp_path, algorithm, recurrent):
    """Episodes have four steps. So a border cuts every one."""
    others = wide_rounds(3) | {"recurrent": recurrent, "recurrent_size": 16}
    assert score(tmp_path, algorithm, "Cue", 4608, episodes=20, **others) == 1
    policy = paceline.load_policy(tmp_path)
    for cue in (0, 1, 1, 0):
        policy.reset()
        assert [policy.act([obs]) for obs in (10 * cue - 5, 0, 0, 0)][-1] == cue


@pytest.mark.parametrize(
    ("algorithm", "recurrent"), [("apex_dqn", "lstm"), slow("dqn", "gru"), slow("sac", "lstm")]
)
def test_a_cue_is_remembered_from_replay(tmp_path, algorithm, recurrent):
    others = {"recurrent": recurrent, "recurrent_size": 16, "max_seq_len": 4, "burn_in": 2}
    others |= {"rollout_fragment_length": 3, "num_replay_shards": 2}
    assert score(tmp_path, algorithm, "Cue", 768, episodes=20, **others) == 1


def test_no_cue_is_remembered_without_memory(tmp_path):
    assert score(tmp_path, "ppo", "Cue", 4608, episodes=200, **wide_rounds(3)) < 0.65


@pytest.mark.parametrize("algorithm", ["flash_sac", "iql", "td3_bc", "bc"])
def test_memory_is_refused_by_name_where_it_is_not_trained(tmp_path, algorithm):
    with pytest.raises(paceline.InputError, match=f"recurrent='lstm'.*{algorithm}"):
        paceline.train(
            {"algorithm": algorithm, "env": "Pendulum-v1", "recurrent": "lstm"}, tmp_path
        )


PIXELS = {"lr": 0.001, "rollout_fragment_length": 3, "training_intensity": 4, "hidden_sizes": [64]}


@pytest.mark.parametrize(
    ("algorithm", "shape", "steps", "own"),
    [
        ("dqn", (6, 6, 1), 1024, {}),
        ("pqn", (6, 6, 1), 2048, {}),
        slow("ppo", (1, 6, 6), 2048, {"encoder": "impala", "vf_loss_coeff": 0.05}),
    ],
)
@pytest.mark.slow
def test_motion_is_learned_from_two_frames(tmp_path, algorithm, shape, steps, own):
    others = PIXELS | own | {"env_config": {"shape": shape}, "frame_stack": 2}
    assert score(tmp_path, algorithm, "Drift", steps, **others) == 1


@pytest.mark.slow
def test_no_motion_is_learned_from_one_frame(tmp_path):
    assert score(tmp_path, "dqn", "Drift", 1024, episodes=200, **PIXELS) < 0.65


@pytest.mark.parametrize(
    ("algorithm", "own"),
    [
        ("sac", {"n_step": 2}),
        slow("dqn", {"recurrent": "lstm", "max_seq_len": 4, "burn_in": 1}),
        slow("appo", {"recurrent": "lstm"}),
        slow("pqn", {"recurrent": "gru"}),
    ],
)
def test_a_resume_goes_on_with_encoder_frames_and_memory(tmp_path, algorithm, own):
    train(tmp_path, algorithm, "Drift", 128, frame_stack=3, lr=1e-3, **own)
    before = saved_weights(tmp_path)
    summary = paceline.resume(tmp_path, total_steps=192, lr=1e-6).summary
    assert (summary["steps_sampled"], summary["updates_skipped"]) == (192, 0)
    assert any("encoder" in name for name in before)
    for name, after in saved_weights(tmp_path).items():
        assert 0 < np.abs(after - before[name]).max() < 1e-4, name
