"""The `local` launcher: one process for each role, on this machine and on loopback."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait

from paceline.launchers.base import Launcher
from paceline.launchers.protocol import Event, Gone
from paceline.launchers.roles import RoleSpec
from paceline.system.directory import AnyPath
from paceline.system.forks import Fork, next_fork_server
from paceline_core.roles.role import Peers


class LocalLauncher(Launcher):
    """Forks each role from one fork server."""

    def __init__(self, log_path: Callable[[str], AnyPath]) -> None:
        super().__init__(log_path)
        self._fork_server = next_fork_server()
        self._children: dict[str, Fork] = {}

    def connect(self, name: str, peers: Peers) -> None:
        self._send(name, peers)

    def close(self) -> None:
        with contextlib.closing(self._fork_server):
            super().close()

    def _start(self, specs: Sequence[RoleSpec]) -> None:
        if not self._fork_server.is_alive:
            self._fork_server.close()
            self._fork_server = next_fork_server()
        # The others need not wait for the import of torch.
        for with_torch in (False, True):
            alike = [spec for spec in specs if spec.needs_torch == with_torch]
            for spec in alike:
                with self._logs[spec.name].open("ab") as log:
                    self._children[spec.name] = self._fork_server.fork(log.fileno(), with_torch)
            for spec in alike:
                self._send(spec.name, spec)

    def _events(self, timeout_s: float) -> list[Event]:
        wait([each for child in self._children.values() for each in child.waitables], timeout_s)
        events: list[Event] = []
        for name, child in self._children.items():
            messages, ending = child.receive()
            events += map(pickle.loads, messages)
            events += [Gone(name, f"its process {ending}", ending.code)] if ending else []
        return events

    def _stop(self, name: str) -> None:
        self._send(name, None)
        if name not in self._children:  # its start has failed
            self.kill([name])

    def _release(self, names: Sequence[str]) -> None:
        for name in names:
            if child := self._children.pop(name, None):
                child.kill()

    def _send(self, name: str, message: RoleSpec | Peers | None) -> None:
        if child := self._children.get(name):  # or it has died, as `poll` tells
            child.send(pickle.dumps(message))
