"""Starts a run's roles and watches over them. Written once, above the launchers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from paceline.failures import SERVERS, Failures
from paceline.interrupts import Interrupts
from paceline.launchers.protocol import STOP_GRACE_S, Blame, Delivered, Failed, Launcher, Ready
from paceline.roles import RoleSpec
from paceline_core.errors import RunError
from paceline_core.role import Peers

START_DEADLINE_S = 600.0  # for a role's first sign of life
_LEAST_TIMEOUT_WHILE_BUILDING_S = 60.0  # importing torch can silence a process for long
_LONGEST_WATCH_S = 3.0  # after a longer gap it was the driver that stood still
_POLL_S = 0.1
_CAUSE_DEADLINE_S = 3.0


class RestartNeededError(Exception):
    """The learner or a shard is lost, so every role must go back to the newest checkpoint."""


@dataclass
class _Watched:
    spec: RoleSpec
    heard: bool = False
    ready: Ready | None = None
    silent_s: float = 0.0

    @property
    def silence(self) -> Failed | None:
        spec, timeout_s = self.spec, self.spec.timeout_s
        if not self.heard:
            late = self.silent_s > START_DEADLINE_S
            cause = f"it did not start in {START_DEADLINE_S:g} s"
            return Failed(spec.name, cause) if late else None
        if self.ready is None:
            timeout_s = max(timeout_s, _LEAST_TIMEOUT_WHILE_BUILDING_S)
        if self.silent_s <= timeout_s + 2 * spec.beat_s:
            return None
        how, key = (
            ("frozen, or in one call to an env,", "env") if spec.has_envs else ("frozen", "role")
        )
        return Failed(spec.name, f"it was {how} for over {timeout_s:g} s; see {key}_timeout_s")


class Supervisor:
    """Replaces workers and the evaluator. For all else: `RestartNeededError` or `RunError`."""

    def __init__(
        self,
        launcher: Launcher,
        specs: Sequence[RoleSpec],
        failures: Failures,
        interrupts: Interrupts,
        show_roles: Callable[[list[dict[str, Any]]], None],
    ) -> None:
        self.diverged = False
        self._launcher = launcher
        self._specs = {spec.name: spec for spec in specs}
        self._roles = {spec.name: _Watched(spec) for spec in specs}
        self._failures = failures
        self._interrupts = interrupts
        self._show_roles = show_roles
        self._peers: Peers | None = None  # once the roles are at work
        self._unneeded: set[str] = set()  # the kinds of role whose work is over
        self._given_up = False
        self._watched_at = time.monotonic()

    def start(self) -> Peers | None:
        """Builds every role. None if interrupted before that."""
        self._launcher.start([role.spec for role in self._roles.values()])
        while not all(role.ready for role in self._roles.values()):
            if self._interrupts.first:
                return None
            self.watch(_POLL_S)
        (learner,) = self._addresses("learner")
        return Peers(learner, self._addresses("shard"))

    def connect(self, peers: Peers) -> None:
        """Sets the roles to work."""
        self._peers = peers
        for name, role in self._roles.items():
            if role.ready:
                self._launcher.connect(name, peers)
        self._announce()

    def evaluator_address(self) -> str | None:
        """None while it is being replaced. Any thread may ask."""
        return next(iter(self._addresses("evaluator")), None)

    def end_sampling(self) -> None:
        self._unneeded.add("worker")

    def give_up(self) -> None:
        """The run is ending early, so nothing is mended any more."""
        self._unneeded |= {"worker", "evaluator"}
        self._given_up = True

    def watch(self, timeout_s: float) -> None:
        failures = self._poll(timeout_s)
        if any(self._concerns_all(failure) for failure in failures):
            self.blame(*failures)
        for failure in {failure.name: failure for failure in reversed(failures)}.values():
            self._replace(failure)

    def blame(self, *failures: Failed) -> NoReturn:
        """Raises for the role that failed first, and not for those that only lost touch with it."""
        known, deadline = (
            list(filter(self._concerns_all, failures)),
            time.monotonic() + _CAUSE_DEADLINE_S,
        )
        while all(each.blame is Blame.LOST_PEER for each in known) and time.monotonic() < deadline:
            known += filter(self._concerns_all, self._poll(_POLL_S))
        culprit = min(known, key=lambda failure: failure.blame)
        self.diverged |= culprit.blame is Blame.DIVERGED
        if culprit.blame <= Blame.FATAL or self._given_up or self._interrupts.first:
            raise RunError(f"{culprit.name} failed: {culprit.cause}")
        self._failures.count(SERVERS, culprit, "the run restarts")
        self._show_roles([])
        raise RestartNeededError

    def end_all(self) -> None:
        self._launcher.end(list(self._roles), STOP_GRACE_S)

    def _concerns_all(self, failure: Failed) -> bool:
        return failure.blame is not Blame.OWN or not self._specs[failure.name].has_envs

    def _poll(self, timeout_s: float) -> list[Failed]:
        events, now = self._launcher.poll(timeout_s), time.monotonic()
        for role in self._roles.values():
            role.silent_s += min(now - self._watched_at, _LONGEST_WATCH_S)
        self._watched_at, failures = now, []
        for event in events:
            role = self._roles[event.name]
            role.heard, role.silent_s = True, 0.0
            if isinstance(event, Ready):
                role.ready = event
                if self._peers is not None:
                    self._launcher.connect(event.name, self._peers)
                    self._announce()
            elif isinstance(event, Delivered):
                self._failures.end_series(event.name)
            elif isinstance(event, Failed) and self._matters(role, event):
                failures.append(event)
        for role in list(self._roles.values()):
            if silence := role.silence:
                self._end(role.spec.name, grace_s=0)  # which also ends the calls that wait for it
                failures += [silence] if self._matters(role, silence) else []
        return failures

    def _matters(self, role: _Watched, failure: Failed) -> bool:
        return role.spec.kind not in self._unneeded or (
            failure.blame <= Blame.FATAL and not self._given_up
        )

    def _replace(self, failure: Failed) -> None:
        if self._interrupts.first:
            return
        self._failures.count(failure.name, failure, "it is replaced")
        self._end(failure.name, STOP_GRACE_S)
        spec = replace(self._specs[failure.name], generation=self._failures.next_generation())
        self._roles[spec.name] = _Watched(spec)
        self._launcher.start([spec])
        self._announce()

    def _end(self, name: str, grace_s: float) -> None:
        if self._roles.pop(name, None):
            self._launcher.end([name], grace_s)

    def _announce(self) -> None:
        """The roles that are up, as run.json lists them."""
        if self._peers is None:
            return
        up = [(spec, self._roles.get(name)) for name, spec in self._specs.items()]
        self._show_roles(
            [
                {"role": spec.kind, "index": spec.index, "host": ready.host, "pid": ready.pid}
                for spec, role in up
                if role and (ready := role.ready)
            ]
        )

    def _addresses(self, kind: str) -> tuple[str, ...]:
        servers = [role.ready for role in list(self._roles.values()) if role.spec.kind == kind]
        return tuple(server.address for server in servers if server and server.address)
