"""The algorithm under training, with what either training loop keeps up beside it."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import SupportsFloat

from paceline_core.errors import DivergedError, RunError
from paceline_core.meters import Meter, Meters
from paceline_core.moments import Moments
from paceline_core.settings.resolved import Settings
from paceline_core.state import State
from paceline_core.weights import dump_policy, dump_weights
from paceline_learner.algorithms.protocol import Algorithm, RoundAlgorithm
from paceline_learner.pacing.stats import Stats
from paceline_learner.training.devices import works_apart
from paceline_learner.training.inheritance import inherit
from paceline_learner.training.late_skips import LateSkips
from paceline_learner.training.optimiser import Optimiser
from paceline_learner.training.saving import parts_of, restored, state_of
from paceline_learner.training.snapshots import Snapshots
from paceline_learner.training.transfers import Arriving

_MOST_NOT_FINITE_IN_A_ROW = 100


class Trainer:
    def __init__(
        self,
        algorithm: Algorithm | RoundAlgorithm,
        stats: Stats,
        settings: Settings,
        meters: Meters,
    ) -> None:
        self._meters = meters
        self.snapshots = Snapshots(settings.evaluation.evaluation_interval_steps)
        self.failure: BaseException | None = None
        self._algorithm = algorithm
        self._policy = algorithm.policy
        self._stats = stats
        self._schedules = settings.training.update_schedules
        self._moments: Moments | None = None  # those that the policy's filter holds
        self._latest: tuple[int, dict[str, SupportsFloat]] | None = None  # replaced whole
        self._not_finite = 0
        self._late = LateSkips([p for p in parts_of(algorithm) if isinstance(p, Optimiser)])
        self._apart = works_apart(next(self._policy.parameters()).device)
        self._serialiser = ThreadPoolExecutor(1, "weights")
        self.on_late_skip: Callable[[], None] = lambda: None
        self.on_late_failure: Callable[[], None] = lambda: None
        self._lock, self._next_in_line = threading.Lock(), threading.Lock()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """For the training thread. A change that fails half way leaves nothing fit to be saved."""
        with self._alone():
            if self.failure is not None:  # found by another thread
                raise self.failure
            try:
                yield
            except BaseException as error:
                self.failure = error
                raise

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """Waits for the change under way, and holds the next one up."""
        with self._alone():
            if self.failure is not None:
                raise RunError(f"training has failed: {self.failure}")
            self.hear_of_skips(everything=True)
            yield

    def timing_update(self) -> AbstractContextManager[None]:
        return self._meters.timing(Meter.UPDATE_S)

    def dump(self) -> bytes:
        return dump_policy(self._policy)

    def publish(self) -> bytes | Future[bytes]:
        """As `dump`, without waiting for a GPU."""
        if not self._apart:
            return self.dump()
        arriving = Arriving(self._policy.state_dict())
        dumped: Future[bytes] = Future()
        dumped.set_running_or_notify_cancel()  # one worker that goes must not cancel it for all

        def dump() -> None:
            try:
                dumped.set_result(dump_weights(self._policy, arriving.wait()))
            except Exception as error:
                self.failure = error
                self.on_late_failure()
                dumped.set_exception(error)

        self._serialiser.submit(dump)
        return dumped

    def snapshot_before(self, step: int) -> None:
        """Call this before training on anything that `step` has earned."""
        self.snapshots.before_update(step, self.dump)

    def refresh_filter(self) -> None:
        moments, standardiser = self._stats.moments, self._policy.features.filter
        if standardiser is not None and moments is not None and moments is not self._moments:
            standardiser.adopt(moments)
            self._moments = moments

    def note_update(self, step: int, figures: Mapping[str, SupportsFloat]) -> None:
        """Of an update that `step` earned."""
        if self._apart:
            self._late.note_update()
            self.hear_of_skips()
        else:
            self._not_finite = 0
        self._latest = step, {**(self._latest[1] if self._latest else {}), **figures}

    def note_figures(self, figures: Mapping[str, SupportsFloat]) -> None:
        """More of the latest update's."""
        if self._latest is not None:
            self._latest = self._latest[0], {**self._latest[1], **figures}

    def note_not_finite(self) -> None:
        """One bad batch is skipped. When all are, no later one will be better."""
        self._not_finite += 1
        if (count := self._not_finite) >= _MOST_NOT_FINITE_IN_A_ROW:
            self.failure = DivergedError(f"the loss of {count} updates in a row was not finite")
            raise self.failure

    def hear_of_skips(self, everything: bool = False) -> None:
        """Those that a GPU has made by itself."""
        for skipped in self._late.known(everything):
            if skipped:
                self.on_late_skip()
                self.note_not_finite()
            else:
                self._not_finite = 0

    def figures(self) -> dict[str, float]:
        """Read on demand, so that no update waits for them."""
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
        }

    def restore(self, state: State, evaluated: int) -> None:
        restored(self._algorithm, state["algorithm"])
        self.snapshots.restore(state["snapshots"], evaluated)
        if state["latest"]:
            self._latest = tuple(state["latest"])

    def inherit(self, policy: bytes, others: State) -> Moments | None:
        """Returns the statistics of that policy's filter, for this run's steps to add to."""
        inherit(self._algorithm, policy, others)
        standardiser = self._policy.features.filter
        self._moments = standardiser.moments() if standardiser else None
        return self._moments

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """With one lock, the training thread would take it again before any other woke up."""
        with self._next_in_line:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()
