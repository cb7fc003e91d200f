"""DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016, arXiv:1509.06461)."""

from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from paceline_core.policy.actions import masked
from paceline_core.policy.networks.layers import pick
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.off_policy import DqnSettings
from paceline_learner.algorithms.extending.extensible import Extensible
from paceline_learner.algorithms.protocol import Update
from paceline_learner.training.batches import Batch
from paceline_learner.training.optimiser import Optimiser, Polyak, Schedules, target_of


class Dqn(Extensible[Batch]):
    """Trains a Q-network from replay. Its target network is a copy, renewed now and then."""

    SAVED: ClassVar = {
        "policy": "policy",
        "target_features": "target_features",
        "target_network": "target_network",
        "optimiser": "_optimiser",
        "period": "_period",
    }
    base_algorithm = "dqn"
    _settings: DqnSettings

    def __init__(
        self, settings: DqnSettings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        self.policy = Policy(spec, init).to(noise.device)
        self.features, self.network = self.policy.features, self.policy.network
        self.target_features = target_of(self.features)
        self.target_network = target_of(self.network)
        self._settings = settings
        self._schedules = Schedules(settings, noise.device)
        self._optimiser = Optimiser(
            self.policy.parameters(), self._schedules["lr"], settings.grad_clip
        )
        self._polyak = Polyak(
            [self.target_features, self.target_network], [self.features, self.network]
        )
        self._period = 0  # of target_network_update_freq steps, as of the last copy
        self._captured = self._capture(self._learn)

    def update(self, batch: Batch, step: int) -> Update:
        self._schedules.move_to(step)
        update = self._captured(batch)
        if (period := step // self._settings.target_network_update_freq) != self._period:
            self._period = period
            self._polyak.copy()
        return update

    def _learn(self, batch: Batch) -> Update:
        with self.features.unrolled(batch.obs):
            target, features = self.target(batch), self.features(batch.obs)
        taken = self.policy.actions.from_env(batch.action)
        q = pick(self.network(features), taken)
        loss = self.q_loss(q, target, batch.weight)
        kept = self._optimiser.minimise(loss)

        q = q.detach()
        return Update({"q_loss": loss.detach(), "q_mean": q.mean()}, kept, (q - target).abs())

    def q_loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """`q` is the values of the actions taken. All three are [B]."""
        return (weight * nn.functional.huber_loss(q, target, reduction="none")).mean()

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        """The Bellman target of each row, [B]."""
        obs = batch.next_obs
        next_q = self.target_network(self.target_features(obs))
        chooser = self.network(self.features(obs)) if self._settings.double_q else next_q
        return batch.reward + batch.discount * pick(next_q, masked(chooser, obs).argmax(dim=1))
