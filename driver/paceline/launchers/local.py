"""The `local` launcher: one process for each role, on this machine and on loopback."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

from paceline.launchers.protocol import STOP_GRACE_S, Event, Failed
from paceline.roles import RoleSpec
from paceline_core.role import Peers

# Until `finish_imports`, nothing makes garbage that is worth looking for.
_CHILD = "import gc; gc.disable(); from paceline.launchers.child import main; main()"


@dataclass
class _Child:
    process: "subprocess.Popen[bytes]"
    pipe: Connection  # the child stops when this closes, so it cannot outlive the driver


class LocalLauncher:
    """Starts fresh interpreters. Unlike multiprocessing's, they never run the user's script."""

    def __init__(self, log_path: Callable[[str], Path]) -> None:
        self._log_path = log_path
        self._children: dict[str, _Child] = {}

    def start(self, specs: Sequence[RoleSpec]) -> None:
        for spec in specs:
            self._children[spec.name] = self._spawn(spec)
        for spec in specs:
            self._send(spec.name, spec)

    def connect(self, name: str, peers: Peers) -> None:
        self._send(name, peers)

    def poll(self, timeout_s: float) -> list[Event]:
        living = {name: child for name, child in self._children.items() if not child.pipe.closed}
        wait([child.pipe for child in living.values()], timeout_s)
        events: list[Event] = []
        for name, child in living.items():
            with contextlib.suppress(EOFError, OSError):
                while child.pipe.poll():
                    events.append(child.pipe.recv())
            if (code := child.process.poll()) is not None:
                child.pipe.close()
                how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                events.append(Failed(name, f"its process {how}"))
        return events

    def end(self, names: Sequence[str], grace_s: float) -> None:
        children = [self._children.pop(name) for name in names]
        for child in reversed(children):
            child.pipe.close()
        deadline = time.monotonic() + grace_s
        for child in children:
            with child.process:  # which waits for it at the end
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.process.wait(max(0, deadline - time.monotonic()))
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.process.pid, signal.SIGKILL)  # with whatever its envs started

    def close(self) -> None:
        self.end(list(self._children), STOP_GRACE_S)

    def _spawn(self, spec: RoleSpec) -> _Child:
        ours, theirs = Pipe()
        # -P keeps the user's files from standing in for libraries; -u keeps the log current.
        command = [sys.executable, "-P", "-u", "-c", _CHILD]
        with theirs, self._log_path(spec.name).open("ab") as log:
            process = subprocess.Popen(
                [*command, spec.name, str(theirs.fileno())],
                stdin=subprocess.PIPE,  # for its watchdog
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the driver, which ends the run
            )
        return _Child(process, ours)

    def _send(self, name: str, message: RoleSpec | Peers) -> None:
        with contextlib.suppress(OSError):  # it has died, as `poll` will tell
            self._children[name].pipe.send(message)
