"""Starts a run's roles, finds those that fail and replaces them, under any launcher."""

import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import NoReturn

import grpc

from paceline.launchers.base import LONGEST_POLL_GAP_S, Launcher
from paceline.launchers.protocol import Beat, Delivered, Event, Failed, FailureKind, Ready
from paceline.launchers.roles import RoleSpec
from paceline.runtime.failures import HANGS, SERVERS, Failures, RoleState
from paceline.runtime.registry import RoleRegistry
from paceline.system.interrupts import Interrupts
from paceline_core.errors import InputError, RunError
from paceline_core.roles.addresses import VACANT, ShardAddresses
from paceline_core.roles.role import Peers
from paceline_protos.v1.learner_pb2 import WorkerId

_POLL_S = 0.1
_REBUILD_POLL_S = 0.01
_CAUSE_DEADLINE_S = 3.0  # to wait for the failure that has made other roles' calls fail
_OFFERING_S = 3.0  # for workers to give a rebuilt shard their copies

Rebuild = Callable[[int, str, float], Future[None]]  # as `Checkpointer.rebuild`

logger = logging.getLogger("paceline")


class RestartNeededError(Exception):
    """A learner is lost, or a shard for good, so every role must go back to the last checkpoint."""


class Supervisor:
    """Watches the roles of one attempt, and replaces a failed worker, evaluator or shard.

    For any other failure it raises `RestartNeededError`, or `RunError` if the run cannot go on.
    """

    def __init__(
        self,
        launcher: Launcher,
        specs: Sequence[RoleSpec],
        failures: Failures,
        interrupts: Interrupts,
        registry: RoleRegistry,
    ) -> None:
        self.diverged = False
        self.workers_to_dismiss: list[WorkerId] = []  # removed or unplaced; the learner must hear
        self.shards = ShardAddresses(())  # for the driver's own calls
        self._rebuild: Rebuild | None = None  # while a lost shard may be replaced alone
        self._rebuilding: dict[str, Future[None]] = {}  # by name
        self._launcher = launcher
        self._specs = {spec.name: spec for spec in specs}
        self._roles = {spec.name: RoleState(spec) for spec in specs}
        self._failures = failures
        self._interrupts = interrupts
        self._registry = registry
        self._peers: Peers | None = None  # once the roles are at work
        self._unneeded: set[str] = set()  # the kinds of role whose work is over
        self._given_up = False
        self._has_failed = False  # for good, so that the cause of a later failure is of no use
        self._watched_at = time.monotonic()
        self._unplaced_s = 0.0  # for how long a role that is needed has not been placed
        self._whole_s = math.inf  # since a shard was last missing

    def start(self) -> Peers | None:
        """Builds every role, but for spare workers that cannot be placed. None if interrupted."""
        self._launcher.start([role.spec for role in self._roles.values()])
        while self._unplaced() or not all(r.ready or r.shortage for r in self._roles.values()):
            if self._interrupts.first:
                return None
            self.watch(_POLL_S)
        learner, *followers = self._addresses("learner")
        self.shards.follow(peers := Peers(learner, self._addresses("shard"), tuple(followers)))
        return peers

    def connect(self, peers: Peers, rebuild: Rebuild | None = None) -> None:
        """Sets the roles to work. Without `rebuild`, a lost shard restarts the run."""
        self._rebuild = rebuild
        if rebuild:  # long enough for a silent shard to be found
            spec = self._specs["shard-0"]
            peers = replace(peers, patience_s=spec.timeout_s + 2 * spec.beat_s + _CAUSE_DEADLINE_S)
        self._announce(peers)
        self._publish_roles()

    def evaluator_address(self) -> str | None:
        """None while it is being replaced. Any thread may ask."""
        return next(iter(self._addresses("evaluator")), None)

    @property
    def needs_copies(self) -> bool:
        """Whether a worker that ended now might take a lost shard's fragments with it."""
        return VACANT in self.shards or self._whole_s < _OFFERING_S

    def adopt(self, specs: Sequence[RoleSpec], renewed: Collection[str]) -> None:
        """Starts and ends workers to match `specs`, and replaces roles of the `renewed` kinds."""
        self._specs = {spec.name: spec for spec in specs}
        gone = [role.spec for name, role in self._roles.items() if name not in self._specs]
        fresh = [spec for spec in specs if spec.name not in self._roles or spec.kind in renewed]
        self._end([spec.name for spec in (*gone, *fresh)])
        for spec in gone:
            successor = WorkerId(index=spec.index, generation=self._failures.next_generation())
            self.workers_to_dismiss.append(successor)
            self._failures.end_series(spec.name)
        self._start_fresh([spec.name for spec in fresh])

    def end_sampling(self) -> None:
        self._unneeded.add("worker")

    def give_up(self, has_failed: bool = False) -> None:
        """The run is ending early, so nothing is mended any more."""
        self._unneeded |= {"worker", "evaluator"}
        self._given_up, self._has_failed = True, has_failed
        if self._peers and self._rebuild:
            self._rebuild, self._rebuilding = None, {}
            self._announce(replace(self._peers, patience_s=0.0))

    def watch(self, timeout_s: float) -> None:
        """Waits that long at most for events, and acts on any failure."""
        failures = self._poll(min(timeout_s, _REBUILD_POLL_S) if self._rebuilding else timeout_s)
        failures += self._finish_rebuilds()
        if any(self._needs_restart(failure) for failure in failures):
            self.raise_for(*failures)
        for failure in {failure.name: failure for failure in reversed(failures)}.values():
            self._replace(failure)
        if (
            "worker" in self._unneeded and self._unplaced()
        ):  # frees their resources for the evaluator
            self._end([role.spec.name for role in self._of_kind("worker")])
        if self._given_up and "learner" not in self._roles:  # a thread that hung would never answer
            raise RunError("the learner is lost")

    def raise_for(self, *failures: Failed) -> NoReturn:
        """Raises for the role that failed first, and not for those that only lost touch with it."""
        known = list(filter(self._needs_restart, failures))
        deadline = time.monotonic() + (0 if self._has_failed else _CAUSE_DEADLINE_S)
        while time.monotonic() < deadline and all(f.kind is FailureKind.LOST_PEER for f in known):
            known += filter(self._needs_restart, self._poll(_POLL_S))
        culprit = min(known, key=lambda failure: failure.kind)
        self.diverged |= culprit.kind is FailureKind.DIVERGED
        if culprit.kind <= FailureKind.FATAL or self._given_up or self._interrupts.first:
            raise RunError(f"{culprit.name} failed: {culprit.cause}")
        series = HANGS if culprit.kind is FailureKind.HUNG else SERVERS
        self._failures.count(series, culprit, "the run restarts")
        self._registry.show([])
        raise RestartNeededError

    def _needs_restart(self, failure: Failed) -> bool:
        if failure.kind is not FailureKind.CRASHED:
            return True
        spec = self._specs[failure.name]
        if spec.kind == "shard":
            return self._rebuild is None or bool(self._interrupts.first)
        return not spec.has_envs

    def _poll(self, timeout_s: float) -> list[Failed]:
        events, now = self._launcher.poll(timeout_s), time.monotonic()
        passed_s, self._watched_at = min(now - self._watched_at, LONGEST_POLL_GAP_S), now
        self._whole_s = 0.0 if VACANT in self.shards else self._whole_s + passed_s
        for role in self._roles.values():
            role.silent_s += passed_s
        for event in events:
            self._take(event)
        failures = [
            e for e in events if isinstance(e, Failed) and self._matters(self._roles[e.name], e)
        ]
        failures = self._confirmed(failures, events)
        ending, signalled = "worker" in self._unneeded, bool(self._interrupts.first)
        for name, role in list(self._roles.items()):
            if failure := role.silence or role.hang(ending, signalled):
                del self._roles[name]
                self._launcher.kill([name])  # which also ends the calls that wait for it
                failures += [failure] if self._matters(role, failure) else []
        unplaced = self._unplaced()
        self._unplaced_s = self._unplaced_s + passed_s if unplaced else 0.0
        if unplaced and (failure := unplaced.placement_failure(self._unplaced_s)):
            if unplaced.spec.kind == "shard" and self._rebuild:  # a restart places workers last
                failure = replace(failure, kind=FailureKind.LOST_PEER)
            failures.append(failure)
        return failures

    def _confirmed(self, failures: list[Failed], events: Sequence[Event]) -> list[Failed]:
        """A worker's failed call is its own fault only once the learner and shards beat again."""
        beaten = {event.name for event in events if isinstance(event, Beat)}
        beaten -= {failure.name for failure in failures}
        certain = []
        for role in self._roles.values():
            if role.lost:
                role.unheard -= beaten
            if role.lost and not role.unheard:
                lost, role.lost = replace(role.lost, kind=FailureKind.CRASHED), None
                certain += [lost] if self._matters(role, lost) else []
        for failure in failures:
            role = self._roles[failure.name]
            if failure.kind is FailureKind.LOST_PEER and role.spec.has_envs:
                servers = {name for name, spec in self._specs.items() if not spec.has_envs}
                role.lost, role.unheard = failure, servers
            else:
                certain.append(failure)
        return certain

    def _take(self, event: Event) -> None:
        role = self._roles[event.name]
        was_short, spec = role.shortage, role.spec
        role.take(event)
        if role.shortage and not was_short:
            logger.warning("%s waits for room: %s", spec.name, role.shortage)
            if spec.kind == "worker":
                self.workers_to_dismiss.append(
                    WorkerId(index=spec.index, generation=spec.generation)
                )
        elif was_short and not role.shortage:
            logger.warning("%s has room now.", spec.name)
        if isinstance(event, Ready) and self._peers is not None:
            self._launcher.connect(event.name, self._peers)
            if spec.kind == "shard" and event.address and self._rebuild:
                patience_s = self._peers.patience_s
                self._rebuilding[spec.name] = self._rebuild(spec.index, event.address, patience_s)
            self._publish_roles()
        elif isinstance(event, Beat):
            self._registry.hear(event)
        elif isinstance(event, Delivered):
            self._failures.end_series(event.name)

    def _unplaced(self) -> RoleState | None:
        """A role that the cluster cannot place, and that the run cannot go on without."""
        needed = self._of_kind("learner") + self._of_kind("shard")
        sampling = "worker" not in self._unneeded
        if self._peers is None or not (sampling or self._given_up):
            needed += self._of_kind("evaluator")
        if sampling and all(role.shortage for role in self._of_kind("worker")):
            needed += self._of_kind("worker")
        return next((role for role in needed if role.shortage), None)

    def _matters(self, role: RoleState, failure: Failed) -> bool:
        if self._given_up:  # a learner that has only lost its shards can still give its policy
            return role.spec.name == "learner" and failure.kind is not FailureKind.LOST_PEER
        return role.spec.kind not in self._unneeded or failure.kind <= FailureKind.FATAL

    def _replace(self, failure: Failed) -> None:
        if self._interrupts.first:
            return
        is_shard = (spec := self._specs[failure.name]).kind == "shard"
        self._failures.count(spec.name, failure, "it is rebuilt" if is_shard else "it is replaced")
        self._end([spec.name])
        if is_shard:
            self._rebuilding.pop(spec.name, None)
            self._move_shard(spec.index, VACANT)
        self._start_fresh([spec.name])

    def _finish_rebuilds(self) -> list[Failed]:
        """Sends the roles to each shard that has what the log had of it."""
        failures = []
        for name in [name for name, work in self._rebuilding.items() if work.done()]:
            try:
                self._rebuilding.pop(name).result()
            except grpc.RpcError as error:
                failures.append(Failed(name, f"it failed as it was rebuilt: {error.details()}"))
            except InputError as error:  # the log is damaged
                failures.append(Failed(name, str(error), FailureKind.LOST_PEER))
            else:
                if (role := self._roles.get(name)) and role.ready and role.ready.address:
                    self._move_shard(role.spec.index, role.ready.address)
                    self._failures.note_rebuild(name)
        return failures

    def _move_shard(self, index: int, address: str) -> None:
        assert self._peers is not None
        shards = list(self._peers.shards)
        shards[index] = address
        self._announce(replace(self._peers, shards=tuple(shards)))

    def _announce(self, peers: Peers) -> None:
        self._peers = peers = replace(peers, revision=peers.revision + 1)
        self.shards.follow(peers)
        for name, role in self._roles.items():
            if role.ready:
                self._launcher.connect(name, peers)

    def _start_fresh(self, names: Sequence[str]) -> None:
        specs = [
            replace(self._specs[n], generation=self._failures.next_generation()) for n in names
        ]
        self._roles |= {spec.name: RoleState(spec) for spec in specs}
        self._launcher.start(specs)
        self._publish_roles()

    def _end(self, names: Sequence[str]) -> None:
        self._launcher.end([name for name in names if self._roles.pop(name, None)])

    def _publish_roles(self) -> None:
        if self._peers is not None:
            roles = [self._roles[name] for name in self._specs if name in self._roles]
            self._registry.show([(role.spec, role.ready) for role in roles if role.ready])

    def _of_kind(self, kind: str) -> list[RoleState]:
        return [role for role in list(self._roles.values()) if role.spec.kind == kind]

    def _addresses(self, kind: str) -> tuple[str, ...]:
        servers = [role.ready for role in self._of_kind(kind)]
        return tuple(server.address for server in servers if server and server.address)
