"""What a user's subclass can do: take settings, see the batch, add layers, and log."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

import paceline
from paceline.algorithms import Bc, Dqn, Impala, Iql, Ppo, Pqn, Sac, Td3, Td3Bc
from parts.pretend_gpu import pretend_gpu
from running import contents, saved_state, saved_weights, slow, tiny, tiny_on

HOOKS = {
    Sac: "actor_loss",
    Td3: "critic_loss",
    Dqn: "q_loss",
    Ppo: "vf_loss",
    Impala: "policy_loss",
    Pqn: "q_loss",
}


def with_head(base, hook=None):
    """Its head learns to give `goal` for any observation. A fixed layer adds to what it sees."""
    hook = hook or HOOKS[base]

    def build(self, *arguments):
        base.__init__(self, *arguments)
        self.target_fixed = nn.Linear(self.features.size, self.config.get("width", 3))
        self.target_fixed.requires_grad_(False)
        self.head = nn.Linear(self.config.get("width", 3), 1)
        self.shift = nn.Parameter(torch.zeros(()))

    def loss(self, *arguments):
        guess = self.head(self.target_fixed(self.features(self.batch.obs)).tanh()) + self.shift
        self.log("guess", guess)
        self.log("rows", len(self.outputs(self.batch.obs)))
        error = (guess - self.config["goal"]).square().mean()
        return getattr(base, hook)(self, *arguments) + error

    return type("Mine", (base,), {"__init__": build, hook: loss})


def settings(base, **others):
    own = {"algorithm": with_head(base), "algorithm_config": {"goal": 3}, "reproducible": True}
    env = {"env": "CartPole-v1"} if base in (Dqn, Pqn) else {}
    return tiny(base.base_algorithm, lr=0.1, grad_clip=None) | own | env | others


def own_layers(run):
    return saved_state(run)["trainee"]["algorithm"]["own_layers"]


@pytest.mark.parametrize("base", HOOKS)
def test_a_loss_sees_the_batch_trains_its_own_layers_and_logs(tmp_path, base):
    summary = paceline.train(settings(base, total_steps=240), tmp_path).summary
    assert summary["custom_guess"] == pytest.approx(3, abs=0.3)
    assert summary["custom_rows"] == summary["steps_trained"] / summary["updates"]
    assert own_layers(tmp_path)["own_shift"] > 0.3
    assert not any("own" in name for name in saved_weights(tmp_path))


@pytest.mark.parametrize(
    ("base", "hook"),
    [
        (Iql, "value_loss"),
        slow(Iql, "actor_loss"),
        slow(Td3Bc, "critic_loss"),
        slow(Td3Bc, "bc_loss"),
        slow(Bc, "bc_loss"),
    ],
)
def test_an_offline_loss_does_so_too(tmp_path, base, hook):
    config = tiny_on(base.base_algorithm, tmp_path, "toy_envs:Counter", lr=0.1, total_updates=120)
    config |= {"algorithm": with_head(base, hook), "algorithm_config": {"goal": 3}}
    result = paceline.train(config | {"reproducible": True}, tmp_path / "run")
    assert result.summary["custom_guess"] == pytest.approx(3, abs=0.3)
    assert own_layers(result.path)["own_shift"] > 0.3


def test_a_term_from_the_batch_reaches_the_policy(tmp_path):
    class Still(Td3):
        def actor_loss(self, q):
            return (self.outputs(self.batch.obs).tanh() - 0.5).square().mean()

    chosen = tiny("td3", env="Pendulum-v1", total_steps=400, lr=0.02) | {"algorithm": Still}
    paceline.train(chosen, tmp_path)
    obs = paceline.make_env(tmp_path).reset(seed=0)[0]
    assert paceline.load_policy(tmp_path).act(obs) == pytest.approx(1, abs=0.3)


def test_own_layers_follow_the_seed_and_leave_the_callers_generator_alone(tmp_path):
    before = torch.get_rng_state()
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        paceline.train(settings(Sac, seed=seed), tmp_path / name)
    a, b, c = (own_layers(tmp_path / name)["own_target_fixed.weight"] for name in "abc")
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)
    assert torch.equal(torch.get_rng_state(), before)


def test_own_layers_and_their_moments_are_resumed_and_inherited(tmp_path):
    chosen, run, copy = settings(Sac), tmp_path / "run", tmp_path / "copy"
    paceline.train(chosen, run)
    saved = saved_state(shutil.copytree(run, copy))["trainee"]["algorithm"]
    paceline.resume(copy, total_steps=28, training_intensity=0.01)  # which earns no update
    np.testing.assert_equal(saved_state(copy)["trainee"]["algorithm"], saved)
    assert max(saved["actor_optimiser"]["adam"].items())[1]["step"] == 4

    paceline.train(chosen | {"init_from": run, "seed": 5, "total_steps": 8}, tmp_path / "heir")
    np.testing.assert_equal(own_layers(tmp_path / "heir"), saved["own_layers"])

    before = contents(run)
    with pytest.raises(paceline.InputError, match=r"(?s)does not fit the checkpoint.*own_head"):
        paceline.resume(run, total_steps=99, algorithm_config={"goal": 3, "width": 4})
    assert contents(run) == before
    summary = paceline.resume(run, total_steps=400, algorithm_config={"goal": -2}).summary
    assert summary["custom_guess"] == pytest.approx(-2, abs=0.3)


def test_own_layers_go_to_the_learners_device(tmp_path):
    with pretend_gpu():
        summary = paceline.train(settings(Ppo, device="cuda"), tmp_path).summary
    assert (summary["device"], summary["custom_rows"]) == ("cuda", 4)


class Unread(Sac):
    def actor_loss(self, q, entropy, alpha):
        return -q.mean()


class Hiding(with_head(Sac)):
    config = {"goal": 1}  # noqa: RUF012


@pytest.mark.parametrize(
    ("algorithm", "why"),
    [("sac", "unless algorithm is your class"), (Unread, "never reads"), (Hiding, "hides")],
)
def test_an_algorithm_config_without_effect_is_refused(tmp_path, algorithm, why):
    with pytest.raises(paceline.InputError, match=why):
        paceline.train(settings(Sac, algorithm=algorithm), tmp_path)


def test_algorithm_config_is_what_a_resume_will_read(tmp_path):
    planned = paceline.plan(settings(Sac, algorithm_config={"goal": (1, 2)}))
    assert planned.settings["algorithm_config"] == {"goal": [1, 2]}
    with pytest.raises(paceline.InputError, match=r"algorithm_config=.*may hold only"):
        paceline.train(settings(Sac, algorithm_config={"goal": torch.ones(2)}), tmp_path)


def test_a_missing_key_fails_the_run_at_once_by_name(tmp_path, caplog):
    with pytest.raises(paceline.RunError, match=r"algorithm_config has no 'goal'; it has \['gaol"):
        paceline.train(settings(Sac, algorithm_config={"gaol": 1}), tmp_path)
    assert "restart" not in caplog.text


def test_a_key_that_is_no_longer_logged_leaves_the_reports_after_a_resume(tmp_path):
    class Named(Sac):
        def actor_loss(self, q, entropy, alpha):
            self.log(self.config["key"], 1)
            return -q.mean()

    def logged(result):
        return [key for key in result.summary if key.startswith("custom_")]

    paceline.train(settings(Sac, algorithm=Named, algorithm_config={"key": "old"}), tmp_path)
    no_update = {"total_steps": 28, "training_intensity": 0.01}
    assert logged(paceline.resume(tmp_path, no_update)) == ["custom_old"]
    changes = {"total_steps": 48, "training_intensity": 2, "algorithm_config": {"key": "new"}}
    assert logged(paceline.resume(tmp_path, changes)) == ["custom_new"]


def test_a_loss_cannot_log_ever_more_keys(tmp_path):
    class Counting(Ppo):
        def policy_loss(self, log_prob, old_log_prob, advantage, step):
            for index in range(60):
                self.log(f"{step}-{index}", index)
            return super().policy_loss(log_prob, old_log_prob, advantage, step)

    with pytest.raises(paceline.RunError, match="100"):
        paceline.train(tiny("ppo") | {"algorithm": Counting}, tmp_path)


def test_logging_what_is_no_number_fails_the_run_at_once(tmp_path, caplog):
    class Chatty(Sac):
        def actor_loss(self, q, entropy, alpha):
            self.log("phase", "early")
            return -q.mean()

    with pytest.raises(paceline.RunError, match=r"log\('phase'\) needs a number"):
        paceline.train(tiny("sac") | {"algorithm": Chatty}, tmp_path)
    assert "restart" not in caplog.text
