"""The run's latest numbers and its clock, and all who are told of them."""

import logging
import time
from collections.abc import Callable

from paceline.board import Board
from paceline.failures import Failures
from paceline.followers import Followers
from paceline.metrics.of_training import TrainingMetrics
from paceline.reports import Report, Reporter, status_at_start
from paceline.run_directory import RunDirectory
from paceline_core.settings.resolved import Settings
from paceline_protos.v1.learner_pb2 import Status

logger = logging.getLogger("paceline")


class Progress:
    def __init__(
        self,
        settings: Settings,
        directory: RunDirectory,
        metrics: TrainingMetrics,
        followers: Followers,
        failures: Failures,
        show: Callable[[Report], None],
    ) -> None:
        self.status = status_at_start(settings)
        self.wall_s = 0.0  # as of that status
        self._settings = settings
        self._directory = directory
        self._metrics = metrics
        self._followers = followers
        self._failures = failures
        self._show = show
        self._reporter = Reporter(settings.report)
        self._clock_zero: float | None = None
        self._board: Board | None = None
        self._noticed: set[str] = set()  # by any learner of the run

    def go_back_to(self, status: Status | None, wall_s: float) -> None:
        """To a checkpoint's numbers, or the start. The clock stands until `start_clock`."""
        self.wall_s, self._clock_zero = max(self.wall_s, wall_s), None
        status = status or status_at_start(self._settings)
        self._metrics.go_back_to(status, self._followers.record.scores)
        self.take(status)
        self.status.end_reason, self._board = "", None
        self._reporter.go_back_to(self.status, self.wall_s)

    def follow(self, settings: Settings) -> None:
        self._settings = self._metrics.settings = settings

    def note_checkpoint(self) -> None:
        self._metrics.note_checkpoint()

    def start_clock(self) -> None:
        self._clock_zero = time.monotonic() - self.wall_s

    def take(self, status: Status) -> None:
        status.restarts = self._failures.restarts
        self.status = status
        for notice in (notice for notice in status.notices if notice not in self._noticed):
            self._noticed.add(notice)
            logger.warning("%s", notice)
        self._metrics.show(status, self._followers.record.scores)
        if self._clock_zero is not None:
            self.wall_s = time.monotonic() - self._clock_zero

    @property
    def report_is_due(self) -> bool:
        return self._reporter.is_due(self.status, self.wall_s) and self._followers.ready_for_report

    def next_report(self) -> Report:
        self.status.restarts = self._failures.restarts
        return self._reporter.report(self.status, self._followers.record.scores, self.wall_s)

    def publish(self, report: Report) -> None:
        directory = self._directory
        if self._settings.report.tensorboard and self._board is None:
            self._board = Board(directory.tensorboard, directory.read_reports())
        directory.append_report(report)
        if self._board:
            self._board.add([report])
        self._show(report)
        self._followers.tell(report)
