"""The Prometheus servers that scrape a run. Each must learn of its end, or it raises an alert."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

_HEADER = "HTTP_X_PROMETHEUS_SCRAPE_TIMEOUT_SECONDS"  # which no browser or script sends
_LONGEST_INTERVAL_S = 60.0
_LATENESS_S = 2.0
_POLL_S = 0.02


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
