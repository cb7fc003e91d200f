"""What the evaluator and `paceline evaluate` need of whatever plays their episodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from paceline_core.errors import EnvError
from paceline_protos.v1.evaluator_pb2 import Episode

if TYPE_CHECKING:
    from paceline_core.policy.policy import Policy


class Runner(Protocol):
    """Plays episodes from given seeds."""

    def schedule(self, seeds: Sequence[int]) -> list[Episode]:
        """The episodes to play for these seeds, as yet with no results."""

    def play(
        self,
        policies: Mapping[str, "Policy"],
        episodes: Sequence[Episode],
        stopped: Callable[[], bool] = ...,
        draws: bool = False,
    ) -> None:
        """Fills in their results. All run to their end, so short ones are not favoured.

        Actions are greedy, or with `draws` drawn as the seeds decide.
        """

    def close(self) -> None: ...


def require_finite(reward: float, episode: Episode) -> None:
    if not math.isfinite(reward):
        raise EnvError(f"reward is not finite in the episode with env seed {episode.seed}")
