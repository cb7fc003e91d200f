"""The settings of a multi-agent run: which agents share a policy, and self-play."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from paceline_core.settings.groups import Group
from paceline_core.settings.values import Count, Real, is_code_name, read_code, read_list
from paceline_core.spaces.agents import MAX_POLICIES

SHARED = "shared"  # also the name of that one policy
OPPONENT = "self_play_opponent"
RANDOM, SCRIPTED = "random", "scripted"  # the kinds of fixed opponent
# A mean return says nothing under self-play, so such a run evaluates unless it is told not to.
SELF_PLAY_DEFAULTS = {"evaluation_interval_steps": 20_000, "evaluation_episodes": 100}

Policies = Literal["shared", "separate"] | dict[str, list[str]]


def _read_patterns(value: Any) -> list[str] | None:
    """None unless it is one pattern, or a list of some. YAML reads the name 0 as a number."""
    patterns = read_list(value)
    if patterns and all(type(each) in (str, int) and each != "" for each in patterns):
        return list(map(str, patterns))
    return None


def _read_policies(value: Any) -> Any:
    if isinstance(word := SHARED if value is None else value, str):
        if word.lower() in (SHARED, "separate"):
            return word.lower()
    elif isinstance(value, Mapping) and value:
        if len(value) > MAX_POLICIES:
            raise ValueError(f"may name {MAX_POLICIES} policies at most")
        groups = {str(name): _read_patterns(patterns) for name, patterns in value.items()}
        if len(groups) == len(value) and all(groups) and all(groups.values()):
            return groups
    raise ValueError("must be shared, separate, or groups of agents like '{red: [red_*]}'")


def _read_teams(value: Any) -> list[list[str] | None]:
    teams = list(map(_read_patterns, read_list(value)))
    if len(teams) == 1 or not all(teams):
        raise ValueError("must list two or more teams of agents, like '[[red_*], [blue_*]]'")
    return teams


def _read_opponent(value: Any) -> str:
    if value is None or str(value).lower() == RANDOM:
        return RANDOM
    if not is_code_name(name := read_code(value)):
        raise ValueError("must be random, or your function as module:function")
    return str(name)


class AgentSettings(Group):
    policies: Annotated[Policies, PlainValidator(_read_policies)] = "shared"
    """For a PettingZoo env: one `shared` policy, a `separate` one for each agent, or one for each
    group, as in `{red: [red_*], blue: [blue_*]}`."""

    self_play: bool = False
    """Trains a PettingZoo game against earlier snapshots of the policies, and reports rates of
    wins. It evaluates every 20,000 steps, in 100 games, unless you say otherwise."""

    self_play_interval_steps: Count = 20_000
    """Adds a snapshot to the pool of opponents every this many steps."""

    self_play_pool_size: Annotated[Count, Field(le=1000)] = 10
    """How many of the latest snapshots the pool keeps."""

    self_play_latest_ratio: Annotated[Real, Field(ge=0, lt=1)] = 0.5
    """The share of games in which the latest policy takes every seat, and trains on all of them."""

    self_play_teams: Annotated[list[list[str]], PlainValidator(_read_teams)] = []
    """The sides of a game, as in `[[red_*], [blue_*]]`. By default, each policy's agents are one;
    or with one policy, each agent is."""

    self_play_opponent: Annotated[str, PlainValidator(_read_opponent)] = RANDOM
    """The fixed opponent that evaluation plays, and so that chooses `best`: `random`, or your
    `module:function` from an observation to an action. From Python, also a function."""
