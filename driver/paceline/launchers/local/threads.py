"""`num_workers: 0`: every role is a thread of this process, where breakpoints work."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO

from paceline.launchers.base import BaseLauncher
from paceline.launchers.host import RoleHost, torch_settings_kept
from paceline.launchers.protocol import Event, Gone
from paceline.launchers.roles import RoleSpec
from paceline.system.directory import AnyPath
from paceline_core.roles.role import Peers
from paceline_core.rpc.transport import LOOPBACK
from paceline_core.seeds import globals_kept


class ThreadLauncher(BaseLauncher):
    _HOW_ENDED = "abandoned"

    def __init__(self, log_path: Callable[[str], AnyPath]) -> None:
        super().__init__(log_path)
        self._told: queue.SimpleQueue[tuple[RoleSpec, Event | Gone]] = queue.SimpleQueue()
        self._hosts: dict[str, RoleHost] = {}
        self._borrowed = contextlib.ExitStack()
        # This imports torch too. Two threads that do so at once can deadlock.
        self._borrowed.enter_context(torch_settings_kept())
        self._borrowed.enter_context(globals_kept())

    def connect(self, name: str, peers: Peers) -> None:
        self._hosts[name].connect(peers)

    def close(self) -> None:
        with self._borrowed:
            super().close()

    def _start(self, specs: Sequence[RoleSpec]) -> None:
        for spec in specs:
            log = self._logs[spec.name].open("a", encoding="utf-8", errors="backslashreplace")
            host = RoleHost(spec, LOOPBACK, log, partial(self._tell, spec), own_process=False)
            self._hosts[spec.name] = host
            # A daemon, since nothing can end a thread whose env never returns.
            threading.Thread(None, self._live, spec.name, (spec, host, log), daemon=True).start()

    def _events(self, timeout_s: float) -> list[Event | Gone]:
        told = []
        with contextlib.suppress(queue.Empty):
            told.append(self._told.get(timeout=timeout_s))
            while True:
                told.append(self._told.get_nowait())
        return [event for spec, event in told if self._specs.get(spec.name) is spec]

    def _stop(self, name: str) -> None:
        if host := self._hosts.get(name):
            host.stop()
        else:  # its start has failed
            self.kill([name])

    def _release(self, names: Sequence[str]) -> None:
        for name in names:
            if host := self._hosts.pop(name, None):
                host.abandon()

    def _live(self, spec: RoleSpec, host: RoleHost, log: IO[str]) -> None:
        with contextlib.suppress(OSError), log:
            host.live()
        self._tell(spec, Gone(spec.name))

    def _tell(self, spec: RoleSpec, event: Event | Gone) -> None:
        self._told.put((spec, event))
