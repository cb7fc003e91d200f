"""Every setting that a run accepts has an effect."""

import contextlib
import http.client
import itertools
import shutil
import socket

import numpy as np
import pytest
import torch

import cast_envs
import paceline
from paceline.metrics.server import MetricsServer
from paceline.planning.resuming import FIXED
from paceline.runtime.progress import Progress
from paceline.runtime.supervisor import Supervisor
from paceline.storage.checkpoints import Checkpoints
from paceline.storage.config import settings_from
from paceline_core.settings.algorithms.variants import ALGORITHMS
from running import (
    OFFLINE,
    ON_POLICY,
    read_reports,
    record,
    saved_weights,
    slow,
    tiny,
    tiny_offline,
    wait_for,
)
from toy_envs import Counter

# Another value for each setting that changes what is learned. A switch needs none: it is flipped.
CHANGES = {
    "batch_mode": "complete_episodes",
    "replay_capacity": 16,
    "n_step": 2,
    "prioritized_replay_alpha": 1,
    "prioritized_replay_beta": 0,
    "prioritized_replay_eps": 1,
    "hidden_sizes": [9],
    "activation": "tanh",
    "critic_hidden_sizes": [9],
    "critic_lr": 0.02,
    "observation_filter": "MeanStdFilter",
    "encoder": lambda space: torch.nn.Tanh(),
    "frame_stack": 2,
    "clip_rewards": 0.2,
    "gamma": 0.5,
    "lr": 0.02,
    "grad_clip": 0.001,
    "tau": 0.5,
    "initial_alpha": 0.1,
    "target_entropy": 0.6,
    "policy_delay": 3,
    "num_atoms": 5,
    "max_noise_hold": 1,
    "target_noise": 0.9,
    "target_noise_clip": 0.01,
    "exploration_noise": 0.9,
    "exploration_spread": 0,
    "epsilon": 0,
    "num_quantiles": 3,
    "target_network_update_freq": 1,
    "recurrent": "gru",
    "recurrent_size": 5,
    "max_seq_len": 1,
    "burn_in": 0,
    "lambda_": 0.3,
    "clip_param": 0.01,
    "entropy_coeff": 0.5,
    "vf_loss_coeff": 9,
    "reward_scale": "auto",
    "log_std_init": 0,
    "kl_coeff": 5,
    "kl_target": None,
    "kl_stop": 1e-6,
    "vf_clip_param": 0.001,
    "vtrace_clip_rho_threshold": 2,
    "vtrace_clip_pg_rho_threshold": 0.5,
    "expectile": 0.95,
    "beta": 0.5,
    "max_advantage_weight": 1,
    "q_weight": 0.1,
}
# Those that need several agents: another value for each, and what must be turned on first.
SELF_PLAY = {"self_play": True, "self_play_interval_steps": 12, "evaluation_episodes": 3}
OF_AGENTS = {
    "policies": ({"red": "red_*", "blue": "blue_*"}, {}),
    "central_critic": (True, {}),
    "self_play": (True, {}),
    "self_play_interval_steps": (1000, SELF_PLAY),
    "self_play_pool_size": (1, SELF_PLAY),
    "self_play_latest_ratio": (0, SELF_PLAY),
    "self_play_teams": (["red_*", "blue_*"], SELF_PLAY),
}
# What must be turned on first, if the algorithm has it.
NEEDS = {
    "prioritized_replay_alpha": {"prioritized_replay": True},
    "prioritized_replay_beta": {"prioritized_replay": True},
    "prioritized_replay_eps": {"prioritized_replay": True},
    "worker_side_prioritization": {"prioritized_replay": True},
    "exploration_spread": {"exploration_spread": 7, "epsilon": 0.5},
    "double_q": {"hidden_sizes": [32], "lr": 0.5},  # so that the two networks come to disagree
    "target_noise_clip": {"target_noise": 0.2},
    "target_network_update_freq": {"clip_param": 0.4},
    "recurrent_size": {"recurrent": "lstm"},
    "max_seq_len": {"recurrent": "lstm"},
    "burn_in": {"recurrent": "lstm", "lr": 0.01},  # at which an actor does not saturate
    "vf_loss_coeff": {"vf_share_layers": True},
    "kl_target": {"kl_coeff": 0.2},
}
# These show in something other than the weights, and each has a test of its own.
TESTED_ELSEWHERE = {
    # What is trained on, and what the run starts from.
    *("algorithm", "env", "env_config", "env_options", "info_keys", "image_channels"),
    *("init_from", "demonstrations", "seed", "encoder_config", "algorithm_config", "env_wrappers"),
    *("hindsight", "hindsight_ratio", "dataset", "self_play_opponent", *OF_AGENTS),
    *("external_host", "external_port", "external_tls"),
    # Pace, layout and the end.
    *("training_intensity", "train_batch_size", "minibatch_size", "max_lead_steps"),
    *("num_steps_sampled_before_learning_starts", "rollout_fragment_length"),
    *("num_workers", "max_workers", "num_envs_per_worker", "num_replay_shards", "num_learners"),
    *("total_steps", "stop_return", "max_time_s", "metrics_num_episodes_for_smoothing"),
    "total_updates",
    # What the run reports.
    "evaluation_interval_updates",
    *("evaluation_interval_steps", "evaluation_episodes", "evaluation_max_episode_steps"),
    *("evaluation_env_config", "evaluation_env_options", "record_transitions", "callbacks"),
    *("name", "tensorboard", "trackers", "metrics_host", "metrics_port"),
    *("min_time_s_per_iteration", "min_sample_timesteps_per_iteration"),
    # Recovery.
    *("checkpoint_interval_s", "keep_checkpoints", "checkpoint_replay"),
    *("env_timeout_s", "role_timeout_s", "max_failures"),
    # Where and how the roles run.
    *("device", "compile", "bf16_convolutions", "num_threads", "reproducible"),
    *("tls_certificate", "tls_key", "tls_authority", "tls_name"),
    *("launcher", "ray_address", "ray_runtime_env", "placement_timeout_s"),
    *("worker_resources", "learner_resources", "shard_resources"),
}
BOX, DISCRETE = "toy_envs:Counter", "CartPole-v1"
CASES = [
    *[slow("sac", BOX), slow("apex_dqn", DISCRETE), ("ppo", BOX)],
    *[slow("sac", DISCRETE), slow("td3", BOX), slow("ddpg", BOX), slow("dqn", DISCRETE)],
    *[slow("apex_ddpg", BOX), slow("a2c", BOX), slow("appo", BOX), slow("impala", BOX)],
    slow("flash_sac", BOX),
    slow("pqn", DISCRETE),
    *[slow("iql", BOX), slow("iql", DISCRETE), slow("td3_bc", BOX), slow("bc", BOX)],
]


def lockstep(algorithm, env, scratch=None):
    """With one worker and no lead, a seed repeats a run exactly."""
    if algorithm in OFFLINE:
        own = {"reproducible": True, "lr": 0.1, "observation_filter": "NoFilter"}
        return tiny_offline(algorithm, record(scratch / "dataset", env), **own)
    settings = tiny(algorithm, env=env, max_lead_steps=0, num_replay_shards=1, lr=0.01)
    settings |= {"min_sample_timesteps_per_iteration": 1000}  # since reports take time
    if algorithm in ON_POLICY:
        return settings | {"total_steps": 32}
    return settings | {"total_steps": 40, "num_envs_per_worker": 2, "lr": 0.1}


def weights_of(algorithm):
    return next(algorithm.policy.network.parameters()).tolist()


@pytest.fixture
def weights(tmp_path, built):
    def after_a_run(settings):
        paceline.train(settings, tmp_path / str(len(built)))
        return weights_of(built[-1])

    return after_a_run


def test_every_algorithm_has_a_case():
    assert {getattr(case, "values", case)[0] for case in CASES} == ALGORITHMS.keys()


@pytest.mark.parametrize(("algorithm", "env"), CASES)
def test_every_setting_changes_the_policy(tmp_path, weights, algorithm, env):
    base = lockstep(algorithm, env, tmp_path)
    accepted, usual = settings_from(base).flat(), weights(base)
    assert weights(base) == usual
    valued = {key for key, value in accepted.items() if not isinstance(value, bool)}
    assert valued <= CHANGES.keys() | TESTED_ELSEWHERE, "list a new setting in one of these"

    def has_effect(key):
        needs = {k: v for k, v in NEEDS.get(key, {}).items() if accepted.get(k, v) != v}
        other = not accepted[key] if isinstance(accepted[key], bool) else CHANGES[key]
        return weights(base | needs | {key: other}) != (weights(base | needs) if needs else usual)

    assert [key for key in accepted if key not in TESTED_ELSEWHERE and not has_effect(key)] == []


@pytest.mark.parametrize(("algorithm", "env"), CASES)
@pytest.mark.slow
def test_every_setting_that_a_resume_takes_changes_the_policy(tmp_path, built, algorithm, env):
    def resumed(source, **changes):
        copy = shutil.copytree(source, tmp_path / f"copy{len(built)}")
        paceline.resume(copy, changes, **{total: 2 * base[total]})
        return weights_of(built[-1])

    def has_effect(key):
        needs = {k: v for k, v in NEEDS.get(key, {}).items() if accepted.get(k, v) != v}
        needs |= {"kl_target": None} if key == "kl_coeff" and accepted[key] else {}
        run = paceline.train(base | needs, tmp_path / key).path if needs else first
        other = not accepted[key] if isinstance(accepted[key], bool) else CHANGES[key]
        return resumed(run, **{key: other}) != (resumed(run) if needs else usual)

    base = lockstep(algorithm, env, tmp_path)
    total = "total_updates" if algorithm in OFFLINE else "total_steps"
    accepted, first = settings_from(base).flat(), paceline.train(base, tmp_path / "first").path
    usual = resumed(first)
    assert resumed(first) == usual
    keys = accepted.keys() - TESTED_ELSEWHERE - FIXED.keys()
    keys -= {"clip_param"} if algorithm == "impala" else set()  # which needs a target network
    assert [key for key in sorted(keys) if not has_effect(key)] == []


@pytest.mark.parametrize(
    "algorithm", ["ppo", "a2c", "appo", "impala", "pqn", "dqn", "apex_dqn", "sac"]
)
@pytest.mark.slow
def test_every_setting_for_agents_changes_the_policies(tmp_path, algorithm):
    def weights(changes):
        run = paceline.train(base | changes, tmp_path / str(next(runs))).path
        return [array.tolist() for _, array in sorted(saved_weights(run).items())]

    base, runs = lockstep(algorithm, cast_envs.ENV) | {"total_steps": 120}, itertools.count()
    plain, in_self_play = weights({}), weights(SELF_PLAY)
    assert (weights({}), weights(SELF_PLAY)) == (plain, in_self_play)
    for key in sorted(OF_AGENTS.keys() & settings_from(base).flat().keys()):
        value, needs = OF_AGENTS[key]
        assert weights(needs | {key: value}) != (in_self_play if needs else plain), key


@pytest.mark.slow
def test_self_play_opponent_is_whom_evaluation_plays(tmp_path):
    def mean_return(action):
        own = SELF_PLAY | {"self_play_opponent": lambda obs: action}
        run = paceline.train(lockstep("ppo", cast_envs.ENV) | own, tmp_path / str(action))
        return run.summary["evaluation_return_mean"]

    # In each of three steps, two of three agents bid 2 more.
    assert mean_return(0) - mean_return(2) == pytest.approx(3 * 2 / 3 * 2)


def test_clip_rewards_changes_nothing_if_no_reward_is_over_it(weights):
    base = lockstep("td3", BOX)
    assert weights(base | {"clip_rewards": 1}) == weights(base)


def test_on_policy_a_fixed_reward_scale_changes_the_policy_and_more_shards_do_not(weights):
    base = lockstep("appo", BOX)
    scaled, sharded = base | {"reward_scale": 0.1}, base | {"num_replay_shards": 3}
    assert weights(scaled) != weights(base) == weights(sharded)


@pytest.mark.parametrize("keep", [1, 3])
def test_keep_checkpoints_is_how_many_of_the_newest_stay(tmp_path, monkeypatch, spy, keep):
    def on_disk():
        return {int(path.name[5:]) for path in tmp_path.glob("checkpoints/step-*")}

    saved, step, calls = (
        spy(Checkpoints, "prune", lambda *_: on_disk()),
        Counter.step,
        itertools.count(),
    )

    def waits_for_a_checkpoint_of_each_fragment(env, action):
        if (steps := next(calls)) and steps % 4 == 0:
            wait_for(lambda: saved and steps in saved[-1])
        return step(env, action)

    monkeypatch.setattr(Counter, "step", waits_for_a_checkpoint_of_each_fragment)
    settings = tiny("sac", keep_checkpoints=keep, checkpoint_interval_s=0.01, total_steps=16)
    paceline.train(settings, tmp_path)
    assert sorted(on_disk()) == [4, 8, 12, 16][-keep:]


def test_metrics_are_served_at_the_given_host_and_port(tmp_path, spy):
    def scrape(*_):
        with contextlib.closing(http.client.HTTPConnection(host, port)) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read(), servers[0]._server.server_address

    host = "127.0.0.2"
    with socket.socket() as probe:
        try:
            probe.bind((host, 0))
        except OSError:
            pytest.skip(f"needs {host} to be a loopback address")
        _, port = probe.getsockname()
    servers = spy(MetricsServer, "__init__", lambda _, server, *rest: server)
    scrapes = spy(Supervisor, "connect", scrape)
    paceline.train(tiny("sac", metrics_host=host, metrics_port=port), tmp_path)
    ((text, address),) = scrapes
    assert address == (host, port)  # and not every address
    assert b"paceline_steps_sampled_total" in text


def test_min_time_s_per_iteration_spaces_the_reports(tmp_path, monkeypatch, spy):
    published, step = spy(Progress, "publish"), Counter.step

    def waits_for_two_reports(env, action):
        wait_for(lambda: len(published) >= 2)
        return step(env, action)

    monkeypatch.setattr(Counter, "step", waits_for_two_reports)
    paceline.train(tiny("sac", min_time_s_per_iteration=0.4), tmp_path)
    *times, _at_the_end = (report["wall_s"] for report in read_reports(tmp_path))
    assert len(times) >= 2
    assert np.diff([0, *times]).min() >= 0.4
