"""What supervision needs from a launcher."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Protocol

from paceline.launchers.roles import RoleSpec
from paceline_core.roles.heartbeat import Readings
from paceline_core.roles.role import Peers

LONGEST_WATCH_S = 3.0  # after a longer gap between two polls, it was the driver that stood still

_LEAST_PATIENCE_S = 5.0
_SHORT_PATIENCE_S = 20.0  # within the 30 s that schedulers usually allow


@dataclass(frozen=True)
class Ready:
    """A role is built, and waits to be told its peers."""

    name: str
    host: str
    pid: int
    address: str | None


@dataclass(frozen=True)
class Beat:
    """A role is not frozen, and not stuck in an env."""

    name: str
    readings: Readings  # since the last beat
    usage: dict[str, float]  # of its process, by Prometheus' standard names


@dataclass(frozen=True)
class Waiting:
    """A role cannot start before it is `Placed`."""

    name: str
    lack: str = ""  # why there is no room for it, once that is no passing state
    shares_too_large: bool = False  # for the cluster as it is now, so a restart may make room


@dataclass(frozen=True)
class Placed:
    name: str


@dataclass(frozen=True)
class Delivered:
    """A worker's first fragment is stored, or the evaluator has played its first policy."""

    name: str


class Blame(IntEnum):
    """What a failure says, from the most telling to the least."""

    DIVERGED = auto()  # the run is over, and its present state is not worth saving
    FATAL = auto()  # a fresh role would fail in the same way
    HUNG = auto()  # an update does not end
    OWN = auto()  # the role or its env broke, and a fresh one may do better
    LOST_PEER = auto()  # it failed in a call to another role, which may be the real cause


@dataclass(frozen=True)
class Failed:
    name: str
    cause: str
    blame: Blame = Blame.OWN


@dataclass(frozen=True)
class Stuck:
    """The learner has been in one update for longer than its timeout. Told with each beat."""

    name: str
    seconds: float
    longest_s: float | None  # of the updates before it, if there were any
    stack: str


@dataclass(frozen=True)
class Leaving:
    """A role that was told to stop has got further."""

    name: str
    closing: bool  # or else it is still at work


@dataclass(frozen=True)
class Gone:
    """For the launcher itself, which makes a failure of it unless the role was told to stop."""

    name: str
    how: str = ""


Event = Waiting | Placed | Ready | Beat | Stuck | Delivered | Failed | Leaving


class Launcher(Protocol):
    def start(self, specs: Sequence[RoleSpec]) -> None:
        """Begins to build these roles side by side. Each will be `Ready`, `Waiting` or `Failed`.

        One whose predecessor is still leaving waits for that, which may hold its ports or files.
        """

    def connect(self, name: str, peers: Peers) -> None:
        """Sets a ready role to work."""

    def poll(self, timeout_s: float) -> list[Event]:
        """What has happened since the last call. Waits that long at the most for something to."""

    def end(self, names: Sequence[str]) -> None:
        """Tells these roles to exit, and tells no more of them. `poll` kills one that does not."""

    def kill(self, names: Sequence[str]) -> None:
        """As `end`, at once, for roles that are known not to answer."""

    def end_all(self) -> None:
        """Waits until they are gone."""

    def close(self) -> None:
        """Ends every role, and all else that the launcher started, and waits until it is gone."""


def patience_s(spec: RoleSpec, in_full: bool) -> float:
    """For how long a role that was told to stop may get no further."""
    full_s = max(spec.timeout_s, _LEAST_PATIENCE_S)
    return full_s if in_full else min(full_s, _SHORT_PATIENCE_S)
