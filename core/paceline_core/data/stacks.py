"""Frame stacks. Each frame is stored and sent once, and stacks are made only where they are used.

A stack is the last K observations, oldest first, on a new axis after the rows. Before an episode
has had K, its first stands in for the others. With K = 1 there is no such axis. Masks and a
central critic's state are never stacked.
"""

from dataclasses import replace

import numpy as np

from paceline_core.data.fragment import NEXT, STATE, Experience, Schema
from paceline_core.spaces.codec import MASK
from paceline_core.spaces.columns import Array, Columns, ColumnType, Layout, take

# A drawn row has only the frames of its next stack that its first one lacks: this many.
NEW_FRAMES = "new_frames"

_NEVER_STACKED = MASK, STATE


def stack_rows(newest: Array, oldest: Array, frames: int) -> Array:
    """[N, frames] rows that end at `newest` [N], and go back no further than `oldest` [N]."""
    rows: Array = np.maximum(newest[:, None] + np.arange(1 - frames, 1), oldest[:, None])
    return rows


def stacked_observations(experience: Experience, frames: int) -> Columns:
    """The stack that ends at each observation. Those early in a slice's context are incomplete."""
    if frames == 1:
        return experience.observations
    counts = experience.slices.step_rows + 1
    rows = stack_rows(np.arange(counts.sum()), np.repeat(counts.cumsum() - counts, counts), frames)
    columns = experience.observations.items()
    return {name: column if name in _NEVER_STACKED else column[rows] for name, column in columns}


def stacked_without_context(experience: Experience, frames: int) -> Experience:
    """The slices' own steps alone, with a stack for each of their observations."""
    if frames == 1:
        return experience
    slices = experience.slices
    own_observations = replace(slices, length=slices.length + 1).own_steps()
    return Experience(
        replace(slices, context=0 * slices.context),
        take(stacked_observations(experience, frames), own_observations),
        take(experience.steps, slices.own_steps()),
    )


def stacked_layout(observations: Layout, frames: int) -> Layout:
    """The columns of a stack of these observations."""
    axis = (frames,) if frames > 1 else ()
    return {
        name: kind if name in _NEVER_STACKED else ColumnType(kind.dtype, axis + kind.shape)
        for name, kind in observations.items()
    }


def drawn_layout(schema: Schema, frames: int, n_step: int) -> Layout:
    """The columns of the rows that are drawn from replay."""
    layout = {**schema.transitions, **stacked_layout(schema.observations, frames)}
    if frames == 1:
        return layout
    for name, kind in schema.observations.items():
        if name not in _NEVER_STACKED:
            layout[NEXT + name] = ColumnType(kind.dtype, (min(frames, n_step), *kind.shape))
    return layout | {NEW_FRAMES: ColumnType("int64")}
