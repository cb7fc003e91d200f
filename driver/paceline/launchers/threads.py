"""`num_workers: 0`: every role is a thread of this process, where breakpoints work."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from paceline.launchers.host import RoleHost
from paceline.launchers.protocol import STOP_GRACE_S, Event
from paceline.roles import RoleSpec
from paceline_core.role import Peers
from paceline_core.rpc import LOOPBACK


class ThreadLauncher:
    def __init__(self, log_path: Callable[[str], Path]) -> None:
        self._log_path = log_path
        self._events: queue.SimpleQueue[tuple[RoleSpec, Event]] = queue.SimpleQueue()
        self._specs: dict[str, RoleSpec] = {}  # of the roles that have not been ended
        self._roles: dict[str, tuple[RoleHost, threading.Thread]] = {}

    def start(self, specs: Sequence[RoleSpec]) -> None:
        import torch  # noqa: F401  (two threads that import it at once can deadlock)

        for spec in specs:
            log = self._log_path(spec.name).open("a", encoding="utf-8", errors="backslashreplace")
            host = RoleHost(spec, LOOPBACK, log, partial(self._tell, spec), own_process=False)
            # A daemon, since nothing can end a thread whose env never returns.
            thread = threading.Thread(None, _live, spec.name, (host, log.close), daemon=True)
            self._specs[spec.name], self._roles[spec.name] = spec, (host, thread)
            thread.start()

    def connect(self, name: str, peers: Peers) -> None:
        self._roles[name][0].connect(peers)

    def poll(self, timeout_s: float) -> list[Event]:
        told = []
        with contextlib.suppress(queue.Empty):
            told.append(self._events.get(timeout=timeout_s))
            while True:
                told.append(self._events.get_nowait())
        return [event for spec, event in told if self._specs.get(spec.name) is spec]

    def end(self, names: Sequence[str], grace_s: float) -> None:
        roles = [self._roles.pop(self._specs.pop(name).name) for name in names]
        for host, _ in reversed(roles):
            host.stop()
        deadline = time.monotonic() + grace_s
        for _, thread in roles:
            thread.join(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        self.end(list(self._roles), STOP_GRACE_S)

    def _tell(self, spec: RoleSpec, event: Event) -> None:
        self._events.put((spec, event))


def _live(host: RoleHost, close_log: Callable[[], None]) -> None:
    host.live()
    close_log()
