"""What supervision needs from a launcher."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Protocol

from paceline.roles import RoleSpec
from paceline_core.meters import Readings
from paceline_core.role import Peers

STOP_GRACE_S = 5.0  # how long roles get to close their envs, before they are killed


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
    OWN = auto()  # the role or its env broke, and a fresh one may do better
    LOST_PEER = auto()  # it failed in a call to another role, which may be the real cause


@dataclass(frozen=True)
class Failed:
    name: str
    cause: str
    blame: Blame = Blame.OWN


Event = Waiting | Placed | Ready | Beat | Delivered | Failed


class Launcher(Protocol):
    def start(self, specs: Sequence[RoleSpec]) -> None:
        """Begins to build these roles side by side. Each will be `Ready`, `Waiting` or `Failed`."""

    def connect(self, name: str, peers: Peers) -> None:
        """Sets a ready role to work."""

    def poll(self, timeout_s: float) -> list[Event]:
        """What has happened since the last call. Waits that long at the most for something to."""

    def end(self, names: Sequence[str], grace_s: float) -> None:
        """Stops these roles, kills those that take longer, and tells no more of any of them."""

    def close(self) -> None:
        """Ends every role, and all else that the launcher started, and waits until it is gone."""
