"""What all launchers share: seeing their roles off, and bounding their logs."""

import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paceline.launchers.protocol import (
    LONGEST_WATCH_S,
    Event,
    Failed,
    Gone,
    Leaving,
    Placed,
    Waiting,
    patience_s,
)
from paceline.launchers.roles import RoleSpec
from paceline.system.directory import AnyPath
from paceline.system.exiting import CUT_SHORT
from paceline.system.interrupts import current_interrupts

_POLL_S = 0.1
_TRIM_INTERVAL_S = 1.0
_NOTICE_S = 5.0
_AFTER_FAILURE_S = 12.0  # which leaves its stragglers their time
_AFTER_SECOND_SIGNAL_S = 0.5  # in which the quick ones still exit in order

logger = logging.getLogger("paceline")

MOST_LOG_BYTES = 16 << 20
DROPPED = b"[Older output was dropped.]\n"


@dataclass
class _Leaver:
    spec: RoleSpec
    closing: bool = False
    waited_s: float = 0.0
    silent_s: float = 0.0


class BaseLauncher(ABC):
    """A `Launcher`, once it has `connect` and the abstract methods."""

    _HOW_ENDED = "killed"

    def __init__(self, log_path: Callable[[str], AnyPath]) -> None:
        self._log_path = log_path
        self._interrupts = current_interrupts()
        self._specs: dict[str, RoleSpec] = {}  # of the roles that are started and not released
        self._logs: dict[str, AnyPath] = {}  # likewise
        self._leaving: dict[str, _Leaver] = {}
        self._failed: set[str] = set()
        self._successors: dict[str, RoleSpec] = {}
        self._untold: list[Event] = []
        self._polled_at = self._trimmed_at = time.monotonic()

    def start(self, specs: Sequence[RoleSpec]) -> None:
        later = {spec.name: spec for spec in specs if spec.name in self._leaving}
        self._successors |= later
        self._untold += map(Waiting, later)
        if now := [spec for spec in specs if spec.name not in later]:
            self._logs |= {spec.name: self._log_path(spec.name) for spec in now}
            self._specs |= {spec.name: spec for spec in now}
            self._start(now)

    def poll(self, timeout_s: float) -> list[Event]:
        gone = []
        for event in self._events(0 if self._untold else timeout_s):
            leaver = self._leaving.get(event.name)
            if isinstance(event, Gone):
                gone.append(event.name)
                if leaver is None:
                    self._untold.append(Failed(event.name, event.how))
                elif leaver.closing and (how := _unless_in_order(event.how)):
                    logger.warning("As %s closed, %s; see its log.", event.name, how)
            elif leaver is None:
                self._untold.append(event)
                self._failed |= {event.name} if isinstance(event, Failed) else set()
            elif isinstance(event, Failed) and leaver.closing:
                last_line = event.cause.strip().rpartition("\n")[2]
                logger.warning("%s failed as it closed: %s", event.name, last_line)
            elif isinstance(event, Leaving):
                leaver.closing, leaver.silent_s = event.closing, 0.0
        self._forget([*gone, *self._overdue(gone)])
        if due := [name for name in self._successors if name not in self._leaving]:
            self._untold += map(Placed, due)
            self.start([self._successors.pop(name) for name in due])
        if self._polled_at > self._trimmed_at + _TRIM_INTERVAL_S:
            self._trimmed_at = self._polled_at
            for log in self._logs.values():
                trim(log)
        events, self._untold = self._untold, []
        return events

    def end(self, names: Sequence[str]) -> None:
        for name in reversed(self._hushed(names)):
            if name not in self._leaving:
                self._leaving[name] = _Leaver(self._specs[name])
                self._stop(name)

    def kill(self, names: Sequence[str]) -> None:
        self._forget(self._hushed(names))

    def end_all(self) -> None:
        self.end([*self._specs, *self._successors])
        notice_at = time.monotonic() + _NOTICE_S
        while self._leaving:
            self.poll(_POLL_S)
            if self._leaving and time.monotonic() > notice_at:
                logger.warning("Waiting for %s to close.", ", ".join(sorted(self._leaving)))
                notice_at = float("inf")

    def close(self) -> None:
        try:
            self.end_all()
        finally:
            self.kill(list(self._specs))

    @abstractmethod
    def _start(self, specs: Sequence[RoleSpec]) -> None: ...

    @abstractmethod
    def _events(self, timeout_s: float) -> Sequence[Event | Gone]: ...

    @abstractmethod
    def _stop(self, name: str) -> None:
        """Returns at once. The role is to be `Gone` in the end."""

    @abstractmethod
    def _release(self, names: Sequence[str]) -> None:
        """Kills what is left of these roles, and frees their room."""

    def _hushed(self, names: Sequence[str]) -> list[str]:
        """Those of them that there is anything left of."""
        ended = set(names)
        self._untold = [event for event in self._untold if event.name not in ended]
        self._successors = {n: spec for n, spec in self._successors.items() if n not in ended}
        return [name for name in names if name in self._specs]

    def _overdue(self, gone: Sequence[str]) -> list[str]:
        now, interrupts, overdue = time.monotonic(), self._interrupts, []
        passed_s, self._polled_at = min(now - self._polled_at, LONGEST_WATCH_S), now
        for name in sorted(self._leaving.keys() - gone):
            leaver = self._leaving[name]
            most_s = patience_s(leaver.spec, in_full=leaver.closing and not interrupts.first)
            if name in self._failed:  # its simulator may be dead, and its successor is waiting
                most_s = min(most_s, _AFTER_FAILURE_S)
            if interrupts.repeated and leaver.waited_s > _AFTER_SECOND_SIGNAL_S:
                why = "a second signal came"
            elif leaver.silent_s > most_s:
                why = f"it got no further in {most_s:g} s"
            else:
                leaver.waited_s += passed_s
                leaver.silent_s += passed_s
                continue
            logger.warning("%s was %s before it had closed, since %s.", name, self._HOW_ENDED, why)
            overdue.append(name)
        return overdue

    def _forget(self, names: Sequence[str]) -> None:
        if names:
            self._release(names)
        for name in names:
            del self._specs[name]
            self._leaving.pop(name, None)
            self._failed.discard(name)
            trim(self._logs.pop(name))


def _unless_in_order(ending: str) -> str | None:
    if ending.endswith(f"status {CUT_SHORT}"):
        return "threads or processes that it had left running were cut off"
    return None if not ending or ending.endswith("status 0") else ending


# Keeps a role's log from filling the disk.


def trim(log: AnyPath) -> None:
    """Past the bound, only the newest half of it stays. In place, since the role appends to it."""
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
