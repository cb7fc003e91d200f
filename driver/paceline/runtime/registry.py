"""Tells the outside which roles are up."""

import logging
import socket
from collections.abc import Sequence

from paceline.launchers.protocol import Beat, Ready
from paceline.launchers.roles import RoleSpec
from paceline.metrics.server import MetricsServer
from paceline.planning.plan import Plan
from paceline.storage.run_directory import RunDirectory
from paceline_core.rpc.transport import LOOPBACK, join_address

logger = logging.getLogger("paceline")


class RoleRegistry:
    """Publishes the roles that are up, in run.json and in the metrics."""

    def __init__(self, directory: RunDirectory, metrics: MetricsServer) -> None:
        self._directory = directory
        self._metrics = metrics
        self._worker_hosts: dict[int, str] = {}  # by index; kept while a worker is replaced
        self._external: dict[str, object] = {}

    def announce(self, plan: Plan) -> None:
        """Names where simulators connect, before any role is up."""
        self._note_addresses(plan)
        self.show([])

    def show(self, up: Sequence[tuple[RoleSpec, Ready]]) -> None:
        self._metrics.roles.show([spec for spec, _ in up])
        roles = [
            {"role": spec.kind, "index": spec.index, "host": ready.host, "pid": ready.pid}
            for spec, ready in up
        ]
        self._worker_hosts |= {s.index: ready.host for s, ready in up if s.kind == "worker"}
        if up:
            self._note_addresses(up[0][0].plan)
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
                host = socket.gethostname() if host == LOOPBACK else host
            addresses.append(join_address(host, endpoint.port + index))
        if self._external.get("external_addresses") != addresses:
            logger.warning("Simulators connect to %s.", ", ".join(addresses))
            self._external["external_addresses"] = addresses
        if tls := endpoint.credentials.tls:
            self._external["external_tls_name"] = tls.name
