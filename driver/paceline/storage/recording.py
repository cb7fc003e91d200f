"""What a run has written down: `paceline.read_transitions` and `paceline.read_progress`."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from paceline.storage.fragment_log import LogReader
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline.system.printable import printable
from paceline_core.data.fragment import DEMONSTRATION_SERIAL, Fragment
from paceline_core.data.transitions import step_columns, step_layout, with_nested_values
from paceline_core.errors import InputError, fault
from paceline_core.spaces.agents import UNNAMED
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.columns import allocate, put


def read_transitions(run: PathLike, policy: str | int | None = None) -> dict[str, Any]:
    """Reads every step of a run that was trained with `record_transitions=true`.

    All steps are loaded into memory, as the envs produced them. A live or killed run gives its
    steps so far. A failed run that lost its last steps gives a warning.

    Args:
        run: The run directory.
        policy: In a multi-agent run, reads only this policy's steps. It is needed if the policies'
            spaces differ.

    Returns:
        Arrays with one row for each step: `obs`, `action`, `reward`, `next_obs`, `terminated`,
            `truncated`, `episode_id`, `t`, `worker` and `unroll_id`. For a Dict or Tuple space,
            `obs`, `next_obs` and `action` are dicts or tuples of such arrays. An env with action
            masks adds `action_mask` and `next_action_mask`, and Atari's `terminal_on_life_loss`
            adds `life_lost`. A multi-agent run adds `agent`, which holds names, and under
            `central_critic` also `state` and `next_state`.

    Raises:
        InputError: If `run` is not a run directory, or its recording is missing or damaged, or
            `policy` is wrong or missing.
    """
    name = None if policy is None else str(policy)  # an agent's id may be a number
    recording = Recording(RunDirectory(run), name, "give policy as one of")
    # Reading twice takes half the memory of joining the pieces.
    counts = [fragment.experience.num_steps for fragment in recording.fragments()]
    recording.require_whole()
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

    def __init__(self, directory: RunDirectory, policy: str | None, way: str) -> None:
        """Without a `policy`, all need the same spaces; `way` is the advice if they differ."""
        if not directory.read_settings().observers.record_transitions:
            raise InputError(f"{directory.path}: not recorded; train with record_transitions=true")
        self._summary = directory.read_summary()  # first, so that the log is at least as new
        self._path, self._log = directory.fragments, LogReader(directory.fragments)
        chosen = _chosen(policies := self._log.policies, policy)
        first, *others = chosen.values()
        if any(not _are_alike(own, first) for own in others):
            raise InputError(f"the run's policies differ in spaces; {way}: {', '.join(chosen)}")
        agents = tuple(agent for own in chosen.values() for agent in own.agents)
        self.spaces = first.model_copy(update={"agents": agents})
        self._numbers = {number for number, name in enumerate(policies) if name in chosen}
        self._steps_read = 0

    def fragments(
        self, on_progress: Callable[[float], None] = lambda _: None
    ) -> Iterator[Fragment]:
        """A live run may have more each time. `on_progress` is given the share that is read."""
        self._steps_read = 0
        for each in self._log.read(on_progress):
            if each.serial != DEMONSTRATION_SERIAL:
                self._steps_read += each.experience.num_steps
                if each.policy in self._numbers:
                    yield each

    def require_whole(self) -> None:
        """Raises unless `fragments` met all that the run sampled. A failed run only warns."""
        steps = self._steps_read
        if steps != (sampled := self._summary.get("steps_sampled", steps)):
            found = f"{self._path}: holds {steps} steps, but the run sampled {sampled}"
            if "error" not in self._summary:
                raise InputError(f"{found}; it is damaged")
            warnings.warn(f"{printable(found)}; summary.json says why it ended", stacklevel=3)


def _chosen(policies: dict[str, Spaces], name: str | None) -> dict[str, Spaces]:
    if name is None:
        return policies
    if UNNAMED in policies:
        raise InputError(fault("policy", name, "has no effect, since the run has one agent"))
    if name not in policies:
        raise InputError(
            fault("policy", name, f"no such policy; choose from: {', '.join(policies)}")
        )
    return {name: policies[name]}


def _are_alike(one: Spaces, other: Spaces) -> bool:
    """Whether their steps can lie in the same arrays, and mean the same."""
    return one.observation_layout == other.observation_layout and not one.why_incompatible(other)
