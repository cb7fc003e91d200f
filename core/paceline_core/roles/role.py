"""What the learner, shards, workers and evaluator have in common, so any launcher runs them."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Peers:
    """Where a run's servers listen."""

    learner: str
    shards: tuple[str, ...]
    followers: tuple[str, ...] = ()  # the learners after the first, by rank


class Role(Protocol):
    """Building one does all slow set-up and binds its port, so that roles start side by side."""

    @property
    def address(self) -> str | None:
        """Where it serves, if it does."""

    def run(self, peers: Peers) -> None:
        """Works until `stop`, and only then returns. Raises if the role fails."""

    def stop(self) -> None:
        """Makes `run` return soon. May be called from any thread, at any time, more than once."""

    def close(self) -> None:
        """Frees what the role holds. Called once, after `run` or in its place."""
