"""The `ray` launcher: each role is a Ray actor. Ray places and kills them, and nothing more."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from paceline.launchers.protocol import STOP_GRACE_S, Blame, Event, Failed, Placed, Waiting
from paceline.launchers.ray_cluster import ray_session
from paceline.launchers.ray_host import RayHost
from paceline.launchers.ray_needs import Resources, cpu_share, needs_of
from paceline.launchers.ray_rooms import Request, Rooms
from paceline.roles import RoleSpec
from paceline.run_directory import RunDirectory
from paceline_core.role import Peers
from paceline_core.settings.launch import LaunchSettings


class RayLauncher:
    def __init__(self, directory: RunDirectory, settings: LaunchSettings) -> None:
        self._directory = directory
        self._settings = settings
        self._private: bool | None = None  # known once it is connected
        self._cluster: Resources = {}  # as of the learner's start
        self._roles = 0  # likewise
        self._cpus = 0.0  # for a role whose settings name none
        self._session = contextlib.ExitStack()
        self._rooms = Rooms()
        self._actors: dict[str, Any] = {}
        self._awaited: dict[Any, str] = {}  # the open call for news from each living actor
        self._untold: list[Event] = []

    def start(self, specs: Sequence[RoleSpec]) -> None:
        if self._private is None:
            session = ray_session(self._settings, len(specs), self._directory.path)
            self._private = self._session.enter_context(session)
        if any(spec.kind == "learner" for spec in specs):
            self._cluster, self._roles = ray.cluster_resources(), len(specs)
            self._cpus = 0 if self._private else cpu_share(len(specs), self._cluster)
        together: dict[str, list[RoleSpec]] = {}
        for spec in specs:
            together.setdefault("shards" if spec.kind == "shard" else spec.name, []).append(spec)
        requests = []
        for group in together.values():
            if needs := needs_of(group[0], self._cpus, self._cluster):
                requests.append(Request(group, needs))
                self._untold += [Waiting(spec.name) for spec in group]
            else:
                for spec in group:
                    self._make_actor(spec, needs, "SPREAD")
        self._rooms.request(requests)

    def connect(self, name: str, peers: Peers) -> None:
        self._actors[name].connect.remote(peers)

    def poll(self, timeout_s: float) -> list[Event]:
        events, self._untold = self._untold, []
        calls = [*self._awaited, *self._rooms.awaited]
        ray.wait(calls, timeout=timeout_s)
        done = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0] if calls else ())
        for call in done & self._awaited.keys():
            name = self._awaited.pop(call)
            try:
                events += self._take_news(name, call)
                self._await_news(name)
            except ray.exceptions.RuntimeEnvSetupError as error:
                events.append(Failed(name, f"ray_runtime_env: {error}", Blame.FATAL))
            except ray.exceptions.RayError as error:
                events.append(Failed(name, f"its Ray actor died: {error}"))
        for spec, needs, strategy in self._rooms.granted(done):
            self._make_actor(spec, needs, strategy)
            events.append(Placed(spec.name))
        if lacks := list(self._rooms.lacks()):
            too_large = cpu_share(self._roles, ray.cluster_resources()) < self._cpus
            events += [replace(lack, shares_too_large=too_large) for lack in lacks]
        return events

    def end(self, names: Sequence[str], grace_s: float) -> None:
        self._untold = [event for event in self._untold if event.name not in names]
        actors = {name: self._actors.pop(name) for name in names if name in self._actors}
        calls = {call: name for call, name in self._awaited.items() if name in actors}
        self._awaited = {call: name for call, name in self._awaited.items() if call not in calls}
        calls |= {actors[name].stop.remote(grace_s): name for name in calls.values()}
        if calls:
            done, _ = ray.wait(list(calls), num_returns=len(calls), timeout=grace_s + 1)
            for call in filter(done.__contains__, calls):
                with contextlib.suppress(ray.exceptions.RayError):
                    self._take_news(calls[call], call)
        for actor in actors.values():
            ray.kill(actor)
        self._rooms.release(names)

    def close(self) -> None:
        with self._session:
            self.end([*self._actors, *self._rooms.names], STOP_GRACE_S)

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
        self._actors[spec.name] = actor.remote(spec, variables)
        self._await_news(spec.name)

    def _await_news(self, name: str) -> None:
        self._awaited[self._actors[name].news.remote()] = name

    def _take_news(self, name: str, call: Any) -> list[Event]:
        events, log = ray.get(call)
        if log:
            with contextlib.suppress(OSError), self._directory.log_path(name).open("ab") as file:
                file.write(log)
        return list(events)
