"""The agents of a multi-agent env, and the policies that serve them."""

from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.leaves import PlainData

UNNAMED = ""  # stands for the name of a single-agent run's one policy
MAX_POLICIES = 100


class Agents(PlainData):
    """Who acts in a PettingZoo env. An agent goes by `str` of its id."""

    policies: dict[str, Spaces]  # by name, each with its agents. Messages number them in this order
    turn_based: bool
    has_state: bool = False  # whether a central critic reads `state()`, and not all observations
    teams: tuple[tuple[str, ...], ...] = ()  # the sides of a game, under self-play

    @property
    def policy_of(self) -> dict[str, str]:
        """By agent."""
        return {agent: name for name, own in self.policies.items() for agent in own.agents}

    @property
    def critic_reads(self) -> str | None:
        """In words, what a central critic reads beside an agent's own observation."""
        if not (size := next(iter(self.policies.values())).state_size):
            return None
        source = "the env's state()" if self.has_state else "all agents' observations"
        return f"{source}, {size:,} number{'s' * (size > 1)}"
