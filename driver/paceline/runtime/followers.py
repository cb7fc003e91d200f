"""What follows training from the driver: the fragment log, the callbacks and evaluation."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from paceline.planning.plan import Plan
from paceline.runtime.evaluations import Evaluations, Record
from paceline.storage.fragment_log import LogWriter
from paceline.storage.reports import Report
from paceline.storage.run_directory import RunDirectory
from paceline.system.interrupts import Interrupts
from paceline_core.data.transitions import episodes_ended_in
from paceline_core.data.wire import decode_slices
from paceline_core.errors import RunError
from paceline_core.roles.callbacks import ON_EPISODE_END, ON_REPORT, Callbacks
from paceline_core.roles.role import Peers
from paceline_core.rpc.transport import Credentials
from paceline_protos.v1 import fragment_pb2
from paceline_replay.client.shards import Feed

_POLL_S = 0.01
_CALLBACK_GRACE_S = 3.0  # for the calls that are left when a run is interrupted


# The driver's callbacks, on a thread of their own: a slow or stuck one cannot hold up Ctrl-C.


class CallbackThread:
    """Builds the callbacks and calls them, one call at a time and in the order given."""

    def __init__(self, names: Sequence[str]) -> None:
        self._calls: queue.Queue[tuple[str, Mapping[str, Any]] | None] = queue.Queue()
        self._built = threading.Event()
        self._dismissed = threading.Event()
        self._error: Exception | None = None
        # A daemon, since nothing can end a callback that never returns.
        threading.Thread(target=self._work, args=[names], name="callbacks", daemon=True).start()

    @property
    def busy(self) -> bool:
        """Whether calls are still to be made. Callers wait for this, which bounds the queue."""
        pending = self._calls.unfinished_tasks > 0 or not self._built.is_set()
        return pending and not self._dismissed.is_set()

    def submit(self, hook: str, argument: Mapping[str, Any]) -> None:
        if not self._dismissed.is_set():
            self._calls.put((hook, argument))

    def finished(self) -> bool:
        """Whether every call has been made. Raises if one has."""
        finished = not self.busy
        if self._error is not None:
            raise self._error
        return finished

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


# Passes counted fragments on to the log, and their episodes to the callbacks.


class Observers:
    """Works on a thread of its own. Its first failure ends it, so the log never has a gap."""

    def __init__(
        self,
        shards: Sequence[str],
        credentials: Credentials,
        log: LogWriter | None,
        callbacks: CallbackThread | None,
        fragments: int,
    ) -> None:
        """`fragments` had been counted before the shards started."""
        self._feed = Feed(shards, credentials, fragments)
        self._log = log
        self._callbacks = callbacks
        self._passed_on = fragments
        self._hurried = False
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

    def hurry(self) -> None:
        """Stops waiting for the callbacks, so that the recording is completed whatever they do."""
        self._hurried = True

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown()
        self._feed.close()

    def _follow(self) -> None:
        with contextlib.closing(self._log) if self._log else contextlib.nullcontext():
            while not self._closed.wait(_POLL_S):
                if self._hurried or not (self._callbacks and self._callbacks.busy):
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
        self,
        peers: Peers,
        evaluator: Callable[[], str | None],
        credentials: Credentials,
        fragments: int,
    ) -> Iterator[None]:
        """`fragments` had been counted before these roles started."""
        plan, directory = self._plan, self._directory
        with contextlib.ExitStack() as stack:
            if plan.feeds_driver:
                log = None
                if plan.settings.logs_fragments:
                    log = LogWriter(directory.fragments, plan.policy_spec, fragments)
                callbacks = self._callbacks if plan.callbacks_with(ON_EPISODE_END) else None
                self._observers = Observers(peers.shards, credentials, log, callbacks, fragments)
                stack.callback(self._observers.close)
            if plan.settings.evaluation.evaluation_interval_steps:
                self._evaluations = Evaluations(
                    peers.learner,
                    evaluator,
                    credentials,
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
