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
# Learners exchange gradients at each update, and shards should share the load on the network.
_STRATEGY_OF_GROUP = {"learner": "PACK", "shard": "SPREAD"}


def cpu_share(roles: int, cluster: Resources) -> float:
    """One CPU for each role, or less so that all fit. A cluster with none yet has to grow."""
    cpus = cluster.get("CPU", 0)
    return math.floor(1000 / math.ceil(roles / cpus)) / 1000 if cpus else 1


def is_spare(spec: RoleSpec) -> bool:
    """Whether it is a worker that `num_workers: auto` has added.

    It asks for a whole CPU. With a share, it would crowd the nodes that there are, and an
    autoscaler would see no need for more.
    """
    return spec.kind == "worker" and spec.index > 0 and spec.plan.settings.rollout.autoscales


def needs_of(spec: RoleSpec, cpus: float, cluster: Resources) -> dict[str, float]:
    """The user's resources, laid over `cpus` and a learner's GPU, which all get or none."""
    settings = spec.plan.settings
    device, has_enough = (
        settings.compute.device,
        cluster.get("GPU", 0) >= settings.compute.num_learners,
    )
    wants_gpu = device == "cuda" or (device == "auto" and has_enough)
    needs = {"CPU": cpus, "GPU": int(wants_gpu and spec.kind == "learner")}
    needs |= getattr(settings.launch, _key_of(spec))
    return {name: amount for name, amount in needs.items() if amount}


def in_groups(specs: Sequence[RoleSpec]) -> list[list[RoleSpec]]:
    """The roles that are placed together. Others are alone, so each frees its room as it ends."""
    groups: dict[str, list[RoleSpec]] = {}
    for spec in specs:
        groups.setdefault(spec.kind if spec.kind in _STRATEGY_OF_GROUP else spec.name, []).append(
            spec
        )
    return list(groups.values())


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
    """A reservation for roles of one kind."""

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
    """Reserves resources for roles, before their actors are made.

    Ray frees a group only as a whole. So a role that ends before the others of its group leaves its
    bundle to its successor, and Ray moves that bundle if its node is lost.
    """

    def __init__(self) -> None:
        self._open: list[Request] = []
        self._bundles: dict[str, tuple[Any, int]] = {}  # by role: a group, and an index in it
        self._vacant: set[str] = set()  # those of them whose role has ended

    def request(self, requests: Sequence[Request]) -> None:
        for request in requests:
            for spec in (spec for spec in request.specs if spec.name in self._vacant):
                group, _ = self._bundles[spec.name]
                self._open.append(Request([spec], request.needs, group.ready(), time.monotonic()))
            if new := [spec for spec in request.specs if spec.name not in self._vacant]:
                self._open.append(Request(new, request.needs))
            self._vacant -= {spec.name for spec in request.specs}
        self._ask()

    @property
    def waitables(self) -> list[Any]:
        return [request.ready for request in self._open if request.ready is not None]

    def granted(self, done: Collection[Any]) -> Iterator[tuple[RoleSpec, Resources, Any]]:
        """The roles whose reservation is among `done`, with the scheduling strategy to use it."""
        for request in [each for each in self._open if each.ready in done]:
            self._open.remove(request)
            for spec in request.specs:
                yield (
                    spec,
                    request.needs,
                    PlacementGroupSchedulingStrategy(*self._bundles[spec.name]),
                )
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
        for request in self._open:
            request.specs = [spec for spec in request.specs if spec.name not in names]
        self._open = [request for request in self._open if request.specs]
        self._vacant |= self._bundles.keys() & names
        used = {group for name, (group, _) in self._bundles.items() if name not in self._vacant}
        freed = [name for name in self._vacant if self._bundles[name][0] not in used]
        self._vacant.difference_update(freed)
        for group in {self._bundles.pop(name)[0] for name in freed}:
            ray.util.remove_placement_group(group)

    def _ask(self) -> None:
        """Asks kind after kind, or a later one could take the only node that suits an earlier."""
        first = min((request.rank for request in self._open), default=0)
        for request in self._open:
            if request.ready is None and request.rank == first:
                bundles = [dict(request.needs) for _ in request.specs]
                strategy = _STRATEGY_OF_GROUP.get(request.specs[0].kind, "SPREAD")
                group = ray.util.placement_group(bundles, strategy=strategy)
                self._bundles |= {spec.name: (group, at) for at, spec in enumerate(request.specs)}
                request.ready, request.told_at = group.ready(), time.monotonic()
