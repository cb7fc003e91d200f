"""The reports that a script has not read yet."""

import json
import os
import tempfile
import threading
import weakref

from paceline.storage.files import as_json
from paceline.storage.reports import Report

_MOST_IN_MEMORY = 1 << 20


class ReportQueue:
    """A queue that overflows into a temporary file, since a script may never read its reports.

    progress.jsonl would not do, as it is cut back when the run restarts.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._read = 0  # bytes
        self._closed = False
        self._changed = threading.Condition()

    def put(self, report: Report) -> None:
        with self._changed:
            self._file.seek(0, os.SEEK_END)
            self._file.write(as_json(report).encode())
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def get(self, poll_s: float) -> Report | None:
        """Waits for the oldest report. None once the queue is closed and empty."""
        with self._changed:
            while not (line := self._next_line()) and not self._closed:
                self._changed.wait(poll_s)
        return dict(json.loads(line)) if line else None

    def _next_line(self) -> bytes:
        self._file.seek(self._read)
        line = self._file.readline()
        self._read += len(line)
        if self._read == self._file.seek(0, os.SEEK_END):
            self._file.truncate(0)
            self._read = 0
        return line
