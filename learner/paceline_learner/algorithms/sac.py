"""Soft Actor-Critic with a learned temperature (Haarnoja et al. 2018, arXiv:1812.05905).

For discrete actions, expectations are exact sums (Christodoulou 2019, arXiv:1910.07207).
"""

import math

import torch
from torch import Generator, Tensor, nn

from paceline_core.distributions import mean_and_log_std, squashed_gaussian
from paceline_core.networks import Mlp, critic_values, pick
from paceline_core.policy import Policy
from paceline_core.policy_spec import PolicySpec
from paceline_core.settings.off_policy import SacSettings
from paceline_learner.algorithms.protocol import Update
from paceline_learner.batch import Batch
from paceline_learner.losses import squared_error
from paceline_learner.optimiser import Optimiser, move_towards, target_of


class Sac:
    SAVED = (
        *("policy", "critics", "target_critics", "log_alpha", "_noise"),
        *("_critic_optimiser", "_actor_optimiser", "_alpha_optimiser"),
    )

    def __init__(
        self, settings: SacSettings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        device = noise.device
        self.policy = Policy(spec, init).to(device)
        self._actions = _Discrete(spec) if spec.head == "categorical" else _Continuous(spec, noise)
        self.critics = Mlp(self._actions.critic_sizes, init, copies=2).to(device)
        self.target_critics = target_of(self.critics)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(settings.initial_alpha), device=device))

        self._noise = noise
        self._tau = settings.tau
        chosen = settings.target_entropy
        self._target_entropy = self._actions.usual_entropy if chosen is None else chosen
        self._critic_optimiser = Optimiser(self.critics.parameters(), settings)
        self._actor_optimiser = Optimiser(self.policy.network.parameters(), settings)
        self._alpha_optimiser = Optimiser([self.log_alpha], settings)

    def update(self, batch: Batch, step: int) -> Update:
        features = self.policy.features(batch.obs)
        alpha = self.log_alpha.detach().exp()

        critic_loss, errors = self.critic_loss(features, batch, alpha)
        self._critic_optimiser.minimise(critic_loss, step)

        actor_loss, entropy = self.actor_loss(features, alpha)
        self._actor_optimiser.minimise(actor_loss, step)

        alpha_loss = self.log_alpha * (entropy - self._target_entropy)
        self._alpha_optimiser.minimise(alpha_loss, step)

        move_towards(self.target_critics, self.critics, self._tau)
        figures = {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "alpha_loss": alpha_loss.detach(),
            "alpha": alpha,
            "entropy": entropy,
        }
        return Update(errors, figures)

    def critic_loss(self, features: Tensor, batch: Batch, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """The critics' distance from the soft Bellman target, and each row's. Features [B, F]."""
        with torch.no_grad():
            next_features = self.policy.features(batch.next_obs)
            next_q, next_entropy = self._expect(self.target_critics, next_features)
            target = batch.reward + batch.discount * (next_q + alpha * next_entropy)
        q = self._actions.values(self.critics, features, self.policy.actions.from_env(batch.action))
        return squared_error(q, target, batch.weight)

    def actor_loss(self, features: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Minus the soft value of the policy's own actions; and its entropy, detached."""
        q, entropy = self._expect(self.critics, features)
        return -(q + alpha * entropy).mean(), entropy.detach().mean()

    def _expect(self, critics: Mlp, features: Tensor) -> tuple[Tensor, Tensor]:
        """The lower critic's value of following the policy, and the policy's entropy; [B] each."""
        return self._actions.expect(critics, features, self.policy.network(features))


class _Continuous:
    """Critics and entropy see actions scaled to [-1, 1], so settings suit any action bounds."""

    def __init__(self, spec: PolicySpec, noise: Generator) -> None:
        self.critic_sizes = spec.critic_sizes
        self.usual_entropy = -float(spec.spaces.action.size)
        self._noise = noise

    def values(self, critics: Mlp, features: Tensor, action: Tensor) -> Tensor:
        """[B, F] and [B, A] -> [2, B]."""
        return critic_values(critics, features, action)

    def expect(self, critics: Mlp, features: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        """From one reparameterised draw. `out` is the actor's, [B, 2A]."""
        mean, log_std = mean_and_log_std(out)
        noise = torch.randn(mean.shape, generator=self._noise, device=mean.device)
        action, log_prob = squashed_gaussian(mean, log_std, noise)
        return critic_values(critics, features, action).min(dim=0).values, -log_prob


class _Discrete:
    """A critic gives the values of all actions at once."""

    def __init__(self, spec: PolicySpec) -> None:
        self.critic_sizes = spec.layer_sizes
        # The paper's 0.98 of the most possible leaves a policy with few actions all but uniform.
        self.usual_entropy = math.log(spec.spaces.action.size) / 2

    def values(self, critics: Mlp, features: Tensor, action: Tensor) -> Tensor:
        """[B, F] and indices [B] -> [2, B]."""
        return pick(critics(features), action)

    def expect(self, critics: Mlp, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """As sums over the actions. `logits` is [B, n]."""
        with torch.no_grad():
            q = critics(features).amin(dim=0)
        log_probs = logits.log_softmax(dim=1)
        probs = log_probs.exp()
        return (probs * q).sum(dim=1), -(probs * log_probs).sum(dim=1)
