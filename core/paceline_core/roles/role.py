"""What the learner, shards, workers and evaluator have in common, so any launcher runs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Peers:
    """Where a run's servers listen."""

    learner: str
    shards: Sequence[str]  # a role gets `ShardAddresses`, which follow any replacement
    followers: tuple[str, ...] = ()  # the learners after the first, by rank
    # How long a failed call waits to hear that its shard is being rebuilt. 0 if none will be.
    patience_s: float = 0.0
    revision: int = 0  # higher in each later message to a role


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
