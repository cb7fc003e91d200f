"""Soft Actor-Critic with a learned temperature (Haarnoja et al. 2018, arXiv:1812.05905)."""

import copy
import math

import torch
from torch import Tensor, nn

from paceline_core.distributions import squashed_gaussian
from paceline_core.networks import Mlp
from paceline_core.policy import Policy
from paceline_core.policy_spec import PolicySpec
from paceline_core.settings.algorithms import SacSettings
from paceline_core.spaces import Spaces
from paceline_learner.batch import Batch
from paceline_learner.optimiser import Optimiser, move_towards


class Sac:
    """Critics and entropy see actions scaled to [-1, 1], so settings suit any action bounds."""

    def __init__(
        self, settings: SacSettings, spaces: Spaces, device: torch.device, seed: int
    ) -> None:
        init = torch.Generator().manual_seed(seed)  # on the CPU, so every device starts alike
        spec = PolicySpec(
            spaces=spaces, hidden_sizes=settings.hidden_sizes, head="squashed_gaussian"
        )
        self.policy = Policy(spec, init).to(device)
        axes = self.policy.bounds.size
        sizes = [self.policy.features.size + axes, *settings.hidden_sizes, 1]
        self.critics = Mlp(sizes, init, copies=2).to(device)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(settings.initial_alpha), device=device))

        self._tau = settings.tau
        self._target_entropy = -axes if settings.target_entropy is None else settings.target_entropy
        self._noise = torch.Generator(device).manual_seed(seed + 1)
        self._critic_optimiser, self._actor_optimiser, self._alpha_optimiser = (
            Optimiser(parameters, settings.lr, settings.grad_clip)
            for parameters in (
                self.critics.parameters(),
                self.policy.parameters(),
                [self.log_alpha],
            )
        )

    def update(self, batch: Batch) -> dict[str, Tensor]:
        features = self.policy.features(batch.obs)
        alpha = self.log_alpha.detach().exp()

        critic_loss = self.critic_loss(features, batch, alpha)
        self._critic_optimiser.minimise(critic_loss)

        actor_loss, entropy = self.actor_loss(features, alpha)
        self._actor_optimiser.minimise(actor_loss)

        alpha_loss = self.log_alpha * (entropy - self._target_entropy)
        self._alpha_optimiser.minimise(alpha_loss)

        move_towards(self.target_critics, self.critics, self._tau)
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "alpha_loss": alpha_loss.detach(),
            "alpha": alpha,
            "entropy": entropy,
        }

    def critic_loss(self, features: Tensor, batch: Batch, alpha: Tensor) -> Tensor:
        """The critics' mean squared distance from the soft Bellman target. `features` is [B, F]."""
        with torch.no_grad():
            next_features = self.policy.features(batch.next_obs)
            next_action, next_log_prob = self._draw_action(next_features)
            next_q = q_values(self.target_critics, next_features, next_action).amin(dim=0)
            target = batch.reward + batch.discount * (next_q - alpha * next_log_prob)
        q = q_values(self.critics, features, self.policy.bounds.to_unit(batch.action))
        return nn.functional.mse_loss(q, target.expand_as(q))

    def actor_loss(self, features: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Minus the soft value of the policy's own actions; and its entropy, detached."""
        action, log_prob = self._draw_action(features)
        q = q_values(self.critics, features, action).min(dim=0).values
        return (alpha * log_prob - q).mean(), -log_prob.detach().mean()

    def _draw_action(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[B, F] -> an action in [-1, 1], [B, A], and its log-density, [B]."""
        mean, log_std = self.policy.gaussian(features)
        noise = torch.randn(mean.shape, generator=self._noise, device=mean.device)
        return squashed_gaussian(mean, log_std, noise)


def q_values(critics: Mlp, features: Tensor, action: Tensor) -> Tensor:
    """[B, F] and [B, A] in [-1, 1] -> [2, B]."""
    values: Tensor = critics(torch.cat([features, action], dim=1))
    return values.squeeze(2)
