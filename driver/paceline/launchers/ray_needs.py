"""What each role asks of a Ray cluster, and what to say when it does not get it."""

import math
from collections.abc import Mapping, Sequence

from paceline.roles import RoleSpec

Resources = Mapping[str, float]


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


def lack_of(spec: RoleSpec, needs: Resources, nodes: Sequence[Resources]) -> str:
    """`nodes` is all that each has, taken or not."""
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
