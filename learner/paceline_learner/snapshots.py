"""Copies of the policies as training passes a step: to evaluate, and to play against."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from paceline_core.data.state import State
from paceline_core.rpc.async_server import running_future
from paceline_core.settings.agents import AgentSettings
from paceline_protos.v1.learner_pb2 import TakeSnapshotResponse

Snapshot = TakeSnapshotResponse

_MOST_WAITING = 4


class Snapshots:
    """A queue of copies of the policy for evaluation. When full, it drops the oldest."""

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
        if self._interval and (done := _multiple_before(step, self._interval)) > self._last_step:
            self._put(Snapshot(step=done, policy=dump_policy()))

    def close(self, final: Snapshot | None) -> None:
        if self._interval and final is not None:
            self._put(final)
        with self._lock:
            self._closed = True
            self._hand_out()

    def take(self) -> Future[Snapshot]:
        """The oldest that waits, or the next to come. After the last, one with no policy."""
        taker: Future[Snapshot] = running_future()
        with self._lock:
            self._takers.append(taker)
            self._hand_out()
        return taker

    def state(self) -> State:
        return {"last_step": self._last_step, "made": self._made}

    def restore(self, state: State, evaluated: int, trained: int) -> None:
        """Snapshots that still waited for their evaluation are lost, and count as skipped.

        `trained` is the step of the last update. A new interval can make no copy from before it.
        """
        self._last_step, self._made = max(state["last_step"], trained - 1), state["made"]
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


class Pool:
    """The latest snapshots, which are self-play's opponents. The first is the untrained policy."""

    def __init__(self, settings: AgentSettings, dump_policy: Callable[[], bytes]) -> None:
        self._settings = settings
        self._dump_policy = dump_policy
        self._last_step = 0
        self.restore(None)

    def before_update(self, step: int) -> None:
        done = _multiple_before(step, self._settings.self_play_interval_steps)
        if self._settings.self_play and done > self._last_step:
            made, kept = self._held
            self._last_step = done
            self._keep(made + 1, [*kept, self._dump_policy()])

    def newer_than(self, made_before: int) -> tuple[int, list[bytes]]:
        """How many were made so far, and those since then that are still kept. For any thread."""
        made, kept = self._held
        return made, kept[max(0, len(kept) - (made - made_before)) :]

    def state(self) -> State:
        made, kept = self._held
        return {"last_step": self._last_step, "made": made, "kept": kept}

    def restore(self, state: State | None) -> None:
        """Without a state, it starts from the policy as it is now."""
        self._last_step = state["last_step"] if state else 0
        if state:
            self._keep(state["made"], state["kept"])
        else:
            first = [self._dump_policy()] if self._settings.self_play else []
            self._keep(len(first), first)

    def _keep(self, made: int, snapshots: list[bytes]) -> None:
        self._held = made, snapshots[-self._settings.self_play_pool_size :]  # replaced whole


def _multiple_before(step: int, interval: int) -> int:
    return (step - 1) - (step - 1) % interval
