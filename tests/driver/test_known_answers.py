"""Small envs that are solved only if masks, memory, pixels and several choices all work."""

import numpy as np
import pytest

import paceline
from paceline.inference import evaluate_run
from running import TINY, TINY_ROUNDS, saved_weights

COMMON = {"num_workers": 0, "reproducible": True, "hidden_sizes": [16], "lr": 0.01, "gamma": 0.5}
COMMON |= {"num_envs_per_worker": 8, "train_batch_size": 64, "min_time_s_per_iteration": 1}
REPLAY = {**TINY, **COMMON, "learning_starts": 64, "training_intensity": 8}
ROUNDS = {**TINY_ROUNDS, **COMMON, "minibatch_size": 64}
SETTINGS = {
    "sac": REPLAY,
    **dict.fromkeys(["dqn", "apex_dqn"], REPLAY | {"target_network_update_freq": 100}),
    **dict.fromkeys(["ppo", "a2c", "impala", "appo"], ROUNDS),
}


def trained(out, algorithm, env, steps, **others):
    config = {**SETTINGS[algorithm], "algorithm": algorithm, "env": f"space_envs:{env}"}
    summary = paceline.train({**config, "total_steps": steps, **others}, out).summary
    assert summary["restarts"] == 0  # as there would be, had an env raised
    return evaluate_run(out, "latest", episodes=60, seed=1)


@pytest.mark.parametrize("algorithm", SETTINGS)
@pytest.mark.parametrize(("env", "mask_in"), [("Doors", "info"), ("NativeDoors-v0", "obs")])
def test_the_best_open_door_is_found_and_no_shut_one_tried(tmp_path, algorithm, env, mask_in):
    others = {"env_config": {"mask_in": mask_in}, "evaluation_interval_steps": 1000}
    played = trained(tmp_path, algorithm, env, 1500, info_keys=["best"], **others)
    assert played["info_best_mean"] == 1


def test_a_loaded_policy_needs_and_obeys_the_mask_of_an_info(tmp_path):
    trained(tmp_path, "ppo", "NativeDoors-v0", 64, record_transitions=True)
    policy, steps = paceline.load_policy(tmp_path), paceline.read_transitions(tmp_path)
    assert [policy.act(0, mask) for mask in np.eye(4)] == [1, 2, 3, 4]
    assert np.take_along_axis(steps["action_mask"], steps["action"][:, None] - 1, 1).all()
    assert (steps["next_action_mask"].sum(1) == 2 * ~steps["terminated"]).all()
    for mask, why in [(None, "needs the second"), ([0] * 4, "allows no"), ([1], "has 1 entries")]:
        with pytest.raises(ValueError, match=why):
            policy.act(0, mask)


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_several_masked_choices_are_learned_at_once(tmp_path, algorithm):
    assert trained(tmp_path, algorithm, "Lock", 1000)["return_mean"] == 1


@pytest.mark.parametrize(
    ("algorithm", "recurrent"),
    [("ppo", "lstm"), ("a2c", "gru"), ("impala", "gru"), ("appo", "lstm"), ("ppo", None)],
)
def test_a_cue_is_remembered_across_a_border_with_memory_alone(tmp_path, algorithm, recurrent):
    """Episodes have four steps and fragments three, so each cue is answered in a later fragment."""
    memory = {"recurrent": recurrent, "recurrent_size": 16} if recurrent else {}
    played = trained(tmp_path, algorithm, "Cue", 6000, rollout_fragment_length=3, **memory)
    assert played["return_mean"] == 1 if recurrent else played["return_mean"] < 0.7
    if recurrent:
        policy = paceline.load_policy(tmp_path)
        for cue in (0, 1, 1, 0):
            policy.reset()
            assert [policy.act(obs) for obs in (cue, 2, 2, 2)][-1] == cue


@pytest.mark.parametrize("algorithm", ["sac", "td3", "ddpg", "dqn", "apex_dqn", "apex_ddpg"])
def test_memory_is_refused_by_name_off_policy(tmp_path, algorithm):
    with pytest.raises(paceline.InputError, match=f"recurrent='lstm'.*{algorithm}"):
        paceline.train({"algorithm": algorithm, "env": "Pendulum-v1", "recurrent": "lstm"})


@pytest.mark.parametrize(
    ("algorithm", "shape", "encoder", "frames"),
    [
        ("dqn", (6, 6, 1), "auto", 2),
        ("ppo", (1, 6, 6), "impala", 2),
        ("ppo", (6, 6), "nature", 1),
    ],
)
def test_motion_is_seen_in_two_frames_and_not_in_one(tmp_path, algorithm, shape, encoder, frames):
    others = {"env_config": {"shape": shape}, "encoder": encoder, "frame_stack": frames}
    others |= {"lr": 0.001, "rollout_fragment_length": 3, "training_intensity": 4}
    played = trained(tmp_path, algorithm, "Drift", 1500, **others)
    assert played["return_mean"] == 1 if frames == 2 else played["return_mean"] < 0.7


@pytest.mark.parametrize(
    ("algorithm", "own"), [("sac", {"n_step": 2}), ("appo", {"recurrent": "lstm"})]
)
def test_a_resume_goes_on_with_encoder_frames_and_memory(tmp_path, algorithm, own):
    trained(tmp_path, algorithm, "Drift", 128, frame_stack=3, lr=1e-3, **own)
    before = saved_weights(tmp_path)
    summary = paceline.resume(tmp_path, total_steps=192, lr=1e-6).summary
    assert (summary["steps_sampled"], summary["updates_skipped"]) == (192, 0)
    assert any("encoder" in name for name in before)
    for name, after in saved_weights(tmp_path).items():
        assert 0 < np.abs(after - before[name]).max() < 1e-4, name
