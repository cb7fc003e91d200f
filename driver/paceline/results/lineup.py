"""Who plays in `paceline evaluate` of a multi-agent run: its policies, and any opponent."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from paceline.planning.agents import agents_of
from paceline.planning.probing import Probe
from paceline.results.inference import saved_policies
from paceline_actors.evaluation.players import Players, policy_players, scripted_opponents
from paceline_core.errors import InputError, as_fault_of, fault
from paceline_core.settings.agents import OPPONENT, RANDOM
from paceline_core.settings.resolved import Settings
from paceline_core.settings.values import is_code_name, read_code
from paceline_core.spaces.agents import Agents
from paceline_core.spaces.codec import Spaces

if TYPE_CHECKING:
    from paceline_core.policy.policy import Policy

SAVED = "opponent"  # the kind, as the names of rates end in it

_KEY = "opponent"


@dataclass(frozen=True)
class Opponent:
    """Who takes the other seats: the random player, the user's function, or saved policies."""

    key: str  # that named it
    name: str
    policies: Mapping[str, "Policy"] | None = None

    @classmethod
    def of(cls, given: Any, settings: Settings) -> Self | None:
        """The one that is given, or else the run's own. None if the policies take every seat."""
        if given is None:
            own = settings.agents
            return cls(OPPONENT, own.self_play_opponent) if own.self_play else None
        if isinstance(name := read_code(given), str) and name.lower() == RANDOM:
            return cls(_KEY, RANDOM)
        if isinstance(name, str | os.PathLike) and name and os.path.exists(_expanded(name)):  # noqa: PTH110
            with as_fault_of(_KEY, name := os.fspath(name), "cannot be loaded"):
                return cls(_KEY, name, saved_policies(_expanded(name), "latest", {}))
        if not is_code_name(name):
            wanted = "random, your function as module:function, or a run or checkpoint that exists"
            raise InputError(fault(_KEY, given, f"must be {wanted}"))
        return cls(_KEY, name)

    def players(self, agents: Agents, draws: bool) -> dict[str, Players]:
        """By kind, as `GameRunner` takes them."""
        if self.policies is not None:
            with as_fault_of(self.key, self.name, "cannot play"):
                return {SAVED: policy_players(self.policies, self._seats(agents), 1, draws)}
        try:
            return scripted_opponents(self.key, self.name, agents)
        except InputError as error:
            if self.key == _KEY:
                raise
            raise InputError(f"{error}\nTo evaluate without it, give --opponent random.") from error

    def _seats(self, agents: Agents) -> dict[str, Spaces]:
        """Its policies may be grouped otherwise than the run's, but must serve the same agents."""
        assert self.policies is not None
        seats = {name: policy.spec.spaces for name, policy in self.policies.items()}
        theirs = {agent: own for own in seats.values() for agent in own.agents}
        for agent, name in agents.policy_of.items():
            if agent not in theirs:
                raise InputError(f"it has no policy for {agent}")
            if change := agents.policies[name].env_difference(theirs[agent]):
                raise InputError(f"it was trained in another env: for {agent}, {change}")
        return seats


def agents_in_env(
    settings: Settings, policies: Mapping[str, "Policy"], has_opponent: bool, worker_index: int
) -> Agents:
    """Deals out the agents that the env has now, which may be more or fewer than in training."""
    env = settings.evaluation_env
    cast = Probe(apart=False, worker_index=worker_index).properties_of(env).cast
    chosen = settings.agents.model_copy(update={"self_play": has_opponent})
    acting = settings.training.model_copy(update={"central_critic": False})  # no critic plays
    if (agents := agents_of(replace(settings, agents=chosen, training=acting), cast)) is None:
        raise InputError(fault("env", env.env, "has one agent, and the run's had several"))
    for name, own in agents.policies.items():
        if name not in policies:
            raise InputError(fault("env", env.env, f"no saved policy is for its {own.agents[0]}"))
        if change := own.env_difference(policies[name].spec.spaces):
            problem = f"its spaces are not those of the policy {name}: {change}"
            raise InputError(fault("env", env.env, problem))
    return agents


def _expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  (which raises for an unknown user)
