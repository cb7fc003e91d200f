"""`num_workers: 0`: every role is a thread of this process, where breakpoints work."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from paceline.launchers.host import RoleHost
from paceline.launchers.protocol import STOP_GRACE_S, Event
from paceline.roles import RoleSpec
from paceline_core.role import Peers
from paceline_core.rpc import LOOPBACK


class ThreadLauncher:
    def __init__(self, log_path: Callable[[str], Path]) -> None:
        self._log_path = log_path
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._roles: dict[str, tuple[RoleHost, threading.Thread]] = {}

    def start(self, specs: Sequence[RoleSpec]) -> None:
        import torch  # noqa: F401  (two threads that import it at once can deadlock)

        for spec in specs:
            log = self._log_path(spec.name).open("a", encoding="utf-8", errors="backslashreplace")
            host = RoleHost(spec, LOOPBACK, log, self._events.put)
            # A daemon, since nothing can end a thread whose env never returns.
            thread = threading.Thread(None, _live, spec.name, (host, log.close), daemon=True)
            self._roles[spec.name] = host, thread
            thread.start()

    def connect(self, name: str, peers: Peers) -> None:
        self._roles[name][0].connect(peers)

    def poll(self, timeout_s: float) -> list[Event]:
        with contextlib.suppress(queue.Empty):
            return [self._events.get(timeout=timeout_s)]
        return []

    def close(self) -> None:
        for host, _ in reversed(self._roles.values()):
            host.stop()
        deadline = time.monotonic() + STOP_GRACE_S
        for _, thread in self._roles.values():
            thread.join(max(0, deadline - time.monotonic()))


def _live(host: RoleHost, close_log: Callable[[], None]) -> None:
    host.live()
    close_log()
