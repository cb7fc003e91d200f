"""The run's latest numbers, its reports, and a clock that leaves out suspensions."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from paceline.metrics.collectors import TrainingMetrics
from paceline.metrics.sinks import Sinks
from paceline.runtime.background.tasks import BackgroundTasks
from paceline.runtime.failures import Failures
from paceline.storage.reports import (
    NO_EPISODE_YET,
    WORKERS,
    Report,
    Reporter,
    custom_fields,
    shared_key_notices,
    status_at_start,
)
from paceline.storage.run_directory import RunDirectory
from paceline_core.roles.callbacks import ON_REPORT
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.agents import Agents
from paceline_protos.v1.learner_pb2 import Status

_TICK_S = 0.1
_LONGEST_TICK_S = 1.0
_FIRST_EPISODE_NOTICE_S = 5.0

logger = logging.getLogger("paceline")


class Progress:
    """Turns the learner's status into metrics and reports, and publishes those."""

    def __init__(
        self,
        settings: Settings,
        directory: RunDirectory,
        metrics: TrainingMetrics,
        background: BackgroundTasks,
        failures: Failures,
        show: Callable[[Report], None],
        agents: Agents | None = None,
        workers: Callable[[], int] = int,
    ) -> None:
        self.status = status_at_start(settings, agents)
        self.wall_s = 0.0  # as of that status
        self.sinks = Sinks(directory)
        self.report: Report = {}  # the latest
        self._is_pending = False
        self._settings = settings
        self._agents = agents
        self._directory = directory
        self._metrics = metrics
        self._background = background
        self._failures = failures
        self._show = show
        self._workers = workers  # those that the run should have now
        self._reporter = Reporter(settings, agents)
        self._clock: Clock | None = None
        self._pauses_seen = (0, 0)  # by the status before last, and by the last
        self._noticed: set[str] = set()  # by any learner of the run

    def go_back_to(self, status: Status | None, wall_s: float) -> None:
        """Goes back to a checkpoint's numbers, or to the start."""
        self.wall_s = max(self.wall_s, wall_s)
        status = status or status_at_start(self._settings, self._agents)
        self._metrics.go_back_to(status, self._background.results.scores)
        self.take(status)
        self.status.end_reason = ""
        self.sinks.go_back()
        self._reporter.go_back_to(self.status, self.wall_s)

    def follow(self, settings: Settings) -> None:
        self._settings = self._metrics.settings = settings

    def note_checkpoint(self) -> None:
        self._metrics.note_checkpoint()

    @contextlib.contextmanager
    def clock_running(self) -> Iterator[None]:
        with contextlib.closing(Clock(self.wall_s)) as self._clock:
            try:
                yield
            finally:
                self._clock, self._pauses_seen = None, (0, 0)

    def take(self, status: Status) -> None:
        status.restarts = self._failures.restarts
        self.status = status
        self._metrics.workers_wanted = self._workers()
        self._metrics.show(status, self._background.results.scores)
        notices = list(status.notices)
        if self._clock is not None:
            self.wall_s, pauses = self._clock.read(), self._clock.pauses
            # Roles may have worked on through a pause, and the next status may be from before it.
            if self._pauses_seen[0] != pauses:
                self._reporter.take_rates_from(status, self.wall_s)
            self._pauses_seen = self._pauses_seen[1], pauses
            waited = self.wall_s >= _FIRST_EPISODE_NOTICE_S and not status.steps_sampled
            notices += [NO_EPISODE_YET] if waited and self._settings.rollout.whole_episodes else []
        self._warn_once(notices)

    def _warn_once(self, notices: Iterable[str]) -> None:
        for notice in (notice for notice in notices if notice not in self._noticed):
            self._noticed.add(notice)
            logger.warning("%s", notice)

    def report_if_due(self) -> None:
        if self._background.ready_for_report:
            self.finish_report()
            if self._reporter.is_due(self.status, self.wall_s):
                self.begin_report()

    def begin_report(self) -> None:
        """Makes a report. If on_report may add numbers to it, `finish_report` publishes it."""
        try:
            self.finish_report()
        finally:  # a run whose disk is full still has a summary to give
            self.report, self._is_pending = self.next_report(), True
        if not self._background.callbacks.submit(ON_REPORT, self.report):
            self.finish_report()

    def finish_report(self) -> None:
        """Publishes the report that is pending, if any, with the numbers that there are."""
        if self._is_pending:
            self.report, self._is_pending = self._with_numbers(self.report), False
            self.publish(self.report)

    def next_report(self) -> Report:
        self.status.restarts = self._failures.restarts
        scores = self._background.results.scores
        report = self._reporter.report(self.status, scores, self.wall_s)
        if self._settings.rollout.autoscales:
            report[WORKERS] = self._workers()
        return self._with_numbers(report)

    def _with_numbers(self, report: Report) -> Report:
        self._metrics.of_callbacks = numbers = self._background.callbacks.numbers()
        self._warn_once(shared_key_notices(self.status, numbers))
        return report | custom_fields(numbers)

    def publish(self, report: Report) -> None:
        self._directory.append_report(report)
        self.sinks.publish(self._settings)
        self._show(report)


class Clock:
    """Counts the seconds for which this process has been running, and not suspended.

    A thread of its own looks at the time, so a gap shows that no thread could run. That holds for
    SIGSTOP, and also for a frozen container, which sends no signal.
    """

    def __init__(self, seconds: float) -> None:
        self.pauses = 0
        self._seconds = seconds
        self._seen = time.monotonic(), time.process_time()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._tick, name="clock", daemon=True)
        self._thread.start()

    def read(self) -> float:
        with self._lock:
            before, self._seen = self._seen, (time.monotonic(), time.process_time())
            passed_s, busy_s = self._seen[0] - before[0], self._seen[1] - before[1]
            if passed_s > busy_s + _LONGEST_TICK_S:  # a call that keeps the GIL is no pause
                passed_s, self.pauses = busy_s, self.pauses + 1
            self._seconds += passed_s
            return self._seconds

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _tick(self) -> None:
        while not self._closed.wait(_TICK_S):
            self.read()
