"""Takes a run directory back to its newest whole checkpoint."""

import collections
import logging
from dataclasses import dataclass

from paceline.storage.checkpoints import (
    BEST_FILE,
    Checkpoint,
    DamagedError,
    holds_policy_alone,
    read_checkpoint,
)
from paceline.storage.fragment_log import cut_log, last_segment_of, read_numbered
from paceline.storage.reports import Report
from paceline.storage.run_directory import RunDirectory
from paceline_core.data.state import REPLAY_FILE, unpack
from paceline_core.errors import InputError
from paceline_core.settings.resolved import Settings
from paceline_protos.v1.learner_pb2 import Status
from paceline_replay.client.refill import Inventory, deal, fragments_needed

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class ResumePoint:
    """Where a run goes on from."""

    checkpoint: Checkpoint
    inventories: list[Inventory]  # one for each shard that it has now; none if replay starts empty


def find_resume_point(directory: RunDirectory, settings: Settings) -> ResumePoint | None:
    """None if there has never been a checkpoint. It changes nothing, and may raise `InputError`."""
    damage = []
    for path in directory.checkpoints.newest_first():
        if holds_policy_alone(path):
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
    """Drops all that happened after the cut. Returns the `wall_s` to go on from.

    If it is interrupted, doing it again completes it.
    """
    directory.reopen()
    checkpoint = resume_point and resume_point.checkpoint
    for path in directory.checkpoints.newest_first():
        if checkpoint and path == checkpoint.path:
            break
        directory.checkpoints.set_aside(path)
    status = checkpoint.cut.status if checkpoint else Status()
    times = [checkpoint.cut.wall_s if checkpoint else 0.0]

    def before_cut(report: Report) -> bool:
        if report["steps_sampled"] > status.steps_sampled or report["updates"] > status.updates:
            return False
        times[0] = max(times[0], report["wall_s"])
        return True

    directory.cut_lines(before_cut, checkpoint.cut.scores.evaluations if checkpoint else 0)
    directory.checkpoints.write_best_policy(checkpoint.files.get(BEST_FILE) if checkpoint else None)
    directory.date_changes_back(status.steps_sampled)
    cut_log(directory.fragments, status.fragments)
    return times[0]


def _checked(checkpoint: Checkpoint, directory: RunDirectory, settings: Settings) -> ResumePoint:
    """With the part of the log that it needs."""
    inventories, needed = [], []
    if settings.observers.record_transitions:
        needed.append(last_segment_of(directory.fragments, checkpoint.cut.status.fragments))
    if settings.saves_replay and REPLAY_FILE in checkpoint.files:
        saved = map(Inventory.from_bytes, unpack(checkpoint.files[REPLAY_FILE])["shards"])
        inventories = deal(list(saved), settings.shard_capacities)
        needed.append(fragments_needed(inventories))
    try:
        for numbers in needed:
            collections.deque(read_numbered(directory.fragments, numbers), maxlen=0)
    except InputError as error:
        if isinstance(error.__cause__, OSError):
            raise  # it may be whole, and falling back would drop what came after
        advice = (
            "" if settings.observers.record_transitions else " (checkpoint_replay=false needs none)"
        )
        raise DamagedError(f"{checkpoint.path} lacks its fragments{advice}: {error}") from error
    return ResumePoint(checkpoint, inventories)
