"""The `ray` launcher: each role is a Ray actor. Ray places and kills them, and nothing more."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from paceline.launchers.protocol import STOP_GRACE_S, Event, Failed
from paceline.launchers.ray_cluster import ray_session
from paceline.launchers.ray_host import RayHost
from paceline.roles import RoleSpec
from paceline_core.errors import RunError
from paceline_core.role import Peers


class RayLauncher:
    def __init__(self, log_path: Callable[[str], Path], address: str | None, roles: int) -> None:
        self._roles = roles
        self._private: bool | None = None  # known once it is connected
        self._log_path = log_path
        self._address = address
        self._session = contextlib.ExitStack()
        self._actors: dict[str, Any] = {}
        self._awaited: dict[Any, str] = {}  # the open call for news from each living actor

    def start(self, specs: Sequence[RoleSpec]) -> None:
        if self._private is None:
            self._private = self._session.enter_context(ray_session(self._address, self._roles))
        cluster = ray.cluster_resources()
        for spec in specs:
            options = placement(spec, self._roles, cluster)
            # The home of a private head is a stand-in.
            variables = {"HOME": str(Path.home())} if self._private else {}
            if not options["num_gpus"]:
                variables["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves unreserved GPUs in sight
            actor = ray.remote(RayHost).options(max_concurrency=3, **options)
            self._actors[spec.name] = actor.remote(spec, variables)
            self._await_news(spec.name)

    def connect(self, name: str, peers: Peers) -> None:
        self._actors[name].connect.remote(peers)

    def poll(self, timeout_s: float) -> list[Event]:
        calls = list(self._awaited)
        ray.wait(calls, timeout=timeout_s)
        events: list[Event] = []
        for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0] if calls else ():
            name = self._awaited.pop(call)
            try:
                events += self._take_news(name, call)
                self._await_news(name)
            except ray.exceptions.RayError as error:
                events.append(Failed(name, f"its Ray actor died: {error}"))
        return events

    def end(self, names: Sequence[str], grace_s: float) -> None:
        actors = {name: self._actors.pop(name) for name in names}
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

    def close(self) -> None:
        with self._session:
            self.end(list(self._actors), STOP_GRACE_S)

    def _await_news(self, name: str) -> None:
        self._awaited[self._actors[name].news.remote()] = name

    def _take_news(self, name: str, call: Any) -> list[Event]:
        events, log = ray.get(call)
        if log:
            with contextlib.suppress(OSError), self._log_path(name).open("ab") as file:
                file.write(log)
        return list(events)


def placement(spec: RoleSpec, roles: int, cluster: Mapping[str, float]) -> dict[str, Any]:
    """The Ray options of one role, given the cluster's resources."""
    device = spec.plan.settings.compute.device
    wants_gpu = spec.kind == "learner" and device != "cpu"
    has_gpu = cluster.get("GPU", 0) >= 1
    if wants_gpu and device == "cuda" and not has_gpu:
        raise RunError("device=cuda: the Ray cluster has no GPU; use auto or cpu")
    # An actor that asks for more than is left waits for ever, so a small cluster's CPUs are shared.
    cpus = cluster.get("CPU", 0)
    share = math.floor(1000 / math.ceil(roles / cpus)) / 1000 if cpus else 0
    return {
        "num_cpus": share,
        "num_gpus": int(wants_gpu and has_gpu),
        "scheduling_strategy": "SPREAD",
    }
