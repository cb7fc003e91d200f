"""FlashSAC (Kim et al. 2026, arXiv:2604.04539): SAC with batch norm and categorical critics.

`networks/residual.py` has its networks. In shapes, B is the rows of a batch, F the features, A the
axes of an action, and Z the atoms: the fixed returns to which a critic gives probabilities.
"""

import math
from functools import partial
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from paceline_core.policy.distributions import mean_and_log_std, squashed_gaussian
from paceline_core.policy.networks.residual import ResidualActor, ResidualNetwork
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.off_policy import FlashSacSettings
from paceline_learner.algorithms.extending.extensible import Extensible
from paceline_learner.algorithms.protocol import Figures, Update
from paceline_learner.training.batches import Batch
from paceline_learner.training.losses import absolute_errors
from paceline_learner.training.optimiser import Optimiser, Polyak, Schedules, target_of
from paceline_learner.training.return_scale import ReturnScale

_LARGEST_ATOM = 5.0
_ENTROPY_OF_AN_AXIS = 0.5 * math.log(2 * math.pi * math.e * 0.15**2)  # a Gaussian's of std 0.15


class FlashSac(Extensible[Batch]):
    """Trains a stochastic actor, twin categorical critics and a temperature from replay.

    A network that goes by a batch's statistics sees its observations and next observations in one
    pass, or the two would be normalised differently. An encoder learns from the critics' loss.
    """

    SAVED: ClassVar = {
        "policy": "policy",
        "critics": "critics",
        "target_critics": "target_critics",
        "target_features": "target_features",
        "log_alpha": "log_alpha",
        "return_scale": "return_scale",
        "noise": "_noise",
        "updates": "_updates",
        "critic_optimiser": "_critic_optimiser",
        "actor_optimiser": "_actor_optimiser",
        "alpha_optimiser": "_alpha_optimiser",
    }
    base_algorithm = "flash_sac"
    _settings: FlashSacSettings

    def __init__(
        self, settings: FlashSacSettings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        device, self._axes = noise.device, spec.spaces.action.size
        self.policy = Policy(spec, init).to(device)
        assert isinstance(self.policy.network, ResidualActor)
        self.features, self.actor = self.policy.features, self.policy.network
        sizes = [self.features.size + self._axes, *spec.critic_layers, settings.num_atoms]
        self.critics = ResidualNetwork(sizes, spec.activation, init, copies=2).to(device)
        self.target_critics = target_of(self.critics)
        self.target_features = target_of(self.features)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(settings.initial_alpha), device=device))
        self.return_scale = ReturnScale(_LARGEST_ATOM).to(device)
        self.atoms = torch.linspace(-1, 1, settings.num_atoms, device=device) * _LARGEST_ATOM

        self._settings = settings
        self._noise = noise
        chosen = settings.target_entropy
        self._target_entropy = self._axes * _ENTROPY_OF_AN_AXIS if chosen is None else chosen
        self._schedules = Schedules(settings, device)
        adam = partial(Optimiser, lr=self._schedules["lr"], grad_clip=settings.grad_clip)
        self._critic_optimiser = adam(
            [*self.critics.parameters(), *self.features.parameters()], lr=self._schedules.critic_lr
        )
        self._actor_optimiser = adam(self.actor.parameters())
        self._alpha_optimiser = adam([self.log_alpha])
        self._polyak = Polyak(
            [self.target_critics, self.target_features], [self.critics, self.features]
        )
        self._updates = 0
        self._with_actor = self._capture(self._learn)
        if settings.policy_delay > 1:
            self._without_actor = self._capture(self._learn)

    def update(self, batch: Batch, step: int) -> Update:
        self._schedules.move_to(step)
        draw = partial(self.learner_share.noise, (len(batch.reward), self._axes), self._noise)
        delayed = self._updates % self._settings.policy_delay
        self._updates += 1
        if delayed:
            return self._without_actor(batch, draw())
        return self._with_actor(batch, draw(), draw())

    def _learn(self, batch: Batch, next_noise: Tensor, noise: Tensor | None = None) -> Update:
        """Steps the actor and the temperature if there is `noise`, and then the critics.

        The noises are standard normal, [B, A], for the actions at `next_obs` and at `obs`.
        """
        features = self.features(batch.obs)
        with torch.no_grad():
            next_features = self.features(batch.next_obs)
        figures, kept = Figures(), None
        if noise is not None:
            figures, kept = self._step_actor(features.detach(), next_features, noise)

        taken = self.policy.actions.from_env(batch.action)
        with torch.no_grad():
            action, log_prob = _draw(self.actor(next_features), next_noise)
            seen = features, next_features
            if self.features.learns:  # otherwise the target's features are the same
                seen = self.target_features(batch.obs), self.target_features(batch.next_obs)
            logits = self.target_critics(_pairs(seen[1], action), beside=_pairs(seen[0], taken))
            target = self._target(batch, logits, -log_prob)

        logits = self.critics(_pairs(features, taken), beside=_pairs(next_features, action))
        log_probs = logits.log_softmax(dim=2)
        critic_loss = self.critic_loss(log_probs, target, batch.weight)
        kept = self._critic_optimiser.minimise(critic_loss, kept)
        self.critics.finish_step(kept)
        self._polyak.move(self._settings.tau * kept)

        figures |= {
            "critic_loss": critic_loss.detach(),
            "reward_scale": self.return_scale.factor.clone(),
        }
        errors = absolute_errors(self._mean(log_probs.exp()), self._mean(target))
        return Update(figures, kept, errors)

    def _step_actor(
        self, features: Tensor, next_features: Tensor, noise: Tensor
    ) -> tuple[Figures, Tensor]:
        """The actor seeks value plus entropy, and the temperature holds that at its target."""
        alpha = self.log_alpha.exp()
        action, log_prob = _draw(self.actor(features, beside=next_features), noise)
        q = self._mean(self.critics(_pairs(features, action)).softmax(dim=2)).min(dim=0).values
        actor_loss = self.actor_loss(q, -log_prob, alpha.detach())
        kept = self._actor_optimiser.minimise(actor_loss)
        self.actor.finish_step(kept)

        entropy = -log_prob.detach().mean()
        alpha_loss = alpha * (entropy - self._target_entropy)
        kept = self._alpha_optimiser.minimise(alpha_loss, kept)
        figures = {"actor_loss": actor_loss, "alpha_loss": alpha_loss, "alpha": alpha}
        return {name: each.detach() for name, each in figures.items()} | {"entropy": entropy}, kept

    def critic_loss(self, log_probs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """The cross-entropy of both critics' `log_probs` [2, B, Z] from `target` [B, Z]."""
        return -(weight * (target * log_probs).sum(dim=2)).mean()

    def actor_loss(self, q: Tensor, entropy: Tensor, alpha: Tensor) -> Tensor:
        """`q` is the lower critic's value of the policy's own actions. It and `entropy` are [B]."""
        return -(q + alpha * entropy).mean()

    def _target(self, batch: Batch, logits: Tensor, entropy: Tensor) -> Tensor:
        """The soft Bellman target, [B, Z], from the next step's `logits` [2, B, Z] and entropy."""
        first, second = probs = logits.softmax(dim=2)
        means = self._mean(probs)[..., None]
        lower = first.where(means[0] <= means[1], second)
        ahead = self.atoms + (self.log_alpha.exp() * entropy)[:, None]
        reward = batch.reward * self.return_scale.factor
        return projected(lower, reward[:, None] + batch.discount[:, None] * ahead, _LARGEST_ATOM)

    def _mean(self, probs: Tensor) -> Tensor:
        """[..., Z] -> the expected return, [...]."""
        return (probs * self.atoms).sum(dim=-1)


def projected(probs: Tensor, returns: Tensor, limit: float) -> Tensor:
    """Shares each return's probability between the two atoms around it (Bellemare et al. 2017).

    All are [B, Z]. The atoms are evenly spaced within ±`limit`, to which returns are clipped.
    """
    last = probs.shape[1] - 1
    place = (returns.clamp(-limit, limit) + limit) * (last / (2 * limit))
    below = place.nan_to_num().floor().clamp(max=last - 1)  # NaN must fail the loss, not the index
    upper, index = probs * (place - below), below.long()
    shares = torch.zeros_like(probs).scatter_add(1, index, probs - upper)
    return shares.scatter_add(1, index + 1, upper)


def _draw(out: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    return squashed_gaussian(*mean_and_log_std(out), noise)


def _pairs(features: Tensor, action: Tensor) -> Tensor:
    return torch.cat([features, action], dim=1)
