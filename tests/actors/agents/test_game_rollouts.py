"""What a worker makes of PettingZoo envs, against plain loops."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_envs import Cues, CuesWithState, Lives, Nim, Unlike, cues_in_turns, lives_in_turns
from paceline_actors import collector
from paceline_actors.acting import Actor
from paceline_actors.agents import rollouts
from paceline_core.data.fragment import BEHAVIOUR, MEMORY, STATE
from paceline_core.data.stacks import stacked_observations
from paceline_core.errors import EnvError, RunError
from paceline_core.policy.weights import dump_policy
from parts.playing import Playing, assert_as_plain_loop, nim_player

WHOLE = {"batch_mode": "complete_episodes"}
SELF_PLAY = {"self_play": True, "self_play_latest_ratio": 0}


@st.composite
def casts(draw):
    """One agent that stays, and others that come and go."""
    lives = {"z": [[0, 8]]}
    for agent in "ab"[: draw(st.integers(1, 2))]:
        times = sorted(draw(st.sets(st.integers(0, 8), min_size=2, max_size=5)))
        lives[agent] = [list(span) for span in zip(times[::2], times[1::2], strict=False)]
    return lives


@settings(max_examples=25, deadline=None)
@given(
    st.sampled_from([Lives, lives_in_turns]),
    casts(),
    st.integers(1, 5),
    st.integers(0, 3),
    st.sampled_from(["shared", "separate"]),
)
def test_slices_join_into_what_a_plain_loop_gives(env, lives, length, context, policies):
    playing = Playing(env, 1, length, context, policies=policies, env_config={"lives": lives})
    tables, seen = [], {}
    for _ in range(30 // length):
        parts = playing.collect()
        steps = sum(part.experience.num_steps for part in parts)
        assert 0 <= steps - length * len(lives) <= len(lives)
        for part in parts:
            tables.append(playing.steps(part))
            _check_context_and_returns(part.experience, context, seen)
    assert_as_plain_loop(tables, env(lives=lives))


def _check_context_and_returns(experience, context, seen):
    slices, ends = experience.slices, experience.slices.step_rows.cumsum()[:-1]
    obs = experience.observations["obs"][slices.observation_rows()]
    rows = np.column_stack([obs, experience.steps["action"], experience.steps["reward"]])
    for at, own in enumerate(np.split(rows, ends)):
        earlier = seen.setdefault(slices.episode_id[at], [])
        repeated = min(context, len(earlier))
        assert (slices.first_step[at], slices.context[at]) == (len(earlier), repeated)
        assert own[:repeated].tolist() == earlier[len(earlier) - repeated :]
        earlier += own[repeated:].tolist()
        assert slices.episode_return[at] == sum(row[-1] for row in earlier)


def test_one_forward_pass_serves_a_policys_agents_in_all_envs():
    playing = Playing(
        Cues, 4, 5, env_config={"agents": 3}, policies={"x": ["*0", "*2"], "y": ["*1"]}
    )
    sizes = []
    for actor in playing.actors:
        actor._outputs = lambda obs, f=actor._outputs: sizes.append(len(obs["obs"])) or f(obs)
    parts = playing.collect()
    assert sizes == [8, 4] * 5
    assert [(part.policy, part.experience.num_steps) for part in parts] == [(0, 40), (1, 20)]
    assert len({int(i) for part in parts for i in part.experience.slices.episode_id}) == 12


@pytest.mark.parametrize("env", [Lives, lives_in_turns])
@pytest.mark.parametrize("own", [{"frame_stack": 3}, {"recurrent": "gru", "recurrent_size": 4}])
def test_frames_and_memory_are_each_agents_own_and_move_only_as_it_acts(env, own):
    playing = Playing(env, envs=2, length=6, **own, **WHOLE)
    experience, policy = playing.collect()[0].experience, playing.policies["shared"]
    stacks = stacked_observations(experience, policy.spec.frame_stack)["obs"]
    slices, steps = experience.slices, experience.steps
    for row, (obs, t) in enumerate(
        zip(stacks[slices.observation_rows()], slices.places(), strict=True)
    ):
        if not t:
            memory = {MEMORY: torch.zeros(1, 4)} if MEMORY in steps else {}
        if memory:
            np.testing.assert_allclose(steps[MEMORY][row], memory[MEMORY][0], atol=1e-5)
        with torch.no_grad():
            out, memory = policy.outputs({"obs": torch.from_numpy(obs[None]), **memory})
        np.testing.assert_allclose(steps[BEHAVIOUR][row], out[0], atol=1e-6, rtol=1e-4)


def test_each_agent_of_each_env_has_a_rung_of_the_ladder():
    playing = Playing(cues_in_turns, 2, 50, algorithm="dqn", env_config={"length": 50})
    playing.actors[0].load(dump_policy(nim_player(playing, 1)["shared"]))
    (part,) = playing.collect(level=0.001, first_exponent=9, last_exponent=0)
    steps = playing.steps(part)
    explored = steps["action"] != 1
    assert set(steps["agent"][explored]) == {"agent_1"}
    assert len(set(steps["episode_id"][explored])) == 1


def test_a_warm_up_draws_all_allowed_actions():
    playing = Playing(Nim, 2, 30, algorithm="dqn", env_config={"mask_in_info": True})
    playing.actors[0].load(dump_policy(nim_player(playing, 1)["shared"]))
    steps = playing.steps(*playing.collect(uniform=True))
    assert set(steps["action"][steps["obs"].argmax(1) > 2]) == {0, 1, 2}


def test_the_state_is_the_envs_own_beside_every_observation():
    playing = Playing(CuesWithState, 2, 7, central_critic=True)
    steps = playing.steps(*playing.collect())
    rows, place = np.arange(28), 1 + (steps["agent"] == "agent_1")
    for prefix in "", "next_":
        assert (steps[prefix + STATE][:, 0] == steps["t"] + bool(prefix)).all()
        assert (steps[prefix + STATE][rows, place] == steps[prefix + "obs"].argmax(1)).all()


class NimOfTheLiving(Nim):
    def state(self):
        return np.array([self.left for _ in self.agents])


def test_a_turn_based_games_last_state_is_taken_before_its_agents_leave():
    playing = Playing(NimOfTheLiving, length=8, central_critic=True)
    steps = playing.steps(*playing.collect())
    for prefix in "", "next_":
        assert (steps[prefix + "obs"]["observation"].argmax(1) == steps[prefix + STATE].T).all()


def test_without_a_state_the_observations_of_those_present_are_joined():
    lives = {"a": [[0, 1]], "b": [[0, 3]], "c": [[2, 3]]}
    playing = Playing(Lives, length=2, central_critic=True, env_config={"lives": lives}, **WHOLE)
    states = playing.collect()[0].experience.observations[STATE].reshape(-1, 3, 3)
    # By life: a, then b, then c; the next game's follow.
    assert states[:8, :, 1].tolist() == [
        *[[0, 0, 0], [1, 1, 0]],
        *[[0, 0, 0], [0, 1, 0], [0, 2, 2], [0, 3, 3]],
        *[[0, 2, 2], [0, 3, 3]],
    ]
    assert states[8].tolist() == [[1, 0, 0], [1, 0, 1], [0, 0, 0]]


def test_choices_are_one_hot_in_a_joined_state():
    playing = Playing(Unlike, length=9, central_critic=True, policies="separate")
    box, choice = (part.experience.observations for part in playing.collect())
    wanted = np.hstack([box["obs"], np.eye(3)[choice["obs"]]])
    assert box[STATE].tolist() == choice[STATE].tolist() == wanted.tolist()


def test_info_keys_are_read_as_each_life_ends():
    playing = Playing(Lives, length=4, info_keys=["t"], policies="separate", **WHOLE)
    infos = [part.episode_info["t"] for part in playing.collect()]
    assert infos == [[1, 5, 1, 5], [6, 6], [4, 4]]


@pytest.mark.parametrize("env", [Nim, Lives])
def test_complete_episodes_are_whole_games(env):
    playing = Playing(env, envs=3, length=5, **WHOLE)
    for _ in range(3):
        slices = playing.collect()[0].experience.slices
        assert (slices.ending.all(), slices.first_step.any()) == (True, False)
        assert slices.length.sum() >= 30
        assert not any(game.agents for game in playing.games)


def test_a_game_that_outgrows_a_message_is_refused(monkeypatch):
    playing = Playing(Cues, env_config={"length": -1}, **WHOLE)
    monkeypatch.setattr(collector, "MAX_PAYLOAD_BYTES", 2500)
    with pytest.raises(RunError, match="use truncate_episodes"):
        playing.collect()


def test_the_same_seed_gives_the_same_games_and_another_worker_others():
    def games(worker):
        playing = Playing(Cues, 2, 20, worker=worker, **SELF_PLAY)
        steps = playing.steps(*playing.collect([playing.new_policies(seed) for seed in (1, 2)]))
        return [steps[name].tolist() for name in ("obs", "action", "agent", "episode_id")]

    first, again, other = games(0), games(0), games(1)
    assert first == again
    assert all(ours != theirs for ours, theirs in zip(first, other, strict=True))
    assert not {*first[-1]} & {*other[-1]}


class Spoilt(Lives):
    """Spoils one of the five results for agent b, at one step."""

    spoilt = None

    def step(self, actions):
        results = super().step(actions)
        if self.spoilt and self.t == self.spoilt[0]:
            _, place, value = self.spoilt
            results[place]["b"] = value
        return results


NAN = np.full(3, np.nan, np.float32)


@pytest.mark.parametrize(
    ("masks", "spoilt", "problem"),
    [
        (False, (2, 0, NAN), "obs is not finite at step 2 of episode 1"),
        (False, (6, 0, NAN), "obs is not finite at step 6 of episode 1"),
        (False, (2, 0, np.zeros(1, np.float32)), r"obs has shape \(1,\)"),
        (False, (6, 0, None), "it has no obs"),
        (False, (2, 1, np.inf), "reward is not finite at step 1"),
        (False, (2, 1, [1, 2]), "its reward is not a number"),
        (False, (6, 3, False), "it left without being terminated or truncated"),
        (False, (2, 4, {"action_mask": np.ones(3)}), "this info has an action_mask"),
        (True, (2, 4, {"action_mask": np.zeros(3)}), "action_mask allows no action"),
        (True, (2, 4, {"action_mask": np.ones(1)}), ".* has 1 entries"),
        (True, (2, 4, {}), "the env gave an action_mask at first"),
    ],
)
def test_a_bad_value_is_refused_with_its_agents_name(masks, spoilt, problem):
    playing = Playing(Spoilt, length=6, env_config={"masks": masks})
    playing.games[0].spoilt = spoilt
    with pytest.raises(EnvError, match=f"agent 'b': {problem}"):
        playing.collect()


def test_a_choice_out_of_range_is_refused():
    playing = Playing(Unlike, policies="separate")
    playing.games[0]._show = lambda agent, cue: 7 if agent == "agent_1" else np.zeros(3)
    with pytest.raises(EnvError, match="agent 'agent_1': obs holds 7"):
        playing.collect()


def test_a_state_that_changes_its_size_is_refused():
    playing = Playing(CuesWithState, central_critic=True)
    playing.games[0].state = lambda: np.zeros(1)
    with pytest.raises(EnvError, match=r"state\(\) gave 3 numbers at first"):
        playing.collect()


def test_a_terminated_agent_needs_no_last_obs():
    playing = Playing(Spoilt, env_config={"lives": {"a": [[0, 9]], "b": [[0, 2]]}})
    playing.games[0].spoilt = 2, 0, None
    steps = playing.steps(*playing.collect())
    assert steps["next_obs"][steps["terminated"]].tolist() == [[0, 1, 1]]


class Uneven(Cues):
    def __init__(self, env_index, more_agents=False):
        super().__init__(agents=2 + more_agents * env_index)
        self.actions = 3 + env_index

    def action_space(self, agent):
        return spaces.Discrete(self.actions)


@pytest.mark.parametrize(
    ("more", "problem"), [(False, "'agent_0': its spaces"), (True, "'agent_2': it is among")]
)
def test_envs_that_differ_are_refused(more, problem):
    with pytest.raises(RunError, match=problem):
        Playing(Uneven, envs=2, env_config={"more_agents": more})


def test_it_does_not_wait_for_ever_for_a_trained_agent_to_act(monkeypatch):
    monkeypatch.setattr(rollouts, "_MOST_IDLE_STEPS", 50)
    playing = Playing(Lives)
    playing.games[0].lives = {"a": [[3, 4]]}  # so each game is over as it begins
    assert playing.collect(stopped=lambda: True) == []
    with pytest.raises(RunError, match="no agent that is trained has finished a step in 50"):
        playing.collect()


def test_each_call_to_an_env_has_a_time_out_of_its_own(spy):
    playing = Playing(Cues, envs=2, length=6)
    beat = playing.heartbeat
    calls = spy(Cues, "_deal", lambda *_: beat.in_env and beat.has_moved())
    playing.collect()
    assert (calls, beat.in_env) == ([True] * 16, False)


@pytest.mark.parametrize("policies", ["shared", "separate"])
def test_against_the_pool_only_the_live_seat_is_stored_and_scored(policies):
    """Of 4 stones the live policy takes 1 and the snapshot 3, so the second seat wins."""
    own = {"algorithm": "dqn", "policies": policies, "env_config": {"stones": 4}} | SELF_PLAY
    playing = Playing(Nim, envs=2, length=10, **own)
    for actor, policy in zip(playing.actors, nim_player(playing, 0).values(), strict=True):
        actor.load(dump_policy(policy))
    parts = playing.collect([nim_player(playing, 2)])
    assert {agent for part in parts for agent in part.agents} == {"first", "second"}
    for part in parts:
        steps = playing.steps(part)
        assert not steps["action"].any()
        assert sorted(part.outcomes) == sorted(steps["reward"])
        assert (steps["reward"] == np.where(steps["agent"] == "first", -1, 1)).all()


@pytest.mark.parametrize("ratio", [0.25, 0.75])
def test_the_latest_ratio_is_the_share_of_games_with_every_seat_trained(ratio):
    own = {"self_play": True, "self_play_latest_ratio": ratio, "env_config": {"length": 1}}
    playing = Playing(Cues, envs=20, length=20, **own)
    (part,) = playing.collect([playing.new_policies(1)])
    against_pool = len(part.outcomes)
    latest = (part.experience.num_steps - against_pool) / 2
    assert latest / (latest + against_pool) == pytest.approx(ratio, abs=0.08)


def test_an_outcome_waits_until_its_policy_has_a_part():
    """`a` has ended long before its game does, which it loses."""
    lives = {"a": [[0, 1]], "b": [[0, 4]]}
    playing = Playing(Lives, 1, 1, env_config={"lives": lives}, policies="separate", **SELF_PLAY)
    parts = playing.collect([playing.new_policies(1)])
    for _ in range(30):
        parts += playing.collect()
    for policy, result in enumerate([-1, 1]):
        own = [part for part in parts if part.policy == policy]
        games = sum(np.count_nonzero(part.experience.slices.ending) for part in own)
        outcomes = [each for part in own for each in part.outcomes]
        assert outcomes in ([result] * games, [result] * (games - 1))


def test_a_snapshot_has_a_memory_of_its_own_and_explores_as_the_policy_does(spy):
    own = {"algorithm": "dqn", "recurrent": "gru", "recurrent_size": 4} | SELF_PLAY
    playing = Playing(cues_in_turns, length=10, env_config={"length": 40}, **own)
    asked = spy(Actor, "_head_inputs", lambda out, actor, obs: (actor, obs[MEMORY].clone(), out))
    moves = spy(Cues, "_reward", lambda _, env, agent, action: (agent, int(action)))
    playing.actors[0].__init__(playing.policies["shared"])  # so that it calls the spy
    (part,) = playing.collect([nim_player(playing, 1)], level=1)
    frozen = [each for each in asked if each[0] is not playing.actors[0]]
    assert len(frozen) >= 20
    assert not frozen[0][1].any()
    for (_, _, out), (_, memory, _) in itertools.pairwise(frozen):
        assert torch.equal(out[MEMORY], memory)
    assert {action for agent, action in moves if agent not in part.agents} == {0, 1, 2}
