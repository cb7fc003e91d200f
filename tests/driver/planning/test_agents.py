"""What is worked out, explained and refused before a multi-agent run starts."""

import json
import re
import shlex
import sys

import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from mpe2 import simple_spread_v4

import cast_envs
import paceline
from cast_envs import ENV, TEAMS
from paceline.planning.planner import make_plan
from paceline.storage.config import parse_overrides, settings_from
from running import tiny

GROUPS = {"red": ["red_*"], "blue": ["blue_0"]}
BLUE = ["blue_0"]
OF_RLLIB = type("MultiAgentEnv", (CartPoleEnv,), {"__module__": "ray.rllib.env.multi_agent_env"})


class OfRllib(OF_RLLIB):
    pass


class MultiAgentEnv(CartPoleEnv):
    """A user's, in which one policy moves all agents."""


class DictState(cast_envs.Troupe):
    def state(self):
        return {"positions": [1, 2]}


def config(algorithm="ppo", cast=None, **others):
    return tiny(algorithm, **{"env": ENV, "env_config": cast or {}, **others})


def agents_in(**settings):
    return make_plan(settings_from(config(**settings))).agents


def members(agents):
    return {name: list(spaces.agents) for name, spaces in agents.policies.items()}


def faults_of(**settings):
    with pytest.raises(paceline.InputError) as raised:
        paceline.plan(config(**settings))
    return raised.value.faults


@pytest.mark.parametrize(
    ("policies", "names", "expected"),
    [
        ("shared", TEAMS, {"shared": list(TEAMS)}),
        ("separate", [1, 0], {"1": ["1"], "0": ["0"]}),
        ({"b": "blue_0", "r": ["red_1", "red_?"]}, TEAMS, {"b": BLUE, "r": ["red_0", "red_1"]}),
        (
            {"x": "a[0]", "y": "a?", "z": "A*"},
            ["a[0]", "a0", "A0"],
            {"x": ["a[0]"], "y": ["a0"], "z": ["A0"]},
        ),
    ],
)
def test_agents_are_dealt_out_to_policies(policies, names, expected):
    found = members(agents_in(policies=policies, cast={"names": list(names)}))
    assert list(found.items()) == list(expected.items())


@pytest.mark.parametrize(
    ("settings", "teams"),
    [
        ({}, (("red_0",), ("red_1",), ("blue_0",))),
        ({"policies": GROUPS}, (("red_0", "red_1"), ("blue_0",))),
        ({"self_play_teams": [["*_0"], "red_1"]}, (("red_0", "blue_0"), ("red_1",))),
    ],
)
def test_the_sides_of_self_play(settings, teams):
    assert agents_in(self_play=True, **settings).teams == teams


def test_a_central_critic_reads_the_state_or_else_all_observations():
    def state_of(**cast):
        agents = agents_in(central_critic=True, policies="separate", cast=cast)
        return agents.has_state, {spaces.state_size for spaces in agents.policies.values()}

    assert state_of(state=5) == (True, {5})
    assert state_of(counting=BLUE, wide=["red_1"]) == (False, {2 + 3 + 99})
    assert agents_in(cast={"state": 5}).policies["shared"].state_size == 0


@pytest.mark.parametrize(
    ("masked", "joins", "sources"),
    [
        (BLUE, 2, [None, None, "info"]),
        (TEAMS[:2], 2, ["info", "info", None]),
        (TEAMS, 99, ["info"] * 3),  # it never comes, and is taken to be like the others
    ],
)
def test_the_mask_of_an_agent_that_joins_late_is_found(masked, joins, sources):
    cast = {"masked": list(masked), "joins": {"blue_0": joins}}
    policies = agents_in(policies="separate", cast=cast).policies
    assert [spaces.mask_source for spaces in policies.values()] == sources


def test_in_a_turn_based_game_each_player_has_its_mask():
    agents = agents_in(env="pettingzoo.classic.tictactoe_v3:env", self_play=True)
    assert agents.turn_based
    assert agents.policies["shared"].mask_source == "obs"
    assert agents.teams == (("player_1",), ("player_2",))


@pytest.mark.parametrize(
    ("cast", "expected"),
    [
        ({"wide": BLUE}, {"red": ["red_0", "red_1"], "blue": BLUE}),
        ({"masked": ["red_1"]}, {"red_0": ["red_0", "blue_0"], "red_1": ["red_1"]}),
        (
            {"names": ["it's: [a]", "no", "1"], "steering": ["1"]},
            {"it's: [a]": ["it's: [a]", "no"], "1": ["1"]},
        ),
    ],
)
def test_agents_that_cannot_share_are_given_a_setting_to_paste(cast, expected):
    (line,) = faults_of(cast=cast)
    assert "cannot share a policy" in line
    pasted, _ = parse_overrides(shlex.split(line.partition("use policies=separate, or ")[2]))
    assert members(agents_in(cast=cast, **pasted)) == expected


MANY = {"names": [f"a{number}" for number in range(101)]}


@pytest.mark.parametrize(
    ("settings", "patterns"),
    [
        (
            {"cast": {"names": ["a", "b"], "wide": ["b"]}},
            ["a and b cannot.*use policies=separate$"],
        ),
        (
            {"policies": {"x": ["red_0", "Blue*"], "y": "red_0"}},
            [
                r"Blue\* matches no agent",
                "no policy has agents red_1 and blue_0",
                "policies x and y each have agent red_0",
            ],
        ),
        ({"policies": "separate", "cast": MANY}, ["101 policies.*use policies=shared"]),
        (
            {
                "env": "CartPole-v1",
                "policies": "separate",
                "self_play": True,
                "central_critic": True,
            },
            [
                f"^{key}=.*no effect.*one agent"
                for key in ("policies", "self_play", "central_critic")
            ],
        ),
        ({"algorithm": "pqn", "central_critic": True}, ["only of .*ppo"]),
        ({"algorithm": "dqn", "central_critic": True}, ["only of .*ppo"]),
        ({"central_critic": True, "cast": {"state": 65_537}}, ["65,537 numbers.*small state"]),
        ({"central_critic": True, "cast": {"names": ["a"]}}, ["one agent and no state"]),
        ({"cast": {"names": []}}, ["possible_agents"]),
        ({"algorithm": "mappo"}, ["central_critic=true"]),
        ({"self_play": True, "cast": {"names": ["a"]}}, ["needs two agents"]),
        ({"self_play": True, "self_play_teams": [["*"]]}, ["two or more teams"]),
        ({"self_play": True, "self_play_teams": ["red_0", "red_1"]}, ["no team has agent blue_0"]),
        ({"self_play": True, "stop_return": 1}, ["^stop_return.*Stop.*on_evaluation"]),
        (
            {"self_play": True, "self_play_pool_size": 1000, "hidden_sizes": [2048, 2048]},
            [r"^self_play_pool_size.*use \d+ or fewer"],
        ),
        (
            {"algorithm": "dqn", "hindsight": True, "demonstrations": "a.npz"},
            ["^hindsight.*PettingZoo", "^demonstrations.*PettingZoo"],
        ),
        (
            {"algorithm": "dqn", "policies": GROUPS, "cast": {"steering": BLUE}},
            [r"needs Discrete.*\(for policy blue\)"],
        ),
        ({"policies": GROUPS, "log_std_init": 0}, ["log_std_init=0 has no effect"]),
        (
            {"algorithm": "dqn", "policies": "separate", "exploration_spread": 2},
            ["^exploration_spread.*no effect"],
        ),
        (
            {"algorithm": "dqn", "env": "CartPole-v1", "exploration_spread": 2, "seed": -1},
            ["^seed", "^exploration_spread=2: has no effect with one worker that has one env"],
        ),
        ({"evaluation_env_config": {"names": ["red_0"]}}, ["it lacks agents red_1 and blue_0"]),
        ({"evaluation_env_config": {"wide": BLUE}}, ["for blue_0, obs was"]),
        (
            {"multiagent": {}, "policy_mapping_fn": "f", "policies_to_train": []},
            ["set policies to", "set policies to", "self_play"],
        ),
        ({"env": "mpe2.simple_spread_v4"}, ["mpe2.simple_spread_v4:parallel_env"]),
        ({"env": "mpe2:simple_spread_v4"}, ["mpe2.simple_spread_v4:parallel_env"]),
        ({"env": "mpe2.simple_spread_v4.env"}, ["mpe2.simple_spread_v4:env"]),
        ({"env": "mpe2.simple_spread_v3:env"}, ["that is installed is mpe2.simple_spread_v4$"]),
        ({"env": "simple_spread_v4"}, ["PettingZoo.*mpe2.simple_spread_v4:parallel_env"]),
        ({"env": "classic/rps_v2"}, ["env=pettingzoo:make.*id: classic/rps_v2}"]),
        ({"env": "mpe2/simple_v3"}, ["by its module and function"]),
        ({"env": "CartPole_v1"}, ["Did you mean: `CartPole`"]),
        ({"env": OfRllib}, ["RLlib's MultiAgentEnv.*pettingzoo.ParallelEnv"]),
        ({"env": DictState, "central_critic": True}, [r"state\(\) must give an array of numbers"]),
        ({"env": simple_spread_v4}, ["is a module.*parallel_env"]),
        ({"env": cast_envs.Troupe()}, ["give a function that makes one"]),
    ],
)
def test_every_fault_is_named_at_once(settings, patterns):
    faults = faults_of(**settings)
    assert len(faults) == len(patterns), faults
    for line, pattern in zip(faults, patterns, strict=True):
        assert re.search(pattern, line), line


@pytest.mark.parametrize(
    ("text", "advice"), [("{a: *_0}", "in quotes"), ("{a: [*]}", "in quotes"), ("{a:[b]}", "space")]
)
def test_groups_that_are_not_yaml_get_advice(text, advice):
    _, (line,) = parse_overrides([f"policies={text}"])
    assert advice in line


def test_an_offline_algorithm_takes_no_pettingzoo_env():
    with pytest.raises(paceline.InputError, match="is a PettingZoo env, and bc"):
        paceline.plan({"algorithm": "bc", "dataset": "a.npz", "env": ENV, "num_workers": 0})


def test_a_class_is_not_taken_for_rllibs_by_its_name():
    assert agents_in(env=MultiAgentEnv) is None


def test_a_missing_module_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpe2", None)
    (line,) = faults_of(env="mpe2:anything")
    assert "paceline[pettingzoo]" in line


@pytest.mark.parametrize(
    "settings",
    [
        {"log_std_init": 0, "cast": {"steering": BLUE}},
        {"observation_filter": "MeanStdFilter", "cast": {"counting": TEAMS[:2]}},
        {"encoder": "nature", "image_channels": "last", "cast": {"sighted": BLUE}},
        {"algorithm": "dqn", "exploration_spread": 2},
    ],
)
def test_a_setting_that_has_an_effect_on_one_policy_is_taken(settings):
    taken = paceline.plan(config(policies=GROUPS, **settings)).settings
    assert all(taken[key] == settings[key] for key in settings.keys() - {"cast"})


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
@pytest.mark.slow
def test_the_figures_of_each_policy_are_those_of_the_run(tmp_path, algorithm):
    settings = config(algorithm, policies=GROUPS, total_steps=50)
    planned = json.loads(json.dumps(paceline.plan(settings)))
    summary = paceline.train(settings, tmp_path).summary
    assert planned["total_steps_sampled"] == summary["steps_sampled"] == 60
    assert planned["total_updates"] == summary["updates"]
    for name, own in planned["by_policy"].items():
        assert own["total_steps_sampled"] == summary["by_policy"][name]["steps_sampled"]
        assert own["total_updates"] == summary["by_policy"][name]["updates"]
    assert planned["replay_bytes"] == sum(p["replay_bytes"] for p in planned["by_policy"].values())


def test_plan_explains_the_agents():
    own = {"policies": GROUPS, "self_play": True, "central_critic": True}
    text = str(paceline.plan(config(**own)))
    for words in [
        "A step is one agent's action",
        "Policy red acts for red_0 and red_1.",
        "1 env x 3 agents x 4 steps = 12 steps",
        "held for each policy, against its own agents' steps",
        "Policy blue: Its share is about 4 steps of a round",
        "all agents' observations, 6 numbers",
        "sides of self-play are (red_0 and red_1) and blue_0",
        "against a random player",
    ]:
        assert words in text
    assert text.index("Policy blue: A training round") < text.index("Each policy: Sampling waits")


def test_plan_says_which_policy_would_have_no_update():
    def why(total):
        own = {"policies": GROUPS, "total_steps": total, "rollout_fragment_length": 1}
        return make_plan(settings_from(config("dqn", **own))).why_no_update

    assert re.search("no update of policy blue.*raise total_steps to 36 ", why(33))
    assert why(36) is None
