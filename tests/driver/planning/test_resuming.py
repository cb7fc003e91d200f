"""Which settings a run may be resumed with."""

from itertools import permutations

import pytest

import paceline
from paceline.algorithms import Ppo
from paceline.planning.planner import make_plan
from paceline.planning.resuming import FIXED, resumed_settings
from paceline.runtime.control import changed_settings
from paceline.storage.config import settings_from
from paceline_core.settings.resolve import is_setting
from paceline_learner.training.optimiser import Polyak
from running import contents, slow, tiny


@pytest.mark.parametrize("base", ["apex_dqn-cartpole", "apex_dqn-pong", "apex_ddpg-pendulum"])
@pytest.mark.parametrize("spread", [0, 3])
def test_a_tuned_ladder_is_scaled_down_to_one_env_and_up_again(base, spread):
    tuned = settings_from(base, {"exploration_spread": spread})
    fewer = resumed_settings(tuned, lambda: settings_from(tuned.flat(), {"num_envs_per_worker": 1}))
    single = changed_settings(make_plan(fewer), ["num_workers=1"])
    assert settings_from(single.flat()) == single
    assert changed_settings(make_plan(single), ["num_workers=2"]) == fewer
    assert single.training.exploration_spread == spread


def test_a_resume_that_could_change_no_weight_is_refused(tmp_path):
    paceline.train(tiny("sac", lr=[[0, 1e-3], [24, 0], [40, 0], [48, 1e-3]]), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(paceline.InputError, match=r"is 0 from step 24 on.* such as lr=0.0001"):
        paceline.resume(tmp_path, total_steps=40)
    with pytest.raises(paceline.InputError, match="is 0 from step 24 on"):
        paceline.resume(tmp_path, total_steps=None, lr=[[0, 1e-3], [24, 0]])
    with pytest.raises(paceline.InputError, match=r"^critic_lr=.*is 0 from step 24 on"):
        paceline.resume(tmp_path, total_steps=44, critic_lr=[[0, 1e-3], [24, 0]])
    assert contents(tmp_path) == before
    assert paceline.resume(tmp_path, total_steps=44).summary["steps_sampled"] == 44


def test_every_fixed_key_is_a_setting():
    assert [key for key in FIXED if not is_setting(key)] == []


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "key", "sizes"),
    [
        ("ppo", "minibatch_size", (7, 2, 5)),
        slow("appo", "minibatch_size", (7, 2, 5)),
        ("sac", "train_batch_size", (13, 2, 9)),
    ],
)
def test_the_intensity_is_held_when_updates_change_size(
    tmp_path, algorithm, key, sizes, reproducible
):
    chosen = tiny(algorithm, reproducible=reproducible, training_intensity=3)
    warm_up, updates, trained = chosen.get("learning_starts", 0), 0, 0
    for total, size in zip((16, 40, 64), sizes, strict=True):
        summary = paceline.train(chosen | {"total_steps": total, key: size}, tmp_path, True).summary
        more = (3 * (total - warm_up) - trained) // size
        updates, trained = updates + more, trained + more * size
        assert (summary["updates"], summary["steps_trained"]) == (updates, trained)


def test_rounds_change_size(tmp_path):
    assert paceline.train(tiny("ppo"), tmp_path).summary["training_rounds"] == 3
    summary = paceline.resume(tmp_path, total_steps=72, train_batch_size=24).summary
    assert (summary["training_rounds"], summary["steps_trained"]) == (5, 2 * 72)


def test_the_kl_penalty_is_turned_off_on_and_fixed_but_an_adapted_one_is_kept(tmp_path):
    def after(total, **changes):
        return paceline.resume(tmp_path, changes, total_steps=total).summary.get("kl_coeff")

    assert paceline.train(tiny("ppo", kl_target=99), tmp_path).summary["kl_coeff"] == 0.2 / 8
    with pytest.raises(paceline.InputError, match=r"kl_coeff=1.*adapts.*kl_target=null"):
        after(32, kl_coeff=1)
    assert after(32) == 0.2 / 16
    assert after(40, kl_coeff=3, kl_target=None) == 3
    assert after(48, kl_coeff=0) == 0
    assert after(56, kl_coeff=1, kl_target=99) == 0.5


def test_clipping_is_turned_off_unless_a_target_network_goes_with_it(tmp_path):
    for algorithm in ("ppo", "appo"):
        paceline.train(tiny(algorithm), tmp_path / algorithm)
    summary = paceline.resume(tmp_path / "ppo", total_steps=32, clip_param=None).summary
    assert ("clip_param" in summary, summary["clip_fraction"]) == (False, 0)
    with pytest.raises(paceline.InputError, match=r"clip_param=None.*target network"):
        paceline.resume(tmp_path / "appo", total_steps=32, clip_param=None)


class Unconfigured(Ppo):
    def vf_loss(self, value, old_value, target):
        return (value - target).abs().mean()


@pytest.mark.parametrize(
    ("chosen", "key", "value"),
    [
        (tiny("a2c", training_intensity=1, minibatch_size="auto"), "clip_param", 0.1),
        (tiny("ppo", grad_clip=None), "vf_loss_coeff", 2),
        (tiny("ppo") | {"algorithm": Unconfigured}, "algorithm_config", {"weight": 1}),
    ],
)
def test_a_new_value_without_effect_is_refused_as_for_a_new_run(tmp_path, chosen, key, value):
    paceline.train(chosen, tmp_path)
    with pytest.raises(paceline.InputError, match=f"{key}=.*has no effect"):
        paceline.resume(tmp_path, {key: value}, total_steps=32)


def test_target_networks_are_still_copied_when_that_becomes_rarer(tmp_path, spy):
    paceline.train(tiny("dqn", env="CartPole-v1", target_network_update_freq=1), tmp_path)
    copies = spy(Polyak, "copy")
    paceline.resume(tmp_path, total_steps=100, target_network_update_freq=40)
    assert len(copies) == 3  # at once, and at steps 40 and 80


@pytest.mark.parametrize("modes", list(permutations(["complete_episodes", "truncate_episodes"])))
def test_stored_slices_outlast_a_change_of_batch_mode(tmp_path, modes):
    chosen = tiny("sac", n_step=3, frame_stack=2, record_transitions=True, batch_mode=modes[0])
    paceline.train(chosen, tmp_path)
    summary = paceline.resume(tmp_path, total_steps=80, batch_mode=modes[1]).summary
    assert len(paceline.read_transitions(tmp_path)["obs"]) == summary["steps_sampled"] >= 80
    assert summary["replay_size"] >= summary["steps_sampled"] - 4
