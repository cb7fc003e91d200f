"""Whole runs of the on-policy family."""

import threading
from fractions import Fraction

import numpy as np
import pytest
import safetensors.numpy
import torch
from prometheus_client import generate_latest

import paceline
import toy_envs
from paceline.metrics.server import MetricsServer
from paceline_core.data.fragment import BEHAVIOUR
from paceline_learner.algorithms.actor_critic import ActorCritic
from paceline_learner.algorithms.impala import Impala
from paceline_learner.algorithms.ppo import Ppo
from paceline_learner.pacing.pacer import Pacer
from paceline_learner.trainer import Trainer
from paceline_replay.client.shards import Shards
from running import TINY_ROUNDS, read_reports, slow, train_in_threads, wait_for

# With one worker and no lead, a seed repeats a run exactly.
LOCKSTEP = TINY_ROUNDS | {"num_workers": 0, "max_lead_steps": 0}


@pytest.mark.parametrize(
    ("algorithm", "intensity", "round_steps", "rows", "workers", "envs", "length", "others"),
    [
        slow("ppo", 1, 24, 8, 3, 2, 4, {}),
        ("ppo", 2.5, 25, 7, 2, 3, 2, {"env": "toy_envs:NativeCounter-v0"}),
        slow("ppo", 10, 50, 32, 3, 1, 7, {"batch_mode": "complete_episodes"}),
        ("a2c", 1, 13, 13, 2, 1, 5, {"batch_mode": "complete_episodes"}),
        slow("a2c", 0.3, 3, 3, 1, 1, 2, {}),
        ("impala", 1, 10, 10, 3, 2, 3, {"vtrace_drop_last_ts": True}),
        slow("impala", 2.5, 5, 4, 2, 4, 4, {"batch_mode": "complete_episodes"}),
        ("appo", 2.5, 17, 9, 2, 2, 1, {"max_lead_steps": 1, "batch_mode": "complete_episodes"}),
        slow(
            "appo",
            10,
            31,
            30,
            3,
            2,
            5,
            {"max_lead_steps": 1000, "env": "toy_envs:NativeCounter-v0"},
        ),
    ],
)
def test_the_guarantee_holds_and_each_step_reaches_one_round(
    tmp_path, spy, algorithm, intensity, round_steps, rows, workers, envs, length, others
):
    updates = spy(ActorCritic, "minimise", lambda _, _self, _policy, _vf, out: len(out))
    taken = spy(Shards, "take")
    settings = TINY_ROUNDS | others
    settings |= {
        "algorithm": algorithm,
        "env_config": {"step_file": str(tmp_path / "steps")},
        "observation_filter": "MeanStdFilter",
        "training_intensity": intensity,
        "train_batch_size": round_steps,
        "minibatch_size": rows,
        "num_workers": workers,
        "num_replay_shards": 2,
        "num_envs_per_worker": envs,
        "rollout_fragment_length": length,
        "total_steps": 203,
    }
    result = train_in_threads(settings, tmp_path / "run")
    summary, env_steps = result.summary, (tmp_path / "steps").stat().st_size
    intensity = Fraction(str(intensity))
    assert summary["steps_sampled"] == env_steps >= 203
    assert updates == [rows] * (intensity * env_steps // rows)
    assert (summary["updates"], summary["steps_trained"]) == (len(updates), sum(updates))
    reports = read_reports(result.path)
    assert max(each["steps_trained"] - intensity * each["steps_sampled"] for each in reports) <= 0

    sizes = [sum(fragment.experience.num_steps for fragment in each) for each in taken]
    assert (sum(sizes), len(sizes)) == (env_steps, summary["training_rounds"])
    assert min(sizes[:-1]) >= round_steps
    assert summary["policy_lag_max"] <= summary["policy_lag_bound"]
    assert (summary["replay_size"], summary["updates_skipped"]) == (0, 0)
    (saved,) = result.path.glob("checkpoints/step-*/policy.safetensors")
    assert safetensors.numpy.load_file(saved)["features.filter.count"] == env_steps


@pytest.mark.parametrize("merged_too_soon", [False, True])
def test_ppos_first_minibatch_of_every_round_has_ratio_1(
    tmp_path, monkeypatch, spy, merged_too_soon
):
    def ratio_error(_loss, _ppo, log_prob, old_log_prob, *_):
        return ((log_prob - old_log_prob).exp() - 1).abs().max().item()

    errors, taken = spy(Ppo, "policy_loss", ratio_error), spy(Shards, "take")
    firsts = spy(Ppo, "targets", lambda *_: len(errors))
    if merged_too_soon:
        monkeypatch.setattr(
            Trainer, "snapshot_before", lambda trainer, _: trainer.refresh_statistics()
        )
    settings = {
        "env": "toy_envs:Diary",
        "env_config": {"directory": str(tmp_path), "together": 3},
        "observation_filter": "MeanStdFilter",
        "num_workers": 3,
        "num_replay_shards": 2,
        "num_envs_per_worker": 2,
        "rollout_fragment_length": 10,
        "train_batch_size": 110,
        "minibatch_size": 50,
        "log_std_init": 0,
        "lr": 0.01,
        "total_steps": 1000,
    }
    summary = train_in_threads(TINY_ROUNDS | settings, tmp_path / "run").summary
    assert (len(firsts), summary["policy_lag_max"]) == (9, 0)
    assert (max(errors[first] for first in firsts) < 1e-4) != merged_too_soon
    assert min(errors[first + 1] for first in firsts[:-1]) > 1e-3

    fragments = [fragment for each in taken for fragment in each]
    assert {fragment.worker for fragment in fragments} == {0, 1, 2}
    action, sample = (
        np.concatenate([fragment.experience.steps[name] for fragment in fragments])
        for name in ("action", "sample")
    )
    assert (abs(sample) > 1).mean() > 0.1
    np.testing.assert_array_equal(action, np.clip(2 * sample, -2, 2))


def test_impalas_lag_reaches_its_bound_with_a_very_slow_worker_and_never_passes_it(
    tmp_path, monkeypatch, spy
):
    """The slow worker steps only while the run can do nothing else, however fast the machine is."""
    pacers, slow_began = spy(Pacer, "__init__", lambda _, pacer, *rest: pacer), threading.Event()

    def all_wait_for_it():
        with pacers[0].due:
            ledger = pacers[0].ledgers.first
            others = any(permit.worker != 2 for permit in ledger.open_permits.values())
            return not (others or ledger.may_permit or ledger.round_is_due or ledger.rounds.current)

    class Uneven(toy_envs.Counter):
        def __init__(self, worker_index=0):
            super().__init__()
            self.slow = worker_index == 2

        def step(self, action):
            if self.slow:
                slow_began.set()
            wait_for(all_wait_for_it if self.slow else slow_began.is_set)
            return super().step(action)

    monkeypatch.setattr(toy_envs, "Uneven", Uneven, raising=False)
    # No two rounds end with the same log std, so it tells which weights took each step.
    log_stds = spy(Impala, "finish_round", lambda _, a, *rest: a.policy.network.log_std.item())
    taken = spy(Shards, "take")
    servers = spy(MetricsServer, "close", lambda _, server: server)
    settings = {"algorithm": "impala", "env": "toy_envs:Uneven", "num_workers": 3, "lr": 0.01}
    settings |= {"max_lead_steps": 20, "total_steps": 200}
    summary = train_in_threads(TINY_ROUNDS | settings, tmp_path).summary

    lags = {0: [], 1: [], 2: []}
    for number, fragments in enumerate(taken):
        for fragment in fragments:
            acted_with = [-0.5, *log_stds].index(fragment.experience.steps[BEHAVIOUR][0, 1])
            assert fragment.weights_version == acted_with + 1
            lags[fragment.worker].append(number - acted_with)
    assert max(lags[2]) == 3 >= max(lags[0] + lags[1])
    assert (summary["policy_lag_max"], summary["policy_lag_bound"]) == (3, 3)
    last = [len(taken) - fragment.weights_version for fragment in taken[-1]]
    assert summary["policy_lag_mean"] == np.mean(last)
    exported = generate_latest(servers[0]).decode()
    assert "paceline_policy_lag_max_rounds 3.0\n" in exported
    assert f"paceline_training_rounds_total {len(taken)}.0\n" in exported


@pytest.mark.slow
def test_ppo_learns_cartpole_from_whole_episodes_at_fragment_length_1(tmp_path):
    settings = {
        "algorithm": "ppo",
        "env": "CartPole-v1",
        "rollout_fragment_length": 1,
        "batch_mode": "complete_episodes",
        "num_envs_per_worker": 2,
        "num_rollout_workers": 1,
        "observation_filter": "MeanStdFilter",
        "record_transitions": True,
        "train_batch_size": 500,
        "minibatch_size": 128,
        "lr": 2e-3,
        "stop_return": 150,
        "metrics_num_episodes_for_smoothing": 10,
        "total_steps": 30_000,
        "reproducible": True,
        "device": "cpu",
        "seed": 0,
    }
    assert paceline.train(settings, tmp_path).summary["stopped_by"] == "stop_return"
    steps = paceline.read_transitions(tmp_path)
    ends = np.flatnonzero(steps["terminated"] | steps["truncated"]) + 1
    assert ends[-1] == len(steps["t"])
    for number, rows in enumerate(np.split(np.arange(ends[-1]), ends[:-1])):
        assert steps["t"][rows].tolist() == list(range(len(rows)))
        assert set(steps["unroll_id"][rows]) == {number // 2}  # an episode from each env
        np.testing.assert_array_equal(steps["obs"][rows[1:]], steps["next_obs"][rows[:-1]])
    assert ends[9] < 10 * 50  # so it did not start out good


def test_rounds_of_dropped_steps_alone_skip_their_updates(tmp_path):
    settings = {"algorithm": "impala", "vtrace_drop_last_ts": True, "rollout_fragment_length": 2}
    settings |= {"env": "toy_envs:NativeCounter-v0", "env_config": {"lengths": [2]}}
    settings |= {"train_batch_size": 1, "minibatch_size": 1, "total_steps": 8}
    summary = paceline.train(LOCKSTEP | settings, tmp_path).summary
    # Fragments hold two steps, then a reset and a first step, then a last step and a reset.
    assert (summary["updates"], summary["updates_skipped"]) == (16, 4)


def test_kl_stop_skips_the_rest_of_each_round_and_the_guarantee_holds(tmp_path, spy):
    settings = {"kl_stop": 1e-6, "lr": 0.05, "training_intensity": 4, "total_steps": 40}
    tried = spy(Ppo, "update", lambda update, _, __, step: (step, bool(update.kept)))
    summary = paceline.train(LOCKSTEP | settings, tmp_path).summary
    made = [step for step, kept in tried if kept]  # by the env step that earned each
    assert (made, len(tried)) == ([1, 9, 17, 25, 33], 10)
    assert (summary["updates"], summary["updates_skipped"]) == (40, 35)


@pytest.mark.parametrize(("algorithm", "owner", "times"), [("ppo", Ppo, 1), ("impala", Impala, 3)])
def test_only_vtrace_is_worked_out_again_for_each_pass(tmp_path, spy, algorithm, owner, times):
    targets = spy(owner, "targets")
    settings = {"algorithm": algorithm, "training_intensity": 3, "total_steps": 16}
    paceline.train(LOCKSTEP | settings, tmp_path)
    assert len(targets) == 2 * times


def test_schedules_are_read_at_the_step_that_earned_the_update(tmp_path):
    falling = {key: [[0, 0.5], [100, 0]] for key in ("lr", "entropy_coeff", "clip_param")}
    summary = paceline.train(LOCKSTEP | falling | {"total_steps": 20}, tmp_path).summary
    assert [summary[key] for key in falling] == pytest.approx([0.4] * 3)
    assert summary.keys() >= {"policy_loss", "vf_loss", "entropy", "kl", "kl_coeff"}


def test_an_evaluated_policy_has_seen_no_step_past_its_own(tmp_path, spy):
    updates = spy(Ppo, "update")
    dumped_after = spy(Trainer, "dump", lambda data, _: (data, len(updates)))
    settings = {"env": "toy_envs:Lean", "total_steps": 32, "evaluation_interval_steps": 12}
    settings |= {"evaluation_env_config": {"side": -1}, "lr": 0.02, "gamma": 0}
    settings |= {"train_batch_size": 8, "training_intensity": 4}
    summary = paceline.train(LOCKSTEP | settings, tmp_path).summary
    best = (tmp_path / "checkpoints/best/policy.safetensors").read_bytes()
    assert (summary["evaluations"], summary["best_step"]) == (3, 12)
    assert dict(dumped_after)[best] == 8  # the first round's; the second has steps 13 to 16


@pytest.mark.parametrize("algorithm", ["ppo", slow("impala")])
@pytest.mark.parametrize(
    ("env", "values"),
    [
        slow({"env": "toy_envs:Chain", "env_config": {"discrete": True}}, [0.64, 0.8, 1]),
        ({"env": "toy_envs:NativeKnownValues-v0"}, [1, 0.8, -1]),
    ],
)
def test_the_critic_learns_known_values_at_lambda_0(tmp_path, built, algorithm, env, values):
    settings = {"algorithm": algorithm, "gamma": 0.8, "lambda": 0, "hidden_sizes": [32]}
    settings |= {"num_envs_per_worker": 8, "train_batch_size": 32, "minibatch_size": 8}
    settings |= {"lr": [[0, 0.01], [1000, 0]], "total_steps": 1000}
    paceline.train(LOCKSTEP | env | settings, tmp_path)
    start = built[0].policy.spec.spaces.observation.leaves["obs"].start
    _, learned = built[0].networks({"obs": start + torch.arange(3)})
    assert learned.tolist() == pytest.approx(values, abs=0.05)


def test_ppo_aims_inside_a_lopsided_box_and_records_what_the_env_received(tmp_path):
    settings = {"env": "toy_envs:Aim", "num_envs_per_worker": 32, "record_transitions": True}
    settings |= {"train_batch_size": 128, "minibatch_size": 64, "training_intensity": 4}
    paceline.train(LOCKSTEP | settings | {"lr": 0.01, "total_steps": 3000}, tmp_path)
    assert paceline.load_policy(tmp_path).act(2) == pytest.approx(toy_envs.Aim.target, rel=0.15)
    steps = paceline.read_transitions(tmp_path)
    paid = -np.abs((steps["action"] - toy_envs.Aim.target) / [10, 1, 1]).sum(1)
    assert (steps["reward"] == paid).all()
    assert "sample" not in steps
