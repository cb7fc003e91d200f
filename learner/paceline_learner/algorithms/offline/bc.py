"""Behaviour cloning: supervised learning of the dataset's actions."""

from typing import ClassVar

from torch import Generator, Tensor

from paceline_core.policy.distributions import distribution_of
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.offline import BcSettings
from paceline_learner.algorithms.extending.extensible import Extensible
from paceline_learner.algorithms.protocol import Update
from paceline_learner.training.batches import Batch
from paceline_learner.training.optimiser import Optimiser, Schedules


class Bc(Extensible[Batch]):
    """Trains the whole policy, encoder included, to take the dataset's actions."""

    SAVED: ClassVar = {"policy": "policy", "optimiser": "_optimiser"}
    base_algorithm = "bc"

    def __init__(
        self, settings: BcSettings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        self.policy = Policy(spec, init).to(noise.device)
        self.features = self.policy.features
        self._settings = settings
        self._distribution = distribution_of(self.policy.actions) if spec.has_distribution else None
        self._schedules = Schedules(settings, noise.device)
        self._optimiser = Optimiser(
            self.policy.parameters(), self._schedules["lr"], settings.grad_clip
        )
        self._captured = self._capture(self._learn)

    def update(self, batch: Batch, step: int) -> Update:
        self._schedules.move_to(step)
        return self._captured(batch)

    def _learn(self, batch: Batch) -> Update:
        loss = self.bc_loss(self.outputs(batch.obs), self.policy.actions.from_env(batch.action))
        return Update({"bc_loss": loss.detach()}, self._optimiser.minimise(loss))

    def bc_loss(self, out: Tensor, taken: Tensor) -> Tensor:
        """`out` is `self.outputs` of the batch. `taken` is indices [B], or [B, A] in [-1, 1]."""
        if self._distribution is None:  # compared after tanh, whose inverse is infinite at a bound
            return (out.tanh() - taken).square().mean()
        return -self._distribution.log_prob(out, taken).mean()
