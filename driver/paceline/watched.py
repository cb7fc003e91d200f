"""What the supervisor knows of one role, and when that amounts to a failure."""

from dataclasses import dataclass

from paceline.launchers.protocol import Blame, Event, Failed, Placed, Ready, Waiting
from paceline.roles import RoleSpec

START_DEADLINE_S = 600.0  # for a role's first sign of life, once it has a place
_LEAST_TIMEOUT_WHILE_BUILDING_S = 60.0  # importing torch can silence a process for long


@dataclass
class Watched:
    spec: RoleSpec
    waiting: Waiting | None = None
    heard: bool = False
    ready: Ready | None = None
    silent_s: float = 0.0

    def take(self, event: Event) -> None:
        self.silent_s = 0.0
        self.waiting = event if isinstance(event, Waiting) else None
        self.heard |= not isinstance(event, Waiting | Placed)
        if isinstance(event, Ready):
            self.ready = event

    @property
    def lack(self) -> str:
        """Why there is no room for it, if there is none."""
        return self.waiting.lack if self.waiting else ""

    def failure_for_lack(self, needed_s: float) -> Failed | None:
        """When the run has been unable to go on without it for that long."""
        if self.waiting and self.waiting.shares_too_large:
            cause = "the cluster has lost CPUs, and the rest must be shared anew"
            return Failed(self.spec.name, cause, Blame.LOST_PEER)
        if needed_s <= (most := self.spec.plan.settings.launch.placement_timeout_s):
            return None
        cause = f"Ray had no room for it in placement_timeout_s={most:g}: {self.lack}"
        return Failed(self.spec.name, cause, Blame.FATAL)

    @property
    def silence(self) -> Failed | None:
        spec, timeout_s = self.spec, self.spec.timeout_s
        if not self.heard:
            late = self.silent_s > START_DEADLINE_S and not self.waiting
            return (
                Failed(spec.name, f"it did not start in {START_DEADLINE_S:g} s") if late else None
            )
        if self.ready is None:
            timeout_s = max(timeout_s, _LEAST_TIMEOUT_WHILE_BUILDING_S)
        if self.silent_s <= timeout_s + 2 * spec.beat_s:
            return None
        how, key = (
            ("frozen, or in one call to an env,", "env") if spec.has_envs else ("frozen", "role")
        )
        return Failed(spec.name, f"it was {how} for over {timeout_s:g} s; see {key}_timeout_s")
