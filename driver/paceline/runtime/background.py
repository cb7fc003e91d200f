"""The driver's background threads: the fragment log, the user's callbacks, and evaluation.

Each has a thread of its own, so that a slow or stuck one cannot hold up Ctrl-C.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from paceline.planning.plan import Plan
from paceline.runtime.evaluations import EvaluationResults, Evaluations
from paceline.storage.fragment_log import LogWriter
from paceline.storage.run_directory import RunDirectory
from paceline.system.interrupts import Interrupts
from paceline_core.data.transitions import episodes_ended_in
from paceline_core.data.wire import decode_slices
from paceline_core.errors import RunError
from paceline_core.roles.callbacks import ON_EPISODE_END, ON_REPORT, Callbacks
from paceline_core.roles.role import Peers
from paceline_core.rpc.transport import Credentials
from paceline_protos.v1 import fragment_pb2
from paceline_replay.client.shards import OutboxReader

_POLL_S = 0.01
_CALLBACK_GRACE_S = 3.0  # for the calls that are left when a run is interrupted


class BackgroundTasks:
    """Starts the background threads that the run's settings ask for, and waits for them."""

    def __init__(self, plan: Plan, directory: RunDirectory) -> None:
        self._plan = plan
        self._directory = directory
        self.callbacks = CallbackThread(plan.callbacks_with(ON_EPISODE_END, ON_REPORT))
        self._results = EvaluationResults()
        self._consumer: _FragmentConsumer | None = None
        self._evaluations: Evaluations | None = None

    @contextlib.contextmanager
    def connected(
        self,
        peers: Peers,
        evaluator: Callable[[], str | None],
        credentials: Credentials,
        fragments: int,
    ) -> Iterator[None]:
        """Follows these roles within the block. `fragments` were counted before they started."""
        plan, settings, directory = self._plan, self._plan.settings, self._directory
        with contextlib.ExitStack() as stack:
            if plan.feeds_driver:
                log = None
                if settings.logs_fragments:
                    log = LogWriter(directory.fragments, plan.policy_spec, fragments)
                callbacks = self.callbacks if plan.callbacks_with(ON_EPISODE_END) else None
                self._consumer = _FragmentConsumer(
                    peers.shards, credentials, log, callbacks, fragments
                )
                stack.callback(self._consumer.close)
            if settings.evaluation.evaluation_interval_steps:
                self._evaluations = Evaluations(
                    peers.learner, evaluator, credentials, directory, self._results, settings
                )
                stack.callback(self._evaluations.close)
            yield

    def go_back_to(self, results: EvaluationResults) -> None:
        self._results, self._evaluations = results, None

    @property
    def results(self) -> EvaluationResults:
        return self._evaluations.results if self._evaluations else self._results

    @property
    def ready_for_report(self) -> bool:
        """False while another report would only pile up behind a slow callback."""
        return not (self.callbacks.busy and self._plan.callbacks_with(ON_REPORT))

    def finished(self, fragments_counted: int) -> bool:
        """Whether nothing is left to do once training has ended. Raises if any has failed."""
        observed = not self._consumer or self._consumer.caught_up(fragments_counted)
        evaluated = not self._evaluations or self._evaluations.finished()
        return self.callbacks.finished() and observed and evaluated

    def sync_log(self, fragments_counted: int) -> None:
        """Waits until the fragment log on disk has that many."""
        if self._consumer is not None:
            # A log that only checkpoints need gets a new segment, so that old ones can go.
            recording = self._plan.settings.observers.record_transitions
            self._consumer.sync_log(fragments_counted, end_segment=not recording)

    def hurry(self) -> None:
        """Stops waiting for the callbacks, so that the log is completed whatever they do."""
        if self._consumer is not None:
            self._consumer.waits_for_callbacks = False


class _FragmentConsumer:
    """Passes counted fragments on to the log, and their episodes to the callbacks.

    Its first failure ends it, so the log never has a gap.
    """

    def __init__(
        self,
        shards: Sequence[str],
        credentials: Credentials,
        log: LogWriter | None,
        callbacks: "CallbackThread | None",
        fragments: int,
    ) -> None:
        self._feed = OutboxReader(shards, credentials, fragments)
        self._log = log
        self._callbacks = callbacks
        self._passed_on = fragments
        self.waits_for_callbacks = True
        self._closed = threading.Event()
        self._thread = ThreadPoolExecutor(1, "observers")
        self._work = self._thread.submit(self._follow)

    def caught_up(self, fragments_counted: int) -> bool:
        """Whether that many fragments have been passed on. Raises if they never will be."""
        if self._passed_on < fragments_counted and self._work.done():
            self._work.result()
            raise RunError("the run has ended without its last fragments")
        return self._passed_on >= fragments_counted

    def sync_log(self, fragments_counted: int, end_segment: bool) -> None:
        """Waits until the disk has that many, or `close` is called."""
        if self._log is not None:
            while not self.caught_up(fragments_counted):
                time.sleep(_POLL_S)
            self._log.sync(end_segment)

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown()
        self._feed.close()

    def _follow(self) -> None:
        with contextlib.closing(self._log) if self._log else contextlib.nullcontext():
            while not self._closed.wait(_POLL_S):
                if not (self.waits_for_callbacks and self._callbacks and self._callbacks.busy):
                    for data in self._feed.arrivals():
                        self._pass_on(data)

    def _pass_on(self, data: bytes) -> None:
        if self._log is not None:
            self._log.append(data)
        if self._callbacks is not None:
            message = fragment_pb2.Fragment.FromString(data)
            for episode in episodes_ended_in(decode_slices(message.slices), message.worker):
                self._callbacks.submit(ON_EPISODE_END, episode)
        self._passed_on += 1


class CallbackThread:
    """Builds the callbacks and calls them, one call at a time and in the order given."""

    def __init__(self, names: Sequence[str]) -> None:
        self._calls: queue.Queue[tuple[str, Mapping[str, Any]] | None] = queue.Queue()
        self._built = threading.Event()
        self._dismissed = threading.Event()
        self._error: Exception | None = None
        # A daemon, since nothing can end a callback that never returns.
        self._thread = threading.Thread(None, self._work, "callbacks", [names], daemon=True)
        self._thread.start()

    @property
    def is_calling(self) -> bool:
        """Whether it is a callback that asks."""
        return threading.current_thread() is self._thread

    @property
    def busy(self) -> bool:
        """Whether calls are still to be made. Callers wait for this, which bounds the queue."""
        pending = self._calls.unfinished_tasks > 0 or not self._built.is_set()
        return pending and not self._dismissed.is_set()

    def submit(self, hook: str, argument: Mapping[str, Any]) -> None:
        if not self._dismissed.is_set():
            self._calls.put((hook, argument))

    def finished(self) -> bool:
        """Whether every call has been made. Raises the error of one that failed."""
        finished = not self.busy
        if self._error is not None:
            raise self._error
        return finished

    def wait(self, interrupts: Interrupts) -> None:
        """Waits until every call has been made; after a signal, only for a short while."""
        deadline = time.monotonic() + _CALLBACK_GRACE_S
        while not self.finished():
            if interrupts.first and time.monotonic() > deadline:
                raise RunError("a callback was still at work, so its last calls were not made")
            time.sleep(_POLL_S)

    def dismiss(self) -> None:
        """No further call begins."""
        self._dismissed.set()
        self._calls.put(None)

    def _work(self, names: Sequence[str]) -> None:
        try:
            callbacks = Callbacks(names)
            self._built.set()
            while (call := self._calls.get()) and not self._dismissed.is_set():
                hook, argument = call
                callbacks.call(hook, dict(argument).copy)
                self._calls.task_done()
        except Exception as error:
            self._error = error
            self.dismiss()
