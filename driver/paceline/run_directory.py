"""The files of a run. Only the driver touches them."""

import itertools
import json
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from paceline.config import read_file, to_yaml
from paceline_core.errors import InputError
from paceline_core.settings.resolve import Settings, resolve

_CONFIG = "config.yaml"
_LIVE = "run.json"
_PROGRESS = "progress.jsonl"
_SUMMARY = "summary.json"
_CHECKPOINTS = "checkpoints"
_EVALUATIONS = "evaluations.jsonl"
_FRAGMENTS = "fragments"
_LOGS = "logs"
_BEST = "best"
_POLICY = "policy.safetensors"


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()

    @classmethod
    def create(cls, out: str | os.PathLike[str] | None, settings: Settings) -> Self:
        """Starts a run directory at `out`, or under runs/. Never overwrites anything."""
        try:
            run = cls(_fresh_directory(settings) if out is None else out)
            run._claim(settings)
        except OSError as error:
            raise InputError(f"{out or 'runs'}: cannot hold a run: {error.strerror}") from error
        return run

    def _claim(self, settings: Settings) -> None:
        for name in (
            _CONFIG,
            _LIVE,
            _PROGRESS,
            _SUMMARY,
            _CHECKPOINTS,
            _EVALUATIONS,
            _FRAGMENTS,
            _LOGS,
        ):
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path}: already holds {name}, and a run is never overwritten; "
                    "choose another directory"
                )
        (self.path / _LOGS).mkdir(parents=True)  # of two drivers that race here, one fails
        (self.path / _CONFIG).write_text(to_yaml(settings.flat()), "utf-8")
        (self.path / _PROGRESS).touch()

    def log_path(self, role_name: str) -> Path:
        return self.path / _LOGS / f"{role_name}.log"

    def write_live(self, live: Mapping[str, Any]) -> None:
        _write_whole(self.path / _LIVE, _json(live, indent=2).encode())

    @property
    def fragments(self) -> Path:
        """The directory of the fragment log."""
        return self.path / _FRAGMENTS

    def append_report(self, report: Mapping[str, Any]) -> None:
        _append_line(self.path / _PROGRESS, report)

    def append_evaluation(self, evaluation: Mapping[str, Any]) -> None:
        _append_line(self.path / _EVALUATIONS, evaluation)

    def write_policy(self, steps_sampled: int, data: bytes) -> None:
        self._write_policy(f"step-{steps_sampled:012}", data)

    def write_best_policy(self, data: bytes) -> None:
        self._write_policy(_BEST, data)

    def _write_policy(self, name: str, data: bytes) -> None:
        directory = self.path / _CHECKPOINTS / name
        directory.mkdir(parents=True, exist_ok=True)
        _write_whole(directory / _POLICY, data)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Marks the run as ended."""
        _write_whole(self.path / _SUMMARY, _json(summary, indent=2).encode())
        (self.path / _LIVE).unlink(missing_ok=True)

    def read_summary(self) -> dict[str, Any]:
        """Empty while the run is live, or if it was killed."""
        return read_file(self.path / _SUMMARY) if (self.path / _SUMMARY).exists() else {}

    def read_settings(self) -> Settings:
        if not (self.path / _CONFIG).is_file():
            raise InputError(f"{self.path}: not a run directory: it has no {_CONFIG}")
        mapping = read_file(self.path / _CONFIG)
        try:
            return resolve(mapping)
        except InputError as error:
            raise InputError(*(f"{self.path / _CONFIG}: {line}" for line in error.faults)) from None

    def policy_path(self, checkpoint: str | os.PathLike[str]) -> Path:
        """The file of `latest`, of `best` or of a checkpoint's directory; or the file itself."""
        if checkpoint == "latest":
            saved = sorted(self.path.glob(f"{_CHECKPOINTS}/step-*/{_POLICY}"))
            if not saved:
                raise InputError(f"{self.path}: no saved policy; a run saves one when it ends")
            return saved[-1]
        if checkpoint == _BEST:
            if not (best := self.path / _CHECKPOINTS / _BEST / _POLICY).exists():
                why = "a run keeps one only with evaluation_interval_steps, once it has evaluated"
                raise InputError(f"{self.path}: no best policy; {why}")
            return best
        path = Path(checkpoint).expanduser()
        if not path.exists():
            raise InputError(
                f"checkpoint={checkpoint}: must be latest, best, or a path that exists"
            )
        return path / _POLICY if path.is_dir() else path


def _fresh_directory(settings: Settings) -> Path:
    name = settings.report.name or f"{settings.algorithm}-{settings.env.env}"
    stem = re.sub(r"[^\w.-]+", "-", name).strip("-.")[:50] or "run"
    stem += time.strftime("-%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    path, attempts = Path("runs", stem), itertools.count(2)
    while True:
        try:
            path.mkdir()
        except FileExistsError:  # another run began in the same second
            path = Path("runs", f"{stem}-{next(attempts)}")
        else:
            return path


def _json(mapping: Mapping[str, Any], indent: int | None = None) -> str:
    return json.dumps(mapping, indent=indent, allow_nan=False) + "\n"


def _append_line(path: Path, mapping: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_json(mapping))


def _write_whole(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(data)
    partial.replace(path)
