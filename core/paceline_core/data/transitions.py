"""Fragments as users see them: one row for each env step, and one entry for each episode."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paceline_core.data.fragment import NEXT, Ending, Fragment, Schema, Slices
from paceline_core.spaces.agents import UNNAMED
from paceline_core.spaces.codec import ACTION, OBS, Spaces
from paceline_core.spaces.columns import Columns, ColumnType, Layout

_FLAGS = {"terminated": Ending.TERMINATED, "truncated": Ending.TRUNCATED}


def step_layout(spaces: Spaces) -> Layout:
    """The columns of `step_columns`."""
    flags = dict.fromkeys(_FLAGS, ColumnType("bool"))
    places = dict.fromkeys(["episode_id", "t", "worker", "unroll_id"], ColumnType("int64"))
    agent = {"agent": ColumnType(np.array(spaces.agents).dtype.str)} if spaces.agents else {}
    return {**Schema.of(spaces).steps_with_observations, **flags, **places, **agent}


def steps_of(fragment: Fragment, spaces: Spaces) -> dict[str, Any]:
    return with_nested_values(step_columns(fragment, spaces), spaces)


def with_nested_values(columns: Columns, spaces: Spaces) -> dict[str, Any]:
    """`obs`, `next_obs` and `action` as dicts and tuples of arrays, where the space is nested."""
    codec = spaces.observation
    leaves = {prefix + name for name in codec.leaves for prefix in ("", NEXT)}
    nested = {prefix + OBS: codec.unflatten(columns, prefix) for prefix in ("", NEXT)}
    nested[ACTION] = spaces.action.unflatten(columns)
    leaves |= spaces.action.leaves.keys()
    return nested | {name: column for name, column in columns.items() if name not in leaves}


def step_columns(fragment: Fragment, spaces: Spaces) -> Columns:
    """The fragment's own steps, as the env produced them. Every array is a copy."""
    experience = fragment.experience
    slices, count = experience.slices, experience.num_steps
    own = slices.own_steps()
    acted_on = slices.observation_rows()[own]
    ends = np.cumsum(slices.length)

    steps, schema = {}, Schema.of(spaces)
    for name in schema.observations:
        steps[name] = experience.observations[name][acted_on]
        steps[NEXT + name] = experience.observations[name][acted_on + 1]
    for name in schema.steps:
        steps[name] = experience.steps[name][own]
    for name, flag in _FLAGS.items():
        steps[name] = np.zeros(count, bool)
        steps[name][ends - 1] = slices.ended_by(flag)
    if fragment.agents:
        steps["agent"] = np.repeat(list(fragment.agents), slices.length)
    return steps | {
        "episode_id": np.repeat(slices.episode_id, slices.length),
        "t": np.repeat(slices.first_step, slices.length) + slices.places(),
        "worker": np.full(count, fragment.worker, np.int64),
        "unroll_id": np.full(count, fragment.unroll_id, np.int64),
    }


def episodes_ended_in(
    slices: Slices, worker: int, agents: Sequence[str] = (), policy: str = UNNAMED
) -> Iterator[dict[str, Any]]:
    """In a multi-agent run, `agents` has a name for each slice."""
    for index in np.flatnonzero(slices.ending).tolist():
        ending = Ending(int(slices.ending[index]))
        yield {
            "episode_id": int(slices.episode_id[index]),
            "worker": worker,
            "return": float(slices.episode_return[index]),
            "length": int(slices.first_step[index] + slices.length[index]),
            **{name: flag in ending for name, flag in _FLAGS.items()},
            **({"agent": agents[index], "policy": policy} if agents else {}),
        }
