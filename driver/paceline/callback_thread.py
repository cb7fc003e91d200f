"""The driver's callbacks, on a thread of their own: a slow or stuck one cannot hold up Ctrl-C."""

import queue
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from paceline_core.callbacks import Callbacks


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
