import subprocess
import sys

import numpy as np
import pytest

from agent_envs import Cues, CuesWithState, Lives, Nim
from paceline_actors.envs.games import outcome
from paceline_actors.envs.source import EnvSource
from paceline_core.errors import InputError, RunError
from paceline_core.settings.env import EnvSettings

SPREAD = "mpe2.simple_spread_v4"


def make(env, **settings):
    return EnvSource(EnvSettings(env=env, **settings)).make_game()


def play(game):
    """The turns that each call gives, when everyone takes the first action."""
    shown = [game.reset(0)]
    while not game.over:
        shown.append(game.step({turn.agent: 0 for turn in shown[-1] if not turn.ended}))
    return shown


@pytest.mark.parametrize(
    ("name", "wrappers", "turn_based"),
    [
        ("parallel_env", [], False),
        ("parallel_env", ["pettingzoo.utils:BaseParallelWrapper"], False),
        ("env", ["pettingzoo.utils:OrderEnforcingWrapper"], True),
        ("env", ["pettingzoo.utils:aec_to_parallel"], False),
    ],
)
def test_a_factory_takes_its_config_and_wrappers(name, wrappers, turn_based):
    game = make(f"{SPREAD}:{name}", env_config={"N": 2, "max_cycles": 3}, env_wrappers=wrappers)
    assert (game.agents, game.turn_based) == (("agent_0", "agent_1"), turn_based)
    assert len(play(game)) == 1 + (6 if turn_based else 3)


@pytest.mark.parametrize(
    ("env", "wrapper", "problem"),
    [
        (Cues, "gymnasium.wrappers:FlattenObservation", "this is a PettingZoo one"),
        (Cues, "pettingzoo.utils:OrderEnforcingWrapper", "this one is parallel"),
        (Nim, "pettingzoo.utils:BaseParallelWrapper", "this one is turn-based"),
        (Nim, lambda env: None, "gives a NoneType, not a PettingZoo env"),
    ],
)
def test_a_wrapper_of_another_kind_is_refused(env, wrapper, problem):
    with pytest.raises(InputError, match=f"env_wrappers.*{problem}"):
        make(env, env_wrappers=[wrapper])


def test_reset_is_given_the_options():
    game = make(Cues, env_options={"level": 2})
    game.reset()
    assert game.env.options == {"level": 2}


def test_state_is_none_unless_the_env_has_one():
    games = make(Cues), make(CuesWithState)
    for game in games:
        game.reset()
    assert [game.state() is None for game in games] == [True, False]


def named(*ids):
    def factory():
        env = Cues()
        env.possible_agents = list(ids)
        return env

    return factory


def test_agents_go_by_the_text_of_their_ids():
    game = make(named(0, (1, 2)))
    assert [turn.agent for turn in play(game)[-1]] == [*game.agents] == ["0", "(1, 2)"]


@pytest.mark.parametrize(("ids", "problem"), [((), "must list"), ((1, "1"), "names of their own")])
def test_agents_that_cannot_be_named_are_refused(ids, problem):
    with pytest.raises(InputError, match=problem):
        make(named(*ids))


class KeepsItsDead(Lives):
    """It also gives an obs that is no agent's."""

    def step(self, actions):
        self.agents = self._living()
        obs, *others = super().step(actions)
        self.agents = self.possible_agents
        return obs | {"common": 0}, *others


def test_an_env_that_goes_on_listing_its_dead_plays_alike():
    turns = [
        [[(turn.agent, turn.ended) for turn in each] for each in play(make(env))]
        for env in (Lives, KeepsItsDead)
    ]
    assert turns[0] == turns[1]


def test_a_last_obs_is_not_written_over_by_the_next_turn():
    game, own = make(Nim, env_config={"stones": 1}), np.zeros(1)
    game.env.observe = lambda agent: np.add(own, 1, out=own)
    assert [turn.obs[0] for turn in play(game)[-1]] == [2, 3]


def ends_as_in_rllib(env, actions):
    assert not hasattr(env, "ended"), "it was stepped after its end"
    env.ended = True
    return dict.fromkeys(actions, 0), {}, {"__all__": True}, {}, {}


@pytest.mark.parametrize(
    ("env", "method", "change", "problem"),
    [
        (Cues, "reset", lambda self, **_: {}, "reset must return two dicts"),
        (Cues, "step", lambda self, _: ({},) * 4, "step must return five dicts"),
        (Cues, "step", ends_as_in_rllib, "__all__ is RLlib's"),
        (Nim, "_was_dead_step", lambda self, _: None, r"'.*': it has ended, so step\(None\)"),
        (Nim, "_was_dead_step", lambda self, _: self.agents.clear(), "left without a last turn"),
    ],
)
def test_a_breach_of_the_contract_is_named(monkeypatch, env, method, change, problem):
    monkeypatch.setattr(env, method, change)
    with pytest.raises(RunError, match=problem):
        play(make(env))


def test_an_agent_that_is_not_a_possible_one_is_named():
    game = make(Cues)
    game.env.possible_agents.append("stranger")
    with pytest.raises(RunError, match="'stranger' takes part, and is not in possible_agents"):
        game.reset()


@pytest.mark.parametrize(("own", "result"), [(3, 1), (2, 0), (1, -1)])
def test_a_team_is_judged_by_its_mean_against_the_best_other(own, result):
    returns = {"a": own, "b": 4, "c": 0, "d": -5}
    assert outcome(returns, ["a"], [("a",), ("b", "c"), ("d",)]) == result


@pytest.mark.slow
def test_a_gymnasium_env_does_not_import_pettingzoo():
    code = (
        "import sys, paceline_actors.worker as w, paceline_core.settings.env as s;"
        "w.EnvSource(s.EnvSettings(env='CartPole-v1')).make();"
        "assert 'pettingzoo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
