"""The driver's side of the fork server: asks it for processes, and follows them.

It imports only the standard library, so that a fork server can be started before all else.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

# A request is one of these bytes, with the descriptors that the fork server's `_become_role` takes.
WITH_TORCH, WITHOUT_TORCH = b"t", b"-"
RECEIVED = b"A"
JOB_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGTERM  # which may be sent to every process

_DYING_S = 5.0
_ANSWER_S = 600.0  # the fork server may be importing torch from a slow disk
_LONGEST_WAIT_S = 3600.0  # in one system call
# Looking for garbage would take a quarter of the time of its imports.
_FORK_SERVER = (
    "import gc; gc.disable(); from paceline.launchers.local.fork_server import main; main()"
)


_home: ContextVar[Path] = ContextVar("home")


def keep_directory() -> None:
    """Processes that this context starts get the present directory, wherever the script goes."""
    with contextlib.suppress(OSError):  # it has been removed
        _home.set(Path.cwd())


def kept_directory() -> Path | None:
    return home if (home := _home.get(None)) and home.is_dir() else None


@dataclass(frozen=True)
class Exit:
    """How a process ended. As text, it completes a sentence about the process."""

    code: int | None  # negative for a signal; None if the fork server died before it could tell

    def __str__(self) -> str:
        if (code := self.code) is None:
            return "ended, and the fork server has died"
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"


class Fork:
    """A handle on a process that the fork server has been asked for, and may not have made yet."""

    def __init__(self, status: Connection, pipe: Connection, lifeline: Connection) -> None:
        self.pipe = pipe  # the role stops when this closes, so it cannot outlive the driver
        self._status = status
        self._lifeline = lifeline  # its watchdog's standard input
        self._heard: dict[str, int] = {}  # "pid" and "exit_code", as they come on `status`
        self._has_hung_up = False

    @property
    def waitables(self) -> list[Connection]:
        """One of these can be read when `receive` has something new."""
        ends = [self._status] if self._has_hung_up else [self._status, self.pipe]
        return [each for each in ends if not each.closed]

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # it has died, as `wait` will tell
            self.pipe.send_bytes(message)

    def receive(self) -> tuple[list[bytes], Exit | None]:
        """The messages that it has sent, and its exit if it has ended. Does not block."""
        messages, ending = [], self.wait()
        try:
            while not self._has_hung_up and self.pipe.poll():
                messages.append(self.pipe.recv_bytes())
        except (EOFError, OSError):
            self._has_hung_up = True
        # One that has lost its fork server may be closing its envs. Its pipe shows when it ends.
        return messages, ending if "exit_code" in self._heard or self._has_hung_up else None

    def wait(self, timeout_s: float = 0) -> Exit | None:
        """How it ended, or None if it has not by then."""
        deadline = time.monotonic() + timeout_s
        while not self._status.closed:
            left_s = max(0, deadline - time.monotonic())
            if self._status.poll(min(left_s, _LONGEST_WAIT_S)):
                try:
                    self._heard.update([self._status.recv()])
                except (EOFError, OSError):
                    self._status.close()
            elif not left_s:
                break
        code = self._heard.get("exit_code")
        return Exit(code) if code is not None or self._status.closed else None

    def send_signal(self, number: int) -> None:
        if not self.wait() and (pid := self._heard.get("pid")):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self) -> None:
        """Kills its process group, which includes whatever its envs have started."""
        self.wait()
        if pid := self._heard.get("pid"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
            self.wait(_DYING_S)
        for connection in (self.pipe, self._status, self._lifeline):
            connection.close()


class ForkServer:
    """A fresh interpreter. Unlike multiprocessing's, it never runs the user's script."""

    def __init__(self, address: str = "127.0.0.1") -> None:
        """Its roles serve on `address`."""
        self._requests, theirs = socket.socketpair()
        self._requests.settimeout(_ANSWER_S)
        with theirs:
            self._process = subprocess.Popen(
                # -P keeps the user's files from standing in for libraries; -u keeps logs current.
                [sys.executable, "-P", "-u", "-c", _FORK_SERVER, str(theirs.fileno()), address],
                cwd=kept_directory(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the driver, which ends the run
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, output: int, with_torch: bool) -> Fork:
        """Returns once the server has the request. The process prints to descriptor `output`."""
        ours, theirs = zip(Pipe(), Pipe(), Pipe(), strict=True)
        kind = WITH_TORCH if with_torch else WITHOUT_TORCH
        answer = b""
        try:
            with contextlib.suppress(OSError):
                descriptors = [*(each.fileno() for each in theirs), output]
                socket.send_fds(self._requests, [kind], descriptors)
                # Under macOS, a socket that its sender closes while it is in flight may arrive
                # broken. multiprocessing.reduction waits for the same answer there.
                answer = self._requests.recv(1)
        finally:
            if answer != RECEIVED:  # the `Fork` will then report that the server has died
                self.close()
            for connection in theirs:
                connection.close()
        return Fork(*ours)

    def close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()


class _Prestarted(threading.local):
    """Each thread has its own, since a run closes the fork server that it was given."""

    fork_server: ForkServer | None = None


_prestarted = _Prestarted()


@contextlib.contextmanager
def prestarted_fork_server() -> Iterator[None]:
    """Starts a fork server early for `next_fork_server` to give, unless one is waiting."""
    if _prestarted.fork_server is not None:
        yield
        return
    _prestarted.fork_server = ForkServer()
    try:
        yield
    finally:
        close_prestarted_fork_server()


def take_prestarted_fork_server() -> ForkServer | None:
    """Takes it from this thread, for another to adopt."""
    fork_server, _prestarted.fork_server = _prestarted.fork_server, None
    return fork_server


@contextlib.contextmanager
def adopted_fork_server(fork_server: ForkServer | None) -> Iterator[None]:
    """Makes it the prestarted one of this thread, which has none."""
    _prestarted.fork_server = fork_server
    try:
        yield
    finally:
        close_prestarted_fork_server()


@contextlib.contextmanager
def borrowed_fork_server() -> Iterator[ForkServer]:
    """The prestarted fork server, which stays available; or else one for this block alone."""
    with prestarted_fork_server():
        _prestarted.fork_server = fork_server = next_fork_server()
        yield fork_server


def next_fork_server() -> ForkServer:
    """The prestarted fork server if it is alive, or else a new one. The caller closes it."""
    if (fork_server := _prestarted.fork_server) and fork_server.is_alive:
        _prestarted.fork_server = None
        return fork_server
    close_prestarted_fork_server()
    return ForkServer()


def close_prestarted_fork_server() -> None:
    if fork_server := take_prestarted_fork_server():
        fork_server.close()
