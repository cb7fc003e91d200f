"""Tells the outside which roles are up."""

import functools
import logging
import socket
from collections.abc import Callable, Sequence

from paceline.launchers.protocol import Beat, Ready
from paceline.launchers.roles import RoleSpec
from paceline.metrics.server import MetricsServer
from paceline.planning.plan import Plan
from paceline.storage.run_directory import RunDirectory
from paceline_core.rpc.transport import LOOPBACK, join_address

logger = logging.getLogger("paceline")


class RoleRegistry:
    """Publishes the roles that are up, in run.json and the metrics; and simulators' addresses."""

    def __init__(
        self, directory: RunDirectory, metrics: MetricsServer, plan: Callable[[], Plan]
    ) -> None:
        self._plan = plan
        self._directory = directory
        self._metrics = metrics
        self._worker_hosts: dict[int, str] = {}  # by index; kept while a worker is replaced
        self._external: dict[str, object] = {}

    def show(self, up: Sequence[tuple[RoleSpec, Ready]]) -> None:
        self._metrics.roles.show([spec for spec, _ in up])
        roles = [
            {"role": spec.kind, "index": spec.index, "host": ready.host, "pid": ready.pid}
            for spec, ready in up
        ]
        self._worker_hosts |= {s.index: ready.host for s, ready in up if s.kind == "worker"}
        self._note_addresses(self._plan())
        live = {"metrics_url": self._metrics.url, "roles": roles}
        self._directory.write_live(live | self._external)

    def hear(self, beat: Beat) -> None:
        self._metrics.roles.hear(beat)

    def _note_addresses(self, plan: Plan) -> None:
        if (endpoint := plan.endpoint) is None:
            return
        addresses = []
        for index in range(plan.settings.rollout.worker_count):
            if (host := endpoint.host) in ("0.0.0.0", "::"):  # to which nobody can connect
                host = self._worker_hosts.get(index, LOOPBACK)
                host = _own_name() if host == LOOPBACK else host
            addresses.append(join_address(host, endpoint.port + index))
        if self._external.get("external_addresses") != addresses:
            logger.warning("Simulators connect to %s.", ", ".join(addresses))
            self._external["external_addresses"] = addresses
        if tls := endpoint.credentials.tls:
            self._external["external_tls_name"] = tls.name


@functools.cache
def _own_name() -> str:
    """This machine's name; or loopback, if not even this machine can look that up."""
    try:
        socket.getaddrinfo(name := socket.gethostname(), None)
    except (OSError, UnicodeError):
        return LOOPBACK
    return name
