"""The roles that are up, as run.json and the metrics show them."""

from collections.abc import Sequence

from paceline.interrupts import current_interrupts
from paceline.launchers.protocol import Beat, Ready
from paceline.metrics import MetricsServer
from paceline.roles import RoleSpec
from paceline.run_directory import RunDirectory


class Roster:
    def __init__(self, directory: RunDirectory, metrics: MetricsServer) -> None:
        self._directory = directory
        self._metrics = metrics
        metrics.interrupts = current_interrupts()

    def show(self, up: Sequence[tuple[RoleSpec, Ready]]) -> None:
        self._metrics.roles.show([spec for spec, _ in up])
        roles = [
            {"role": spec.kind, "index": spec.index, "host": ready.host, "pid": ready.pid}
            for spec, ready in up
        ]
        self._directory.write_live({"metrics_url": self._metrics.url, "roles": roles})

    def hear(self, beat: Beat) -> None:
        self._metrics.roles.hear(beat)
