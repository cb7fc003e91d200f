"""When a role counts as failed, and when the run gives up on restarting it."""

import logging
import math
import re
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from paceline.launchers.protocol import Event, Failed, FailureKind, Placed, Ready, Stuck, Waiting
from paceline.launchers.roles import RoleSpec
from paceline_core.errors import RunError

_START_S = 600.0  # for a role's first sign of life, once it has a place
_LEAST_TIMEOUT_WHILE_BUILDING_S = 60.0  # importing torch can silence a process for long
_SLACK_FOR_UPDATES = 10

SERVERS = "the learner and shards"  # which restart together, and so have one series of failures
HANGS = "hung updates"  # workers sample on meanwhile, so only a checkpoint ends this series

logger = logging.getLogger("paceline")


@dataclass
class RoleState:
    """What the supervisor knows of one role, and when that amounts to a failure."""

    spec: RoleSpec
    waiting: Waiting | None = None
    heard: bool = False
    ready: Ready | None = None
    silent_s: float = 0.0
    stuck: Stuck | None = None
    lost: Failed | None = None  # its failed call to the learner or a shard, which may be the cause
    unheard: set[str] = field(default_factory=set)  # those of them with no beat since then

    def take(self, event: Event) -> None:
        self.silent_s = 0.0
        self.waiting = event if isinstance(event, Waiting) else None
        self.stuck = event if isinstance(event, Stuck) else None
        self.heard |= not isinstance(event, Waiting | Placed)
        if isinstance(event, Ready):
            self.ready = event

    @property
    def shortage(self) -> str:
        """Why the cluster cannot place it, if it cannot."""
        return self.waiting.shortage if self.waiting else ""

    def placement_failure(self, needed_s: float) -> Failed | None:
        """Its failure, if any, once the run has waited `needed_s` for it to be placed."""
        if self.waiting and self.waiting.shares_too_large:
            cause = "the cluster has lost CPUs, and the rest must be shared anew"
            return Failed(self.spec.name, cause, FailureKind.LOST_PEER)
        if needed_s <= (most := self.spec.plan.settings.launch.placement_timeout_s):
            return None
        cause = f"Ray had no room for it in placement_timeout_s={most:g}: {self.shortage}"
        return Failed(self.spec.name, cause, FailureKind.FATAL)

    def hang(self, ending: bool, signalled: bool) -> Failed | None:
        """The learner's failure, if its update has hung.

        An update may be slow for good reasons, so it gets far longer until the run is ending.
        """
        spec, stuck = self.spec, self.stuck
        may_be_at_breakpoint = math.isinf(spec.plan.settings.env_timeout_s)
        if stuck is None or (may_be_at_breakpoint and not signalled):
            return None
        hurried = signalled or (ending and stuck.longest_s is not None)
        most_s = max(
            spec.timeout_s * (1 if hurried else _SLACK_FOR_UPDATES),
            (stuck.longest_s or 0) * _SLACK_FOR_UPDATES,
        )
        if stuck.seconds < most_s:
            return None
        cause = f"it hung in one update for over {most_s:g} s; see role_timeout_s"
        # A restart would take a run that is over back to its checkpoint.
        kind = FailureKind.FATAL if ending else FailureKind.HUNG
        return Failed(spec.name, f"\n{stuck.stack}{cause}", kind)

    @property
    def silence(self) -> Failed | None:
        """Its failure, if it has been silent for too long."""
        spec, timeout_s = self.spec, self.spec.timeout_s
        if not self.heard:
            late = self.silent_s > _START_S and not self.waiting
            return Failed(spec.name, f"it did not start in {_START_S:g} s") if late else None
        if self.ready is None:
            timeout_s = max(timeout_s, _LEAST_TIMEOUT_WHILE_BUILDING_S)
        if self.silent_s <= timeout_s + 2 * spec.beat_s:
            return None
        how, key = "frozen", "role"
        if spec.has_envs:
            how, key = "frozen, or in one call to an env, policy or callback,", "env"
        return Failed(spec.name, f"it was {how} for over {timeout_s:g} s; see {key}_timeout_s")


class Failures:
    """Counts and logs the failures that a run recovers from, and gives up after too many in a row.

    Failures in a row form a series. Each role that is replaced alone has one under its own name,
    and the others are `SERVERS` and `HANGS`.
    """

    def __init__(
        self,
        most_in_a_row: int,
        on_recovery: Callable[[], None],
        on_rebuild: Callable[[], None] = lambda: None,
    ) -> None:
        self.restarts = 0
        self.generation = 0
        self._on_recovery = on_recovery
        self._on_rebuild = on_rebuild
        self._most_in_a_row = most_in_a_row
        self._in_a_row: Counter[str] = Counter()
        self._furthest = 0
        self._shown: deque[str] = deque(maxlen=100)

    def count(self, series: str, failure: Failed, remedy: str) -> None:
        """Raises `RunError` if that is one too many."""
        self._in_a_row[series] += 1
        if (count := self._in_a_row[series]) >= self._most_in_a_row:
            why = f"\nThat is {count} failures in a row; see max_failures." if count > 1 else ""
            raise RunError(f"{failure.name} failed: {failure.cause}{why}")
        self.restarts += 1
        self._on_recovery()
        cause, kind = failure.cause, re.sub(r"0x\w+|\d+", "", failure.cause)
        if kind in self._shown:
            cause = cause.strip().rpartition("\n")[2]  # without its traceback
        else:
            self._shown.append(kind)
        logger.warning("%s failed, so %s: %s", failure.name, remedy, cause)

    def note_rebuild(self, name: str) -> None:
        self._on_rebuild()
        logger.warning("%s is rebuilt.", name)

    def end_series(self, series: str) -> None:
        del self._in_a_row[series]
        if series == SERVERS:
            del self._in_a_row[HANGS]

    def note_position(self, steps_and_updates: int) -> None:
        """Only getting further than before ends the series, or a run could fail for ever."""
        if steps_and_updates > self._furthest:
            self._furthest = steps_and_updates
            for series in [SERVERS, *(s for s in self._in_a_row if s.startswith("shard-"))]:
                del self._in_a_row[series]

    def next_generation(self) -> int:
        """A new generation gives a worker seeds and episode ids that no other has had."""
        self.generation += 1
        return self.generation
