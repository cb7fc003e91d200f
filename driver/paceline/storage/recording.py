"""What a run has written down: `paceline.read_transitions` and `paceline.read_progress`."""

import warnings
from collections.abc import Iterator
from typing import Any

from paceline.storage.fragment_log import LogReader
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline.system.printable import printable
from paceline_core.data.fragment import DEMONSTRATION_SERIAL, Fragment
from paceline_core.data.transitions import step_columns, step_layout, with_nested_values
from paceline_core.errors import InputError
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.columns import Columns, allocate, put


def read_transitions(run: PathLike) -> dict[str, Any]:
    """Reads every step of a run that was trained with `record_transitions=true`.

    All steps are loaded into memory, as the envs produced them. A live or killed run gives its
    steps so far. A failed run that lost its last steps gives a warning.

    Args:
        run: The run directory.

    Returns:
        Arrays with one row for each step: `obs`, `action`, `reward`, `next_obs`, `terminated`,
            `truncated`, `episode_id`, `t`, `worker` and `unroll_id`. For a Dict or Tuple space,
            `obs`, `next_obs` and `action` are dicts or tuples of such arrays. An env with action
            masks adds `action_mask` and `next_action_mask`, and Atari's `terminal_on_life_loss`
            adds `life_lost`.

    Raises:
        InputError: If `run` is not a run directory, or its recording is missing or damaged.
    """
    return with_nested_values(*recorded_columns(RunDirectory(run)))


def read_progress(run: PathLike) -> list[dict[str, Any]]:
    """Reads the reports of a live or ended run. A damaged line is left out, with a warning.

    Args:
        run: The run directory.

    Returns:
        One dict for each line of its `progress.jsonl`, oldest first.

    Raises:
        InputError: If `run` is not a run directory, or the file cannot be read.
    """
    (directory := RunDirectory(run)).read_config()
    return list(directory.read_reports())


def recorded_columns(directory: RunDirectory) -> tuple[Columns, Spaces]:
    if not directory.read_settings().observers.record_transitions:
        raise InputError(f"{directory.path}: not recorded; train with record_transitions=true")
    summary = directory.read_summary()  # first, so that the log is at least as new
    log = LogReader(directory.fragments)

    def sampled_fragments() -> Iterator[Fragment]:
        return (each for each in log if each.serial != DEMONSTRATION_SERIAL)

    # Reading twice takes half the memory of joining the pieces.
    counts = [fragment.experience.num_steps for fragment in sampled_fragments()]
    if sum(counts) != (sampled := summary.get("steps_sampled", sum(counts))):
        found = f"{directory.fragments}: holds {sum(counts)} steps, but the run sampled {sampled}"
        if "error" not in summary:
            raise InputError(f"{found}; it is damaged")
        warnings.warn(f"{printable(found)}; summary.json says why it ended", stacklevel=3)
    steps, row = allocate(step_layout(log.spaces), sum(counts)), 0
    for count, fragment in zip(counts, sampled_fragments(), strict=False):
        put(steps, slice(row, row + count), step_columns(fragment, log.spaces))
        row += count
    return steps, log.spaces
