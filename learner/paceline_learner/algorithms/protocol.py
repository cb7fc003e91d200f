"""What an algorithm must have: the members of `Algorithm`, or on-policy those of `RoundAlgorithm`.

It needs no base class; `Extensible` only serves users' subclasses. It is built as
`Class(settings, spec, init, noise)`, where

- `settings` is an instance of its settings class, and `spec` is their `PolicySpec`;
- `init` is a generator on the CPU, for the first weights;
- `noise` is a generator for the updates. Put all networks and tensors on `noise.device`.

`dqn.py` is the shortest example, and `ppo.py` is an on-policy one.
"""

from typing import ClassVar, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from paceline_core.policy.policy import Policy
from paceline_learner.training.batches import Batch, Rows, Trajectories, WholeRound

Figures = dict[str, Tensor]  # scalars that the run reports by name, such as losses


class Update(NamedTuple):
    """The result of one update. Everything is detached, and stays on the device."""

    figures: Figures
    kept: Tensor  # bool [], from `Optimiser.minimise`; False if the update was skipped
    errors: Tensor | None = None  # [B]; absolute TD errors, which prioritized replay needs
    stopped: Tensor | None = None  # bool []; True to skip the rest of the round, as `kl_stop` does


class _Common(Protocol):
    # All that an update changes, as {key in the checkpoint: name of the attribute}; see `saving`.
    # Under `init_from`, an attribute `target_X` among them becomes a copy of the attribute `X`.
    SAVED: ClassVar[dict[str, str]]
    base_algorithm: str  # its name in `ALGORITHMS`, whose settings a user's subclass takes
    policy: Policy  # built from `spec`; the workers act with its weights


class Algorithm(_Common, Protocol):
    """An off-policy algorithm, which trains on batches from replay."""

    def update(self, batch: Batch, step: int) -> Update:
        """Trains once. `step` is the env step that earned this update.

        It moves its `Schedules` to `step` and draws any noise. It leaves the rest to a `Captured`
        function, held in an attribute, that steps each `Optimiser`. `captured.py` has the rules.
        """


@runtime_checkable
class RoundAlgorithm(_Common, Protocol):
    """An on-policy algorithm: targets for all of a round's steps, then updates on minibatches."""

    targets_each_pass: bool  # whether `targets` is called for each pass, or once for the round

    def targets(self, trajectories: Trajectories) -> Rows:
        """The round's steps, with their advantages and value targets."""

    def bootstrapped(self, trajectories: Trajectories) -> WholeRound:
        """Replaces `targets` where a round is one update. `RoundNetworks` has one to use."""

    def update(self, batch: Rows | WholeRound, step: int) -> Update:
        """As `Algorithm.update`. A `WholeRound` gets targets and gradient from one forward pass."""

    def finish_round(self, trajectories: Trajectories, step: int) -> Figures:
        """Follows a round's last update. `step` is the round's last env step."""
