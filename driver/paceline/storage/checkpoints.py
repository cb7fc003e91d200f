"""Writes, reads and prunes checkpoints. docs/run-directory.md gives the format."""

import contextlib
import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseDict
from pydantic import TypeAdapter, ValidationError

from paceline.storage.files import remove_tree, rename, sync, write_and_sync, write_atomically
from paceline.storage.reports import EvaluationScores, position_of
from paceline.system.directory import AnyPath
from paceline_core.data.state import LEARNER_FILE, POLICY_FILE, REPLAY_FILE, pack, unpack
from paceline_core.errors import InputError
from paceline_core.spaces.leaves import PlainData
from paceline_protos.v1.learner_pb2 import Status

BEST_FILE = "best.safetensors"

_FORMAT = 1
_INFO_FILE = "cut.json"
_CHECKSUMS_FILE = "checksums.json"
_NEEDED = {_INFO_FILE, LEARNER_FILE, POLICY_FILE}
_KNOWN = _NEEDED | {REPLAY_FILE, BEST_FILE}
_CHECKSUMS = TypeAdapter(dict[str, str])
_BEST = "best"
_NEWER = ".newer"  # a second checkpoint of one step, while it takes the first one's place

logger = logging.getLogger("paceline")


class CheckpointInfo(PlainData):
    """The driver's part of a checkpoint, which is stored as cut.json."""

    paceline_checkpoint_format: int = _FORMAT
    learner_status: dict[str, Any]
    spaces: str  # JSON of its own, since bounds may be infinite
    wall_s: float
    generation: int  # the highest that a worker has had
    scores: EvaluationScores
    oldest_fragment: int  # of those in the log, the first that it needs
    gaps: tuple[tuple[int, int], ...] = ()  # later ones that it does not, each as start and stop
    dataset_episodes: int = 0  # offline, for the size of the shards
    agents: str | None = None  # of a multi-agent run; JSON of its own, as `spaces` is

    @property
    def status(self) -> Status:
        return ParseDict(self.learner_status, Status())

    @property
    def fragments_needed(self) -> list[range]:
        """By it, and by any checkpoint that follows it."""
        edges = [self.oldest_fragment, *chain(*self.gaps), sys.maxsize]
        return list(map(range, edges[::2], edges[1::2]))


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read, and has passed its checksums."""

    path: AnyPath
    info: CheckpointInfo
    files: dict[str, bytes]

    @property
    def learner_state(self) -> bytes:
        state = unpack(self.files[LEARNER_FILE])
        if "snapshots" not in state:  # as the first release has it
            state["snapshots"] = state["trainee"].pop("snapshots")
            state["books"]["ledger"].setdefault("steps_trained", self.info.status.steps_trained)
        return pack(state)


class DamagedError(InputError):
    """A checkpoint is not as it was written."""


class Checkpoints:
    """A run's `checkpoints` directory."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path

    def newest_first(self) -> list[AnyPath]:
        """The directories of all checkpoints, also of those that hold only a policy."""
        named = [p for p in self.path.glob("step-*") if re.fullmatch(r"step-\d+(\.newer)?", p.name)]
        return sorted(named, key=str, reverse=True)

    def newest_info(self) -> CheckpointInfo | None:
        """That of the newest checkpoint in which it is undamaged."""
        for path in self.newest_first():
            with contextlib.suppress(DamagedError):
                return _read_info(path)
        return None

    def write(self, info: CheckpointInfo, files: Mapping[str, Sequence[bytes]]) -> None:
        """`files` are in pieces. The checkpoint has its name only once the disk has all of it."""
        partial, final = self.path / ".partial", self._of_step(position_of(info.status))
        remove_tree(partial)
        try:
            partial.mkdir(parents=True)
            checksums = {}
            for name, pieces in {**files, _INFO_FILE: [info.model_dump_json().encode()]}.items():
                write_and_sync(partial / name, pieces)
                checksums[name] = _checksum(*pieces)
            write_and_sync(partial / _CHECKSUMS_FILE, [json.dumps(checksums, indent=2).encode()])
            sync(partial)
            if (newer := final.with_suffix(_NEWER)).exists():
                self._replace_with(newer)
            rename(partial, newer)
            self._replace_with(newer)
        finally:
            remove_tree(partial)

    def prune(self, keep: int) -> list[range]:
        """Removes all but the newest. Returns the fragments that those need."""
        paths, needs = self.newest_first(), []
        for path in paths[keep:]:
            self._remove(path)
        for path in paths[:keep]:
            with contextlib.suppress(DamagedError):  # it will never be resumed from
                needs += _read_info(path).fragments_needed
        return needs or [range(sys.maxsize)]

    def mark_unused(self, path: AnyPath) -> None:
        """Renames a checkpoint that is newer than the one that the run resumes from."""
        remove_tree(unused := path.with_name(f"unused-{path.name}"))
        rename(path, unused)

    def write_only_policy(self, position: int, data: bytes) -> None:
        if not (directory := self._of_step(position)).exists():
            directory.mkdir(parents=True)
            write_atomically(directory / POLICY_FILE, data)

    def write_best_policy(self, data: bytes | None) -> None:
        if data is None:
            remove_tree(self.path / _BEST)
        else:
            (self.path / _BEST).mkdir(parents=True, exist_ok=True)
            write_atomically(self.path / _BEST / POLICY_FILE, data)

    def policy_path(self, checkpoint: str | os.PathLike[str]) -> Path:
        """The file of `latest`, of `best` or of a checkpoint's directory; or the file itself."""
        if checkpoint == "latest":
            for path in self.newest_first():
                try:
                    return _policy_of(path)
                except DamagedError as error:
                    logger.warning("%s; passing it over", error)
            why = "a run saves one with each checkpoint, and when it ends"
            if (self.path / _BEST / POLICY_FILE).exists():
                why += "; until then, use --checkpoint best"
            raise InputError(f"{self.path.parent}: no saved policy; {why}")
        if checkpoint == _BEST:
            if not (best := self.path / _BEST / POLICY_FILE).exists():
                why = (
                    "a run keeps one only with evaluation_interval_steps, or offline with an env, "
                    "once it has evaluated"
                )
                raise InputError(f"{self.path.parent}: no best policy; {why}")
            return Path(str(best))
        if not (path := Path(checkpoint).expanduser()).exists():
            problem = "must be latest, best, or a path that exists"
            raise InputError(f"checkpoint={checkpoint}: {problem}")
        return _policy_of(path) if path.is_dir() else path

    def _of_step(self, position: int) -> AnyPath:
        return self.path / f"step-{position:012}"

    def _replace_with(self, newer: AnyPath) -> None:
        sync(self.path)
        if (final := newer.with_suffix("")).exists():
            self._remove(final)
        rename(newer, final)
        sync(self.path)

    def _remove(self, path: AnyPath) -> None:
        """Renamed first, so that a crash leaves no half of a checkpoint."""
        remove_tree(removed := self.path / ".removed")
        rename(path, removed)
        remove_tree(removed)


def holds_only_policy(path: AnyPath) -> bool:
    """A run leaves such a directory if its learner could not give a whole checkpoint."""
    return not any((path / name).exists() for name in (_CHECKSUMS_FILE, _INFO_FILE, LEARNER_FILE))


def read_checkpoint(path: AnyPath) -> Checkpoint:
    """Reads all of its files. Raises `DamagedError` if one is missing or fails its checksum."""
    info = _read_info(path)
    if not _NEEDED <= (names := set(_checksums(path))) <= _KNOWN:
        raise DamagedError(f"{path} is damaged: {_CHECKSUMS_FILE} names other files than it has")
    return Checkpoint(path, info, {name: _verified(path, name) for name in names - {_INFO_FILE}})


def _read_info(path: AnyPath) -> CheckpointInfo:
    data = _verified(path, _INFO_FILE)
    if (version := json.loads(data)["paceline_checkpoint_format"]) != _FORMAT:
        reads = f"this Paceline reads {_FORMAT}; upgrade it"
        raise InputError(f"{path}: its checkpoint format is {version}, and {reads}")
    return CheckpointInfo.model_validate_json(data)


def _policy_of(path: AnyPath) -> Path:
    if not holds_only_policy(path):
        _verified(path, POLICY_FILE)
    elif not (path / POLICY_FILE).exists():
        raise DamagedError(f"{path} has no {POLICY_FILE}")
    return Path(str(path), POLICY_FILE)


def _verified(path: AnyPath, name: str) -> bytes:
    if _checksum(data := _read(path, name)) != _checksums(path).get(name):
        raise DamagedError(f"{path} is damaged: {name} fails its checksum")
    return data


def _checksums(path: AnyPath) -> dict[str, str]:
    try:
        return _CHECKSUMS.validate_json(_read(path, _CHECKSUMS_FILE))
    except ValidationError as error:
        raise DamagedError(f"{path} is damaged: {_CHECKSUMS_FILE} cannot be read") from error


def _read(path: AnyPath, name: str) -> bytes:
    try:
        return (path / name).read_bytes()
    except FileNotFoundError as error:
        raise DamagedError(f"{path} is damaged: {name} is missing") from error
    except OSError as error:  # it may be whole, and falling back would drop what came after
        raise InputError(f"{path / name}: cannot be read: {error.strerror}") from error


def _checksum(*pieces: bytes) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
