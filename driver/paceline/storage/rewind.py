"""Takes a run directory back to its newest whole checkpoint."""

import collections
import logging
from dataclasses import dataclass

from paceline.storage.checkpoints import (
    BEST_FILE,
    Checkpoint,
    DamagedError,
    holds_only_policy,
    read_checkpoint,
)
from paceline.storage.fragment_log import last_segment_of, read_numbered, truncate_log
from paceline.storage.reports import Report, position_of
from paceline.storage.run_directory import RunDirectory
from paceline_core.data.state import REPLAY_FILE
from paceline_core.errors import InputError
from paceline_core.settings.resolved import Settings
from paceline_protos.v1.learner_pb2 import Status
from paceline_replay.client.refill import Inventory, deal, fragments_needed, read_inventories

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that a run resumes from, and the rows that each of its shards gets."""

    checkpoint: Checkpoint
    inventories: list[Inventory]  # of each present shard, policy by policy; none without replay


def find_resume_point(directory: RunDirectory, settings: Settings) -> ResumePoint | None:
    """None if there has never been a checkpoint. It changes nothing, and may raise `InputError`."""
    damage = []
    for path in directory.checkpoints.newest_first():
        if holds_only_policy(path):
            continue
        try:
            resume_point = _checked(read_checkpoint(path), directory, settings)
        except DamagedError as error:
            damage.append(str(error))
            continue
        for line in damage:
            logger.warning("%s; falling back to %s", line, path.name)
        return resume_point
    if damage or directory.has_had_a_checkpoint:
        advice = "put one back, or train into another directory"
        raise InputError(*damage, f"{directory.path}: no whole checkpoint is left; {advice}")
    return None


def rewind(directory: RunDirectory, resume_point: ResumePoint | None) -> float:
    """Drops all that happened after the checkpoint. Returns the `wall_s` to go on from.

    If it is interrupted, doing it again completes it.
    """
    directory.reopen()
    checkpoint = resume_point and resume_point.checkpoint
    for path in directory.checkpoints.newest_first():
        if checkpoint and path == checkpoint.path:
            break
        directory.checkpoints.mark_unused(path)
    status = checkpoint.info.status if checkpoint else Status()
    wall_s = checkpoint.info.wall_s if checkpoint else 0.0

    def is_earlier(report: Report) -> bool:
        nonlocal wall_s
        if report["steps_sampled"] > status.steps_sampled or report["updates"] > status.updates:
            return False
        wall_s = max(wall_s, report["wall_s"])
        return True

    directory.truncate_lines(is_earlier, checkpoint.info.scores.evaluations if checkpoint else 0)
    directory.checkpoints.write_best_policy(checkpoint.files.get(BEST_FILE) if checkpoint else None)
    directory.backdate_changes(position_of(status))
    truncate_log(directory.fragments, status.fragments)
    return wall_s


def _checked(checkpoint: Checkpoint, directory: RunDirectory, settings: Settings) -> ResumePoint:
    """Raises `DamagedError` unless the fragment log has all that the checkpoint needs."""
    inventories, needed = [], []
    if recorded := settings.observers.record_transitions:
        needed.append(last_segment_of(directory.fragments, checkpoint.info.status.fragments))
    if settings.saves_replay and REPLAY_FILE in checkpoint.files:
        saved = read_inventories(checkpoint.files[REPLAY_FILE])
        inventories = [each for own in saved for each in deal(own, settings.shard_capacities)]
        needed += fragments_needed(inventories)
    try:
        for numbers in needed:
            collections.deque(read_numbered(directory.fragments, numbers), maxlen=0)
    except InputError as error:
        if isinstance(error.__cause__, OSError):
            raise  # it may be whole, and falling back would drop what came after
        advice = "" if recorded else " (checkpoint_replay=false needs none)"
        raise DamagedError(f"{checkpoint.path} lacks its fragments{advice}: {error}") from error
    return ResumePoint(checkpoint, inventories)
