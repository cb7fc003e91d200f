"""Calls the user's callbacks in the driver, and keeps the numbers that they return."""

import copy
import queue
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from paceline.planning.plan import Plan
from paceline.system.interrupts import Interrupts
from paceline_core.errors import RunError
from paceline_core.roles.callbacks import ON_EPISODE_END, ON_EVALUATION, ON_REPORT, Callbacks
from paceline_core.roles.custom_numbers import RecentMeans

_POLL_S = 0.01
_CALLBACK_GRACE_S = 3.0  # for the calls that are left when a run is interrupted


class CallbackThread:
    """Builds the callbacks and calls them, one call at a time and in the order given."""

    def __init__(self, plan: Plan, on_stop: Callable[[], None]) -> None:
        """`on_stop` is called when a callback raises `Stop`. The calls go on after that."""
        self._plan = plan
        self._latest: dict[str, float] = {}
        self._of_episodes = RecentMeans(plan.settings.stop.metrics_num_episodes_for_smoothing)
        self._lock = threading.Lock()  # for those two
        self._calls: queue.Queue[tuple[str, Mapping[str, Any]] | None] = queue.Queue()
        self._built = threading.Event()
        self._dismissed = threading.Event()
        self._error: Exception | None = None
        # A daemon, since nothing can end a callback that never returns.
        self._thread = threading.Thread(None, self._work, "callbacks", [on_stop], daemon=True)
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

    def numbers(self) -> dict[str, float]:
        """For each key, the latest value; or of on_episode_end, the mean over recent episodes."""
        with self._lock:
            return self._of_episodes.means() | self._latest

    def submit(self, hook: str, argument: Mapping[str, Any]) -> bool:
        """False if no call will be made."""
        if is_wanted := bool(self._plan.callbacks_with(hook)) and not self._dismissed.is_set():
            self._calls.put((hook, argument))
        return is_wanted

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

    def _work(self, on_stop: Callable[[], None]) -> None:
        try:
            names = self._plan.callbacks_with(ON_EPISODE_END, ON_REPORT, ON_EVALUATION)
            callbacks = Callbacks(names, on_stop)
            self._built.set()
            while (call := self._calls.get()) and not self._dismissed.is_set():
                hook, argument = call
                numbers = callbacks.call(hook, partial(copy.deepcopy, argument))
                with self._lock:
                    if hook == ON_EPISODE_END:
                        self._of_episodes.add(numbers)
                    else:
                        self._latest |= numbers
                self._calls.task_done()
        except Exception as error:
            self._error = error
            self.dismiss()
