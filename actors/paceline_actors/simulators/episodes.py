"""The episodes of simulators, whose steps close at any time, and their slices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from paceline_core.data.fragment import REWARD, SLICE_LAYOUT, Ending, Experience, Schema, Slices
from paceline_core.spaces.columns import Columns, Layout


@dataclass(eq=False)
class Episode:
    """Holds the steps that are still to be sent, and the few before them that are their context."""

    id: int
    observations: list[Columns]
    actions: list[Columns] = field(default_factory=list)  # the last may be under way
    versions: list[int] = field(default_factory=list)  # of the weights that chose each
    rewards: list[float] = field(default_factory=list)
    ending: Ending = Ending.UNFINISHED
    info: Mapping[str, float] = field(default_factory=dict)  # of its last step
    next_step: int = 0  # the first that has been neither sent nor left out
    _first: int = 0  # the first that it holds
    _earlier_return: float = 0.0  # of those before

    @property
    def closed(self) -> int:
        """How many of its steps have had their reward."""
        return self._first + len(self.rewards)

    @property
    def unsent(self) -> int:
        return self.closed - self.next_step

    def leave_out(self, oldest: int) -> int:
        """Sends no step that weights older than `oldest` chose. Returns how many more that is.

        Its last step stays, or the learner would never hear how it ended, nor of its return.
        """
        before, end = self.next_step, self.closed - bool(self.ending)
        while self.next_step < end and self.versions[self.next_step - self._first] < oldest:
            self.next_step += 1
        return self.next_step - before

    def forget(self, context: int) -> None:
        count = max(0, self.next_step - context - self._first)
        self._earlier_return += sum(self.rewards[:count])
        for column in (self.observations, self.actions, self.versions, self.rewards):
            del column[:count]
        self._first += count

    def take(self, length: int, context: int) -> "Slice":
        """Its next `length` steps."""
        self.forget(context)
        first, context = self.next_step, self.next_step - self._first
        self.next_step += length
        rows = context + length
        ending = Ending.UNFINISHED if self.unsent else self.ending
        rewards = self.rewards[:rows]
        entry = self.id, first, length, context, ending, self._earlier_return + sum(rewards)
        return Slice(entry, self.observations[: rows + 1], self.actions[:rows], rewards)


@dataclass(frozen=True)
class Slice:
    entry: tuple[int, int, int, int, int, float]  # in the order of `SLICE_LAYOUT`
    observations: list[Columns]
    actions: list[Columns]
    rewards: list[float]


def experience_of(slices: Sequence[Slice], schema: Schema) -> Experience:
    table = [dict(zip(SLICE_LAYOUT, each.entry, strict=True)) for each in slices]
    steps = [
        action | {REWARD: reward}
        for each in slices
        for action, reward in zip(each.actions, each.rewards, strict=True)
    ]
    observations = [obs for each in slices for obs in each.observations]
    return Experience(
        Slices(**stacked(table, SLICE_LAYOUT)),
        stacked(observations, schema.observations),
        stacked(steps, schema.steps),
    )


def stacked(rows: Sequence[Mapping[str, object]], layout: Layout) -> Columns:
    return {name: np.array([r[name] for r in rows], kind.dtype) for name, kind in layout.items()}
