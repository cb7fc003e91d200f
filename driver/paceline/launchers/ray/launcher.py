"""The `ray` launcher: each role is a Ray actor. Ray places and kills them, and nothing more."""

import contextlib
import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from paceline.launchers.base import Launcher
from paceline.launchers.protocol import Event, Failed, FailureKind, Gone, Placed, Waiting
from paceline.launchers.ray.actor import RayHost
from paceline.launchers.ray.cluster import ray_session
from paceline.launchers.ray.placement import (
    PlacementGroups,
    Request,
    Resources,
    cpu_share,
    in_groups,
    is_spare,
    needs_of,
)
from paceline.launchers.ray.sealing import seal
from paceline.launchers.roles import RoleSpec
from paceline.storage.run_directory import RunDirectory
from paceline.system.forks import Exit
from paceline_core.roles.role import Peers
from paceline_core.settings.groups import LaunchSettings

_KILL_S = 2.0  # for an actor to kill its role; on a lost node it never will


class RayLauncher(Launcher):
    """Reserves resources for each role, and makes a `RayHost` actor for it there."""

    def __init__(self, directory: RunDirectory, settings: LaunchSettings) -> None:
        super().__init__(directory.log_path)
        self._directory = directory
        self._settings = settings
        self._private: bool | None = None  # known once it is connected
        self._cluster: Resources = {}  # as of the learner's start
        self._roles = 0  # likewise, of those that share its CPUs
        self._cpus = 0.0  # for a role whose settings name none
        self._session = contextlib.ExitStack()
        self._reservations = PlacementGroups()
        self._actors: dict[str, Any] = {}
        self._open_calls: dict[Any, str] = {}  # the open call to each living actor
        self._first_calls: dict[str, Any] = {}  # the call for its key, until it is answered
        self._own_events: list[Event] = []

    def connect(self, name: str, peers: Peers) -> None:
        if actor := self._actors.get(name):  # or it has died, as `poll` tells
            actor.send.remote(pickle.dumps(peers))

    def close(self) -> None:
        with self._session:
            super().close()

    def _start(self, specs: Sequence[RoleSpec]) -> None:
        if self._private is None:
            session = ray_session(self._settings, len(specs), self._directory.path)
            self._private = self._session.enter_context(session)
        if any(spec.kind == "learner" for spec in specs):
            self._cluster, self._roles = (
                ray.cluster_resources(),
                sum(not is_spare(s) for s in specs),
            )
            self._cpus = 0 if self._private else cpu_share(self._roles, self._cluster)
        requests = []
        for group in in_groups(specs):
            cpus = 1 if is_spare(group[0]) and not self._private else self._cpus
            if needs := needs_of(group[0], cpus, self._cluster):
                requests.append(Request(group, needs))
                self._own_events += [Waiting(spec.name) for spec in group]
            else:
                for spec in group:
                    self._make_actor(spec, needs, "DEFAULT" if spec.kind == "learner" else "SPREAD")
        self._reservations.request(requests)

    def _events(self, timeout_s: float) -> list[Event]:
        events, self._own_events = self._own_events, []
        if self._private is None:  # Ray could not be started, and a call to it would start one
            return events
        calls = [*self._open_calls, *self._reservations.waitables]
        ray.wait(calls, timeout=0 if events else timeout_s)
        done = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0] if calls else ())
        for call in done & self._open_calls.keys():
            name = self._open_calls.pop(call)
            try:
                if self._first_calls.pop(name, None):
                    sealed = seal(pickle.dumps(self._specs[name]), ray.get(call))
                    self._open_calls[self._actors[name].begin.remote(sealed)] = name
                    continue
                told, ending = self._receive(name, call)
                events += told
                if ending:
                    events.append(Gone(name, f"its process {ending}", ending.code))
                else:
                    self._open_calls[self._actors[name].receive.remote()] = name
            except ray.exceptions.RuntimeEnvSetupError as error:
                events += [Failed(name, f"ray_runtime_env: {error}", FailureKind.FATAL), Gone(name)]
            except ray.exceptions.RayError as error:
                events.append(Gone(name, f"its Ray actor died: {error}"))
        for spec, needs, strategy in self._reservations.granted(done):
            self._make_actor(spec, needs, strategy)
            events.append(Placed(spec.name))
        if shortages := list(self._reservations.shortages()):
            too_large = cpu_share(self._roles, ray.cluster_resources()) < self._cpus
            events += [replace(each, shares_too_large=too_large) for each in shortages]
        return events

    def _stop(self, name: str) -> None:
        if name in self._actors and name not in self._first_calls:
            self._actors[name].send.remote(pickle.dumps(None))
        else:  # it has nothing to close yet
            self._own_events.append(Gone(name))

    def _release(self, names: Sequence[str]) -> None:
        self._own_events = [event for event in self._own_events if event.name not in names]
        actors = {name: self._actors.pop(name) for name in names if name in self._actors}
        calls = {call: name for call, name in self._open_calls.items() if name in actors}
        self._open_calls = {
            call: name for call, name in self._open_calls.items() if call not in calls
        }
        calls = {
            call: name for call, name in calls.items() if not self._first_calls.pop(name, None)
        }
        calls |= {actors[name].kill.remote(): name for name in calls.values()}
        if calls:
            done, _ = ray.wait(list(calls), num_returns=len(calls), timeout=_KILL_S)
            for call in filter(done.__contains__, calls):
                with contextlib.suppress(ray.exceptions.RayError):
                    self._receive(calls[call], call)
        for actor in actors.values():
            ray.kill(actor)
        self._reservations.release(names)

    def _make_actor(self, spec: RoleSpec, needs: Resources, strategy: Any) -> None:
        # The home of a private head is a stand-in.
        variables = {"HOME": str(Path.home())} if self._private else {}
        if "GPU" not in needs:
            variables["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves unreserved GPUs in sight
        others = dict(needs)
        actor = ray.remote(RayHost).options(
            num_cpus=others.pop("CPU", 0),
            num_gpus=others.pop("GPU", 0),
            memory=others.pop("memory", None),
            resources=others,
            scheduling_strategy=strategy,
            max_concurrency=3,
        )
        host: Any = actor.remote(spec.needs_torch, variables)
        self._actors[spec.name] = host
        self._first_calls[spec.name] = call = host.public_key.remote()
        self._open_calls[call] = spec.name

    def _receive(self, name: str, call: Any) -> tuple[list[Event], Exit | None]:
        """The events and the exit in an answered call. What the role printed goes to its log."""
        events, log, ending = ray.get(call)
        if log:
            with contextlib.suppress(OSError), self._log_path(name).open("ab") as file:
                file.write(log)
        return list(map(pickle.loads, events)), ending
