"""Mistakes that other libraries have made with several agents, each in its smallest form."""

from typing import ClassVar

import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium import spaces
from mpe2 import simple_spread_v4
from pettingzoo import ParallelEnv
from pettingzoo.classic.tictactoe import tictactoe

import paceline
from agent_envs import ContinuousCues, Lives, Nim, lives_in_turns
from paceline_actors.agents.self_play import Matchmaker
from paceline_core.policy.files import split_policies
from paceline_core.policy.weights import dump_policy
from paceline_core.seeds import Stream, derive_seed
from paceline_learner.snapshots import Pool
from parts.playing import Playing, assert_as_plain_loop, nim_player
from running import read_reports, saved_weights, slow, tiny

BOTH_KINDS = pytest.mark.parametrize("env", [Lives, slow(lives_in_turns)])
GAMMA = 0.8


def record(out, env, algorithm="ppo", **others):
    others |= {"env": env, "record_transitions": True}
    summary = paceline.train(tiny(algorithm, **others), out).summary
    assert summary["restarts"] == 0
    return paceline.read_transitions(out)


def lives_in(steps, agent, column):
    """That column for each of the agent's lives that has ended."""
    own = steps["agent"] == agent
    ids = np.sort(steps["episode_id"][own & (steps["terminated"] | steps["truncated"])])
    assert len(ids)
    return [steps[column][steps["episode_id"] == each].tolist() for each in ids]


@pytest.mark.parametrize(
    ("env", "config", "others"),
    [
        (simple_spread_v4.parallel_env, {"max_cycles": 3}, {}),
        (tictactoe.env, {}, {}),
        (Lives, {}, {"algorithm": "dqn", "n_step": 3, "policies": "separate", "total_steps": 72}),
        (lives_in_turns, {"masks": True}, {"frame_stack": 2}),
        slow(simple_spread_v4.env, {"max_cycles": 3}, {"central_critic": True}),
        slow(ContinuousCues, {}, {"algorithm": "sac", "policies": "separate"}),
        slow(lives_in_turns, {}, {"algorithm": "apex_dqn", "n_step": 3, "frame_stack": 2}),
        slow(lives_in_turns, {}, {"algorithm": "dqn", "recurrent": "gru", "total_steps": 400}),
        slow(Lives, {}, {"algorithm": "impala", "batch_mode": "complete_episodes"}),
        slow(tictactoe.env, {}, {"algorithm": "dqn", "num_workers": 1}),
    ],
)
def test_a_recording_is_what_a_plain_loop_gives(tmp_path, env, config, others):
    name = {simple_spread_v4.parallel_env: "parallel_env", simple_spread_v4.env: "env"}.get(env)
    given = f"mpe2.simple_spread_v4:{name}" if name else env
    steps = record(tmp_path, given, env_config=config, **{"total_steps": 48} | others)
    assert len(steps["t"]) >= 48
    assert_as_plain_loop([steps], env(**config), derive_seed(0, Stream.ENVS, 0, 0, 0))


SAMPLED = []


class Sampled:
    def on_sample_end(self, steps):
        SAMPLED.append(steps)


def test_a_callback_is_given_each_policys_part_as_a_plain_loop_gives_it(tmp_path):
    SAMPLED.clear()
    paceline.train(tiny("dqn", env=Lives, policies="separate", callbacks=[Sampled]), tmp_path)
    assert all(len(set(steps["agent"])) == 1 for steps in SAMPLED)
    assert_as_plain_loop(SAMPLED, Lives())


def test_the_winner_gets_its_reward_though_the_loser_steps_out_first(tmp_path):
    steps = record(tmp_path, Nim, env_config={"stones": 2})
    for agent in "first", "second":
        lives = zip(*(lives_in(steps, agent, name) for name in ("action", "reward")), strict=True)
        for actions, rewards in lives:
            takes_the_last = agent == "second" or actions == [1]
            assert rewards == [1 if takes_the_last else -1]


class Tips(Nim):
    """Each move pays the other player 10 for each stone taken, and nothing else pays."""

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        earned = self._cumulative_rewards | {mover: 0}
        super().step(action)
        self.rewards = {mover: 0, self.agent_selection: 10 * (action + 1)}
        self._cumulative_rewards = earned
        return self._accumulate_rewards()


def test_a_reward_from_the_others_move_goes_to_ones_last_action(tmp_path):
    steps = record(tmp_path, Tips, env_config={"stones": 12})
    left, next_left = (steps[name]["observation"].argmax(1) for name in ("obs", "next_obs"))
    taken_by_the_other = left - (steps["action"] + 1) - next_left
    assert taken_by_the_other.any()
    assert steps["reward"].tolist() == (10 * taken_by_the_other).tolist()


def test_a_cut_between_an_agents_turns_carries_its_open_step_over():
    playing = Playing(Nim, length=1, env_config={"stones": 40})
    tables = [playing.steps(*playing.collect()) for _ in range(30)]
    assert sorted(tables[0]["t"]) == [0, 0]  # though `first` has already moved again
    assert sorted(tables[1]["t"]) == [1, 1]
    assert_as_plain_loop(tables, Nim(stones=40))


@BOTH_KINDS
def test_agents_that_end_apart_have_lives_of_their_own_lengths(tmp_path, env):
    steps = record(tmp_path, env, env_config={"lives": {"a": [[0, 1]], "b": [[0, 3]]}})
    assert {len(life) for life in lives_in(steps, "a", "t")} == {1}
    assert {len(life) for life in lives_in(steps, "b", "t")} == {3}


@BOTH_KINDS
def test_an_agent_that_returns_under_its_id_begins_a_new_episode(tmp_path, env):
    steps = record(tmp_path, env, env_config={"lives": {"a": [[0, 1], [2, 4]], "b": [[0, 5]]}})
    first, second, *_ = lives_in(steps, "a", "obs")
    assert (first, second) == ([[0, 0, 0]], [[0, 2, 0], [0, 3, 0]])
    assert lives_in(steps, "a", "t")[:2] == [[0], [0, 1]]


@pytest.mark.parametrize(
    ("env", "config", "acting"),
    [(Lives, {"lives": {"a": [[2, 2]], "b": [[0, 4]]}}, "b"), (Nim, {"stones": 1}, "first")],
)
def test_a_newcomer_that_ends_before_it_acts_leaves_no_rows(tmp_path, env, config, acting):
    steps = record(tmp_path, env, env_config=config)
    assert set(steps["agent"]) == {acting}
    assert read_reports(tmp_path)[-1]["episodes"] == len(lives_in(steps, acting, "t"))


class NoMaskForTheDead(Lives):
    def step(self, actions):
        *others, terminations, truncations, infos = super().step(actions)
        infos |= {agent: {"action_mask": []} for agent, ended in terminations.items() if ended}
        return *others, terminations, truncations, infos


@pytest.mark.parametrize("env", [Lives, lives_in_turns, NoMaskForTheDead])
def test_only_the_masks_of_live_agents_are_read(env):
    """The dead are allowed no action, and the env refuses a masked action of the living."""
    playing = Playing(env, length=12, env_config={"masks": True})
    steps = playing.steps(*playing.collect())
    assert steps["terminated"].any()
    assert (steps["action_mask"] == (np.arange(3) != steps["obs"][:, 1:2] % 3)).all()


class KnownValues(ParallelEnv):
    """One step. In the room, action 0 earns 1 and action 1 loses 1, and `inside` terminates.

    `outside` earns nothing, and a time limit stops it in the room, with only `allowed` to it.
    """

    metadata: ClassVar = {}
    possible_agents = ("outside", "inside")
    hall, room = np.eye(2, dtype=np.float32)

    def __init__(self, allowed=(1, 1)):
        self.allowed = np.array(allowed)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        infos = {agent: {"action_mask": np.ones(2)} for agent in self.agents}
        return {"outside": self.hall, "inside": self.room}, infos

    def step(self, actions):
        self.agents = []
        return (
            {"outside": self.room, "inside": self.hall},
            {"outside": 0, "inside": 1 - 2 * actions["inside"]},
            {"outside": False, "inside": True},
            {"outside": True, "inside": False},
            {"outside": {"action_mask": self.allowed}},
        )


def learned_values(out, built, allowed):
    """Of both actions in the hall, and then in the room."""
    settings = {"env": KnownValues, "env_config": {"allowed": allowed}, "gamma": GAMMA, "lr": 0.02}
    settings |= {"learning_starts": 64, "total_steps": 128, "train_batch_size": 32}
    settings |= {"training_intensity": 96, "target_network_update_freq": 8, "reproducible": True}
    paceline.train(tiny("dqn", hidden_sizes=[16], **settings), out)
    with torch.no_grad():
        return built[0].policy.outputs({"obs": torch.eye(2)})[0].ravel().tolist()


def test_a_time_limit_is_bootstrapped_through_from_the_final_obs(tmp_path, built):
    values = learned_values(tmp_path, built, [1, 1])
    assert values == pytest.approx([GAMMA, GAMMA, 1, -1], abs=0.1)


def test_a_target_takes_the_max_over_legal_actions_only(tmp_path, built):
    values = learned_values(tmp_path, built, [0, 1])
    assert values == pytest.approx([-GAMMA, -GAMMA, 1, -1], abs=0.1)


@BOTH_KINDS
def test_a_time_limit_is_stored_as_a_truncation_with_the_final_obs(env):
    playing = Playing(env, length=3, env_config={"lives": {"a": [[0, 1]]}})
    steps = playing.steps(*playing.collect())
    assert (steps["truncated"].all(), steps["terminated"].any()) == (True, False)
    assert steps["next_obs"].tolist() == [[game, 1, 0] for game in range(3)]


def test_a_masked_logit_adds_nothing_to_the_entropy(tmp_path):
    """Two of three actions are allowed, and an untrained policy has no preference."""
    paceline.train(tiny("ppo", env=Lives, env_config={"masks": True}, lr=1e-9), tmp_path)
    assert read_reports(tmp_path)[-1]["entropy"] == pytest.approx(np.log(2), abs=0.01)


def test_a_snapshot_stays_as_it_was_while_the_policy_trains(tmp_path, spy, built):
    pools = spy(Pool, "__init__", lambda _, pool, *__: (pool, dump_policy(built[0].policy)))
    matchmakers = spy(Matchmaker, "add", lambda _, matchmaker, *__: matchmaker)
    settings = {"env": Nim, "self_play": True, "self_play_latest_ratio": 0, "lr": 0.01}
    paceline.train(tiny("ppo", evaluation_interval_steps=None, **settings), tmp_path)

    ((pool, untrained),) = pools
    assert weights_in(dump_policy(built[0].policy)) != weights_in(untrained)
    (kept,), (played,) = pool.newer_than(0)[1], matchmakers[-1]._pool
    for file in split_policies(kept)["shared"], dump_policy(played.actors[0]._policy):
        assert weights_in(file) == weights_in(untrained)


def weights_in(file):
    return {name: array.tolist() for name, array in safetensors.numpy.load(file).items()}


@pytest.mark.slow
def test_self_play_is_reproducible(tmp_path):
    settings = {"self_play": True, "self_play_interval_steps": 40, "total_steps": 200}
    settings |= {"reproducible": True, "num_envs_per_worker": 2, "evaluation_interval_steps": None}
    first, second = (record(tmp_path / name, Nim, **settings) for name in "ab")
    np.testing.assert_equal(first, second)
    np.testing.assert_equal(saved_weights(tmp_path / "a"), saved_weights(tmp_path / "b"))


class Logged(Nim):
    """Keeps each game's moves."""

    def reset(self, seed=None, options=None):
        super().reset()
        self.log = [*getattr(self, "log", []), {"first": [], "second": []}]

    def step(self, action):
        if action is not None and self.left >= 3:
            self.log[-1][self.agent_selection].append(int(action))
        super().step(action)


def test_an_opponent_stays_for_its_whole_game_though_it_leaves_the_pool():
    """The live policy takes one stone. The pool's one opponent changes at every cut."""
    own = {"self_play": True, "self_play_latest_ratio": 0, "self_play_pool_size": 1}
    playing = Playing(Logged, envs=3, length=1, algorithm="dqn", env_config={"stones": 20}, **own)
    playing.actors[0].load(dump_policy(nim_player(playing, 0)["shared"]))
    for cut in range(40):
        playing.collect([nim_player(playing, 1 + cut % 2)])
    games = [game for env in playing.games for game in env.log[:-1]]
    kinds = {tuple(sorted(map(tuple, map(set, game.values())))) for game in games}
    assert kinds == {((0,), (1,)), ((0,), (2,))}
