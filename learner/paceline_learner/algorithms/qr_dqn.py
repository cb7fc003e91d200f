"""QR-DQN: DQN that learns the quantiles of each return (Dabney et al. 2018, arXiv:1710.10044).

In shapes, B is the rows of a batch, n the actions, and N the quantiles.
"""

import torch
from torch import Generator, Tensor, nn

from paceline_core.errors import InputError
from paceline_core.policy.actions import masked
from paceline_core.policy.networks.layers import QuantileMlp
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.off_policy import DqnSettings
from paceline_learner.algorithms.dqn import Dqn
from paceline_learner.algorithms.protocol import Update
from paceline_learner.training.batches import Batch


class QrDqn(Dqn):
    """Trains in the place of `Dqn` when `num_quantiles` is above 1.

    An action's value, which the policy acts on, is the mean of its quantiles.
    """

    network: QuantileMlp
    target_network: QuantileMlp

    def __init__(
        self, settings: DqnSettings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        if (count := settings.num_quantiles) == 1:
            raise InputError("a subclass of QrDqn needs num_quantiles above 1")
        super().__init__(settings, spec, init, noise)
        self._levels = (torch.arange(count, device=noise.device) + 0.5) / count

    def _learn(self, batch: Batch) -> Update:
        with self.features.unrolled(batch.obs):
            target, features = self.target(batch), self.features(batch.obs)
        taken = self.policy.actions.from_env(batch.action)
        quantiles = _of_action(self.network.quantiles(features), taken)
        loss = self.q_loss(quantiles, target, batch.weight)
        kept = self._optimiser.minimise(loss)

        # A priority is the error of the means, as workers estimate it. The loss would never
        # reach 0 where returns vary.
        q = quantiles.detach().mean(dim=1)
        errors = (q - target.mean(dim=1)).abs()
        return Update({"q_loss": loss.detach(), "q_mean": q.mean()}, kept, errors)

    def q_loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """`q` is the quantiles of the actions taken. It and `target` are [B, N], `weight` [B]."""
        return (weight * quantile_huber_loss(q, target, self._levels)).mean()

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        """Each row's Bellman target, as N equally likely returns, [B, N]."""
        obs, double = batch.next_obs, self._settings.double_q
        later = self.target_network.quantiles(self.target_features(obs))
        chooser = self.network(self.features(obs)) if double else later.mean(dim=2)
        best = _of_action(later, masked(chooser, obs).argmax(dim=1))
        return batch.reward[:, None] + batch.discount[:, None] * best


def quantile_huber_loss(quantiles: Tensor, samples: Tensor, levels: Tensor) -> Tensor:
    """Each row's loss, [B]: a sum over its `quantiles` [B, N], and a mean over `samples` [B, M].

    A sample above a quantile weighs that one's level, of `levels` [N], and one below it the rest.
    """
    guess, sample = torch.broadcast_tensors(quantiles[:, :, None], samples[:, None, :])
    side = torch.where(sample < guess, 1 - levels[:, None], levels[:, None])
    huber = nn.functional.huber_loss(guess, sample, reduction="none")
    return (side * huber).mean(dim=2).sum(dim=1)


def _of_action(quantiles: Tensor, action: Tensor) -> Tensor:
    """[B, n, N] and indices [B] -> [B, N]."""
    index = action[:, None, None].expand(-1, 1, quantiles.shape[2])
    return quantiles.gather(1, index).squeeze(1)
