"""The run's one `/metrics` address."""

import contextlib
import logging
import socket
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, Metric, start_http_server

from paceline.metrics.collectors import RoleMetrics, TrainingMetrics, gauge
from paceline.system.interrupts import Interrupts
from paceline_core.errors import InputError
from paceline_core.rpc.transport import join_address
from paceline_core.settings.resolved import Settings

_HEADER = "HTTP_X_PROMETHEUS_SCRAPE_TIMEOUT_SECONDS"  # which no browser or script sends
_LONGEST_INTERVAL_S = 60.0
_LATENESS_S = 2.0
_POLL_S = 0.02

__all__ = ["MetricsServer"]


# The Prometheus servers that scrape a run. Each must learn of its end, or it raises an alert.


@dataclass(frozen=True)
class _Scrape:
    at: float
    interval_s: float
    saw_the_end: bool


class Scrapers:
    """A WSGI application around the one that gives the metrics."""

    def __init__(self, app: WSGIApplication) -> None:
        self.has_ended = False
        self._app = app
        self._latest: dict[str, _Scrape] = {}  # by address

    def __call__(self, environ: WSGIEnvironment, respond: StartResponse) -> Iterator[bytes]:
        now, has_ended = time.monotonic(), self.has_ended
        yield from self._app(environ, respond)
        if _HEADER in environ:
            before = self._latest.get(address := environ["REMOTE_ADDR"])
            interval_s = min(now - before.at if before else float("inf"), _LONGEST_INTERVAL_S)
            self._latest[address] = _Scrape(now, interval_s, has_ended)

    def tell_of_the_end(self, hurried: Callable[[], bool]) -> None:
        """Waits until each has come again, or is overdue."""
        self.has_ended = True
        if self._latest:
            logging.getLogger("paceline").warning("Waiting for Prometheus to scrape the run's end.")
        while not hurried() and any(
            not last.saw_the_end and time.monotonic() < last.at + last.interval_s + _LATENESS_S
            for last in list(self._latest.values())
        ):
            time.sleep(_POLL_S)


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
