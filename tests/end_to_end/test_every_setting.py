"""Each setting has an effect, also under the algorithms that only change another's defaults."""

import contextlib
import http.client
import itertools
import socket

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import paceline
from collecting import as_experience
from paceline.metrics.server import MetricsServer
from paceline.runtime.progress import Progress
from paceline.runtime.supervisor import Supervisor
from paceline.storage.checkpoints import Checkpoints
from paceline_actors.acting import Actor
from paceline_core.data.moments import Moments
from paceline_core.data.stacks import stacked_without_context
from paceline_core.settings.algorithms import ALGORITHMS
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.off_policy.loop import make_batches
from paceline_learner.on_policy.trajectories import RewardScale, make_trajectories
from running import read_reports, tiny, wait_for
from toy_envs import Counter

CPU = torch.device("cpu")
CHANGES = {
    "hidden_sizes": [9],
    "observation_filter": "MeanStdFilter",
    "encoder": lambda space: torch.nn.Tanh(),
    "frame_stack": 2,
    "clip_rewards": 0.2,
    "gamma": 0.5,
    "lr": 0.02,
    "grad_clip": 0.001,
    "tau": 0.5,
    "twin_q": True,
    "policy_delay": 3,
    "target_noise": 0.9,
    "target_noise_clip": 0.01,
    "exploration_noise": 0.9,
    "epsilon": 1,
    "target_network_update_freq": 1,
    "double_q": False,
    "dueling": False,
    "recurrent": "gru",
    "recurrent_size": 5,
    "max_seq_len": 1,
    "lambda_": 0.3,
    "standardize_advantages": True,
    "clip_param": 0.01,
    "entropy_coeff": 0.5,
    "vf_loss_coeff": 900,
    "vf_share_layers": True,
    "reward_scale": "auto",
    "log_std_init": 0,
    "kl_coeff": 5,
    "kl_target": None,
    "kl_stop": 1e-6,
    "vf_clip_param": 0.001,
    "vtrace_clip_rho_threshold": 2,
    "vtrace_clip_pg_rho_threshold": 0.5,
    "vtrace_drop_last_ts": True,
}
# What must be turned on first, if the algorithm has it.
NEEDS = {
    "target_noise_clip": {"target_noise": 0.2},
    "recurrent_size": {"recurrent": "lstm"},
    "max_seq_len": {"recurrent": "lstm"},
    "kl_target": {"kl_coeff": 0.2},
    "target_network_update_freq": {"clip_param": 0.4},
}
# Off-policy these act in the shards and workers, so it takes a run to show them.
IN_A_RUN = {"gamma", "frame_stack", "clip_rewards", "epsilon", "exploration_noise"}
TESTED_APART = {"exploration_spread", "worker_side_prioritization"}  # below


def train_from_replay(algorithm, _settings, rng):
    spaces, count = algorithm.policy.spec.spaces, 64
    rows = {name: rng.normal(size=(count, 3)).astype(np.float32) for name in ("obs", "next_obs")}
    rows |= {"reward": rng.normal(size=count), "discount": np.full(count, 0.9)}
    rows["action"] = spaces.action_leaf.uniform(rng, count)
    for step, batch in enumerate(make_batches(rows, 16, spaces, CPU), 1):
        algorithm.update(batch, step)


def train_in_rounds(algorithm, settings, rng):
    def draw(*shape):
        return 0.3 * rng.normal(size=shape).astype(np.float32)

    columns = {"reward": 3 * draw(12), "behaviour": draw(12, 2), "sample": draw(12, 1)}
    if settings.recurrent:
        parts = 2 if settings.recurrent == "lstm" else 1
        columns["memory"] = draw(12, parts * settings.recurrent_size)
    experience = as_experience([5, 7], [1, 0], draw(14, 3), **columns)
    trajectories = make_trajectories(
        [stacked_without_context(experience, settings.frame_stack)],
        settings.gamma,
        RewardScale(settings.reward_scale, settings.gamma, settings.clip_rewards),
        getattr(settings, "vtrace_drop_last_ts", False),
        CPU,
        settings.max_seq_len,
    )
    for step in (1, 2):
        rows = algorithm.targets(trajectories)
        for _ in range(2):
            algorithm.update(rows, step)
        algorithm.finish_round(trajectories, step)


def after_updates(name, **changes):
    # Two passes, since clipping and the KL do nothing in a round's first update.
    base = {"algorithm": name, "env": "any", "hidden_sizes": [8], "training_intensity": 2}
    settings = resolve(base, {"lr": 0.1}, changes)
    spaces = Spaces.of(Box(-5, 5, (3,)), Discrete(4) if "dqn" in name else Counter.action_space)
    algorithm = build_algorithm(settings.training, settings.policy_spec(spaces), CPU, seed=0)
    if algorithm.policy.features.filter is not None:
        algorithm.policy.features.filter.adopt(Moments(1, np.ones(3), np.full(3, 4.0)))
    train = train_in_rounds if ALGORITHMS[name].on_policy else train_from_replay
    train(algorithm, settings.training, np.random.default_rng(0))
    return algorithm.policy.network.weights[0].tolist()


@pytest.mark.parametrize("name", ["a2c", "impala", "ddpg", "apex_ddpg", "apex_dqn"])
def test_every_setting_of_an_update_changes_the_policy(name):
    fields, usual = ALGORITHMS[name].settings.model_fields, after_updates(name)
    assert after_updates(name) == usual
    for key in fields.keys() - (set() if ALGORITHMS[name].on_policy else IN_A_RUN | TESTED_APART):
        needs = {other: v for other, v in NEEDS.get(key, {}).items() if other in fields}
        before = after_updates(name, **needs) if needs else usual
        assert after_updates(name, **needs, **{key: CHANGES[key]}) != before, key


@pytest.fixture
def after_a_run(tmp_path, built):
    def weights(name, **changes):
        settings = {"env": "toy_envs:Chain", "env_config": {"discrete": "dqn" in name}}
        settings |= {"max_lead_steps": 0, "lr": 0.01, "training_intensity": 4, "n_step": 1}
        settings |= {"num_envs_per_worker": 2, "num_replay_shards": 1}
        paceline.train(tiny(name, **settings | changes), tmp_path / str(len(built)))
        return built[-1].policy.network.weights[0].tolist()

    return weights


@pytest.mark.parametrize("name", ["ddpg", "apex_ddpg", "apex_dqn"])
def test_every_setting_of_shards_and_workers_changes_the_policy(after_a_run, name):
    usual = after_a_run(name)
    assert after_a_run(name) == usual
    for key in IN_A_RUN & ALGORITHMS[name].settings.model_fields.keys():
        assert after_a_run(name, **{key: CHANGES[key]}) != usual, key


@pytest.mark.parametrize("name", ["ddpg", "apex_dqn"])
def test_worker_side_prioritization_changes_the_policy(after_a_run, name):
    on, off = (
        after_a_run(name, prioritized_replay=True, worker_side_prioritization=chosen)
        for chosen in (True, False)
    )
    assert on != off


def test_clip_rewards_changes_the_policy_of_td3_if_a_reward_is_over_it(after_a_run):
    clipped, unclipped, roomy = (after_a_run("td3", clip_rewards=at) for at in (0.2, None, 1))
    assert clipped != unclipped == roomy


@pytest.mark.parametrize("name", ["dqn", "apex_dqn", "td3", "ddpg", "apex_ddpg"])
def test_exploration_spread_gives_each_env_its_power_of_the_level(tmp_path, monkeypatch, name):
    level = "epsilon" if "dqn" in name else "exploration_noise"
    used, explore = [], Actor.explore

    def noting(actor, obs, levels, rng):
        used.append(levels.tolist())
        return explore(actor, obs, levels, rng)

    monkeypatch.setattr(Actor, "explore", noting)
    settings = {"env": "toy_envs:Chain", "env_config": {"discrete": "dqn" in name}}
    settings |= {"num_envs_per_worker": 3, "exploration_spread": 4, level: 0.5}
    paceline.train(tiny(name, **settings), tmp_path)
    assert used[-1] == pytest.approx([0.5, 0.5**3, 0.5**5])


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
    servers = spy(MetricsServer, "__init__", lambda _, server, settings: server)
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
