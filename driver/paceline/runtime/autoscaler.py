"""`num_workers: auto`: how many workers to have, from who waits for whom. It has no clock or I/O.

Waits tell whether more workers could help, but only a trial tells whether they do, since they may
have to share cores. So each growth is measured, and undone if it has gained nothing.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from paceline_protos.v1.learner_pb2 import Status

# A window has at least as much of each, so that lumps of work even out.
_WINDOW_S, _WINDOW_FRAGMENTS_EACH, _WINDOW_UPDATES, _WINDOW_ROUNDS = 1.5, 3, 3, 2
_WINDOWS_KEPT = 8

_LEAST_GAIN = 0.04  # that more workers must promise
_SURE_GAIN = 0.15  # a smaller one may be lost in noise
_ENOUGH, _PLENTY = 0.1, 0.6  # shares of the promised gain: to keep them, and to go on at once
# The gaps between these and `_LEAST_GAIN` keep a count from being both too few and too many.
_SPARE_ON_GROWTH, _SPARE_ON_RELEASE, _STARVED_ON_RELEASE = 1.1, 1.25, 0.04
_CLEAR_RELEASE, _LEAST_RELEASE = 0.3, 0.15  # of the workers; on two windows, and on all kept
_IDLE_IN_TURNS = 0.1  # workers that idle this much beside a starved learner take turns with it

_FIRST_PAUSE_S, _PAUSE_FACTOR, _LONGEST_PAUSE = 30.0, 4, 64
_NEW_CONDITIONS = 1.5  # a rate that has changed by this factor ends a pause
_NEW_INTENSITY = 0.1  # smaller changes, as by a script after each report, do not start it afresh


@dataclass(frozen=True)
class Window:
    """What a stretch of the run shows, in which the same workers were at work."""

    seconds: float
    rate: float  # steps a second, both sampled and trained on
    starved: float  # the share of the time for which the learner waited for workers
    idle: float  # and for which the mean worker waited for the learner

    @classmethod
    def between(cls, first: Status, last: Status, workers: int) -> "Window | None":
        """None while it is too short to tell."""
        if (seconds := _elapsed_s(last) - _elapsed_s(first)) < _WINDOW_S:
            return None
        starved = (last.waits.learner_for_workers_s - first.waits.learner_for_workers_s) / seconds
        idle = (last.waits.workers_for_learner_s - first.waits.workers_for_learner_s) / seconds
        if last.fragments - first.fragments < _WINDOW_FRAGMENTS_EACH * max(1, workers * (1 - idle)):
            return None
        steps: float = last.steps_sampled - first.steps_sampled
        if first.training_rounds and last.training_rounds - first.training_rounds < _WINDOW_ROUNDS:
            return None
        least_updates = _WINDOW_ROUNDS if first.training_rounds else _WINDOW_UPDATES
        if first.updates and last.updates - first.updates < least_updates:
            return None
        if first.updates:  # either side may run ahead for a while
            steps = min(steps, (last.steps_trained - first.steps_trained) / last.target_intensity)
        return cls(seconds, steps / seconds, starved, idle)

    def enough(self, workers: int) -> int:
        """How many would keep the learner fed, up to twice these."""
        if self.idle > _IDLE_IN_TURNS or self.starved > 0.5:
            return 2 * workers
        return min(2 * workers, math.ceil(_SPARE_ON_GROWTH * workers / (1 - self.starved)))

    def promise(self, factor: float) -> float:
        """The gain in rate from that many times the workers, if each kept its speed."""
        if self.idle > _IDLE_IN_TURNS:  # then they only shorten the workers' turn
            return 1 / (1 - self.starved + self.starved / factor) - 1
        return 1 / max(1 - self.starved, 1 / factor) - 1

    def needed(self, workers: int) -> int:
        """How few would do as well. In turns, all idle much and may all be needed."""
        share = max(_SPARE_ON_RELEASE * (1 - self.idle), self.starved / _STARVED_ON_RELEASE)
        return max(1, math.ceil(share * workers))


class Windows:
    """Cuts the learner's statuses into windows, and finds out which workers are at work.

    A window ends only as work is finished. So a stall, as for a checkpoint, spoils just one.
    """

    def __init__(self) -> None:
        self.latest: deque[Window] = deque(maxlen=_WINDOWS_KEPT)
        self.at_work: set[int] = set()  # those that have delivered since they were started
        self._first: Status | None = None
        self._last = Status()

    def start_again(self, workers: int) -> None:
        self.at_work = {index for index in self.at_work if index < workers}
        self.latest.clear()
        self._first = None

    def take(self, status: Status, workers: int) -> bool:
        """Whether a window has ended with it."""
        last, self._last = self._last, Status()
        self._last.CopyFrom(status)  # the driver changes its own
        if status.restarts != last.restarts or not last.fragments:  # any worker may be gone
            self.start_again(0)
            return False
        steps = enumerate(zip_longest(last.worker_steps, status.worker_steps, fillvalue=0))
        arrived = {index for index, (old, new) in steps if new > old and index < workers}
        arrived -= self.at_work
        if arrived or bool(status.updates) != bool(last.updates):
            self.at_work |= arrived
            self.start_again(workers)
        if _cycles(status) == _cycles(last):
            return False
        window = self._first and Window.between(self._first, status, len(self.at_work))
        if window or not self._first:
            self._first = self._last
        if window:
            self.latest.append(window)
        return bool(window)


class Pause:
    """Holds back a kind of move that has proved wrong, for longer each time."""

    def __init__(self) -> None:
        self._factor, self._until_s, self._rate = 1, 0.0, 0.0

    def begin(self, now_s: float, window_s: float, rate: float) -> None:
        self._until_s = now_s + self._factor * max(_FIRST_PAUSE_S, 10 * window_s)
        self._factor, self._rate = min(_PAUSE_FACTOR * self._factor, _LONGEST_PAUSE), rate

    def holds(self, now_s: float, rate: float) -> bool:
        alike = self._rate / _NEW_CONDITIONS < rate < self._rate * _NEW_CONDITIONS
        return now_s < self._until_s and alike


@dataclass(frozen=True)
class _Trial:
    """How the run did before it grew."""

    workers: int
    window: Window
    had_updates: bool


class Autoscaler:
    """Chooses `workers`, from 1 to `most`. Every move needs two windows in a row that agree."""

    def __init__(self, workers: int, most: int) -> None:
        self.workers = min(max(1, workers), most)
        self._most = most
        self._windows = Windows()
        self._intensity = 0.0  # at which all was measured
        self._trial: _Trial | None = None
        self._has_released = False  # in its last move
        self._growth, self._release = Pause(), Pause()

    def observe(self, status: Status, now_s: float) -> None:
        if not math.isclose(status.target_intensity, self._intensity, rel_tol=_NEW_INTENSITY):
            self._intensity, self._growth, self._release = status.target_intensity, Pause(), Pause()
            self._move_to(self.workers)
        if not self._windows.take(status, self.workers) or len(self._windows.latest) < 2:
            return
        both, at_work = list(self._windows.latest)[-2:], len(self._windows.at_work)
        best = _fastest(both)
        if at_work == self.workers and (trial := self._trial):
            self._trial = None
            # The end of the warm-up changes the rate, whatever the workers.
            if trial.had_updates == bool(status.updates) and not self._keeps(trial, best, now_s):
                self._move_to(trial.workers)
                return
        fewer = self._fewer(both, at_work)
        if fewer < self.workers and not self._release.holds(now_s, best.rate):
            self._move_to(fewer)
            self._has_released, self._growth = True, Pause()
        elif at_work == self.workers:
            self._grow(both, bool(status.updates), now_s)

    def _fewer(self, both: Sequence[Window], at_work: int) -> int:
        """The count that would do, if it is clearly lower. Otherwise the present one."""
        latest = self._windows.latest
        for windows, share in [(both, _CLEAR_RELEASE), (latest, _LEAST_RELEASE)]:
            needed = max(window.needed(at_work) for window in windows)
            if needed <= (1 - share) * at_work:
                return needed
            if len(latest) < _WINDOWS_KEPT:
                break
        is_fed = all(window.starved < _LEAST_GAIN / 2 for window in both)
        return max(1, at_work) if is_fed else self.workers  # without those that have no room yet

    def _grow(self, both: Sequence[Window], has_updates: bool, now_s: float) -> None:
        best = _fastest(both)
        wanted = min(self._most, *(window.enough(self.workers) for window in both))
        promise = min(window.promise(wanted / self.workers) for window in both)
        if promise < _LEAST_GAIN or self._growth.holds(now_s, best.rate):
            return
        if self._has_released:
            self._release.begin(now_s, best.seconds, best.rate)
        # Against the best of many windows, noise seldom passes for a gain.
        trial = _Trial(self.workers, _fastest(self._windows.latest), has_updates)
        self._move_to(wanted)
        self._trial = trial

    def _keeps(self, trial: _Trial, now: Window, now_s: float) -> bool:
        """Judges a growth. Unless it gave most of what it promised, the next has to wait."""
        before = trial.window
        gain, promise = now.rate / before.rate - 1, before.promise(self.workers / trial.workers)
        is_fed = (
            promise < _SURE_GAIN and now.starved < 0.75 * before.starved and gain > -_LEAST_GAIN
        )
        if is_fed or gain >= _PLENTY * promise:
            self._growth = Pause()
            return True
        keeps = gain >= _ENOUGH * promise
        self._growth.begin(now_s, now.seconds, (now if keeps else before).rate)
        return keeps

    def _move_to(self, workers: int) -> None:
        self.workers, self._trial, self._has_released = workers, None, False
        self._windows.start_again(workers)


def _fastest(windows: Sequence[Window]) -> Window:
    """The one that was least disturbed."""
    return max(windows, key=lambda window: window.rate)


def _elapsed_s(status: Status) -> float:
    waits = status.waits
    return waits.learner_updating_s + waits.learner_for_workers_s + waits.learner_for_replay_s


def _cycles(status: Status) -> tuple[int, int]:
    """It changes where the run's cycle repeats, so that both sides have had their turn."""
    return status.training_rounds, 0 if status.training_rounds else status.fragments
