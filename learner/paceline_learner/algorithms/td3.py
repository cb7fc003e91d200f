"""TD3 (Fujimoto et al. 2018, arXiv:1802.09477).

With one critic, no delay and no target noise it is DDPG (Lillicrap et al. 2015, arXiv:1509.02971).
"""

import torch
from torch import Generator, Tensor

from paceline_core.networks import Mlp, critic_values
from paceline_core.policy import Policy
from paceline_core.policy_spec import PolicySpec
from paceline_core.settings.off_policy import Td3Settings
from paceline_learner.algorithms.losses import absolute_errors, squared_error
from paceline_learner.algorithms.protocol import Update
from paceline_learner.off_policy.batch import Batch
from paceline_learner.training.optimiser import Optimiser, move_towards, target_of


class Td3:
    """Critics and noise see actions scaled to [-1, 1], so settings suit any action bounds.

    An encoder learns from the critics' loss alone, and the actor uses what it gives.
    """

    SAVED = (
        *("policy", "critics", "target_actor", "target_critics", "_noise", "_updates"),
        *("target_features", "_critic_optimiser", "_actor_optimiser"),
    )
    base_algorithm = "td3"

    def __init__(
        self, settings: Td3Settings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        self.policy = Policy(spec, init).to(noise.device)
        self.features, self.actor = self.policy.features, self.policy.network
        # Where workers estimate values, the critics travel to them inside the policy.
        critics = self.policy.critics or Mlp(self.policy.critic_sizes, init, settings.critic_count)
        self.critics = critics.to(noise.device)
        self.target_actor, self.target_critics = target_of(self.actor), target_of(self.critics)
        self.target_features = target_of(self.features)

        self._settings = settings
        self._noise = noise
        judging = [*self.critics.parameters(), *self.features.parameters()]
        self._critic_optimiser = Optimiser(judging, settings)
        self._actor_optimiser = Optimiser(self.actor.parameters(), settings)
        self._updates = 0
        self._figures: dict[str, Tensor] = {}

    def update(self, batch: Batch, step: int) -> Update:
        features, target = self.features(batch.obs), self._target(batch)

        q = critic_values(self.critics, features, self.policy.actions.from_env(batch.action))
        critic_loss = self.critic_loss(q, target, batch.weight)
        self._critic_optimiser.minimise(critic_loss, step)
        self._figures["critic_loss"] = critic_loss.detach()

        if self._updates % self._settings.policy_delay == 0:
            features = features.detach()
            own_q = critic_values(self.critics, features, self.actor(features).tanh())
            actor_loss = self.actor_loss(own_q[0])
            self._actor_optimiser.minimise(actor_loss, step)
            self._figures["actor_loss"] = actor_loss.detach()
            move_towards(self.target_actor, self.actor, self._settings.tau)
            move_towards(self.target_critics, self.critics, self._settings.tau)
            move_towards(self.target_features, self.features, self._settings.tau)

        self._updates += 1
        return Update(absolute_errors(q, target), dict(self._figures))

    def critic_loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """Of the critics' values of the actions taken, [critics, B]. The others are [B]."""
        return squared_error(q, target, weight)

    def actor_loss(self, q: Tensor) -> Tensor:
        """Of the first critic's values of the actor's own actions, [B]."""
        return -q.mean()

    @torch.no_grad()
    def _target(self, batch: Batch) -> Tensor:
        """The Bellman target of each row, [B]."""
        features = self.target_features(batch.next_obs)
        action = self._smoothed(self.target_actor(features).tanh())
        next_q = critic_values(self.target_critics, features, action).amin(dim=0)
        return batch.reward + batch.discount * next_q

    def _smoothed(self, action: Tensor) -> Tensor:
        """[B, A], with clipped noise, so that a narrow peak of the critics is no target."""
        std, most = self._settings.target_noise, self._settings.target_noise_clip
        if not std:
            return action
        noise = std * torch.randn(action.shape, generator=self._noise, device=action.device)
        return (action + noise.clamp(-most, most)).clamp(-1, 1)
