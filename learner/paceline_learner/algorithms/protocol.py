"""What the learner needs from an algorithm. Each also names its state, as `saving` describes."""

from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from paceline_core.policy.policy import Policy
from paceline_learner.training.batches import Batch, Rows, Trajectories, WholeRound

Figures = dict[str, Tensor]  # losses and the like, as scalars


class Update(NamedTuple):
    """What one update found. Everything is detached, and stays on the device."""

    figures: Figures
    kept: Tensor  # bool []; False if it was left out, as when a loss is not finite
    errors: Tensor | None = None  # [B]; each row's distance from its target, for priorities
    stopped: Tensor | None = None  # bool []; True if it and the round's rest are left out by choice


class Algorithm(Protocol):
    """Trains from replay."""

    policy: Policy

    def update(self, batch: Batch, step: int) -> Update:
        """Trains once. `step` is the env step that earned this update, for schedules.

        It moves the schedules and draws any noise, and a `Captured` function does the rest.
        """


@runtime_checkable
class RoundAlgorithm(Protocol):
    """Trains in rounds: targets for all of a round's steps, then updates on minibatches of them."""

    policy: Policy
    targets_each_pass: bool  # or else once for the round

    def targets(self, trajectories: Trajectories) -> Rows: ...

    def bootstrapped(self, trajectories: Trajectories) -> WholeRound:
        """In place of `targets`, for a round that is all one update."""

    def update(self, batch: Rows | WholeRound, step: int) -> Update:
        """As `Algorithm.update`. A `WholeRound` gets targets and gradient from one forward pass."""

    def finish_round(self, trajectories: Trajectories, step: int) -> Figures:
        """Follows a round's last update. `step` is the round's last env step."""
