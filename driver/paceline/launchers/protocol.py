"""What supervision needs from a launcher."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from paceline.roles import RoleSpec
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
class Failed:
    name: str
    cause: str
    lost_peer: bool = False  # it failed in a call to another role, which may be the real cause


Event = Ready | Failed


class Launcher(Protocol):
    def start(self, specs: Sequence[RoleSpec]) -> None:
        """Begins to build these roles, side by side. Each will be `Ready`, or have `Failed`."""

    def connect(self, name: str, peers: Peers) -> None:
        """Sets a ready role to work."""

    def poll(self, timeout_s: float) -> list[Event]:
        """What has happened since the last call. Waits that long at the most for something to."""

    def close(self) -> None:
        """Ends every role, and all else that the launcher started, and waits until it is gone."""
