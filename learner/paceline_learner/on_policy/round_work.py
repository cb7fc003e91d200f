"""One training round in progress: its steps, their targets, and the minibatches still to come."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch

from paceline_core.columns import Array
from paceline_core.state import State
from paceline_learner.algorithms.protocol import RoundAlgorithm
from paceline_learner.on_policy.trajectories import Rows, Trajectories
from paceline_learner.training.devices import to_device
from paceline_learner.training.saving import as_arrays, as_tensors


@dataclass
class RoundWork:
    trajectories: Trajectories
    skipping: bool  # all updates that are left
    trained: bool = False  # whether any update has been tried
    rows: Rows | None = None
    order: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # the rest of this pass

    def next_batch(self, algorithm: RoundAlgorithm, size: int, rng: np.random.Generator) -> Rows:
        begins_pass = len(self.order) < size
        if self.rows is None or (begins_pass and algorithm.targets_each_pass):
            self.rows = algorithm.targets(self.trajectories)
        starts = self.trajectories.sequence_starts() if begins_pass else None
        index, self.order = next_minibatch(self.order, len(self.trajectories), size, rng, starts)
        return self.rows.take(**to_device({"index": index}, self.rows.advantage.device))

    def skip_the_rest(self) -> None:
        self.skipping = True

    def state(self) -> State:
        return {
            "trajectories": as_arrays(vars(self.trajectories)),
            "skipping": self.skipping,
            "trained": self.trained,
            "rows": self.rows and as_arrays(self.rows._asdict()),
            "order": self.order,
        }

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> Self:
        trajectories = Trajectories(**as_tensors(state["trajectories"], device))
        rows = state["rows"] and Rows(**as_tensors(state["rows"], device))
        trained = state.get("trained", bool(rows))
        return cls(trajectories, state["skipping"], trained, rows, state["order"].copy())


def next_minibatch(
    order: Array, steps: int, size: int, rng: np.random.Generator, starts: Array | None = None
) -> tuple[Array, Array]:
    """The first `size` of `order` and the rest, with more shuffled passes behind it if need be.

    So wherever the round stops, no step has been used twice more than another. With `starts`,
    the sequences that begin at those steps are shuffled, and each keeps its own order.
    """
    if (passes := -(-(size - len(order)) // steps)) > 0:
        order = np.concatenate([order, *(_shuffled(steps, starts, rng) for _ in range(passes))])
    return order[:size], order[size:]


def _shuffled(steps: int, starts: Array | None, rng: np.random.Generator) -> Array:
    if starts is None:
        return rng.permutation(steps)
    rank = np.repeat(rng.permutation(len(starts)), np.diff(starts, append=steps))
    return rank.argsort(kind="stable")
