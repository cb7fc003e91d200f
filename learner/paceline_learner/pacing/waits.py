"""The time that the learner and the workers waited for each other, and the bottleneck it shows."""

from dataclasses import astuple, dataclass, replace

# The keys in a checkpoint, in the order of the fields.
WAITS_KEYS = (
    "learner_updating_s",
    "learner_for_workers_s",
    "learner_for_replay_s",
    "workers_for_learner_s",
)


@dataclass
class Waits:
    """Seconds spent in each state. The learner's three add up to the time gone by."""

    learner_updating_s: float = 0.0
    learner_for_workers_s: float = 0.0
    learner_for_replay_s: float = 0.0
    workers_for_learner_s: float = 0.0  # the mean over workers

    @property
    def elapsed_s(self) -> float:
        return self.learner_updating_s + self.learner_for_workers_s + self.learner_for_replay_s

    @property
    def bottleneck(self) -> str | None:
        """The side that was waited for most."""
        if self.learner_for_workers_s > self.workers_for_learner_s:
            return "workers"
        if not self.workers_for_learner_s:
            return None
        return "replay" if self.learner_for_replay_s > self.learner_updating_s else "learner"


class RecentWaits:
    """The waits since the mark before the last, which are `span_s` apart or more."""

    def __init__(self, now: Waits, span_s: float = 15.0) -> None:
        self._span_s = span_s
        self._older = self._newer = replace(now)

    def mark(self, now: Waits) -> None:
        """Call this where the run's cycle repeats, so that both sides have had their turn."""
        if now.elapsed_s - self._newer.elapsed_s >= self._span_s:
            self._older, self._newer = self._newer, replace(now)

    def until(self, now: Waits) -> Waits:
        return Waits(*(a - b for a, b in zip(astuple(now), astuple(self._older), strict=True)))
