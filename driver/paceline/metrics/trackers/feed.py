"""The driver's side of a tracker: a thread that passes the run directory's reports on to it."""

import contextlib
import itertools
import json
import logging
import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from paceline.metrics.hyperparameters import hyperparameters
from paceline.metrics.points import Point, PointReader
from paceline.metrics.trackers import host
from paceline.storage.files import write_atomically
from paceline.storage.run_directory import RunDirectory
from paceline.system.printable import printable
from paceline_core.settings.resolved import Settings

_INTERVAL_S = 1.0
_RETRY_BOUNDS_S = (10.0, 600.0)
_REPORTS_IN_A_CALL = 50
_EXIT_S = 3.0

logger = logging.getLogger("paceline")


class _Record(BaseModel):
    """`trackers/NAME.json`: which tracked run this run is, and how much of it that one has."""

    address: dict[str, Any] = {}
    reports: NonNegativeInt = 0
    ended: bool = False


class Feed:
    """What a tracker has not taken yet waits in the run directory, so there is no queue to fill."""

    def __init__(self, tracker: str, directory: RunDirectory) -> None:
        self.advanced_at = time.monotonic()  # when the tracker last took reports
        self._tracker, self._directory = tracker, directory
        self._path = directory.root / "trackers" / f"{tracker}.json"
        # As they are now, since a script may change them for its next run.
        self._cwd, self._variables = Path.cwd(), dict(os.environ)
        self._settings: Settings | None = None
        self._status = ""
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._work, name=tracker, daemon=True)
        self._problem: str | None = None  # that the user has been told of

        self._lock = threading.Lock()  # for what follows; never held during a call to the tracker
        self._record = _Record()
        with contextlib.suppress(OSError, ValueError):
            self._record = _Record.model_validate_json(self._path.read_bytes())
        self._reader: PointReader | None = None
        self._read = 0  # reports, with those that are on their way
        self._host: subprocess.Popen[str] | None = None
        self._closed = False

    @property
    def is_complete(self) -> bool:
        return self._record.ended and self._record.reports == self._count_reports()

    @property
    def is_at_work(self) -> bool:
        return self._thread.is_alive()

    def follow(self, settings: Settings) -> None:
        """Begins to send, or goes on with these settings."""
        before, self._settings = self._settings, settings
        if before is None:
            self._record.ended = False
            self._thread.start()

    def go_back(self) -> None:
        """The reports that replace the dropped ones will be sent too. No tracker can drop any."""
        with self._lock:
            if self._record.address:
                kept = self._count_reports()
                self._reader, self._read = None, min(self._read, kept)
                self._record.reports = min(self._record.reports, kept)
                self._save()

    def end(self, status: str) -> None:
        """Asks it to send what is left, and then to end the tracked run. It does not wait."""
        self._status = status
        self._ending.set()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._host:
                self._host.kill()
        if self._settings is not None:
            self._thread.join(_EXIT_S)
            if not self._record.ended:
                logger.warning(
                    "%s may lack the end of this run. Its next resume sends what is missing.",
                    self._tracker,
                )

    def _work(self) -> None:
        pause_s, longest_s = _RETRY_BOUNDS_S
        while not self._closed:
            is_last_try = self._ending.is_set()
            try:
                with self._hosted():
                    return self._send_all()
            except Exception as error:  # whatever it is, training goes on
                self._warn(error)
            if is_last_try:
                break
            self._ending.wait(pause_s)
            pause_s = min(2 * pause_s, longest_s)
        return None

    @contextlib.contextmanager
    def _hosted(self) -> Iterator[None]:
        with self._lock, self._directory.log_path(self._tracker).open("ab") as log:
            if self._closed:
                raise ChildProcessError("the run has ended")
            self._host = process = subprocess.Popen(
                [sys.executable, "-P", "-m", host.__name__, self._tracker, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._cwd,
                env=self._variables,
                text=True,
                start_new_session=True,  # Ctrl-C reaches only the driver
            )
        try:
            yield
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_EXIT_S)
            process.kill()
            process.wait()

    def _send_all(self) -> None:
        assert self._settings is not None
        name = printable(self._settings.report.name or self._directory.path.name)
        self._reader, self._read = None, self._record.reports
        self._call("open", name, self._record.address)
        configured = None
        while True:
            is_ending = self._ending.is_set()  # first, so that no report can come in between
            if configured is not (settings := self._settings):
                self._call("configure", hyperparameters(configured := settings))
            if points := self._next_points():
                self._call("log", points)
                self.advanced_at = time.monotonic()
            elif is_ending:
                return self._call("end", self._status)
            else:
                self._ending.wait(_INTERVAL_S)

    def _next_points(self) -> list[Point]:
        with self._lock:
            if self._reader is None:
                self._reader = PointReader(self._directory)
                deque(itertools.islice(self._reader, self._read), maxlen=0)
            batch = list(itertools.islice(self._reader, _REPORTS_IN_A_CALL))
            self._read += len(batch)
        return [point for points in batch for point in points]

    def _call(self, method: str, *arguments: Any) -> None:
        """Returns once the tracker has taken it, and that is on record."""
        assert self._host
        assert self._host.stdin
        assert self._host.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, *arguments]), file=self._host.stdin, flush=True)
        answer = json.loads(self._host.stdout.readline() or '{"error": "its process has died"}')
        if "error" in answer:
            raise ChildProcessError(answer["error"])
        with self._lock:
            if answer["address"]["id"] != self._record.address.get("id"):
                self._read = 0  # a new tracked run gets all the reports
            self._record = _Record(**answer, reports=self._read, ended=method == "end")
            self._save()

    def _save(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        write_atomically(self._path, self._record.model_dump_json(indent=2).encode())

    def _count_reports(self) -> int:
        return sum(1 for _ in self._directory.read_reports())

    def _warn(self, error: Exception) -> None:
        problem = re.sub(r"://[^/\s]*@", "://", str(error)).strip().partition("\n")[0][:300]
        if not self._closed and problem != self._problem:
            self._problem, log = problem, self._directory.log_path(self._tracker)
            logger.warning(
                "%s has failed, which does not affect training: %s (see %s)",
                *(self._tracker, printable(problem), log),
            )
