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
from paceline.system.interrupts import current_interrupts
from paceline_core.errors import InputError
from paceline_core.rpc.transport import join_address
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.agents import Agents

_HEADER = "HTTP_X_PROMETHEUS_SCRAPE_TIMEOUT_SECONDS"  # which no browser or script sends
_LONGEST_INTERVAL_S = 60.0
_LATENESS_S = 2.0
_POLL_S = 0.02


class MetricsServer:
    """Serves what its parts were last shown, so a scrape never reaches a role."""

    def __init__(self, settings: Settings, agents: Agents | None = None) -> None:
        self.training = TrainingMetrics(settings, agents)
        self.roles = RoleMetrics(settings.shards.num_replay_shards, settings.env.is_external)
        report, registry = settings.report, CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(report.metrics_port, report.metrics_host, registry)
        except (OSError, UnicodeError) as error:
            where = f"metrics_host={report.metrics_host}, metrics_port={report.metrics_port}"
            raise InputError(f"{where}: cannot listen there: {error}") from error
        app = self._server.get_app()
        assert app is not None
        self._scrapers = _Scrapers(app)
        self._server.set_app(self._scrapers)
        self.url = f"http://{join_address(report.metrics_host, self._server.server_port)}/metrics"

    def collect(self) -> Iterator[Metric]:
        yield from self.training.collect()
        yield from self.roles.collect()
        meaning = "1 once the run has finished or was stopped, and its driver is about to exit."
        yield gauge("run_ended", meaning, self._scrapers.has_ended)

    def close(self) -> None:
        """Lets Prometheus see that the run has ended, unless an exception is ending it."""
        try:
            if sys.exception() is None:
                first = (signals := current_interrupts()).first
                self._scrapers.await_last_scrapes(
                    lambda: signals.repeated or signals.first != first
                )
        finally:
            with contextlib.suppress(OSError):  # wakes its loop, which would sleep half a second
                self._server.socket.shutdown(socket.SHUT_RDWR)
            self._server.shutdown()
            self._server.server_close()


@dataclass(frozen=True)
class _Scrape:
    at: float
    interval_s: float
    saw_the_end: bool


class _Scrapers:
    """WSGI middleware that notes each Prometheus, which alerts unless it sees the run's end."""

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

    def await_last_scrapes(self, hurried: Callable[[], bool]) -> None:
        """Waits until each Prometheus has come again, or is overdue."""
        self.has_ended = True
        if self._latest:
            logging.getLogger("paceline").warning("Waiting for Prometheus to scrape the run's end.")
        while not hurried() and any(
            not last.saw_the_end and time.monotonic() < last.at + last.interval_s + _LATENESS_S
            for last in list(self._latest.values())
        ):
            time.sleep(_POLL_S)
