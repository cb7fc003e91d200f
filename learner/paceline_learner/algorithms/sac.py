"""Soft Actor-Critic with a learned temperature (Haarnoja et al. 2018, arXiv:1812.05905).

For discrete actions, expectations are exact sums (Christodoulou 2019, arXiv:1910.07207).
In shapes, B is the rows of a batch, F the features, A the axes of an action, and n the choices.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from paceline_core.policy.actions import masked
from paceline_core.policy.distributions import mean_and_log_std, squashed_gaussian
from paceline_core.policy.networks.layers import Mlp, critic_values, pick
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.off_policy import SacSettings
from paceline_core.spaces.codec import MASK
from paceline_learner.algorithms.extending.extensible import Extensible
from paceline_learner.algorithms.protocol import Update
from paceline_learner.training.batches import Batch
from paceline_learner.training.losses import absolute_errors, squared_error
from paceline_learner.training.optimiser import Optimiser, Polyak, Schedules, target_of


class Sac(Extensible[Batch]):
    """Trains a stochastic actor, twin critics and an entropy temperature from replay.

    An encoder and memory learn from the critics' loss alone, and the actor uses their features.
    """

    SAVED: ClassVar = {
        "policy": "policy",
        "critics": "critics",
        "target_critics": "target_critics",
        "target_features": "target_features",
        "log_alpha": "log_alpha",
        "noise": "_noise",
        "critic_optimiser": "_critic_optimiser",
        "actor_optimiser": "_actor_optimiser",
        "alpha_optimiser": "_alpha_optimiser",
    }
    base_algorithm = "sac"

    def __init__(
        self, settings: SacSettings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        device = noise.device
        self.policy = Policy(spec, init).to(device)
        self.features = self.policy.features
        discrete = spec.head == "categorical"
        self._actions = _Discrete(self.policy) if discrete else _Continuous(self.policy)
        self.critics = Mlp(self._actions.critic_sizes, init, copies=2, **spec.mlp_options).to(
            device
        )
        self.target_critics = target_of(self.critics)
        self.target_features = target_of(self.features)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(settings.initial_alpha), device=device))

        self._settings = settings
        self._noise = noise
        self._tau = settings.tau
        chosen = settings.target_entropy
        self._target_entropy = self._actions.default_entropy if chosen is None else chosen
        self._schedules = Schedules(settings, device)
        adam = partial(Optimiser, lr=self._schedules["lr"], grad_clip=settings.grad_clip)
        self._critic_optimiser = adam(
            [*self.critics.parameters(), *self.features.parameters()], lr=self._schedules.critic_lr
        )
        self._actor_optimiser = adam(self.policy.network.parameters())
        self._alpha_optimiser = adam([self.log_alpha])
        self._polyak = Polyak(
            [self.target_critics, self.target_features], [self.critics, self.features]
        )
        self._captured = self._capture(self._learn)

    def update(self, batch: Batch, step: int) -> Update:
        """Does what cannot be captured, which is schedules and noise, and then runs `_learn`."""
        self._schedules.move_to(step)
        shape = len(batch.reward), self._actions.noise_axes
        next_noise, noise = (self.learner_share.noise(shape, self._noise) for _ in range(2))
        return self._captured(batch, next_noise, noise)

    def _learn(self, batch: Batch, next_noise: Tensor, noise: Tensor) -> Update:
        """Steps the critics, the actor and the temperature, and then moves the target networks.

        The noises are standard normal, [B, A], for the actions at `next_obs` and at `obs`. If a
        step is not finite, `kept` turns False, which masks that step and all that follow it.
        """
        alpha = self.log_alpha.detach().exp()
        with self.features.unrolled(batch.obs):
            features, target = self.features(batch.obs), self._target(batch, alpha, next_noise)

        # The critics regress to the soft Bellman target.
        taken = self.policy.actions.from_env(batch.action)
        q = self._actions.q_taken(self.critics, features, taken)
        critic_loss = self.critic_loss(q, target, batch.weight)
        kept = self._critic_optimiser.minimise(critic_loss)

        # The actor seeks value, by the critics as they are now, plus entropy.
        features = features.detach()
        out = masked(self.policy.network(features), batch.obs)
        own_q, entropies = self._actions.q_and_entropy(self.critics, features, out, noise)
        actor_loss = self.actor_loss(own_q, entropies, alpha)
        kept = self._actor_optimiser.minimise(actor_loss, kept)

        # The temperature rises while the entropy is below its target, and falls while above.
        entropy = entropies.detach().mean()
        alpha_loss = self.log_alpha * (entropy - self._entropy_to_reach(batch.obs))
        kept = self._alpha_optimiser.minimise(alpha_loss, kept)

        self._polyak.move(self._tau * kept)
        figures = {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "alpha_loss": alpha_loss.detach(),
            "alpha": alpha,
            "entropy": entropy,
        }
        return Update(figures, kept, absolute_errors(q, target))

    def critic_loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """`q` is both critics' values of the actions taken, [2, B]. The others are [B]."""
        return squared_error(q, target, weight)

    def actor_loss(self, q: Tensor, entropy: Tensor, alpha: Tensor) -> Tensor:
        """`q` is the lower critic's value of the policy's own actions. It and `entropy` are [B]."""
        return -(q + alpha * entropy).mean()

    @torch.no_grad()
    def _target(self, batch: Batch, alpha: Tensor, noise: Tensor) -> Tensor:
        """The soft Bellman target of each row, [B]."""
        obs, features = batch.next_obs, self.features(batch.next_obs)
        out = masked(self.policy.network(features), obs)
        if self.features.learns:  # otherwise the target's features are the same
            features = self.target_features(obs)
        q, entropy = self._actions.q_and_entropy(self.target_critics, features, out, noise)
        return batch.reward + batch.discount * (q + alpha * entropy)

    def _entropy_to_reach(self, obs: Mapping[str, Tensor]) -> Tensor | float:
        """The target entropy, scaled down under masks, or the temperature could grow for ever."""
        if MASK not in obs or (options := obs[MASK].shape[1]) == 1:
            return self._target_entropy
        return self._target_entropy * obs[MASK].sum(dim=1).log().mean() / math.log(options)


class _Continuous:
    """Box actions. Critics and entropy see them scaled to [-1, 1], so settings suit any bounds."""

    def __init__(self, policy: Policy) -> None:
        self.critic_sizes = policy.spec.critic_sizes(policy.features.size)
        self.noise_axes = policy.spec.spaces.action.size
        self.default_entropy = -float(self.noise_axes)

    def q_taken(self, critics: Mlp, features: Tensor, action: Tensor) -> Tensor:
        """[B, F] and [B, A] -> [2, B]."""
        return critic_values(critics, features, action)

    def q_and_entropy(
        self, critics: Mlp, features: Tensor, out: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The lower Q and the entropy, [B] each, from one draw. `out` is the actor's, [B, 2A]."""
        action, log_prob = squashed_gaussian(*mean_and_log_std(out), noise)
        return critic_values(critics, features, action).min(dim=0).values, -log_prob


class _Discrete:
    """Discrete actions. A critic gives the values of all actions at once."""

    def __init__(self, policy: Policy) -> None:
        spec = policy.spec
        self.critic_sizes = [policy.features.size, *spec.critic_layers, spec.spaces.action.size]
        self.noise_axes = 0
        # The paper's 0.98 of the most possible leaves a policy with few actions all but uniform.
        self.default_entropy = math.log(spec.spaces.action.size) / 2

    def q_taken(self, critics: Mlp, features: Tensor, action: Tensor) -> Tensor:
        """[B, F] and indices [B] -> [2, B]."""
        return pick(critics(features), action)

    def q_and_entropy(
        self, critics: Mlp, features: Tensor, logits: Tensor, _noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The lower Q and the entropy, [B] each, as exact expectations. `logits` is [B, n]."""
        with torch.no_grad():
            q = critics(features).amin(dim=0)
        log_probs = logits.log_softmax(dim=1)
        probs = log_probs.exp()
        return (probs * q).sum(dim=1), -(probs * log_probs).sum(dim=1)
