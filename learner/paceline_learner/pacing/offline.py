"""The ledger of an offline run, in which no step earns an update: all are due from the start.

It keeps `updates <= total_updates`, with equality once it has finished. Only a total that is
lowered, below the updates that have been made or begun, can break that.
"""

from collections.abc import Sequence

from paceline_learner.pacing.ledger import Ledger


class OfflineLedger(Ledger):
    """Its terms have no intensity, and replay must be full before the first update."""

    @property
    def position(self) -> int:
        return self.updates

    def updates_due(self, most: int) -> int:
        return most if (left := self.updates_left) is None else min(most, left)

    @property
    def earning_step(self) -> int:
        """The number of the next update, from 1."""
        return self.updates + 1

    def begin_update(self) -> bool:
        self._has_begun = True
        return super().begin_update()

    @property
    def finished(self) -> bool:
        return self.updates_left == 0 and not self._updating

    @property
    def end_reason(self) -> str:
        return "total_updates"

    @property
    def updates_left(self) -> int | None:
        total = self.terms.total_updates
        return None if total is None else max(0, total - self.updates)

    @property
    def bottleneck(self) -> str | None:
        waits = self.recent_waits
        if not waits.elapsed_s:
            return None
        return "replay" if waits.learner_for_replay_s > waits.learner_updating_s else "learner"

    def elapse(self, seconds: float, others: Sequence[Ledger] = ()) -> None:
        super().elapse(seconds, others)
        self._recent.mark(self.waits)
