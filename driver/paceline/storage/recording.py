"""What a run has written down: `paceline.read_transitions` and `paceline.read_progress`."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from paceline.storage.fragment_log import LogReader
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline.system.printable import printable
from paceline_core.data.fragment import DEMONSTRATION_SERIAL, Fragment
from paceline_core.data.transitions import step_columns, step_layout, with_nested_values
from paceline_core.errors import InputError
from paceline_core.spaces.columns import allocate, put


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
    recording = Recording(RunDirectory(run))
    # Reading twice takes half the memory of joining the pieces.
    counts = [fragment.experience.num_steps for fragment in recording.fragments()]
    recording.require_whole(sum(counts))
    steps, row = allocate(step_layout(recording.spaces), sum(counts)), 0
    for count, fragment in zip(counts, recording.fragments(), strict=False):
        put(steps, slice(row, row + count), step_columns(fragment, recording.spaces))
        row += count
    return with_nested_values(steps, recording.spaces)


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


class Recording:
    """The steps that a run sampled, in its fragment log. Raises `InputError` if it kept none."""

    def __init__(self, directory: RunDirectory) -> None:
        if not directory.read_settings().observers.record_transitions:
            raise InputError(f"{directory.path}: not recorded; train with record_transitions=true")
        self._summary = directory.read_summary()  # first, so that the log is at least as new
        self._path, self._log = directory.fragments, LogReader(directory.fragments)
        self.spaces = next(iter(self._log.policies.values()))

    def fragments(
        self, on_progress: Callable[[float], None] = lambda _: None
    ) -> Iterator[Fragment]:
        """A live run may have more each time. `on_progress` is given the share that is read."""
        return (each for each in self._log.read(on_progress) if each.serial != DEMONSTRATION_SERIAL)

    def require_whole(self, steps: int) -> None:
        """Raises unless the run sampled that many steps. For a failed run it only warns."""
        if steps != (sampled := self._summary.get("steps_sampled", steps)):
            found = f"{self._path}: holds {steps} steps, but the run sampled {sampled}"
            if "error" not in self._summary:
                raise InputError(f"{found}; it is damaged")
            warnings.warn(f"{printable(found)}; summary.json says why it ended", stacklevel=3)
