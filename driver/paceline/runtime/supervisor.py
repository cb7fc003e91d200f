"""Starts a run's roles and watches over them. Written once, above the launchers."""

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NoReturn

from paceline.launchers.protocol import (
    LONGEST_WATCH_S,
    Beat,
    Blame,
    Delivered,
    Event,
    Failed,
    Launcher,
    Ready,
)
from paceline.launchers.roles import RoleSpec
from paceline.metrics.server import MetricsServer
from paceline.runtime.failures import HANGS, SERVERS, Failures, RoleState
from paceline.storage.run_directory import RunDirectory
from paceline.system.interrupts import Interrupts, current_interrupts
from paceline_core.errors import RunError
from paceline_core.roles.role import Peers
from paceline_protos.v1.learner_pb2 import WorkerId

_POLL_S = 0.1
_CAUSE_DEADLINE_S = 3.0

logger = logging.getLogger("paceline")


# The roles that are up, as run.json and the metrics show them.


class RoleRegistry:
    def __init__(self, directory: RunDirectory, metrics: MetricsServer) -> None:
        self._directory = directory
        self._metrics = metrics
        metrics.interrupts = current_interrupts()

    def show(self, up: Sequence[tuple[RoleSpec, Ready]]) -> None:
        self._metrics.roles.show([spec for spec, _ in up])
        roles = [
            {"role": spec.kind, "index": spec.index, "host": ready.host, "pid": ready.pid}
            for spec, ready in up
        ]
        self._directory.write_live({"metrics_url": self._metrics.url, "roles": roles})

    def hear(self, beat: Beat) -> None:
        self._metrics.roles.hear(beat)


class RestartNeededError(Exception):
    """The learner or a shard is lost, so every role must go back to the newest checkpoint."""


class Supervisor:
    """Replaces workers and the evaluator. For all else: `RestartNeededError` or `RunError`."""

    def __init__(
        self,
        launcher: Launcher,
        specs: Sequence[RoleSpec],
        failures: Failures,
        interrupts: Interrupts,
        registry: RoleRegistry,
    ) -> None:
        self.diverged = False
        self.vacancies: list[WorkerId] = []  # for the learner to hear of, as in `DismissRequest`
        self._launcher = launcher
        self._specs = {spec.name: spec for spec in specs}
        self._roles = {spec.name: RoleState(spec) for spec in specs}
        self._failures = failures
        self._interrupts = interrupts
        self._registry = registry
        self._peers: Peers | None = None  # once the roles are at work
        self._unneeded: set[str] = set()  # the kinds of role whose work is over
        self._given_up = False
        self._watched_at = time.monotonic()
        self._lacking_s = 0.0  # for how long there has been no room for a role that is needed

    def start(self) -> Peers | None:
        """Builds every role, but for spare workers that have no room. None if interrupted."""
        self._launcher.start([role.spec for role in self._roles.values()])
        while self._lacking() or not all(role.ready or role.lack for role in self._roles.values()):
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

    def adopt(self, specs: Sequence[RoleSpec], renewed: Collection[str]) -> None:
        """Starts and ends workers to match `specs`, and replaces roles of the `renewed` kinds."""
        self._specs = {spec.name: spec for spec in specs}
        gone = [role.spec for name, role in self._roles.items() if name not in self._specs]
        fresh = [spec for spec in specs if spec.name not in self._roles or spec.kind in renewed]
        self._end([spec.name for spec in (*gone, *fresh)])
        for spec in gone:
            successor = WorkerId(index=spec.index, generation=self._failures.next_generation())
            self.vacancies.append(successor)
            self._failures.end_series(spec.name)
        self._start_anew([spec.name for spec in fresh])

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
        if "worker" in self._unneeded and self._lacking():  # the evaluator may have their room
            self._end([role.spec.name for role in self._of_kind("worker")])
        if self._given_up and not self._of_kind("learner"):  # a thread that hung would never answer
            raise RunError("the learner is lost")

    def blame(self, *failures: Failed) -> NoReturn:
        """Raises for the role that failed first, and not for those that only lost touch with it."""
        known = list(filter(self._concerns_all, failures))
        deadline = time.monotonic() + _CAUSE_DEADLINE_S
        while all(each.blame is Blame.LOST_PEER for each in known) and time.monotonic() < deadline:
            known += filter(self._concerns_all, self._poll(_POLL_S))
        culprit = min(known, key=lambda failure: failure.blame)
        self.diverged |= culprit.blame is Blame.DIVERGED
        if culprit.blame <= Blame.FATAL or self._given_up or self._interrupts.first:
            raise RunError(f"{culprit.name} failed: {culprit.cause}")
        series = HANGS if culprit.blame is Blame.HUNG else SERVERS
        self._failures.count(series, culprit, "the run restarts")
        self._registry.show([])
        raise RestartNeededError

    def end_all(self) -> None:
        self._launcher.end_all()

    def _concerns_all(self, failure: Failed) -> bool:
        return failure.blame is not Blame.OWN or not self._specs[failure.name].has_envs

    def _poll(self, timeout_s: float) -> list[Failed]:
        events, now = self._launcher.poll(timeout_s), time.monotonic()
        passed_s, self._watched_at = min(now - self._watched_at, LONGEST_WATCH_S), now
        for role in self._roles.values():
            role.silent_s += passed_s
        for event in events:
            self._take(event)
        failures = [
            e for e in events if isinstance(e, Failed) and self._matters(self._roles[e.name], e)
        ]
        failures = self._without_doubtful(failures, events)
        ending, signalled = "worker" in self._unneeded, bool(self._interrupts.first)
        for name, role in list(self._roles.items()):
            if failure := role.silence or role.hang(ending, signalled):
                del self._roles[name]
                self._launcher.kill([name])  # which also ends the calls that wait for it
                failures += [failure] if self._matters(role, failure) else []
        self._lacking_s = self._lacking_s + passed_s if (lacking := self._lacking()) else 0.0
        if lacking and (failure := lacking.failure_for_lack(self._lacking_s)):
            failures.append(failure)
        return failures

    def _without_doubtful(self, failures: list[Failed], events: Sequence[Event]) -> list[Failed]:
        """A worker whose call has failed is to blame once the learner and shards have beaten."""
        beaten = {event.name for event in events if isinstance(event, Beat)}
        beaten -= {failure.name for failure in failures}
        certain = []
        for role in self._roles.values():
            if role.lost:
                role.unheard -= beaten
            if role.lost and not role.unheard:
                lost, role.lost = replace(role.lost, blame=Blame.OWN), None
                certain += [lost] if self._matters(role, lost) else []
        for failure in failures:
            if (
                failure.blame is Blame.LOST_PEER
                and (role := self._roles[failure.name]).spec.has_envs
            ):
                servers = {name for name, spec in self._specs.items() if not spec.has_envs}
                role.lost, role.unheard = failure, servers
            else:
                certain.append(failure)
        return certain

    def _take(self, event: Event) -> None:
        role = self._roles[event.name]
        lacked, spec = role.lack, role.spec
        role.take(event)
        if role.lack and not lacked:
            logger.warning("%s waits for room: %s", spec.name, role.lack)
            if spec.kind == "worker":
                self.vacancies.append(WorkerId(index=spec.index, generation=spec.generation))
        elif lacked and not role.lack:
            logger.warning("%s has room now.", spec.name)
        if isinstance(event, Ready) and self._peers is not None:
            self._launcher.connect(event.name, self._peers)
            self._announce()
        elif isinstance(event, Beat):
            self._registry.hear(event)
        elif isinstance(event, Delivered):
            self._failures.end_series(event.name)

    def _lacking(self) -> RoleState | None:
        """A role that has no room, and that the run cannot get any further without."""
        needed = self._of_kind("learner") + self._of_kind("shard")
        sampling = "worker" not in self._unneeded
        if self._peers is None or not (sampling or self._given_up):
            needed += self._of_kind("evaluator")
        if sampling and all(role.lack for role in self._of_kind("worker")):
            needed += self._of_kind("worker")
        return next((role for role in needed if role.lack), None)

    def _matters(self, role: RoleState, failure: Failed) -> bool:
        if self._given_up:  # a learner that has only lost its shards can still give its policy
            return role.spec.kind == "learner" and failure.blame is not Blame.LOST_PEER
        return role.spec.kind not in self._unneeded or failure.blame <= Blame.FATAL

    def _replace(self, failure: Failed) -> None:
        if self._interrupts.first:
            return
        self._failures.count(failure.name, failure, "it is replaced")
        self._end([failure.name])
        self._start_anew([failure.name])

    def _start_anew(self, names: Sequence[str]) -> None:
        specs = [
            replace(self._specs[n], generation=self._failures.next_generation()) for n in names
        ]
        self._roles |= {spec.name: RoleState(spec) for spec in specs}
        self._launcher.start(specs)
        self._announce()

    def _end(self, names: Sequence[str]) -> None:
        self._launcher.end([name for name in names if self._roles.pop(name, None)])

    def _announce(self) -> None:
        if self._peers is not None:
            roles = [self._roles[name] for name in self._specs if name in self._roles]
            self._registry.show([(role.spec, role.ready) for role in roles if role.ready])

    def _of_kind(self, kind: str) -> list[RoleState]:
        return [role for role in list(self._roles.values()) if role.spec.kind == kind]

    def _addresses(self, kind: str) -> tuple[str, ...]:
        servers = [role.ready for role in self._of_kind(kind)]
        return tuple(server.address for server in servers if server and server.address)
