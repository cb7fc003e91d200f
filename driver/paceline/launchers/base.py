"""What all launchers share: their interface, stopping roles gracefully, and bounding logs."""

import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paceline.launchers.protocol import Event, Failed, Gone, Placed, Stopping, Waiting
from paceline.launchers.roles import RoleSpec
from paceline.system.directory import AnyPath
from paceline.system.exiting import LEFT_WORK_RUNNING
from paceline.system.interrupts import current_interrupts
from paceline_core.roles.role import Peers

LONGEST_POLL_GAP_S = 3.0  # after a longer gap, it was the driver that stood still
MOST_LOG_BYTES = 16 << 20
DROPPED = b"[Older output was dropped.]\n"

_POLL_S = 0.1
_TRIM_INTERVAL_S = 1.0
_NOTICE_S = 5.0
_CUT_OFF = "threads or processes that it had left running were cut off"
_GRACE_AFTER_FAILURE_S = 12.0  # longer than `orderly_exit` waits for leftover work
_GRACE_AFTER_SECOND_SIGNAL_S = 0.5  # in which the quick ones still exit in order

logger = logging.getLogger("paceline")


@dataclass
class _StoppingRole:
    spec: RoleSpec
    closing: bool = False
    waited_s: float = 0.0
    silent_s: float = 0.0


class Launcher(ABC):
    """Starts, connects, polls and ends roles. A subclass decides where they run."""

    _HOW_ENDED = "killed"

    def __init__(self, log_path: Callable[[str], AnyPath]) -> None:
        self._log_path = log_path
        self._interrupts = current_interrupts()
        self._specs: dict[str, RoleSpec] = {}  # of the roles that are started and not released
        self._logs: dict[str, AnyPath] = {}  # likewise
        self._stopping: dict[str, _StoppingRole] = {}
        self._failed: set[str] = set()
        self._successors: dict[str, RoleSpec] = {}
        self._pending: list[Event] = []
        self._polled_at = self._trimmed_at = time.monotonic()

    def start(self, specs: Sequence[RoleSpec]) -> None:
        """Begins to build these roles side by side. Each will be `Ready`, `Waiting` or `Failed`.

        One whose predecessor is still stopping waits for that, which may hold its ports or files.
        """
        later = {spec.name: spec for spec in specs if spec.name in self._stopping}
        self._successors |= later
        self._pending += map(Waiting, later)
        if now := [spec for spec in specs if spec.name not in later]:
            self._logs |= {spec.name: self._log_path(spec.name) for spec in now}
            self._specs |= {spec.name: spec for spec in now}
            self._start(now)

    @abstractmethod
    def connect(self, name: str, peers: Peers) -> None:
        """Sets a ready role to work, or tells one at work where the shards are now."""

    def poll(self, timeout_s: float) -> list[Event]:
        """What has happened since the last call. Waits up to `timeout_s` for something to."""
        gone = []
        for event in self._events(0 if self._pending else timeout_s):
            role = self._stopping.get(event.name)
            if isinstance(event, Gone):
                gone.append(event.name)
                if role is None:
                    self._pending.append(Failed(event.name, event.how))
                elif role.closing and event.how and event.exit_code != 0:
                    how = _CUT_OFF if event.exit_code == LEFT_WORK_RUNNING else event.how
                    logger.warning("As %s closed, %s; see its log.", event.name, how)
            elif role is None:
                self._pending.append(event)
                self._failed |= {event.name} if isinstance(event, Failed) else set()
            elif isinstance(event, Failed) and role.closing:
                last_line = event.cause.strip().rpartition("\n")[2]
                logger.warning("%s failed as it closed: %s", event.name, last_line)
            elif isinstance(event, Stopping):
                role.closing, role.silent_s = event.closing, 0.0
        self._forget([*gone, *self._overdue(gone)])
        if due := [name for name in self._successors if name not in self._stopping]:
            self._pending += map(Placed, due)
            self.start([self._successors.pop(name) for name in due])
        if self._polled_at > self._trimmed_at + _TRIM_INTERVAL_S:
            self._trimmed_at = self._polled_at
            for log in self._logs.values():
                _trim(log)
        events, self._pending = self._pending, []
        return events

    def end(self, names: Sequence[str]) -> None:
        """Tells these roles to exit, and reports no more of them. `poll` kills late ones."""
        for name in reversed(self._drop_pending(names)):
            if name not in self._stopping:
                self._stopping[name] = _StoppingRole(self._specs[name])
                self._stop(name)

    def kill(self, names: Sequence[str]) -> None:
        """Ends these roles at once, for when they are known not to answer."""
        self._forget(self._drop_pending(names))

    def end_all(self) -> None:
        """Ends every role, and waits until all are gone."""
        self.end([*self._specs, *self._successors])
        notice_at = time.monotonic() + _NOTICE_S
        while self._stopping:
            self.poll(_POLL_S)
            if self._stopping and time.monotonic() > notice_at:
                logger.warning("Waiting for %s to close.", ", ".join(sorted(self._stopping)))
                notice_at = float("inf")

    def close(self) -> None:
        """Ends every role, and all else that the launcher has started."""
        try:
            self.end_all()
        finally:
            self.kill(list(self._specs))

    @abstractmethod
    def _start(self, specs: Sequence[RoleSpec]) -> None: ...

    @abstractmethod
    def _events(self, timeout_s: float) -> Sequence[Event]:
        """As `poll`, but unfiltered: with `Gone`, and with the events of stopping roles."""

    @abstractmethod
    def _stop(self, name: str) -> None:
        """Asks a role to stop, without waiting. `_events` must later report it as `Gone`."""

    @abstractmethod
    def _release(self, names: Sequence[str]) -> None:
        """Kills what is left of these roles, and frees their resources."""

    def _drop_pending(self, names: Sequence[str]) -> list[str]:
        """Forgets these roles' events and successors. Returns those that are still started."""
        ended = set(names)
        self._pending = [event for event in self._pending if event.name not in ended]
        self._successors = {n: spec for n, spec in self._successors.items() if n not in ended}
        return [name for name in names if name in self._specs]

    def _overdue(self, gone: Sequence[str]) -> list[str]:
        """The stopping roles whose grace period has run out."""
        now, interrupts, overdue = time.monotonic(), self._interrupts, []
        passed_s, self._polled_at = min(now - self._polled_at, LONGEST_POLL_GAP_S), now
        for name in sorted(self._stopping.keys() - gone):
            role = self._stopping[name]
            most_s = role.spec.grace_period_s(in_full=role.closing and not interrupts.first)
            if name in self._failed:  # its simulator may be dead, and its successor is waiting
                most_s = min(most_s, _GRACE_AFTER_FAILURE_S)
            if interrupts.repeated and role.waited_s > _GRACE_AFTER_SECOND_SIGNAL_S:
                why = "a second signal came"
            elif role.silent_s > most_s:
                why = f"it got no further in {most_s:g} s"
            else:
                role.waited_s += passed_s
                role.silent_s += passed_s
                continue
            logger.warning("%s was %s before it had closed, since %s.", name, self._HOW_ENDED, why)
            overdue.append(name)
        return overdue

    def _forget(self, names: Sequence[str]) -> None:
        if names:
            self._release(names)
        for name in names:
            del self._specs[name]
            self._stopping.pop(name, None)
            self._failed.discard(name)
            _trim(self._logs.pop(name))


def _trim(log: AnyPath) -> None:
    """Cuts a log that is too long to its newest half; in place, since the role appends to it."""
    with contextlib.suppress(OSError):  # a full disk is the driver's to report
        if (size := log.stat().st_size) > MOST_LOG_BYTES:
            with log.open("r+b", buffering=0) as file:
                file.seek(size - MOST_LOG_BYTES // 2)
                newest = file.read(MOST_LOG_BYTES // 2)
                file.seek(0)
                kept = file.write(DROPPED + newest)
                file.seek(size)
                meanwhile = file.read()
                file.truncate(kept)
            with log.open("ab") as appended:
                appended.write(meanwhile[-MOST_LOG_BYTES // 4 :])
