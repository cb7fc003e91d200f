"""Starts a run's roles and watches over them. Written once, above the launchers."""

import time
from collections.abc import Sequence
from typing import Any, NoReturn

from paceline.interrupts import Interrupts
from paceline.launchers.protocol import Failed, Launcher, Ready
from paceline.roles import RoleSpec
from paceline_core.errors import RunError
from paceline_core.role import Peers

START_DEADLINE_S = 600.0
_POLL_S = 0.1
_CAUSE_DEADLINE_S = 3.0


class Supervisor:
    """The failure of any role is raised as a `RunError` that names it."""

    def __init__(self, launcher: Launcher, specs: Sequence[RoleSpec]) -> None:
        self._launcher = launcher
        self._specs = specs
        self._ready: dict[str, Ready] = {}

    def start(self, interrupts: Interrupts) -> Peers | None:
        """Builds every role, then sets all to work. None if interrupted before that."""
        self._launcher.start(self._specs)
        deadline = time.monotonic() + START_DEADLINE_S
        while missing := [spec.name for spec in self._specs if spec.name not in self._ready]:
            if interrupts.first:
                return None
            if time.monotonic() > deadline:
                raise RunError(f"{', '.join(missing)} did not start in {START_DEADLINE_S:g} s")
            self.watch(_POLL_S)
        (learner,) = self._addresses("learner")
        peers = Peers(learner, self._addresses("shard"), *self._addresses("evaluator"))
        for spec in self._specs:
            self._launcher.connect(spec.name, peers)
        return peers

    @property
    def roles(self) -> list[dict[str, Any]]:
        """The roles that are up, as run.json lists them."""
        return [
            {"role": spec.kind, "index": spec.index, "host": ready.host, "pid": ready.pid}
            for spec in self._specs
            if (ready := self._ready.get(spec.name))
        ]

    def watch(self, timeout_s: float) -> None:
        if failures := self._failures(timeout_s):
            self.blame(*failures)

    def blame(self, *failures: Failed) -> NoReturn:
        """Raises for the role that failed first, and not for those that only lost touch with it."""
        known, deadline = list(failures), time.monotonic() + _CAUSE_DEADLINE_S
        while all(failure.lost_peer for failure in known) and time.monotonic() < deadline:
            known += self._failures(_POLL_S)
        culprit = min(known, key=lambda failure: failure.lost_peer)
        raise RunError(f"{culprit.name} failed: {culprit.cause}")

    def _failures(self, timeout_s: float) -> list[Failed]:
        events = self._launcher.poll(timeout_s)
        self._ready |= {event.name: event for event in events if isinstance(event, Ready)}
        return [event for event in events if isinstance(event, Failed)]

    def _addresses(self, kind: str) -> tuple[str, ...]:
        servers = [self._ready[spec.name] for spec in self._specs if spec.kind == kind]
        return tuple(server.address for server in servers if server.address)
