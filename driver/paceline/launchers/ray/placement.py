"""What each role asks of a Ray cluster, and the placement groups that reserve it.

An actor that Ray has no resources for looks just like one that is slow to start. A placement group
tells the two apart, and lets an autoscaler see the demand.
"""

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from paceline.launchers.protocol import Waiting
from paceline.launchers.roles import RoleSpec

Resources = Mapping[str, float]

_SHORTAGE_NOTICE_S = 3.0
_PLACEMENT_ORDER = {"learner": 0, "shard": 1, "evaluator": 2, "worker": 3}


def cpu_share(roles: int, cluster: Resources) -> float:
    """One CPU for each role, or less so that all fit. A cluster with none yet has to grow."""
    cpus = cluster.get("CPU", 0)
    return math.floor(1000 / math.ceil(roles / cpus)) / 1000 if cpus else 1


def needs_of(spec: RoleSpec, cpus: float, cluster: Resources) -> dict[str, float]:
    """The user's resources, laid over `cpus` and the learner's GPU."""
    settings = spec.plan.settings
    device = settings.compute.device
    wants_gpu = device == "cuda" or (device == "auto" and cluster.get("GPU", 0) >= 1)
    needs = {"CPU": cpus, "GPU": int(wants_gpu and spec.kind == "learner")}
    needs |= getattr(settings.launch, _key_of(spec))
    return {name: amount for name, amount in needs.items() if amount}


def explain_shortage(spec: RoleSpec, needs: Resources, nodes: Sequence[Resources]) -> str:
    """Why a role cannot be placed. `nodes` has each node's total resources, taken or not."""
    most = {name: max((node.get(name, 0) for node in nodes), default=0) for name in needs}
    if short := {name: most[name] for name in needs if most[name] < needs[name]}:
        why = f"no node has more than {_listed(short)}"
    elif any(all(node.get(name, 0) >= needs[name] for name in needs) for node in nodes):
        why = "the nodes have too little of that free"
    else:
        why = "no one node has all of that"
    return f"it needs {_listed(needs)}, and {why}; add a node, or change {_key_of(spec)}"


def _key_of(spec: RoleSpec) -> str:
    return "worker_resources" if spec.has_envs else f"{spec.kind}_resources"


def _listed(resources: Resources) -> str:
    return "{" + ", ".join(f"{name}: {amount:g}" for name, amount in resources.items()) + "}"


@dataclass(eq=False)
class Request:
    """A reservation for roles of one kind, which get different nodes as far as there are any."""

    specs: list[RoleSpec]
    needs: Resources
    ready: Any = None  # an object of Ray's, from when it is asked
    told_at: float = 0.0
    lacking: bool = False

    @property
    def rank(self) -> int:
        """The evaluator goes before the workers, but holds them up only for a moment."""
        kind = self.specs[0].kind
        return _PLACEMENT_ORDER["worker" if kind == "evaluator" and self.lacking else kind]


class PlacementGroups:
    """Reserves resources for roles, before their actors are made."""

    def __init__(self) -> None:
        self._open: list[Request] = []
        self._groups: dict[str, Any] = {}  # by role

    def request(self, requests: Sequence[Request]) -> None:
        self._open += requests
        self._ask()

    @property
    def waitables(self) -> list[Any]:
        return [request.ready for request in self._open if request.ready is not None]

    def granted(self, done: Collection[Any]) -> Iterator[tuple[RoleSpec, Resources, Any]]:
        """The roles whose reservation is among `done`, with the scheduling strategy to use it."""
        for request in [each for each in self._open if each.ready in done]:
            self._open.remove(request)
            for bundle, spec in enumerate(request.specs):
                group = self._groups[spec.name]
                yield spec, request.needs, PlacementGroupSchedulingStrategy(group, bundle)
        self._ask()

    def shortages(self) -> Iterator[Waiting]:
        """The roles that Ray cannot place. They are told of repeatedly, since nodes come and go."""
        now = time.monotonic()
        if due := [
            r for r in self._open if r.ready is not None and now > r.told_at + _SHORTAGE_NOTICE_S
        ]:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            for request in due:
                request.told_at, request.lacking = now, True
                for spec in request.specs:
                    yield Waiting(spec.name, explain_shortage(spec, request.needs, nodes))

    def release(self, names: Collection[str]) -> None:
        self._open = [r for r in self._open if not any(spec.name in names for spec in r.specs)]
        left = {self._groups.pop(name) for name in names if name in self._groups}
        for group in left - set(self._groups.values()):
            ray.util.remove_placement_group(group)

    def _ask(self) -> None:
        """Asks kind after kind, or a later one could take the only node that suits an earlier."""
        first = min((request.rank for request in self._open), default=0)
        for request in self._open:
            if request.ready is None and request.rank == first:
                bundles = [dict(request.needs) for _ in request.specs]
                group = ray.util.placement_group(bundles, strategy="SPREAD")
                self._groups |= {spec.name: group for spec in request.specs}
                request.ready, request.told_at = group.ready(), time.monotonic()
