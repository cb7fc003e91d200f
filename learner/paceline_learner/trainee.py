"""The policy under training, with what either training loop keeps up beside it."""

from paceline_core.moments import Moments
from paceline_core.policy import Policy
from paceline_core.settings.resolve import Settings
from paceline_core.weights import dump_policy
from paceline_learner.algorithms.protocol import Figures
from paceline_learner.snapshots import Snapshots
from paceline_learner.tally import Tally


class Trainee:
    def __init__(self, policy: Policy, tally: Tally, settings: Settings) -> None:
        self.snapshots = Snapshots(settings.evaluation.evaluation_interval_steps)
        self._policy = policy
        self._tally = tally
        self._schedules = settings.training.update_schedules
        self._moments: Moments | None = None  # those that the policy's filter holds
        self._latest: tuple[int, Figures] | None = None  # replaced whole, for other threads

    def dump(self) -> bytes:
        return dump_policy(self._policy)

    def snapshot_before(self, step: int) -> None:
        """Call this before training on anything that `step` has earned."""
        self.snapshots.before_update(step, self.dump)

    def refresh_filter(self) -> None:
        moments, standardiser = self._tally.moments, self._policy.features.filter
        if standardiser is not None and moments is not None and moments is not self._moments:
            standardiser.adopt(moments)
            self._moments = moments

    def note(self, step: int, figures: Figures) -> None:
        """Of the latest update, which `step` earned. Figures that it lacks keep their values."""
        self._latest = step, (self._latest[1] | figures if self._latest else figures)

    def figures(self) -> dict[str, float]:
        """Read on demand, so that no update waits for the device."""
        if self._latest is None:
            return {}
        step, figures = self._latest
        scheduled = {key: schedule.at(step) for key, schedule in self._schedules.items()}
        return {name: value.item() for name, value in figures.items()} | scheduled
