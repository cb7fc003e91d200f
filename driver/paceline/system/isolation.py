"""Calls a function in a short-lived process, so that it cannot change the caller's."""

import contextlib
import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from paceline.system.exiting import handle_signals
from paceline.system.forks import Fork, borrowed_fork_server, kept_directory

T = TypeVar("T")

_STANDARD_ERROR = 2
_POLL_S = 0.1
_INTERRUPTED_S = 5.0  # to clean up in, after Ctrl-C

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class Task:
    """A call for a forked process to make, in the caller's directory and environment."""

    work: bytes  # pickled, since what it imports may look at the other two
    directory: Path
    variables: dict[str, str]

    def run(self, pipe: Connection) -> None:
        handle_signals([signal.SIGINT, signal.SIGTERM], signal.default_int_handler)
        os.chdir(self.directory)
        os.environ.clear()
        os.environ.update(self.variables)
        pid, done = os.getpid(), threading.Event()
        threading.Thread(target=_interrupt_if_orphaned, args=(pipe, done), daemon=True).start()
        try:
            outcome = True, pickle.loads(self.work)()
        except BaseException as error:
            if os.getpid() != pid:  # a process that the work has forked
                raise
            outcome = False, error
        done.set()
        with contextlib.suppress(OSError):  # the caller has gone
            pipe.send(outcome)


def _interrupt_if_orphaned(pipe: Connection, done: threading.Event) -> None:
    """Interrupts the work if the caller has gone, since a killed caller cannot do that."""
    with contextlib.suppress(OSError):
        pipe.poll(None)
    if not done.is_set():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def run_isolated(work: Callable[[], T], timeout_s: float) -> T:
    """Returns or raises what `work` does, once its process has ended. All three are pickled.

    Raises `ChildProcessError` if the process dies, and `TimeoutError` if it has to be killed.
    """
    task = Task(pickle.dumps(work), kept_directory() or Path.cwd(), _environment())
    with borrowed_fork_server() as fork_server:
        fork = fork_server.fork(_STANDARD_ERROR, with_torch=False)
        try:
            fork.send(pickle.dumps(task))
            outcome = _outcome(fork, timeout_s)
            if not fork.wait(timeout_s):
                logger.warning("A helper process was killed: it did not exit in %g s.", timeout_s)
        except KeyboardInterrupt:
            fork.send_signal(signal.SIGINT)
            fork.wait(_INTERRUPTED_S)
            raise
        finally:
            fork.kill()
    returned, value = pickle.loads(outcome)
    if not returned:
        raise value
    result: T = value
    return result


def _environment() -> dict[str, str]:
    """Work that uses Ray must find the one that the caller has joined, and not start another."""
    ray = sys.modules.get("ray")
    joined = ray and ray.is_initialized() and ray.get_runtime_context().gcs_address
    return {**os.environ, "RAY_ADDRESS": joined} if joined else dict(os.environ)


def _outcome(fork: Fork, timeout_s: float) -> bytes:
    """A process that the work has forked may hold the pipe open, so the exit is looked for too."""
    deadline = time.monotonic() + timeout_s
    with contextlib.suppress(EOFError, ConnectionError):
        while not (fork.pipe.poll(_POLL_S) or fork.wait() or time.monotonic() > deadline):
            pass
        if fork.pipe.poll():
            return fork.pipe.recv_bytes()
    if ending := fork.wait(deadline - time.monotonic()):
        raise ChildProcessError(f"its process {ending}")
    raise TimeoutError(f"it took over {timeout_s:g} s")
