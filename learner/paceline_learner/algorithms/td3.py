"""TD3 (Fujimoto et al. 2018, arXiv:1802.09477).

With one critic, no delay and no target noise it is DDPG (Lillicrap et al. 2015, arXiv:1509.02971).
"""

import torch
from torch import Generator, Tensor

from paceline_core.networks import Mlp, critic_values
from paceline_core.policy import Policy
from paceline_core.policy_spec import PolicySpec
from paceline_core.settings.off_policy import Td3Settings
from paceline_learner.algorithms.protocol import Update
from paceline_learner.batch import Batch
from paceline_learner.losses import squared_error
from paceline_learner.optimiser import Optimiser, move_towards, target_of


class Td3:
    """Critics and noise see actions scaled to [-1, 1], so settings suit any action bounds."""

    SAVED = (
        *("policy", "critics", "target_actor", "target_critics", "_noise", "_updates"),
        *("_critic_optimiser", "_actor_optimiser"),
    )

    def __init__(
        self, settings: Td3Settings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        self.policy = Policy(spec, init).to(noise.device)
        self.actor = self.policy.network
        # Where workers estimate values, the critics travel to them inside the policy.
        critics = self.policy.critics or Mlp(spec.critic_sizes, init, settings.critic_count)
        self.critics = critics.to(noise.device)
        self.target_actor, self.target_critics = target_of(self.actor), target_of(self.critics)

        self._settings = settings
        self._noise = noise
        self._critic_optimiser = Optimiser(self.critics.parameters(), settings)
        self._actor_optimiser = Optimiser(self.actor.parameters(), settings)
        self._updates = 0
        self._figures: dict[str, Tensor] = {}

    def update(self, batch: Batch, step: int) -> Update:
        features = self.policy.features(batch.obs)

        critic_loss, errors = self.critic_loss(features, batch)
        self._critic_optimiser.minimise(critic_loss, step)
        self._figures["critic_loss"] = critic_loss.detach()

        if self._updates % self._settings.policy_delay == 0:
            actor_loss = self.actor_loss(features)
            self._actor_optimiser.minimise(actor_loss, step)
            self._figures["actor_loss"] = actor_loss.detach()
            move_towards(self.target_actor, self.actor, self._settings.tau)
            move_towards(self.target_critics, self.critics, self._settings.tau)

        self._updates += 1
        return Update(errors, dict(self._figures))

    def critic_loss(self, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The critics' distance from the Bellman target, and each row's. `features` is [B, F]."""
        with torch.no_grad():
            next_features = self.policy.features(batch.next_obs)
            next_action = self._smoothed(self.target_actor(next_features).tanh())
            next_q = critic_values(self.target_critics, next_features, next_action).amin(dim=0)
            target = batch.reward + batch.discount * next_q
        q = critic_values(self.critics, features, self.policy.actions.from_env(batch.action))
        return squared_error(q, target, batch.weight)

    def actor_loss(self, features: Tensor) -> Tensor:
        """Minus the first critic's value of the actor's own actions."""
        return -critic_values(self.critics, features, self.actor(features).tanh())[0].mean()

    def _smoothed(self, action: Tensor) -> Tensor:
        """[B, A], with clipped noise, so that a narrow peak of the critics is no target."""
        std, most = self._settings.target_noise, self._settings.target_noise_clip
        if not std:
            return action
        noise = std * torch.randn(action.shape, generator=self._noise, device=action.device)
        return (action + noise.clamp(-most, most)).clamp(-1, 1)
