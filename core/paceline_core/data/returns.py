"""How large the discounted returns of a run's episodes have been, for scaling its rewards."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from paceline_core.data.fragment import Slices
from paceline_core.data.moments import Moments
from paceline_core.data.state import State
from paceline_core.spaces.columns import Array


class SliceRewards(NamedTuple):
    """The rewards of a slice's own steps."""

    episode_id: int
    values: Iterable[float]
    ends_episode: bool


def by_slice(reward: Array, slices: Slices) -> Iterator[SliceRewards]:
    """`reward` is that of the slices' own steps, without context."""
    own = np.split(reward, np.cumsum(slices.length)[:-1])
    ends = (slices.ending != 0).tolist()
    return map(SliceRewards, slices.episode_id.tolist(), (each.tolist() for each in own), ends)


@dataclass(frozen=True)
class ReturnSizes:
    """The moments of many returns, and the largest magnitude among them."""

    moments: Moments
    largest: float

    @classmethod
    def of(cls, returns: Array) -> Self:
        return cls(Moments.of(returns[:, None]), float(np.abs(returns).max()))

    @classmethod
    def from_state(cls, state: State | None) -> Self | None:
        return cls(Moments(**state["moments"]), state["largest"]) if state else None

    def merged(self, other: "ReturnSizes | None") -> "ReturnSizes":
        if other is None:
            return self
        return ReturnSizes(self.moments.merged(other.moments), max(self.largest, other.largest))


class RunningReturns:
    """Follows each step's reward plus gamma times that same sum at the step before."""

    def __init__(self, gamma: float, clip: float | None) -> None:
        """Rewards are first clipped to plus or minus `clip`."""
        self.sizes: ReturnSizes | None = None  # replaced and never changed, for any thread to read
        self.largest_expected = 0.0  # of returns that are trained on, and that no step may show
        self._gamma, self._clip = gamma, clip or np.inf
        self._unfinished: dict[int, float] = {}  # by episode; none outlives a checkpoint

    def add(self, slices: Iterable[SliceRewards]) -> ReturnSizes:
        """Give it each step once, and the slices of an episode in their order."""
        returns, gamma, clip = [], self._gamma, self._clip
        for episode, rewards, ends in slices:
            total = self._unfinished.pop(episode, 0.0)
            for reward in rewards:
                returns.append(total := gamma * total + max(-clip, min(reward, clip)))
            if not ends:
                self._unfinished[episode] = total
        sizes = ReturnSizes.of(np.array(returns)).merged(self.sizes)
        self.sizes = replace(sizes, largest=max(sizes.largest, self.largest_expected))
        return self.sizes
