"""Turns demonstrations into the fragments that a worker would have sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from paceline.plan import Plan
from paceline_core.columns import Array, Columns, allocate, row_bytes
from paceline_core.fragment import (
    DEMONSTRATION_SERIAL,
    NEXT,
    REWARD,
    Ending,
    Experience,
    Fragment,
    Schema,
    Slices,
)
from paceline_core.wire import encode_fragment
from paceline_replay.client.inventory import ORIGINS_PER_FRAGMENT, Inventory
from paceline_replay.client.refill import first_inventories

FRAGMENT_BYTES = 4 << 20


@dataclass(frozen=True)
class Preload:
    fragments: list[bytes]  # the run's first, by number
    inventories: list[Inventory]  # by shard


def preload_of(sources: Sequence[Columns], plan: Plan) -> Preload:
    settings, horizon, schema = plan.settings, plan.horizon, plan.policy_spec.fragment_schema
    reach = (horizon.n_step - 1) + (horizon.frame_stack - 1)
    fragments, origins = [], [np.zeros(0, np.int64)]
    for steps in sources:
        for experience in _cut(steps, schema, reach):
            fragment = Fragment(0, 0, DEMONSTRATION_SERIAL, 0, experience)
            fragments.append(encode_fragment(fragment).SerializeToString())
            rows = horizon.starts(experience.slices)[1].sum()
            origins.append(len(fragments) * ORIGINS_PER_FRAGMENT + np.arange(rows))
    shards, prioritized = settings.shards.num_replay_shards, settings.priorities.prioritized_replay
    return Preload(fragments, first_inventories(np.concatenate(origins), shards, prioritized))


def _cut(steps: Columns, schema: Schema, reach: int) -> Iterator[Experience]:
    """Steps that break off count as truncated there, so that every step makes one row."""
    count = len(steps[REWARD])
    goes_on = _goes_on(steps, [name for name in schema.observations if name in steps])
    begins = np.flatnonzero(np.append(True, ~goes_on[:-1]))
    chain = np.searchsorted(begins, np.arange(count), side="right") - 1
    place = np.arange(count) - begins[chain]
    ending = np.where(steps["terminated"], Ending.TERMINATED, Ending.TRUNCATED * ~goes_on)
    returns = np.cumsum(steps[REWARD])
    returns -= (returns - steps[REWARD])[begins][chain]

    most = max(1, FRAGMENT_BYTES // row_bytes(schema.steps_with_observations))
    for start in range(0, count, most):
        stop = min(start + most, count)
        firsts = np.union1d([start], start + np.flatnonzero(place[start:stop] == 0))
        lasts, context = np.append(firsts[1:], stop) - 1, np.minimum(place[firsts], reach)
        slices = Slices(
            episode_id=chain[firsts],
            first_step=place[firsts],
            length=lasts - firsts + 1,
            context=context,
            ending=ending[lasts].astype(np.uint8),
            episode_return=returns[lasts],
        )
        yield _experience(steps, schema, slices, slice(start - context[0], stop), lasts)


def _experience(
    steps: Columns, schema: Schema, slices: Slices, rows: slice, lasts: Array
) -> Experience:
    """The columns that only workers can fill are zeros."""
    count, ends = rows.stop - rows.start, lasts + 1 - rows.start
    observations = allocate(schema.observations, count + len(lasts))
    for name in observations.keys() & steps.keys():
        observations[name] = np.insert(steps[name][rows], ends, steps[NEXT + name][lasts], axis=0)
    own = {name: steps[name][rows] for name in schema.steps if name in steps}
    return Experience(slices, observations, allocate(schema.steps, count) | own)


def _goes_on(steps: Columns, observations: Sequence[str]) -> Array:
    """For each step, whether the next row is the next step of its episode."""
    linked: Array = ~(steps["terminated"] | steps["truncated"])[:-1]
    for name in observations:
        same = steps[NEXT + name][:-1] == steps[name][1:]
        linked &= same.all(axis=tuple(range(1, same.ndim)))
    for name, gap in (("episode_id", 0), ("t", 1)):
        if name in steps:
            linked &= np.diff(steps[name]) == gap
    return np.append(linked, False)
