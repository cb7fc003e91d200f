"""PQN: Q(lambda) on fresh steps (Gallici et al. 2025, arXiv:2407.04811).

It has no replay and no target network. Layer norm keeps it stable instead.
"""

from typing import ClassVar

import torch
from torch import Generator, Tensor

from paceline_core.policy.actions import masked
from paceline_core.policy.networks.layers import pick
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.on_policy import PqnSettings
from paceline_learner.algorithms.extending.extensible import Extensible
from paceline_learner.algorithms.protocol import Figures, Update
from paceline_learner.training.batches import Rows, Trajectories, WholeRound
from paceline_learner.training.optimiser import Optimiser, Schedules
from paceline_learner.training.returns import gae
from paceline_learner.training.round_networks import Obs, RoundNetworks


class Pqn(Extensible[Rows], RoundNetworks):
    """Trains a Q-network in rounds, with Q(lambda) targets."""

    SAVED: ClassVar = {"policy": "policy", "optimiser": "_optimiser"}
    base_algorithm = "pqn"
    targets_each_pass = False
    _settings: PqnSettings

    def __init__(
        self, settings: PqnSettings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        self.policy = Policy(spec, init).to(noise.device)
        self.features, self.network = self.policy.features, self.policy.network
        self._settings = settings
        self._schedules = Schedules(settings, noise.device)
        self._optimiser = Optimiser(
            self.policy.parameters(), self._schedules["lr"], settings.grad_clip
        )
        self._on_rows, self._on_round = self._capture(self._learn), self._capture(self._learn)

    def values(self, obs: Obs) -> tuple[Tensor]:
        """The value of each observation's best action, [B]."""
        return (_best(self.network(self.features(obs)), obs),)

    def targets(self, trajectories: Trajectories) -> Rows:
        whole, (value,) = self.evaluate_round(trajectories, self.values)
        return self._with_targets(whole, value)

    def update(self, batch: Rows | WholeRound, step: int) -> Update:
        self._schedules.move_to(step)
        return (self._on_round if isinstance(batch, WholeRound) else self._on_rows)(batch)

    def finish_round(self, trajectories: Trajectories, step: int) -> Figures:
        return {}

    def _with_targets(self, whole: WholeRound, value: Tensor) -> Rows:
        """Peng's Q(lambda) is the lambda return of the best actions' values, `value` [N].

        Exploring actions do not cut its trace, so it needs no probabilities.
        """
        advantage = gae(whole.with_values(value), self._settings.lambda_)
        return whole.rows(torch.zeros_like(value), value, advantage, value + advantage)

    def _learn(self, batch: Rows | WholeRound) -> Update:
        out = self.network(self.features(batch.obs))
        if isinstance(batch, WholeRound):
            batch = self._with_targets(batch, _best(out.detach(), batch.obs))
        q = pick(out, batch.sample)
        loss = self.q_loss(q, batch.value_target)
        kept = self._optimiser.minimise(loss)
        return Update({"q_loss": loss.detach(), "q_mean": q.detach().mean()}, kept)

    def q_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """`q` is the values of the actions taken. Both are [B]."""
        return (q - target).square().mean()


def _best(q: Tensor, obs: Obs) -> Tensor:
    """[B, actions] -> the highest value among the allowed actions, [B].

    An episode's last observation may allow none, and the maximum would then be `MASKED`.
    """
    return pick(q, masked(q, obs).argmax(dim=1))
