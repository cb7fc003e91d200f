"""The bookkeeping around updates, which both training loops share. No batch passes through here.

A loop runs each update itself, within `Trainer.updating`, and reports the result. The trainer
counts skipped updates, keeps the figures, tunes threads and compiling, and copies the weights out.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from typing import NamedTuple, SupportsFloat

from torch import Tensor

from paceline_core.data.moments import Moments
from paceline_core.data.returns import ReturnSizes
from paceline_core.data.state import State
from paceline_core.errors import DivergedError, RunError
from paceline_core.policy.weights import dump_policy, dump_weights
from paceline_core.roles.custom_numbers import PREFIX
from paceline_core.roles.heartbeat import Heartbeat, Meter
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.columns import Array
from paceline_learner.algorithms.protocol import Algorithm, RoundAlgorithm, Update
from paceline_learner.pacing.policy_pacer import PolicyPacer
from paceline_learner.pacing.stats import Stats, moments_state
from paceline_learner.parallel.orders import Orders
from paceline_learner.parallel.share import Share
from paceline_learner.training.capture.compiler import Compiler
from paceline_learner.training.devices import HostCopy, is_asynchronous
from paceline_learner.training.return_scale import ReturnScale
from paceline_learner.training.saving import inherit, parts_of, restored, state_of
from paceline_learner.training.threads import Threads

_WINDOW = 1000  # the latest updates, among which skips are counted
_SKIPS_TO_FAIL = 100  # the fewest skips that fail a run while it goes on
_FINAL_SKIPS_TO_FAIL = 10
_GIVE_UP_CHECK_S = 1.0
_MOST_PENDING = 8  # updates on a GPU, which also keeps the reported count close to the true one
_KEPT, _STOPPED = "_kept", "_stopped"  # flags that travel with an update's figures


class _Pending(NamedTuple):
    """An update's figures and flags, on their way from the device."""

    copy: HostCopy
    step: int | None = None  # None for more figures of the update before
    on_stop: Callable[[], None] | None = None


class UpdateLock:
    """Guards the algorithms' state between threads. One policy is updated at a time."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat
        self.failure: BaseException | None = None
        self.is_stopped = False
        self._lock, self._next_in_line = threading.Lock(), threading.Lock()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Lets a training thread change its algorithm. After an error here, nothing is saved."""
        # With one lock, this thread would take it again before any other woke up.
        with self._next_in_line:
            self._lock.acquire()
        try:
            self.heartbeat.enter_update()
            if self.failure is not None:  # found by another thread
                raise self.failure
            yield
        except BaseException as error:
            self.failure = error
            raise
        finally:
            self.heartbeat.leave_update()
            self._lock.release()

    @contextmanager
    def paused(self, first: Callable[[], None]) -> Iterator[None]:
        """Lets another thread read the algorithms. `first` is watched for hangs as an update is."""
        self._acquire_unless_stopped(self._next_in_line)
        try:
            self._acquire_unless_stopped(self._lock)
        finally:
            self._next_in_line.release()
        try:
            if self.failure is not None:
                raise RunError(f"training has failed: {self.failure}")
            self.heartbeat.enter_update()
            first()
            self.heartbeat.leave_update()
            yield
        finally:
            self.heartbeat.leave_update()
            self._lock.release()

    def _acquire_unless_stopped(self, lock: threading.Lock) -> None:
        """Behind an update that hangs, this thread would keep the user's process from exiting."""
        while not lock.acquire(timeout=_GIVE_UP_CHECK_S):
            if self.is_stopped:
                raise RunError("the learner was stopped")


class Statistics:
    """An algorithm's observation filter and any reward scale, which follow all steps so far."""

    def __init__(self, algorithm: Algorithm | RoundAlgorithm) -> None:
        self.filter = algorithm.policy.features.filter
        self.scale = next((p for p in parts_of(algorithm) if isinstance(p, ReturnScale)), None)
        self.moments: Moments | None = None  # those that the filter holds
        self._sizes: ReturnSizes | None = None  # those that the scale holds

    def adopt(self, moments: Moments | None, sizes: ReturnSizes | None) -> bool:
        """Returns whether any were new."""
        are_new = False
        if moments is not self.moments and moments and self.filter:
            self.filter.adopt(moments)
            self.moments, are_new = moments, True
        if sizes is not self._sizes and sizes and self.scale:
            self.scale.adopt(sizes)
            self._sizes, are_new = sizes, True
        return are_new

    def state(self) -> State:
        return {
            "moments": moments_state(self.moments),
            "sizes": self._sizes and asdict(self._sizes),
        }

    def restore(self, state: State) -> None:
        self.adopt(Moments.from_state(state["moments"]), ReturnSizes.from_state(state["sizes"]))


class Trainer:
    """Follows up each update of one policy."""

    pacer: PolicyPacer  # set later, since a pacer needs `publish` for its first weights

    def __init__(
        self,
        algorithm: Algorithm | RoundAlgorithm,
        compiler: Compiler,
        threads: Threads,
        stats: Stats,
        settings: Settings,
        lock: UpdateLock,
        snapshot_before: Callable[[int], None],
        share: Share,
        orders: Orders,
    ) -> None:
        self.share, self.orders = share, orders
        self.updating = lock.updating
        self.skips = SkipCounter()
        self.gpu_lock = compiler.gpu_lock
        self._algorithm = algorithm
        self._policy = algorithm.policy
        self._compiler = compiler
        self._threads = threads
        self._stats = stats
        self._lock = lock
        self._snapshot_before = snapshot_before
        self._heartbeat = lock.heartbeat
        self._meters = lock.heartbeat.meters
        self._schedules = settings.training.update_schedules
        self._unset = {key for key, value in settings.training if value is None}  # as by a resume
        self._max_time_s = settings.stop.max_time_s or math.inf
        self._device = next(self._policy.parameters()).device
        self._statistics = Statistics(algorithm)
        self._latest: tuple[int, dict[str, SupportsFloat]] | None = None  # replaced whole
        self._is_restored = False  # whether those figures are a checkpoint's
        self._pending: deque[_Pending] = deque()
        self._serialiser = ThreadPoolExecutor(1, "weights")

    def begin_update(self, step: int, rows: Array | None = None) -> None:
        """Has the other learners make it too. On-policy, `rows` are those of the minibatch."""
        if not self.share.is_whole:
            self.orders.update(step, self._compiler.has_begun, rows)
            self._compiler.agree()

    def record_update(
        self, update: Update, step: int, seconds: float, on_stop: Callable[[], None] | None = None
    ) -> None:
        """Takes an update's result. Then pay the pacer for it, and call `collect_results`.

        That calls `on_stop` if the update turns out to have stopped its round.
        """
        self._meters.observe(Meter.UPDATE_S, "", seconds)
        flags = {_KEPT: update.kept}
        if update.stopped is not None:
            flags[_STOPPED] = update.stopped
        copy = HostCopy(update.figures | flags, self._device)
        self._pending.append(_Pending(copy, step, on_stop))
        usual_s = self._threads.note_update(seconds, self._busy_cores)
        self._heartbeat.has_updated = True
        left_s = self._time_to_shorten_s(usual_s) if usual_s else 0.0
        if self._compiler.advance(left_s, self._await_build):
            self._threads.reconsider()

    def record_figures(self, figures: Mapping[str, Tensor]) -> None:
        """Adds to the figures of the latest update."""
        if figures:
            self._pending.append(_Pending(HostCopy(figures, self._device)))
            self.collect_results()

    def collect_results(self, wait: bool = False) -> None:
        """Reads the results of finished updates. A GPU may be left a few behind, unless `wait`."""
        pending, most = self._pending, 0 if wait else _MOST_PENDING
        while pending and (len(pending) > most or pending[0].copy.is_ready):
            copy, step, on_stop = pending.popleft()
            figures = dict(copy.wait())
            kept, stopped = figures.pop(_KEPT, None), figures.pop(_STOPPED, None)
            if step is None:
                self._latest = self._latest and (self._latest[0], self._latest[1] | figures)
            elif kept:
                self.skips.note_kept()
                earlier = self._latest[1] if self._latest else {}
                if self._is_restored:  # the loss may no longer log them
                    earlier = {k: v for k, v in earlier.items() if not k.startswith(PREFIX)}
                self._latest, self._is_restored = (step, earlier | figures), False
            else:
                self.pacer.note_skipped()
                if stopped and on_stop:
                    on_stop()
                else:
                    self._note_not_finite()

    def dump(self) -> bytes:
        """The policy, serialised."""
        return dump_policy(self._policy)

    def publish(self, weights: Future[bytes]) -> None:
        """Completes `weights` with what `dump` would give, without waiting for a GPU."""
        arriving = HostCopy(self._policy.state_dict(), self._device)

        def dump() -> None:
            try:
                with self.gpu_lock:
                    arrays = {name: tensor.numpy() for name, tensor in arriving.wait().items()}
                weights.set_result(dump_weights(self._policy, arrays))
            except Exception as error:
                self._lock.failure = error
                weights.set_exception(error)
                raise

        if is_asynchronous(self._device):
            dumping = self._serialiser.submit(dump)
            dumping.add_done_callback(lambda _: self.pacer.halt() if self._lock.failure else None)
        else:
            dump()

    def snapshot_before(self, step: int) -> None:
        """Call this before training on anything that `step` has earned."""
        self._snapshot_before(step)

    def refresh_statistics(self) -> None:
        """Gives the observation filter and any reward scale those of all steps counted so far."""
        sizes = self._stats.discounted.sizes if self._stats.discounted else None
        if self._statistics.adopt(self._stats.moments, sizes):
            self.orders.adopt_statistics(self._statistics.state)

    @property
    def last_step(self) -> int:
        """That of the latest update that was kept."""
        return self._latest[0] if self._latest else 0

    def figures(self) -> dict[str, float]:
        """The losses and schedules as of the latest collected result. Never waits for a device."""
        if self._latest is None:
            return {}
        step, figures = self._latest
        scheduled = {key: schedule.at(step) for key, schedule in self._schedules.items()}
        return {name: float(value) for name, value in figures.items()} | scheduled

    def state(self) -> State:
        return {
            "algorithm": state_of(self._algorithm),
            "latest": self._latest and (self._latest[0], self.figures()),
            "skips": self.skips.state(),
        }

    def restore(self, state: State) -> None:
        restored(self._algorithm, state["algorithm"])
        if "skips" in state:  # the first release did not save them
            self.skips.restore(state["skips"])
        if state["latest"]:
            step, figures = state["latest"]
            self._latest = step, {k: v for k, v in figures.items() if k not in self._unset}
            self._is_restored = True

    def warm_start(self, policy: bytes, others: State) -> Moments | None:
        """Loads earlier networks. Returns their filter's statistics, for this run to add to."""
        inherit(self._algorithm, policy, others)
        own = self._statistics
        own.moments = own.filter.moments() if own.filter else None
        return own.moments

    def count_earlier_returns(self, demonstrated: ReturnSizes | None) -> None:
        """Call this after any `warm_start`, whose critics came with returns of their own."""
        if (scale := self._statistics.scale) and (discounted := self._stats.discounted):
            inherited = scale.sizes()
            discounted.sizes = inherited.merged(demonstrated) if inherited else demonstrated

    def _note_not_finite(self) -> None:
        try:
            self.skips.note_not_finite()
        except DivergedError as error:
            self._lock.failure = error  # also where it is a checkpoint that collects the result
            raise

    def _await_build(self, build: Future[int]) -> None:
        """Waits outside the update, so that a slow compiler is not taken for a hang."""
        self._heartbeat.leave_update()
        self.pacer.wait_unless_ended(build)
        self._heartbeat.enter_update()

    def _busy_cores(self) -> float:
        return self.pacer.busy_workers() + self._compiler.is_building

    def _time_to_shorten_s(self, update_s: float) -> float:
        """The training that a build could shorten. It counts less if the build takes its core."""
        left_s = self.pacer.training_left_s(update_s, self._max_time_s)
        return left_s / math.pow(self._threads.speedup, 1.5)


class SkipCounter:
    """Counts the updates that were skipped as not finite, and fails a run that skips most.

    Updates that are left out on purpose, as by `kl_stop`, do not count either way.
    """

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
        if self._in_a_row >= _SKIPS_TO_FAIL:
            raise DivergedError(f"the loss of {self._in_a_row} updates in a row was not finite")
        _refuse_if_mostly_skipped(len(self._latest), min(self._tried, _WINDOW), _SKIPS_TO_FAIL)

    def check_whole_run(self) -> None:
        """Call this at the end, since a short run never reaches `_SKIPS_TO_FAIL`."""
        _refuse_if_mostly_skipped(self.total, self._tried, _FINAL_SKIPS_TO_FAIL)

    def state(self) -> State:
        return {"total": self.total, "tried": self._tried, "latest": list(self._latest)}

    def restore(self, state: State) -> None:
        self.total, self._tried = state["total"], state["tried"]
        self._latest = deque(state["latest"])


def _refuse_if_mostly_skipped(skipped: int, tried: int, enough: int) -> None:
    if skipped >= enough and 2 * skipped >= tried:
        raise DivergedError(
            f"{skipped:,} of the last {tried:,} updates were skipped, since their loss or gradient "
            "was not finite; look for huge observations or rewards"
        )
