"""The driver's background threads: the fragment log, the user's callbacks, and evaluation.

Each has a thread of its own, so that a slow or stuck one cannot hold up Ctrl-C.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from paceline.planning.plan import Plan
from paceline.runtime.background.callback_thread import CallbackThread
from paceline.runtime.background.evaluations import EvaluationResults, Evaluations
from paceline.storage.fragment_log import LogWriter
from paceline.storage.run_directory import RunDirectory
from paceline_core.data.transitions import episodes_ended_in
from paceline_core.data.wire import decode_slices, parts_of
from paceline_core.errors import RunError
from paceline_core.roles.callbacks import ON_EPISODE_END, ON_EVALUATION, ON_REPORT
from paceline_core.roles.role import Peers
from paceline_core.rpc.transport import Credentials
from paceline_protos.v1 import fragment_pb2
from paceline_replay.client.shards import OutboxReader

_POLL_S = 0.01


class BackgroundTasks:
    """Starts the background threads that the run's settings ask for, and waits for them."""

    def __init__(self, plan: Plan, directory: RunDirectory, on_stop: Callable[[], None]) -> None:
        self._plan = plan
        self._directory = directory
        self.callbacks = CallbackThread(plan, on_stop)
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
                    log = LogWriter(directory.fragments, plan.policy_specs, fragments)
                callbacks = self.callbacks if plan.callbacks_with(ON_EPISODE_END) else None
                self._consumer = _FragmentConsumer(
                    peers.shards, credentials, log, callbacks, list(plan.policies), fragments
                )
                stack.callback(self._consumer.close)
            if settings.evaluation_interval:
                self._evaluations = Evaluations(
                    peers.learner,
                    evaluator,
                    credentials,
                    directory,
                    self._results,
                    plan,
                    partial(self.callbacks.submit, ON_EVALUATION),
                )
                stack.callback(self._evaluations.close)
            yield

    def follow(self, plan: Plan) -> None:
        """Takes the plan that has a simulator's spaces. Call it before any attempt."""
        self._plan = plan

    def go_back_to(self, results: EvaluationResults) -> None:
        self._results, self._evaluations = results, None

    @property
    def results(self) -> EvaluationResults:
        return self._evaluations.results if self._evaluations else self._results

    @property
    def ready_for_report(self) -> bool:
        """False while a report waits for its numbers, or would pile up behind a slow callback."""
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

    def logged_of(self, shard: int) -> tuple[int, int]:
        """How many fragments the log has now, and how many that shard gave it in this attempt."""
        return self._consumer.logged_of(shard) if self._consumer else (0, 0)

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
        callbacks: CallbackThread | None,
        policies: Sequence[str],
        fragments: int,
    ) -> None:
        self._feed = OutboxReader(shards, credentials, fragments)
        self._log = log
        self._callbacks = callbacks
        self._policies = policies
        self._passed_on = self._counted = fragments
        self.waits_for_callbacks = True
        self._closed = threading.Event()
        self._thread = ThreadPoolExecutor(1, "observers")
        self._work = self._thread.submit(self._follow)

    def caught_up(self, fragments_counted: int) -> bool:
        """Whether that many fragments have been passed on. Raises if they never will be."""
        self._counted = max(self._counted, fragments_counted)
        if self._passed_on < fragments_counted and self._work.done():
            self._work.result()
            raise RunError("the run has ended without its last fragments")
        return self._passed_on >= fragments_counted

    def sync_log(self, fragments_counted: int, end_segment: bool) -> None:
        """Waits until the disk has that many, or `close` is called."""
        if self._log is not None:
            self._wait_for(fragments_counted)
            self._log.sync(end_segment)

    def logged_of(self, shard: int) -> tuple[int, int]:
        fragments, own = self._feed.delivered_by(shard)
        self._wait_for(fragments)
        return fragments, own

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown()
        self._feed.close()

    def _wait_for(self, fragments: int) -> None:
        while not self.caught_up(fragments):
            time.sleep(_POLL_S)

    def _follow(self) -> None:
        with contextlib.closing(self._log) if self._log else contextlib.nullcontext():
            while not self._closed.wait(_POLL_S):
                if not (self.waits_for_callbacks and self._callbacks and self._callbacks.busy):
                    for data in self._feed.arrivals(self._counted):
                        self._pass_on(data)

    def _pass_on(self, data: bytes) -> None:
        if self._log is not None:
            self._log.append(data)
        if self._callbacks is not None:
            for part in parts_of(fragment_pb2.Fragment.FromString(data)):
                slices, policy = decode_slices(part.slices), self._policies[part.policy]
                for episode in episodes_ended_in(slices, part.worker, part.agents, policy):
                    self._callbacks.submit(ON_EPISODE_END, episode)
        self._passed_on += 1
