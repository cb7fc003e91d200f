"""The one form that every dataset is read into, and how it is cut into fragments."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from paceline_core.data.fragment import REWARD, Ending, Experience, Schema, Slices
from paceline_core.data.moments import Moments
from paceline_core.spaces.codec import MASK, Spaces
from paceline_core.spaces.columns import Array, Columns, allocate, row_bytes

_FRAGMENT_BYTES = 4 << 20
# A restore sends a whole fragment for each stretch of its rows that a shard takes.
_FRAGMENT_STEPS = 1024


@dataclass(frozen=True)
class Episodes:
    """Episodes end to end, with each observation held once. Their steps are truly consecutive."""

    spaces: Spaces
    steps: Columns  # [steps]: each step's own columns, and the observation that it was taken from
    finals: Columns  # [episodes]: the observation that each ends in
    length: Array  # int64 [episodes], each at least 1
    ending: Array  # uint8 [episodes]; unfinished where the steps break off
    notes: Sequence[str] = ()  # sentences on what was inferred or left out

    @property
    def num_steps(self) -> int:
        return len(self.steps[REWARD])

    def allowing_all(self, spaces: Spaces) -> Self:
        """These episodes, which have no masks, for the spaces of an env that gives them."""
        steps, finals = (
            columns | {MASK: np.broadcast_to(True, (rows, spaces.action.options))}
            for columns, rows in ((self.steps, self.num_steps), (self.finals, len(self.length)))
        )
        notes = [*self.notes, f"It has no {MASK}, so training takes every action as allowed."]
        return replace(self, spaces=spaces, steps=steps, finals=finals, notes=notes)

    def moments(self, leaves: Collection[str]) -> Moments:
        """Those of the observations that steps were taken from, with these leaves side by side."""
        columns = [self.steps[name] for name in leaves]
        rows = max(1, _FRAGMENT_BYTES // (8 * sum(each[0].size for each in columns)))
        blocks = (
            [each[start : start + rows] for each in columns]
            for start in range(0, self.num_steps, rows)
        )
        return reduce(Moments.merged, map(Moments.of_leaves, blocks))

    def cut(self, schema: Schema, context: int, first_id: int) -> Iterator[Experience]:
        """What a worker would have sent. Episode ids count down from `first_id`.

        An unfinished episode counts as truncated, so that every step makes one row.
        """
        stops = np.cumsum(self.length)
        most = _FRAGMENT_BYTES // row_bytes(schema.steps_with_observations)
        most, return_so_far = min(max(1, most), _FRAGMENT_STEPS), 0.0
        for start in range(0, self.num_steps, most):
            stop = min(start + most, self.num_steps)
            first, last = np.searchsorted(stops, [start, stop - 1], side="right")
            own = np.arange(first, last + 1)
            begins = stops[own] - self.length[own]
            firsts, ends = np.maximum(begins, start), np.minimum(stops[own], stop)
            returns = np.add.reduceat(self.steps[REWARD][start:stop], firsts - start)
            returns[0] += return_so_far if begins[0] < start else 0
            return_so_far = returns[-1]
            ending = np.where(self.ending[own], self.ending[own], Ending.TRUNCATED.value)
            slices = Slices(
                episode_id=first_id - own,
                first_step=firsts - begins,
                length=ends - firsts,
                context=np.minimum(firsts - begins, context),
                ending=(ending * (ends == stops[own])).astype(np.uint8),
                episode_return=returns,
            )
            yield self._experience(schema, slices, own, slice(start - slices.context[0], stop))

    def _experience(self, schema: Schema, slices: Slices, own: Array, rows: slice) -> Experience:
        """The columns that only workers can fill are zeros."""
        count, ends = rows.stop - rows.start, np.cumsum(slices.step_rows)
        observations = allocate(schema.observations, count + len(own))
        for name, finals in self.finals.items():
            closing = finals[own]
            if not slices.ending[-1]:
                closing[-1] = self.steps[name][rows.stop]
            observations[name] = np.insert(self.steps[name][rows], ends, closing, axis=0)
        held = {name: self.steps[name][rows] for name in schema.steps if name in self.steps}
        return Experience(slices, observations, allocate(schema.steps, count) | held)


def endings(terminated: Array, truncated: Array) -> Array:
    flags = terminated * Ending.TERMINATED.value | truncated * Ending.TRUNCATED.value
    return np.asarray(flags, np.uint8)
