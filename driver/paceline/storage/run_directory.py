"""The files of a run. Only the driver touches them."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import safetensors

from paceline.storage.checkpoints import Checkpoints
from paceline.storage.config import read_file
from paceline.storage.config_text import to_yaml
from paceline.storage.files import (
    LineReader,
    append_line,
    as_json,
    sync,
    truncate_lines,
    write_atomically,
)
from paceline.system.directory import AnyPath, HeldDirectory
from paceline_core.data.state import POLICY_FILE
from paceline_core.errors import InputError, RunError
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.resolve import resolve
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.images import channels_of

EVALUATIONS = "evaluations.jsonl"

_CONFIG = "config.yaml"
_LIVE = "run.json"
_PROGRESS = "progress.jsonl"
_SUMMARY = "summary.json"
_CHECKPOINTS = "checkpoints"
_CHANGES = "changes.jsonl"
_FRAGMENTS = "fragments"
_LOGS = "logs"
_LOCK = ".lock"
_COMMAND = ".command.json"
_CHECKPOINTED = ".checkpointed"
_NEVER_OVERWRITTEN = (
    *(_CONFIG, _LIVE, _PROGRESS, _SUMMARY, _CHECKPOINTS),
    *(EVALUATIONS, _CHANGES, _FRAGMENTS, _LOGS),
)

PathLike = str | os.PathLike[str]


class RunDirectory:
    """Reads and writes a run's files. docs/run-directory.md lists them."""

    _LOCK_FILE = _LOCK
    _WORK = "run"
    _IF_MOVED = "give its new place to `paceline resume`"

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self._held: HeldDirectory | None = None
        self._prepared = False

    @property
    def root(self) -> AnyPath:
        """The path to use for its files. While it is held, this follows it if it is moved."""
        return self._held.root if self._held else self.path

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.root / _CHECKPOINTS)

    @property
    def fragments(self) -> AnyPath:
        """The directory of the fragment log."""
        return self.root / _FRAGMENTS

    @property
    def tensorboard(self) -> AnyPath:
        return self.root / "tensorboard"

    @property
    def simulators(self) -> AnyPath:
        """The directory of what lets simulators in."""
        return self.root / "simulators"

    @classmethod
    @contextlib.contextmanager
    def created(cls, out: PathLike | None, settings: Settings) -> Iterator[Self]:
        """Starts a run directory at `out`, or under runs/, and locks it. Overwrites nothing."""
        with contextlib.ExitStack() as stack:
            try:
                run = cls(_fresh_directory(settings) if out is None else out)
                run._refuse_if_taken()
                run.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(run.locked())
                run._refuse_if_taken()  # another driver may have come and gone since
                run.prepare(settings)
            except OSError as error:
                raise InputError(f"{out or 'runs'}: cannot hold a run: {error.strerror}") from error
            yield run

    @contextlib.contextmanager
    def held(self) -> Iterator[HeldDirectory]:
        """Keeps the directory open, so that `root` cannot lead into one that takes its name."""
        before = self._held
        with contextlib.closing(HeldDirectory(self.path)) as self._held:
            try:
                yield self._held
            finally:
                self._held = before

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds it, and keeps other drivers out."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.held()).lock(self._LOCK_FILE)
            except BlockingIOError:
                problem = "another driver is at work here; end it first"
                raise InputError(f"{self.path}: {problem}") from None
            except OSError as error:
                raise InputError(f"{self.path}: cannot be locked: {error.strerror}") from error
            try:
                yield
            except (InputError, OSError):
                self.check_in_place()  # which would be the cause
                raise

    @property
    def loss(self) -> RunError | None:
        """The error to stop with, if the directory was moved or removed while it was locked."""
        fate = self._held.fate if self._held else None
        if self._prepared and not any((self.root / name).exists() for name in (_CONFIG, _LOGS)):
            fate = "removed"  # as by `rm -r DIR/*`, which leaves the lock
        if fate is None:
            return None
        stopped = f"the {self._WORK} directory was {fate}, so the {self._WORK} has stopped"
        advice = f"; {self._IF_MOVED}" if fate == "moved" else ""
        return RunError(f"{self.path}: {stopped}{advice}")

    def contains(self, path: object) -> bool:
        return Path(str(path)).is_relative_to(self.path)

    def check_in_place(self) -> None:
        if loss := self.loss:
            raise loss from None

    @property
    def is_live(self) -> bool:
        """Whether a driver is at work here."""
        try:
            with contextlib.suppress(FileNotFoundError), (self.root / _LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def prepare(self, settings: Settings) -> None:
        """Writes config.yaml and makes the other first files, as a run starts or resumes."""
        write_atomically(self.root / _CONFIG, to_yaml(settings.flat()).encode())
        (self.root / _LOGS).mkdir(exist_ok=True)
        (self.root / _PROGRESS).touch()
        sync(self.root)
        self._prepared = True

    @property
    def holds_a_run(self) -> bool:
        """A config.yaml alone does not make a run, since it may be the user's own."""
        ours = any((self.root / name).exists() for name in (_LOCK, _PROGRESS, _CHECKPOINTS))
        return ours and (self.path / _CONFIG).is_file()

    @property
    def has_had_a_checkpoint(self) -> bool:
        return (self.root / _CHECKPOINTED).exists()

    def note_checkpoint(self) -> None:
        """Leaves a mark outside `checkpoints`, so that a run which loses them all is refused."""
        (self.root / _CHECKPOINTED).touch()
        sync(self.root)

    def sync_lines(self) -> None:
        for path in (self.root / _PROGRESS, self.root / EVALUATIONS):
            if path.exists():
                sync(path)

    def _refuse_if_taken(self) -> None:
        for name in _NEVER_OVERWRITTEN:
            if (self.root / name).exists():
                advice = ", or carry on with --resume" if self.holds_a_run else ""
                raise InputError(
                    f"{self.path}: already holds {name}, and a run is never overwritten; "
                    f"choose another directory{advice}"
                )

    def log_path(self, role_name: str) -> AnyPath:
        return self.root / _LOGS / f"{role_name}.log"

    def write_live(self, live: Mapping[str, Any]) -> None:
        write_atomically(self.root / _LIVE, as_json(live, indent=2).encode())

    def append_report(self, report: Mapping[str, Any]) -> None:
        append_line(self.root / _PROGRESS, report)

    def append_evaluation(self, evaluation: Mapping[str, Any]) -> None:
        append_line(self.root / EVALUATIONS, evaluation)

    def append_changes(self, changes: Iterable[Mapping[str, Any]]) -> None:
        self._write_changes([*self.read_changes(), *changes])

    def backdate_changes(self, step: int) -> None:
        """Moves later changes to that step: what follows is sampled again, with all in force."""
        self._write_changes([c | {"step": min(c["step"], step)} for c in self.read_changes()])

    def read_changes(self) -> list[dict[str, Any]]:
        if not (path := self.root / _CHANGES).exists():
            return []
        try:
            return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        except ValueError as error:
            raise InputError(f"{path}: not JSON lines: {error}") from error

    def _write_changes(self, changes: Sequence[Mapping[str, Any]]) -> None:
        if changes:
            write_atomically(self.root / _CHANGES, "".join(map(as_json, changes)).encode())

    def write_command(self, values: Mapping[str, Any]) -> None:
        """What the latest `train` gave for the settings that can change while the run is live."""
        write_atomically(self.root / _COMMAND, as_json(values).encode())

    def read_command(self) -> dict[str, Any]:
        return read_file(self.path / _COMMAND) if (self.path / _COMMAND).exists() else {}

    def read_live(self) -> dict[str, Any]:
        """Empty before the roles are up, and once the run has ended."""
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads((self.root / _LIVE).read_bytes()))
        return {}

    def read_last_report(self) -> tuple[dict[str, Any], float]:
        """The last report, which is empty if there is none yet, and its age in seconds."""
        return self.read_reports().last(), time.time() - (self.root / _PROGRESS).stat().st_mtime

    def read_reports(self) -> LineReader:
        return LineReader(self.root / _PROGRESS)

    def read_evaluations(self) -> LineReader:
        return LineReader(self.root / EVALUATIONS)

    def truncate_lines(self, keep_report: Callable[[Any], bool], evaluations: int) -> None:
        """Ends the reports at the first that is not kept, and the evaluations after that many."""
        numbers = itertools.count()
        truncate_lines(self.root / _PROGRESS, keep_report)
        truncate_lines(self.root / EVALUATIONS, lambda _: next(numbers) < evaluations)

    def reopen(self) -> None:
        """Marks the run as not ended."""
        (self.root / _SUMMARY).unlink(missing_ok=True)
        (self.root / _LIVE).unlink(missing_ok=True)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Marks the run as ended."""
        (self.root / _LIVE).unlink(missing_ok=True)
        write_atomically(self.root / _SUMMARY, as_json(summary, indent=2).encode())

    def read_summary(self) -> dict[str, Any]:
        """Empty while the run is live, or if it was killed."""
        return read_file(self.path / _SUMMARY) if (self.path / _SUMMARY).exists() else {}

    def read_config(self) -> dict[str, Any]:
        if not self.holds_a_run:
            lacking = _PROGRESS if (self.path / _CONFIG).is_file() else _CONFIG
            why = f"it has no {lacking}" if self.path.is_dir() else "there is no such directory"
            raise InputError(f"{self.path}: not a run directory: {why}")
        config = read_file(self.path / _CONFIG)
        return config if "image_channels" in config else config | _trained_channels(self.path)

    def read_settings(self) -> Settings:
        mapping = self.read_config()
        try:
            return resolve(mapping)
        except InputError as error:
            raise InputError(*(f"{self.root / _CONFIG}: {line}" for line in error.faults)) from None


def _trained_channels(run: Path) -> dict[str, Any]:
    """For a run from before `image_channels`: that setting, if `auto` would misread its images."""
    if (spec := _stored_spec(run)) is None:
        return {}
    trained = {name: image.channels_at for name, image in spec.images.items()}
    usual = channels_of(spec.spaces.observation.leaves, "auto")
    if not (others := {name: at for name, at in trained.items() if usual.get(name, at) != at}):
        return {}
    return {"image_channels": others if len(usual) > 1 else others.popitem()[1]}


def _stored_spec(run: Path) -> PolicySpec | None:
    """`policy.weights.read_specs` would import torch, which `status` and `plot` do without.

    A multi-agent run gives none, since its file has no `spec`. Those came after `image_channels`.
    """
    for path in run.glob(f"{_CHECKPOINTS}/*/{POLICY_FILE}"):
        damaged = contextlib.suppress(OSError, ValueError, safetensors.SafetensorError)
        with damaged, safetensors.safe_open(path, "numpy") as file:
            return PolicySpec.model_validate_json((file.metadata() or {}).get("spec", ""))
    return None


def _fresh_directory(settings: Settings) -> Path:
    subject = settings.env.env or Path(settings.dataset or "").stem
    name = settings.report.name or f"{settings.algorithm}-{subject}"
    stem = re.sub(r"[^\w.-]+", "-", name).strip("-.")[:50] or "run"
    stem += time.strftime("-%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    path, attempts = Path("runs", stem), itertools.count(2)
    while True:
        with contextlib.suppress(FileExistsError):  # another run began in the same second
            path.mkdir()
            return path
        path = Path("runs", f"{stem}-{next(attempts)}")
