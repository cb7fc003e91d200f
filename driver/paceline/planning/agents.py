"""Deals a PettingZoo env's agents out to policies and teams, as the settings say."""

import glob
import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from paceline.storage.config_text import read_value
from paceline_core.errors import InputError, fault
from paceline_core.settings.agents import SHARED
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.agents import MAX_POLICIES, Agents
from paceline_core.spaces.codec import Spaces

MAX_STATE_SIZE = 1 << 16  # since it is stored with every step of every agent

_MOST_NAMED = 6

Groups = dict[str, list[str]]  # of agents, by name


@dataclass(frozen=True)
class Cast:
    """What a probe has found out about a PettingZoo env."""

    spaces: dict[str, Spaces]  # of every possible agent, in the env's order
    turn_based: bool
    state_size: int | None  # None if it has no `state()`, or nobody asked

    @property
    def critic_inputs(self) -> int:
        """The numbers that a central critic reads."""
        return self.state_size or sum(own.observation.size for own in self.spaces.values())

    def why_incompatible(self, earlier: Agents) -> str | None:
        """Why those policies cannot act in this env."""
        policy_of = earlier.policy_of
        if gone := [agent for agent in policy_of if agent not in self.spaces]:
            return f"it lacks {listed(gone, 'agent')}"
        if new := [agent for agent in self.spaces if agent not in policy_of]:
            return f"no policy is for its {listed(new, 'agent')}"
        if self.turn_based != earlier.turn_based:
            return f"its agents {'now' if self.turn_based else 'no longer'} take turns"
        for agent, own in self.spaces.items():
            if change := own.env_difference(earlier.policies[policy_of[agent]]):
                return f"for {agent}, {change}"
        return None


def agents_of(settings: Settings, cast: Cast | None) -> Agents | None:
    """None for a single-agent env. Raises `InputError`, with every fault of the grouping."""
    if cast is None:
        return None
    if settings.dataset:
        problem = f"is a PettingZoo env, and {settings.algorithm} evaluates only in a gymnasium one"
        raise InputError(fault("env", settings.env.env, f"{problem}; leave it out"))
    chosen, faults = settings.agents, list[str]()
    groups, problems = _policy_groups(chosen.policies, cast)
    faults += [fault("policies", chosen.policies, problem) for problem in problems]
    teams: Groups = {}
    if chosen.self_play:
        teams, more = _teams(chosen.self_play_teams, groups, cast)
        faults += more
    state_size = cast.critic_inputs if settings.has_central_critic else 0
    if state_size and (why := _why_no_central_critic(cast)):
        faults.append(fault("central_critic", True, why))
    if faults:
        raise InputError(*faults, *unsuited_to_agents(settings))
    policies = {
        name: cast.spaces[own[0]].model_copy(
            update={"agents": tuple(own), "state_size": state_size}
        )
        for name, own in groups.items()
    }
    return Agents(
        policies=policies,
        turn_based=cast.turn_based,
        has_state=bool(state_size and cast.state_size),
        teams=tuple(map(tuple, teams.values())),
    )


def unsuited_to_agents(settings: Settings) -> Iterator[str]:
    """The faults of settings that only a single-agent run can have."""
    if settings.replay.hindsight:
        yield fault("hindsight", True, "needs a gymnasium goal env, and this is a PettingZoo one")
    if sources := settings.replay.demonstrations:
        problem = "cannot be with a PettingZoo env; clone them with bc, and name that in init_from"
        yield fault("demonstrations", list(sources), problem)


def unsuited_to_one_agent(settings: Settings) -> Iterator[str]:
    """The faults of settings that only a multi-agent run can have."""
    problem = f"has no effect, since {settings.env.env} has one agent; it is for a PettingZoo env"
    if (policies := settings.agents.policies) != SHARED:
        yield fault("policies", policies, problem)
    if settings.agents.self_play:
        yield fault("self_play", True, problem)
    if settings.has_central_critic:
        yield fault("central_critic", True, problem)


def listed(names: Collection[str], noun: str = "") -> str:
    """As `agents a, b and c`. Of many, it names the first few."""
    shown = list(names)
    if len(shown) > _MOST_NAMED:
        shown[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1:,} more"]
    nouns = noun if len(names) == 1 or not noun else re.sub("y$", "ie", noun) + "s"
    return f"{nouns} {' and '.join(filter(None, [', '.join(shown[:-1]), shown[-1]]))}".lstrip()


def _policy_groups(chosen: str | Groups, cast: Cast) -> tuple[Groups, list[str]]:
    """Each policy's agents, and what is wrong with that."""
    problems: list[str] = []
    if isinstance(chosen, dict):
        groups, problems = _matched(chosen, cast, "policy")
    elif chosen == SHARED:
        groups = {SHARED: list(cast.spaces)}
    else:
        groups = {agent: [agent] for agent in cast.spaces}
    if len(groups) > MAX_POLICIES:
        many = f"would make {len(groups):,} policies, and a run may have {MAX_POLICIES}"
        problems.append(f"{many}; {_way_to_group(cast)}")
    for own in groups.values():
        differences = ((a, cast.spaces[a].why_incompatible(cast.spaces[own[0]])) for a in own[1:])
        if differing := next((each for each in differences if each[1]), None):
            other, change = differing
            problems.append(
                f"{own[0]} and {other} cannot share a policy, since their spaces differ "
                f"({_side_by_side(str(change), own[0], other)}); {_way_to_group(cast)}"
            )
    return groups, problems


def _side_by_side(change: str, first: str, second: str) -> str:
    """Rewords a change of spaces as the difference between two agents."""
    if both := re.fullmatch("(.*) was (.*), and is now (.*)", change):
        return f"{both[1]} is {both[2]} for the first, and {both[3]} for the second"
    if mask := re.fullmatch("the (.*) (is new|has gone)", change):
        return f"only {second if mask[2] == 'is new' else first} has an {mask[1]}"
    return change


def _way_to_group(cast: Cast) -> str:
    """The setting that gives a policy to each set of agents with equal spaces."""
    kinds: list[list[str]] = []
    for agent, own in cast.spaces.items():
        alike = (kind for kind in kinds if not own.why_incompatible(cast.spaces[kind[0]]))
        if kind := next(alike, None):
            kind.append(agent)
        else:
            kinds.append([agent])
    if len(kinds) > MAX_POLICIES:
        return "pad the agents' spaces to be equal, as SuperSuit's wrappers do"
    if len(kinds) in (1, len(cast.spaces)):
        return f"use policies={SHARED if len(kinds) == 1 else 'separate'}"
    groups: Groups = {}
    for kind in kinds:
        stem = re.sub(r"\d+$", "", kind[0])
        name, pattern = stem.rstrip("_- "), f"{glob.escape(stem)}*"
        if name and name not in {*groups, *cast.spaces} and _matching(pattern, cast) == kind:
            groups[name] = [pattern]
        else:
            groups[kind[0]] = kind
    text = json.dumps(groups, ensure_ascii=False)
    if read_value("policies", unquoted := text.replace('"', "")) == (groups, []):
        text = unquoted
    separate = "policies=separate, or " * (len(cast.spaces) <= MAX_POLICIES)
    return f"use {separate}policies={shlex.quote(text)}"


def _teams(chosen: Sequence[list[str]], policies: Groups, cast: Cast) -> tuple[Groups, list[str]]:
    """The sides of a game, and any faults."""
    if len(cast.spaces) < 2:
        return {}, [fault("self_play", True, "needs two agents or more, and the env has one")]
    if not chosen:
        return (policies if len(policies) > 1 else {agent: [agent] for agent in cast.spaces}), []
    numbered = {str(number): patterns for number, patterns in enumerate(chosen, 1)}
    teams, problems = _matched(numbered, cast, "team")
    return teams, [fault("self_play_teams", chosen, problem) for problem in problems]


def _matched(
    patterns: Mapping[str, Sequence[str]], cast: Cast, noun: str
) -> tuple[Groups, list[str]]:
    """The agents that each group's patterns match, and why that is not each agent once."""
    groups, problems = {}, []
    homes: Groups = {agent: [] for agent in cast.spaces}
    for name, own in patterns.items():
        matches = {pattern: _matching(pattern, cast) for pattern in own}
        problems += [
            f"{pattern} matches no agent; the env has {listed(cast.spaces)}"
            for pattern, agents in matches.items()
            if not agents
        ]
        members = set().union(*matches.values())
        groups[name] = [agent for agent in cast.spaces if agent in members]
        for agent in members:
            homes[agent].append(name)
    if homeless := [agent for agent, own in homes.items() if not own]:
        problems.append(f"no {noun} has {listed(homeless, 'agent')}; put each agent in one")
    for names in dict.fromkeys(tuple(own) for own in homes.values() if len(own) > 1):
        shared = listed([agent for agent, own in homes.items() if tuple(own) == names], "agent")
        problems.append(f"{listed(names, noun)} each have {shared}; put each agent in one")
    return groups, problems


def _matching(pattern: str, cast: Cast) -> list[str]:
    """An agent's own name stands for it alone, whatever signs are in it."""
    if pattern in cast.spaces:
        return [pattern]
    return [agent for agent in cast.spaces if fnmatchcase(agent, pattern)]


def _why_no_central_critic(cast: Cast) -> str | None:
    if len(cast.spaces) == 1 and not cast.state_size:
        return "has no effect, since the env has one agent and no state()"
    if (size := cast.critic_inputs) <= MAX_STATE_SIZE:
        return None
    source = "the env's state() has" if cast.state_size else "all agents' observations have"
    return (
        f"{source} {size:,} numbers, and at most {MAX_STATE_SIZE:,} can be stored with every step; "
        "give the env a small state(), such as the agents' positions, or leave this setting out"
    )
