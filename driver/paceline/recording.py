"""`paceline.read_transitions`."""

import os
import warnings
from typing import Any

from paceline.fragment_log import LogReader
from paceline.run_directory import RunDirectory
from paceline_core.columns import allocate, put
from paceline_core.errors import InputError
from paceline_core.transitions import step_columns, step_layout, with_nested_observations


def read_transitions(run: str | os.PathLike[str]) -> dict[str, Any]:
    """Every step of a run with `record_transitions`, as its envs produced them.

    The arrays are equally long: `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated`,
    `episode_id`, `t`, `worker` and `unroll_id`. Of a live run, they hold the steps so far.
    For a Dict or a Tuple, `obs` and `next_obs` are dicts or tuples of such arrays. Masks add
    `action_mask` and `next_action_mask`.
    """
    directory = RunDirectory(run)
    if not directory.read_settings().observers.record_transitions:
        raise InputError(f"{directory.path}: not recorded; train with record_transitions=true")
    summary = directory.read_summary()  # first, so that the log is at least as new
    log = LogReader(directory.fragments)

    # Reading twice takes half the memory of joining the pieces.
    counts = [fragment.experience.num_steps for fragment in log]
    if sum(counts) != (sampled := summary.get("steps_sampled", sum(counts))):
        found = f"{directory.fragments}: holds {sum(counts)} steps, but the run sampled {sampled}"
        if "error" not in summary:
            raise InputError(f"{found}; it is damaged")
        warnings.warn(f"{found}; summary.json says why it ended", stacklevel=2)
    steps, row = allocate(step_layout(log.spaces), sum(counts)), 0
    for count, fragment in zip(counts, log, strict=False):
        put(steps, slice(row, row + count), step_columns(fragment, log.spaces))
        row += count
    return with_nested_observations(steps, log.spaces)
