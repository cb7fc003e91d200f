"""Tells the outside which roles are up."""

from collections.abc import Sequence

from paceline.launchers.protocol import Beat, Ready
from paceline.launchers.roles import RoleSpec
from paceline.metrics.server import MetricsServer
from paceline.storage.run_directory import RunDirectory


class RoleRegistry:
    """Publishes the roles that are up, in run.json and in the metrics."""

    def __init__(self, directory: RunDirectory, metrics: MetricsServer) -> None:
        self._directory = directory
        self._metrics = metrics

    def show(self, up: Sequence[tuple[RoleSpec, Ready]]) -> None:
        self._metrics.roles.show([spec for spec, _ in up])
        roles = [
            {"role": spec.kind, "index": spec.index, "host": ready.host, "pid": ready.pid}
            for spec, ready in up
        ]
        self._directory.write_live({"metrics_url": self._metrics.url, "roles": roles})

    def hear(self, beat: Beat) -> None:
        self._metrics.roles.hear(beat)
