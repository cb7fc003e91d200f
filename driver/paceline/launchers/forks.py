"""The driver's side of the nursery: asks it for processes, and follows them.

It imports only the standard library, so that a nursery can be started before all else.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

# A request is one of these bytes, with the descriptors that the nursery's `_become_role` takes.
WITH_TORCH, WITHOUT_TORCH = b"t", b"-"

_DYING_S = 5.0
# Looking for garbage would take a quarter of the time of its imports.
_NURSERY = "import gc; gc.disable(); from paceline.launchers.nursery import main; main()"


class Fork:
    """A role's process, from before it exists."""

    def __init__(self, status: Connection, pipe: Connection, lifeline: Connection) -> None:
        self.pipe = pipe  # the role stops when this closes, so it cannot outlive the driver
        self._status = status
        self._lifeline = lifeline  # its watchdog's standard input
        self._heard: dict[str, int] = {}

    def ending(self, timeout_s: float = 0) -> str | None:
        """How it ended, or None if it has not by then."""
        deadline = time.monotonic() + timeout_s
        while not self._status.closed and self._status.poll(max(0, deadline - time.monotonic())):
            try:
                self._heard.update([self._status.recv()])
            except (EOFError, OSError):
                self._status.close()
        if (code := self._heard.get("exit_code")) is None:
            return "was orphaned, since the nursery has died" if self._status.closed else None
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"

    def kill(self) -> None:
        """With whatever its envs started."""
        self.ending()
        if pid := self._heard.get("pid"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
            self.ending(_DYING_S)
        for connection in (self.pipe, self._status, self._lifeline):
            connection.close()


class Nursery:
    """A fresh interpreter. Unlike multiprocessing's, it never runs the user's script."""

    def __init__(self) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -P keeps the user's files from standing in for libraries; -u keeps logs current.
                [sys.executable, "-P", "-u", "-c", _NURSERY, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the driver, which ends the run
            )

    @property
    def lives(self) -> bool:
        return self._process.poll() is None

    def fork(self, log_path: Path, with_torch: bool) -> Fork:
        """Returns at once."""
        ours, theirs = zip(Pipe(), Pipe(), Pipe(), strict=True)
        kind = WITH_TORCH if with_torch else WITHOUT_TORCH
        # If it has died, the fork will tell.
        with log_path.open("ab") as log, contextlib.suppress(ConnectionError):
            descriptors = [*(each.fileno() for each in theirs), log.fileno()]
            socket.send_fds(self._requests, [kind], descriptors)
        for connection in theirs:
            connection.close()
        return Fork(*ours)

    def close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()


_started_ahead: list[Nursery] = []


@contextlib.contextmanager
def nursery_ahead() -> Iterator[None]:
    """Starts one for `next_nursery` to give."""
    _started_ahead.append(Nursery())
    try:
        yield
    finally:
        drop_nursery_ahead()


def next_nursery() -> Nursery:
    return _started_ahead.pop() if _started_ahead else Nursery()


def drop_nursery_ahead() -> None:
    while _started_ahead:
        _started_ahead.pop().close()
