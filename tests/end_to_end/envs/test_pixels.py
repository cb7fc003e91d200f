"""What images cost in replay, on the wire and in the log; and real Atari and MuJoCo."""

import itertools
import time

import gymnasium
import numpy as np
import pytest

import paceline
from paceline.launchers.roles import _buffer
from paceline.planning.planner import make_plan
from paceline.storage.config import settings_from
from paceline_core.data.fragment import Fragment
from paceline_core.data.wire import MalformedError, decode_columns, encode_columns, encode_fragment
from paceline_learner.algorithms.dqn import Dqn
from parts.collecting import collect
from running import TINY, read_reports, slow

FRAME = 84 * 84
SHORT = {"num_workers": 0, "num_envs_per_worker": 1, "evaluation_interval_steps": None}
SHORT |= {"evaluation_episodes": 10}
ROUNDS = {"rollout_fragment_length": 32, "train_batch_size": 32, "minibatch_size": 32}
REPLAY = {"num_steps_sampled_before_learning_starts": 50, "train_batch_size": 32}


def held_bytes(store):
    return sum(column.nbytes for column in (*store._columns.values(), *store._rows.values()))


@pytest.mark.slow
def test_replay_holds_100_000_stacked_pong_steps_at_little_more_than_a_frame_each():
    """The fragments of one whole game, again and again, in the preset's own shards."""
    plan = make_plan(settings_from("apex_dqn-pong"))
    settings, rng, game = plan.settings, np.random.default_rng(0), []
    length, context = settings.rollout.rollout_fragment_length, settings.context_steps
    choose = lambda obs: rng.integers(6, size=1)  # noqa: E731
    for experience in collect(settings.env.env, 1, length, context, choose):
        game.append(Fragment(0, 0, 0, 0, experience))
        if experience.slices.ending.any():
            break
    stores = []
    for shard in range(settings.shards.num_replay_shards):
        buffer, fragments = _buffer(plan, shard, lambda _: None), itertools.cycle(game)
        while buffer.store.rows_added < 1.1 * buffer.store.capacity:
            buffer.add(next(fragments), 1)
        stores.append(buffer.store)
    drawn, held = stores[0].transitions(np.arange(3))["obs"], sum(map(held_bytes, stores))
    assert (sum(map(len, stores)), drawn.shape, drawn.dtype) == (100_000, (3, 4, 84, 84), np.uint8)
    assert FRAME < held / 100_000 <= 8_500
    assert plan.replay_bytes == pytest.approx(held, rel=0.15)
    assert sum(encode_fragment(each).ByteSize() for each in game) < len(game) * length * FRAME / 10


def test_a_capacity_beyond_the_machine_is_refused_with_an_estimate(tmp_path):
    config = {**TINY, "env": "space_envs:Noise", "frame_stack": 4, "rollout_fragment_length": 100}
    with pytest.raises(paceline.InputError, match=r"replay_capacity=.* would take 7\.5 TB"):
        paceline.train({**config, "replay_capacity": 10**9}, tmp_path)


@pytest.mark.parametrize(
    ("preset", "own"),
    [
        slow("apex_dqn-pong", REPLAY),
        slow("dqn-pong", REPLAY),
        slow("impala-pong", ROUNDS),
        ("ppo-pong", ROUNDS),
    ],
)
def test_real_pong_runs_under_its_presets(tmp_path, preset, own):
    config = settings_from(preset).flat() | SHORT | own | {"total_steps": 96}
    config |= {"record_transitions": True, "training_intensity": 1, "num_envs_per_worker": 2}
    summary = paceline.train(config, tmp_path).summary
    assert (summary["updates"] > 0, summary["updates_skipped"]) == (True, 0)
    frames = paceline.read_transitions(tmp_path)["obs"]
    side = config["env_config"].get("screen_size", 84)
    assert (frames.shape[1:], frames.dtype) == ((side, side), np.uint8)
    assert sum(path.stat().st_size for path in tmp_path.glob("fragments/*")) < frames.nbytes / 10
    env = paceline.make_env(tmp_path)
    assert env.action_space.contains(paceline.load_policy(tmp_path).act(env.reset()[0]))


@pytest.mark.slow
def test_atari_reports_the_true_score_and_trains_on_clipped_rewards(tmp_path, spy):
    rewards = spy(Dqn, "update", lambda _, __, batch, ___: batch.reward.max().item())
    config = {**TINY, "algorithm": "dqn", "env": "ale_py:MsPacman-v4", "num_workers": 0}
    config |= {"env_config": {"obs_type": "ram", "max_episode_steps": 400}, "epsilon": 1}
    summary = paceline.train({**config, "total_steps": 404}, tmp_path).summary
    assert (max(rewards), summary["episodes"], summary["episode_return_mean"] % 10) == (1, 1, 0)
    assert summary["episode_return_mean"] >= 10


@pytest.mark.parametrize(
    "preset", ["sac-halfcheetah", "td3-hopper", "ppo-halfcheetah", slow("flash_sac-walker2d")]
)
def test_real_mujoco_runs_under_its_presets(tmp_path, preset):
    settings = settings_from(preset)
    config = settings.flat() | SHORT | (ROUNDS if settings.on_policy else REPLAY)
    summary = paceline.train(
        config | {"total_steps": 64, "training_intensity": 2}, tmp_path
    ).summary
    assert (summary["updates"] > 0, summary["updates_skipped"]) == (True, 0)
    env = gymnasium.make(settings.env.env)
    assert env.action_space.contains(paceline.load_policy(tmp_path).act(env.reset()[0]))


@pytest.mark.slow
def test_large_fragments_batches_and_weights_arrive_intact(tmp_path, spy):
    """Fragments of 8.5 MB, batches of 34 MB and weights of 12 MB, none of which can shrink."""
    batches = spy(Dqn, "update", lambda _, __, batch, ___: batch.obs["obs"].numpy())
    config = {**TINY, "algorithm": "dqn", "env": "space_envs:Noise", "encoder": "flat"}
    config |= {"rollout_fragment_length": 1200, "train_batch_size": 2400, "hidden_sizes": [420]}
    config |= {"replay_capacity": 2400, "learning_starts": 1200, "total_steps": 2400}
    config |= {"record_transitions": True, "num_workers": 0, "epsilon": 1}
    paceline.train(config, tmp_path)
    recorded = {frame.tobytes() for frame in paceline.read_transitions(tmp_path)["obs"]}
    ((*drawn,),) = batches
    assert (len(recorded), len(drawn)) == (2400, 2400)
    assert {frame.tobytes() for frame in drawn} <= recorded
    assert max(tmp_path.glob("checkpoints/*/policy.safetensors")).stat().st_size > 10**7


def test_a_slow_learner_with_full_replay_holds_sampling_back(tmp_path, spy):
    spy(Dqn, "update", lambda *_: time.sleep(0.02))
    config = {**TINY, "algorithm": "dqn", "env": "space_envs:Drift", "frame_stack": 2}
    config |= {"replay_capacity": 16, "max_lead_steps": 8, "num_workers": 0, "total_steps": 80}
    paceline.train(config, tmp_path)
    reports = read_reports(tmp_path)
    assert max(report["replay_size"] for report in reports) == 16
    # One update's steps, the lead, and the fragment that may cross that line.
    assert max(each["rows_earned"] - each["steps_trained"] for each in reports) <= 2 * (4 + 8 + 4)


def test_compressed_bytes_that_claim_another_size_are_refused():
    experience = next(collect("space_envs:Drift", length=200, choose=lambda obs: np.zeros(1, int)))
    frames = experience.observations["obs"]
    layout = make_plan(settings_from({"algorithm": "dqn", "env": "space_envs:Drift"})).spaces
    layout, (column,) = layout.observation.layout, encode_columns({"obs": frames})
    assert column.compressed
    np.testing.assert_array_equal(decode_columns([column], layout, len(frames))["obs"], frames)
    with pytest.raises(MalformedError, match="does not unpack to"):
        decode_columns([column], layout, len(frames) - 1)
    column.data = column.data[:-9]
    with pytest.raises(MalformedError, match="obs: "):
        decode_columns([column], layout, len(frames))
