"""The `local` launcher: one process for each role, on this machine and on loopback."""

import contextlib
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from paceline.launchers.forks import Fork, next_nursery
from paceline.launchers.protocol import STOP_GRACE_S, Event, Failed
from paceline.roles import RoleSpec
from paceline_core.role import Peers


class LocalLauncher:
    def __init__(self, log_path: Callable[[str], Path]) -> None:
        self._log_path = log_path
        self._nursery = next_nursery()
        self._children: dict[str, Fork] = {}

    def start(self, specs: Sequence[RoleSpec]) -> None:
        if not self._nursery.lives:
            self._nursery.close()
            self._nursery = next_nursery()
        specs = sorted(specs, key=lambda spec: spec.needs_torch)  # the others need not wait for it
        for spec in specs:
            with self._log_path(spec.name).open("ab") as log:
                self._children[spec.name] = self._nursery.fork(log.fileno(), spec.needs_torch)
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
            if ending := child.ending():
                child.pipe.close()
                events.append(Failed(name, f"its process {ending}"))
        return events

    def end(self, names: Sequence[str], grace_s: float) -> None:
        children = [self._children.pop(name) for name in names]
        for child in reversed(children):
            child.pipe.close()
        deadline = time.monotonic() + grace_s
        for child in children:
            child.ending(deadline - time.monotonic())
            child.kill()

    def close(self) -> None:
        with contextlib.closing(self._nursery):
            self.end(list(self._children), STOP_GRACE_S)

    def _send(self, name: str, message: RoleSpec | Peers) -> None:
        with contextlib.suppress(OSError):  # it has died, as `poll` will tell
            self._children[name].pipe.send(message)
