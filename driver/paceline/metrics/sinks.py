"""Where a run's reports are shown besides its own files: TensorBoard and the trackers."""

import time
from collections.abc import Callable

from paceline.launchers.requirements import missing_extras
from paceline.metrics.tensorboard import TensorBoardWriter
from paceline.metrics.trackers.feed import Feed
from paceline.metrics.trackers.host import TRACKERS
from paceline.storage.run_directory import RunDirectory
from paceline.system.interrupts import Interrupts
from paceline_core.errors import InputError
from paceline_core.settings.resolved import Settings

# The longest wait for the trackers once a run has ended, and once a signal has come.
PATIENCE_S = 30.0
_PATIENCE_AFTER_SIGNAL_S = 10.0
_POLL_S = 0.02


class Sinks:
    """Each reads the run directory itself, and needs only to be told when that has changed."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._tensorboard: TensorBoardWriter | None = None
        self._feeds = {name: Feed(name, directory) for name in TRACKERS}

    def publish(self, settings: Settings) -> None:
        """Call it after each report has been written. It never waits for a tracker."""
        if self._tensorboard:
            self._tensorboard.catch_up()
        elif settings.report.tensorboard:
            self._tensorboard = TensorBoardWriter(self._directory, settings)
        for name in settings.report.trackers:
            self._feeds[name].follow(settings)

    def go_back(self) -> None:
        """Call it after the directory has been rewound, and before the next report."""
        self._tensorboard = None
        for feed in self._feeds.values():
            feed.go_back()

    def close(self, status: str, interrupts: Interrupts) -> None:
        """Ends the tracked runs with that status, or gives up on them after a while."""
        began, signalled_at = time.monotonic(), float("inf")

        def deadline() -> float:
            nonlocal signalled_at
            if interrupts.first:
                signalled_at = min(signalled_at, time.monotonic())
            after_signal_s = 0 if interrupts.repeated else _PATIENCE_AFTER_SIGNAL_S
            return min(began + PATIENCE_S, signalled_at + after_signal_s)

        self._end(status, deadline)

    def complete(self, settings: Settings) -> None:
        """Gives them what they lack of a finished run, for as long as they keep taking it."""
        if faults := missing_extras(settings):
            raise InputError(*faults)
        if settings.report.tensorboard and not self._directory.tensorboard.exists():
            TensorBoardWriter(self._directory, settings)
        feeds = [self._feeds[name] for name in settings.report.trackers]
        if feeds := [feed for feed in feeds if not feed.is_complete]:
            for feed in feeds:
                feed.follow(settings)
            self._end("finished", lambda: max(feed.advanced_at for feed in feeds) + PATIENCE_S)

    def _end(self, status: str, deadline: Callable[[], float]) -> None:
        feeds = self._feeds.values()
        try:
            for feed in feeds:
                feed.end(status)
            while any(feed.is_at_work for feed in feeds) and time.monotonic() < deadline():
                time.sleep(_POLL_S)
        finally:
            for feed in feeds:
                feed.close()
