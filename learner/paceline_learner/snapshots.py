"""Copies of the policy that wait for evaluation. Training never waits for them."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from paceline_core.state import State
from paceline_protos.v1.learner_pb2 import TakeSnapshotResponse

Snapshot = TakeSnapshotResponse

_MOST_WAITING = 4


class Snapshots:
    def __init__(self, interval: int | None) -> None:
        self.skipped = 0
        self._interval = interval
        self._last_step = 0
        self._made = 0
        self._waiting: deque[Snapshot] = deque(maxlen=_MOST_WAITING)
        self._takers: deque[Future[Snapshot]] = deque()
        self._closed = False
        self._lock = threading.Lock()

    def before_update(self, step: int, dump_policy: Callable[[], bytes]) -> None:
        """Keeps the policy once it has had all updates up to another multiple of the interval."""
        if self._interval and (done := (step - 1) - (step - 1) % self._interval) > self._last_step:
            self._put(Snapshot(step=done, policy=dump_policy()))

    def close(self, final: Snapshot | None) -> None:
        if self._interval and final is not None:
            self._put(final)
        with self._lock:
            self._closed = True
            self._hand_out()

    def take(self) -> Future[Snapshot]:
        """The oldest that waits, or the next to come. After the last, one with no policy."""
        taker: Future[Snapshot] = Future()
        taker.set_running_or_notify_cancel()
        with self._lock:
            self._takers.append(taker)
            self._hand_out()
        return taker

    def state(self) -> State:
        return {"last_step": self._last_step, "made": self._made}

    def restore(self, state: State, evaluated: int) -> None:
        """Those that were still waiting for their evaluation are gone."""
        self._last_step, self._made = state["last_step"], state["made"]
        self.skipped = self._made - evaluated

    def _put(self, snapshot: Snapshot) -> None:
        self._made += 1
        self._last_step = snapshot.step
        with self._lock:
            self.skipped += len(self._waiting) == _MOST_WAITING
            self._waiting.append(snapshot)
            self._hand_out()

    def _hand_out(self) -> None:
        while self._takers and (self._waiting or self._closed):
            snapshot = self._waiting.popleft() if self._waiting else Snapshot()
            self._takers.popleft().set_result(snapshot)
