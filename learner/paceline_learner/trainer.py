"""The algorithm under training, with what either training loop keeps up beside it."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, SupportsFloat

from torch import Tensor

from paceline_core.data.moments import Moments
from paceline_core.data.state import State
from paceline_core.errors import DivergedError, RunError
from paceline_core.policy.weights import dump_policy, dump_weights
from paceline_core.roles.heartbeat import Heartbeat, Meter
from paceline_core.settings.resolved import Settings
from paceline_learner.algorithms.protocol import Algorithm, RoundAlgorithm, Update
from paceline_learner.pacing.stats import Stats
from paceline_learner.training.compiler import Compiler
from paceline_learner.training.devices import HostCopy, is_asynchronous
from paceline_learner.training.saving import inherit, restored, state_of
from paceline_learner.training.threads import Threads
from paceline_protos.v1.learner_pb2 import TakeSnapshotResponse

_WINDOW = 1000  # updates
_ENOUGH = 100  # skips, to judge by while the run goes on
_ENOUGH_AT_THE_END = 10

Snapshot = TakeSnapshotResponse

_MOST_WAITING = 4

_GIVE_UP_CHECK_S = 1.0
_MOST_UNDER_WAY = 8  # which also keeps the reported updates close to those that are really done
_KEPT, _STOPPED = "_kept", "_stopped"  # beside the figures


# One update whose loss is not finite is skipped. A run that skips most is not training.


class Skips:
    """It does not hear of updates that are left out on purpose."""

    def __init__(self) -> None:
        self.total = 0
        self._tried = 0
        self._in_a_row = 0
        self._latest: deque[int] = deque()  # those within the window, by their number

    def note_kept(self) -> None:
        self._tried += 1
        self._in_a_row = 0

    def note_not_finite(self) -> None:
        """Raises `DivergedError` if that is one too many."""
        self._tried += 1
        self._in_a_row += 1
        self.total += 1
        self._latest.append(self._tried)
        while self._latest[0] <= self._tried - _WINDOW:
            self._latest.popleft()
        if self._in_a_row >= _ENOUGH:
            raise DivergedError(f"the loss of {self._in_a_row} updates in a row was not finite")
        _judge(len(self._latest), min(self._tried, _WINDOW), _ENOUGH)

    def judge_the_run(self) -> None:
        """For one that ends before there is enough to judge by."""
        _judge(self.total, self._tried, _ENOUGH_AT_THE_END)

    def state(self) -> State:
        return {"total": self.total, "tried": self._tried, "latest": list(self._latest)}

    def restore(self, state: State | None) -> None:
        if state:
            self.total, self._tried = state["total"], state["tried"]
            self._latest = deque(state["latest"])


def _judge(skipped: int, tried: int, enough: int) -> None:
    if skipped >= enough and 2 * skipped >= tried:
        raise DivergedError(
            f"{skipped:,} of the last {tried:,} updates were skipped, since their loss or gradient "
            "was not finite; look for huge observations or rewards"
        )


# Copies of the policy that wait for evaluation. Training never waits for them.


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


class Pace(Protocol):
    """The `Pacer`, as far as a trainer needs it."""

    def note_skipped(self) -> None: ...

    def halt(self) -> None: ...

    def wait_unless_ended(self, coming: Future[Any]) -> Any: ...

    def busy_workers(self) -> float: ...

    def training_left_s(self, update_s: float, max_time_s: float) -> float: ...


class _UnderWay(NamedTuple):
    found: HostCopy
    step: int | None = None  # None for more figures of the update before
    on_stop: Callable[[], None] | None = None


class Trainer:
    pace: Pace  # given once there is one, which takes the first weights

    def __init__(
        self,
        algorithm: Algorithm | RoundAlgorithm,
        compiler: Compiler,
        threads: Threads,
        stats: Stats,
        settings: Settings,
        heartbeat: Heartbeat,
    ) -> None:
        self.snapshots = Snapshots(settings.evaluation.evaluation_interval_steps)
        self.failure: BaseException | None = None
        self.is_wanted = True
        self.skips = Skips()
        self.side_work = compiler.side_work
        self._algorithm = algorithm
        self._policy = algorithm.policy
        self._compiler = compiler
        self._threads = threads
        self._stats = stats
        self._heartbeat = heartbeat
        self._meters = heartbeat.meters
        self._schedules = settings.training.update_schedules
        self._max_time_s = settings.stop.max_time_s or math.inf
        self._device = next(self._policy.parameters()).device
        self._moments: Moments | None = None  # those that the policy's filter holds
        self._latest: tuple[int, dict[str, SupportsFloat]] | None = None  # replaced whole
        self._under_way: deque[_UnderWay] = deque()
        self._serialiser = ThreadPoolExecutor(1, "weights")
        self._lock, self._next_in_line = threading.Lock(), threading.Lock()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """For the training thread. A change that fails half way leaves nothing fit to be saved."""
        self._take_turn()
        try:
            self._heartbeat.enter_update()
            if self.failure is not None:  # found by another thread
                raise self.failure
            yield
        except BaseException as error:
            self.failure = error
            raise
        finally:
            self._heartbeat.leave_update()
            self._lock.release()

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """Waits for the change under way, and holds the next one up."""
        with self._next_in_line:
            # Behind an update that hangs, this thread would keep the user's process from exiting.
            while not self._lock.acquire(timeout=_GIVE_UP_CHECK_S):
                if not self.is_wanted:
                    raise RunError("the learner was stopped")
        try:
            if self.failure is not None:
                raise RunError(f"training has failed: {self.failure}")
            self._heartbeat.enter_update()
            self.hear(everything=True)
            self._heartbeat.leave_update()
            yield
        finally:
            self._heartbeat.leave_update()
            self._lock.release()

    def update(self, batch: Any, step: int, on_stop: Callable[[], None] | None = None) -> Update:
        """One that `step` earned. Pay for it, and then `hear`, which may call `on_stop`."""
        compiler, began = self._compiler, time.perf_counter()
        update = self._algorithm.update(batch, step)
        self._meters.observe(Meter.UPDATE_S, "", seconds := time.perf_counter() - began)
        flags = {_KEPT: update.kept} | (
            {} if update.stopped is None else {_STOPPED: update.stopped}
        )
        found = HostCopy(update.figures | flags, self._device)
        self._under_way.append(_UnderWay(found, step, on_stop))
        usual_s = self._threads.note_update(seconds, self._busy_cores)
        self._heartbeat.has_updated = True
        if compiler.advance(self._worth_s(usual_s) if usual_s else 0.0, self._await_build):
            self._threads.reconsider()
        return update

    def note_figures(self, figures: Mapping[str, Tensor]) -> None:
        """More of the latest update's."""
        if figures:
            self._under_way.append(_UnderWay(HostCopy(figures, self._device)))
            self.hear()

    def hear(self, everything: bool = False) -> None:
        """Of the updates that the device has finished: on a CPU all, and on a GPU all but a few."""
        waiting, most = self._under_way, 0 if everything else _MOST_UNDER_WAY
        while waiting and (len(waiting) > most or waiting[0].found.is_here):
            found, step, on_stop = waiting.popleft()
            figures = dict(found.wait())
            kept, stopped = figures.pop(_KEPT, None), figures.pop(_STOPPED, None)
            if step is None:
                self._latest = self._latest and (self._latest[0], self._latest[1] | figures)
            elif kept:
                self.skips.note_kept()
                self._latest = step, (self._latest[1] if self._latest else {}) | figures
            else:
                self.pace.note_skipped()
                if stopped and on_stop:
                    on_stop()
                else:
                    self._note_not_finite()

    def dump(self) -> bytes:
        return dump_policy(self._policy)

    def publish(self, weights: Future[bytes]) -> None:
        """Gives it the result of `dump`, without waiting for a GPU."""
        arriving = HostCopy(self._policy.state_dict(), self._device)

        def dump() -> None:
            try:
                with self.side_work:
                    arrays = {name: tensor.numpy() for name, tensor in arriving.wait().items()}
                weights.set_result(dump_weights(self._policy, arrays))
            except Exception as error:
                self.failure = error
                weights.set_exception(error)
                raise

        if is_asynchronous(self._device):
            dumping = self._serialiser.submit(dump)
            dumping.add_done_callback(lambda _: self.pace.halt() if self.failure else None)
        else:
            dump()

    def snapshot_before(self, step: int) -> None:
        """Call this before training on anything that `step` has earned."""
        self.snapshots.before_update(step, self.dump)

    def refresh_filter(self) -> None:
        moments = self._stats.moments
        if moments is not self._moments and moments and self._policy.features.filter:
            self._policy.features.filter.adopt(moments)
            self._moments = moments

    def figures(self) -> dict[str, float]:
        """Of the latest update that has been heard of, so no device is waited for."""
        if self._latest is None:
            return {}
        step, figures = self._latest
        scheduled = {key: schedule.at(step) for key, schedule in self._schedules.items()}
        return {name: float(value) for name, value in figures.items()} | scheduled

    def state(self) -> State:
        return {
            "algorithm": state_of(self._algorithm),
            "snapshots": self.snapshots.state(),
            "latest": self._latest and (self._latest[0], self.figures()),
            "skips": self.skips.state(),
        }

    def restore(self, state: State, evaluated: int) -> None:
        restored(self._algorithm, state["algorithm"])
        self.snapshots.restore(state["snapshots"], evaluated)
        self.skips.restore(state.get("skips"))
        if state["latest"]:
            self._latest = tuple(state["latest"])

    def inherit(self, policy: bytes, others: State) -> Moments | None:
        """Returns the statistics of that policy's filter, for this run's steps to add to."""
        inherit(self._algorithm, policy, others)
        standardiser = self._policy.features.filter
        self._moments = standardiser.moments() if standardiser else None
        return self._moments

    def _note_not_finite(self) -> None:
        try:
            self.skips.note_not_finite()
        except DivergedError as error:
            self.failure = error  # also where it is a checkpoint that hears of it
            raise

    def _await_build(self, build: Future[int]) -> None:
        """However long the compiler takes, it is no update that hangs."""
        self._heartbeat.leave_update()
        self.pace.wait_unless_ended(build)
        self._heartbeat.enter_update()

    def _busy_cores(self) -> float:
        return self.pace.busy_workers() + self._compiler.is_building

    def _worth_s(self, update_s: float) -> float:
        """The training that a build could shorten. It counts less if the build takes its core."""
        left_s = self.pace.training_left_s(update_s, self._max_time_s)
        return left_s / math.pow(self._threads.speedup, 1.5)

    def _take_turn(self) -> None:
        """With one lock, the training thread would take it again before any other woke up."""
        with self._next_in_line:
            self._lock.acquire()
