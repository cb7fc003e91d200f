"""What follows training from the driver: the fragment log, the callbacks and evaluation."""

import contextlib
import time
from collections.abc import Callable, Iterator

from paceline.callback_thread import CallbackThread
from paceline.evaluations import Evaluations, Record
from paceline.fragment_log import LogWriter
from paceline.interrupts import Interrupts
from paceline.observers import Observers
from paceline.plan import Plan
from paceline.reports import Report
from paceline.run_directory import RunDirectory
from paceline_core.access import Access
from paceline_core.callbacks import ON_EPISODE_END, ON_REPORT
from paceline_core.errors import RunError
from paceline_core.role import Peers

_POLL_S = 0.01
_CALLBACK_GRACE_S = 3.0  # for the calls that are left when a run is interrupted


class Followers:
    """Each works on a thread of its own, and a run has only those that its settings ask for."""

    def __init__(self, plan: Plan, directory: RunDirectory) -> None:
        self._plan = plan
        self._directory = directory
        self._callbacks = CallbackThread(plan.callbacks_with(ON_EPISODE_END, ON_REPORT))
        self._record = Record()
        self._observers: Observers | None = None
        self._evaluations: Evaluations | None = None

    @contextlib.contextmanager
    def connected(
        self, peers: Peers, evaluator: Callable[[], str | None], access: Access, fragments: int
    ) -> Iterator[None]:
        """`fragments` had been counted before these roles started."""
        plan, directory = self._plan, self._directory
        with contextlib.ExitStack() as stack:
            if plan.feeds_driver:
                log = None
                if plan.settings.logs_fragments:
                    log = LogWriter(directory.fragments, plan.policy_spec, fragments)
                callbacks = self._callbacks if plan.callbacks_with(ON_EPISODE_END) else None
                self._observers = Observers(peers.shards, access, log, callbacks, fragments)
                stack.callback(self._observers.close)
            if plan.settings.evaluation.evaluation_interval_steps:
                self._evaluations = Evaluations(
                    peers.learner,
                    evaluator,
                    access,
                    directory,
                    self._record,
                    plan.settings.env_timeout_s,
                    plan.settings.env.info_keys,
                )
                stack.callback(self._evaluations.close)
            yield

    def go_back_to(self, record: Record) -> None:
        self._record, self._evaluations = record, None

    @property
    def record(self) -> Record:
        return self._evaluations.record if self._evaluations else self._record

    @property
    def ready_for_report(self) -> bool:
        """False while another report would only pile up behind a slow callback."""
        return not (self._callbacks.busy and self._plan.callbacks_with(ON_REPORT))

    def tell(self, report: Report) -> None:
        self._callbacks.submit(ON_REPORT, report)

    def finished(self, fragments_counted: int) -> bool:
        """Whether nothing is left to do once training has ended. Raises if any has failed."""
        observed = not self._observers or self._observers.caught_up(fragments_counted)
        evaluated = not self._evaluations or self._evaluations.finished()
        return self._callbacks.finished() and observed and evaluated

    def sync_log(self, fragments_counted: int) -> None:
        """A log that only checkpoints need then gets a new segment, so that old ones can go."""
        if self._observers is not None:
            recording = self._plan.settings.observers.record_transitions
            self._observers.sync_log(fragments_counted, end_segment=not recording)

    def hurry(self) -> None:
        """Once sampling has ended, the log waits for no callback."""
        if self._observers is not None:
            self._observers.hurry()

    def await_callbacks(self, interrupts: Interrupts) -> None:
        deadline = time.monotonic() + _CALLBACK_GRACE_S
        while not self._callbacks.finished():
            if interrupts.first and time.monotonic() > deadline:
                raise RunError("a callback was still at work, so its last calls were not made")
            time.sleep(_POLL_S)

    def dismiss_callbacks(self) -> None:
        self._callbacks.dismiss()
