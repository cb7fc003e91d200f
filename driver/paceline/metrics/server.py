"""The run's one `/metrics` address."""

import contextlib
import socket
import sys
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, start_http_server

from paceline.interrupts import Interrupts
from paceline.metrics.families import gauge
from paceline.metrics.of_roles import RoleMetrics
from paceline.metrics.of_training import TrainingMetrics
from paceline.metrics.scrapers import Scrapers
from paceline_core.errors import InputError
from paceline_core.rpc import join_address
from paceline_core.settings.resolved import Settings


class MetricsServer:
    """Serves what its parts were last shown, so a scrape never reaches a role."""

    def __init__(self, settings: Settings) -> None:
        self.training = TrainingMetrics(settings)
        self.roles = RoleMetrics(settings.shards.num_replay_shards)
        self.interrupts = Interrupts()  # the run's, once there is one
        self._earlier_error = sys.exception()
        report, registry = settings.report, CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(report.metrics_port, report.metrics_host, registry)
        except (OSError, UnicodeError) as error:
            where = f"metrics_host={report.metrics_host}, metrics_port={report.metrics_port}"
            raise InputError(f"{where}: cannot listen there: {error}") from error
        app = self._server.get_app()
        assert app is not None
        self._scrapers = Scrapers(app)
        self._server.set_app(self._scrapers)
        self.url = f"http://{join_address(report.metrics_host, self._server.server_port)}/metrics"

    def collect(self) -> Iterator[Metric]:
        yield from self.training.collect()
        yield from self.roles.collect()
        meaning = "1 once the run has finished or was stopped, and its driver is about to exit."
        yield gauge("run_ended", meaning, self._scrapers.has_ended)

    def close(self) -> None:
        """A run that an exception is ending does not say that it has ended."""
        try:
            if sys.exception() is self._earlier_error:
                signals, first = self.interrupts, self.interrupts.first
                self._scrapers.tell_of_the_end(lambda: signals.repeated or signals.first != first)
        finally:
            self._stop_serving()

    def _stop_serving(self) -> None:
        with contextlib.suppress(OSError):  # wakes its loop, which would sleep for half a second
            self._server.socket.shutdown(socket.SHUT_RDWR)
        self._server.shutdown()
        self._server.server_close()
