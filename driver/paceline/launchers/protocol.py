"""The events by which a launcher tells the supervisor of its roles."""

from dataclasses import dataclass
from enum import IntEnum, auto

from paceline_core.roles.heartbeat import Readings


@dataclass(frozen=True)
class Event:
    name: str  # of the role


@dataclass(frozen=True)
class Ready(Event):
    """A role is built, and waits to be told its peers."""

    host: str
    pid: int
    address: str | None


@dataclass(frozen=True)
class Beat(Event):
    """A role is not frozen, and not stuck in an env."""

    readings: Readings  # since the last beat
    usage: dict[str, float]  # of its process, by Prometheus' standard names


@dataclass(frozen=True)
class Waiting(Event):
    """A role cannot start before it is `Placed`."""

    shortage: str = ""  # the resources that the cluster lacks, once that has lasted a while
    shares_too_large: bool = False  # for the cluster as it is now, so a restart may fit


class Placed(Event):
    """A role that was `Waiting` is now starting."""


class Delivered(Event):
    """A worker's first fragment is stored, or the evaluator has played its first policy."""


class FailureKind(IntEnum):
    """Of several failures at once, the kind that comes first here is taken for the cause."""

    DIVERGED = auto()  # the run is over, and its present state is not worth saving
    FATAL = auto()  # a fresh role would fail in the same way
    HUNG = auto()  # an update does not end
    CRASHED = auto()  # the role or its env broke, and a fresh one may do better
    LOST_PEER = auto()  # it failed in a call to another role, which may be the real cause


@dataclass(frozen=True)
class Failed(Event):
    """A role has raised an error, died or stopped answering."""

    cause: str
    kind: FailureKind = FailureKind.CRASHED


@dataclass(frozen=True)
class Stuck(Event):
    """The learner has been in one update for longer than its timeout. Sent with each beat."""

    seconds: float
    longest_s: float | None  # of the updates before it, if there were any
    stack: str


@dataclass(frozen=True)
class Stopping(Event):
    """A role that was told to stop has made progress, so its grace period starts again."""

    closing: bool  # or else it is still at work


@dataclass(frozen=True)
class Gone(Event):
    """A role has ended. `Launcher.poll` reports that as `Failed`, unless it was told to stop."""

    how: str = ""
    exit_code: int | None = None  # of its process, if that is known
