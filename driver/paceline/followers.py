"""What follows training from the driver: the recording, the callbacks and evaluation."""

import contextlib
import time
from collections.abc import Iterator

import grpc

from paceline.callback_thread import CallbackThread
from paceline.evaluations import Evaluations
from paceline.fragment_log import LogWriter
from paceline.interrupts import Interrupts
from paceline.observers import Observers
from paceline.plan import Plan
from paceline.reports import Report, Scores
from paceline.run_directory import RunDirectory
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
        self._observers: Observers | None = None
        self._evaluations: Evaluations | None = None

    @contextlib.contextmanager
    def connected(self, peers: Peers, token: str) -> Iterator[None]:
        plan, directory = self._plan, self._directory
        with contextlib.ExitStack() as stack:
            if plan.feeds_driver:
                log = None
                if plan.settings.observers.record_transitions:
                    log = LogWriter(directory.fragments, plan.policy_spec)
                callbacks = self._callbacks if plan.callbacks_with(ON_EPISODE_END) else None
                self._observers = Observers(peers.shards, token, log, callbacks)
                stack.callback(self._observers.close)
            if peers.evaluator:
                self._evaluations = Evaluations(peers.learner, peers.evaluator, token, directory)
                stack.callback(self._evaluations.close)
            yield

    @property
    def scores(self) -> Scores:
        return self._evaluations.scores if self._evaluations else Scores()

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

    def complete_recording(self, fragments_counted: int, deadline_s: float) -> None:
        """For a run that ends early. It waits for no callback."""
        if self._observers is None:
            return
        self._observers.hurry()
        deadline = time.monotonic() + deadline_s
        with contextlib.suppress(grpc.RpcError):
            while time.monotonic() < deadline:
                if self._observers.caught_up(fragments_counted):
                    return
                time.sleep(_POLL_S)
        raise RunError("a shard did not hand over its last fragments")

    def await_callbacks(self, interrupts: Interrupts) -> None:
        deadline = time.monotonic() + _CALLBACK_GRACE_S
        while not self._callbacks.finished():
            if interrupts.first and time.monotonic() > deadline:
                raise RunError("a callback was still at work, so its last calls were not made")
            time.sleep(_POLL_S)

    def dismiss_callbacks(self) -> None:
        self._callbacks.dismiss()
