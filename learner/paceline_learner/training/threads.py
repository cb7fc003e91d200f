"""How many threads the learner computes with, and how long an update takes with them."""

import math
import statistics
from collections.abc import Callable

import torch

from paceline_core.settings.resolved import Settings

_MOST_AT_FIRST = 4  # more slow down the small matrix products that most updates consist of
_WINDOW_UPDATES, _WINDOW_S = 4, 0.1  # a window has at least as much of each
_WINDOWS_BETWEEN_TRIALS = 100
_SURPRISE = 1.5  # updates that have become this much slower bring the next trial forward
_LEAST_GAIN = 1.15  # for more threads to be worth their cores


class Threads:
    """Tunes torch's number of threads, by timing updates in short windows.

    Now and then it tries twice or half as many for one window, and keeps the better. No rule could
    tell: threads slow a small network down, and any that has to share its cores.
    """

    def __init__(self, settings: Settings, cores: int, device: torch.device) -> None:
        reserved, compute = settings.launch.learner_resources.get("CPU"), settings.compute
        self.speedup = 1.0  # what the threads on free cores have gained
        self._update_s = 0.0  # the mean of the latest window
        self._cores, self._shares_cores = int(reserved or cores), not reserved
        self._fixed = bool(compute.num_threads or settings.must_repeat) or device.type != "cpu"
        self._window: list[float] = []
        self._window_s = 0.0
        self._until_trial = 0
        self._judged_s = math.inf  # what an update took at the last trial
        self._judged_free = 0  # and the cores that were free then
        self._to_try: list[float] = []  # factors on the number of threads
        self._on_trial: int | None = None
        self._settings = settings
        self.share_cores(learners=1)

    def share_cores(self, learners: int) -> None:
        """Begins anew, for that many learners on a machine. All use the first one's number."""
        self._learners, compute = learners, self._settings.compute
        # Their number decides the order of sums, so under `reproducible` no machine may choose it.
        usual = 1 if compute.reproducible else self._free(self._settings.rollout.first_workers)
        self._chosen = compute.num_threads or min(usual, _MOST_AT_FIRST)
        torch.set_num_threads(self._chosen)

    def note_update(self, seconds: float, busy_cores: Callable[[], float]) -> float | None:
        """`busy_cores` gives those that the rest of the run uses while the learner updates.

        Returns what an update takes, as a window ends with no trial under way.
        """
        self._window.append(seconds)
        self._window_s += seconds
        if len(self._window) < _WINDOW_UPDATES or self._window_s < _WINDOW_S:
            return None
        mean_s = statistics.fmean(sorted(self._window)[:-1])  # one hiccup must decide nothing
        self._window, self._window_s = [], 0.0
        if self._on_trial:
            self._judge(self._on_trial, mean_s)
            return None
        self._update_s = mean_s
        if not self._fixed:
            self._plan(self._free(busy_cores()))
        return None if self._on_trial else mean_s

    def reconsider(self) -> None:
        """Forgets the timings so far, as when updates have just been compiled."""
        self._window, self._window_s, self._until_trial = [], 0.0, 0
        self._use(self._chosen)

    def _plan(self, free: int) -> None:
        self._until_trial -= 1
        changed = free > self._judged_free or self._update_s > _SURPRISE * self._judged_s
        if self._until_trial < 0 or changed:
            self._to_try, self._until_trial = [0.5, 2], _WINDOWS_BETWEEN_TRIALS
            self._judged_s, self._judged_free = self._update_s, free
        if self._chosen > free:
            self._use(free)
            self.speedup = 1.0
            return
        while self._to_try and not self._on_trial:
            other = max(1, min(int(self._to_try.pop() * self._chosen), free))
            if other != self._chosen:
                torch.set_num_threads(other)
                self._on_trial = other

    def _judge(self, tried: int, mean_s: float) -> None:
        more = tried > self._chosen
        if mean_s * (_LEAST_GAIN if more else 1) < self._update_s:
            self._to_try, self._judged_s = [2 if more else 0.5], mean_s
            self._use(tried)
            if not more:  # others may have needed the cores only for a moment
                self._until_trial = _WINDOWS_BETWEEN_TRIALS // 10
            self.speedup = self.speedup * self._update_s / mean_s if more else 1.0
        else:
            self._use(self._chosen)

    def _use(self, threads: int) -> None:
        if threads != (self._on_trial or self._chosen):
            torch.set_num_threads(threads)
        self._chosen, self._on_trial = threads, None

    def _free(self, busy: float) -> int:
        if not self._shares_cores:
            return max(1, self._cores)
        return max(1, (self._cores - round(busy)) // self._learners)
