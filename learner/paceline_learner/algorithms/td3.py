"""TD3 (Fujimoto et al. 2018, arXiv:1802.09477).

With one critic, no delay and no target noise it is DDPG (Lillicrap et al. 2015, arXiv:1509.02971).
"""

from functools import partial
from typing import ClassVar

import torch
from torch import Generator, Tensor

from paceline_core.policy.networks.layers import critic_values
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.off_policy import TwinDelayedSettings
from paceline_learner.algorithms.extending.extensible import Extensible
from paceline_learner.algorithms.protocol import Figures, Update
from paceline_learner.training.batches import Batch
from paceline_learner.training.losses import absolute_errors, squared_error
from paceline_learner.training.optimiser import Optimiser, Polyak, Schedules, target_of


class Td3(Extensible[Batch]):
    """Trains a deterministic actor and one or two critics from replay.

    Critics and noise see actions scaled to [-1, 1], so settings suit any action bounds. An encoder
    learns from the critics' loss alone, and the actor uses its features.
    """

    SAVED: ClassVar = {
        "policy": "policy",
        "critics": "critics",
        "target_actor": "target_actor",
        "target_critics": "target_critics",
        "noise": "_noise",
        "updates": "_updates",
        "target_features": "target_features",
        "critic_optimiser": "_critic_optimiser",
        "actor_optimiser": "_actor_optimiser",
    }
    base_algorithm = "td3"
    _settings: TwinDelayedSettings

    def __init__(
        self, settings: TwinDelayedSettings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        self.policy = Policy(spec, init).to(noise.device)
        self.features, self.actor = self.policy.features, self.policy.network
        # Where workers estimate values, the critics travel to them inside the policy.
        critics = self.policy.critics or self.policy.new_critics(settings.critic_count, init)
        self.critics = critics.to(noise.device)
        self.target_actor, self.target_critics = target_of(self.actor), target_of(self.critics)
        self.target_features = target_of(self.features)

        self._settings = settings
        self._noise = noise
        self._schedules = Schedules(settings, noise.device)
        adam = partial(Optimiser, lr=self._schedules["lr"], grad_clip=settings.grad_clip)
        self._critic_optimiser = adam(
            [*self.critics.parameters(), *self.features.parameters()], lr=self._schedules.critic_lr
        )
        self._actor_optimiser = adam(self.actor.parameters())
        self._polyak = Polyak(
            [self.target_actor, self.target_critics, self.target_features],
            [self.actor, self.critics, self.features],
        )
        self._updates = 0
        self._with_actor = self._capture(partial(self._learn, with_actor=True))
        if settings.policy_delay > 1:
            self._without_actor = self._capture(partial(self._learn, with_actor=False))

    def update(self, batch: Batch, step: int) -> Update:
        self._schedules.move_to(step)
        shape, noise = (len(batch.reward), self.policy.spec.spaces.action.size), None
        if self._settings.target_noise:
            noise = self.learner_share.noise(shape, self._noise)
        delayed = self._updates % self._settings.policy_delay
        self._updates += 1
        return (self._without_actor if delayed else self._with_actor)(batch, noise)

    def _learn(self, batch: Batch, noise: Tensor | None, with_actor: bool) -> Update:
        """`noise` is standard normal, [B, A]."""
        features, target = self.features(batch.obs), self._target(batch, noise)

        taken = self.policy.actions.from_env(batch.action)
        q = critic_values(self.critics, features, taken)
        critic_loss = self.critic_loss(q, target, batch.weight)
        kept = self._critic_optimiser.minimise(critic_loss)
        figures = {"critic_loss": critic_loss.detach()}

        if with_actor:
            features = features.detach()
            action = self.actor(features).tanh()
            own_q = critic_values(self.critics, features, action)
            loss, of_actor = self._actor_objective(own_q[0], action, taken)
            kept = self._actor_optimiser.minimise(loss, kept)
            figures |= of_actor
            self._polyak.move(self._settings.tau * kept)
        return Update(figures, kept, absolute_errors(q, target))

    def critic_loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """`q` is the critics' values of the actions taken, [critics, B]. The others are [B]."""
        return squared_error(q, target, weight)

    def actor_loss(self, q: Tensor) -> Tensor:
        """`q` is the first critic's values of the actor's own actions, [B]."""
        return -q.mean()

    def _actor_objective(self, q: Tensor, action: Tensor, taken: Tensor) -> tuple[Tensor, Figures]:
        """What the actor minimises. `q`, [B], values its `action`. That and `taken` are [B, A]."""
        loss = self.actor_loss(q)
        return loss, {"actor_loss": loss.detach()}

    @torch.no_grad()
    def _target(self, batch: Batch, noise: Tensor | None) -> Tensor:
        """The Bellman target of each row, [B]."""
        features = self.target_features(batch.next_obs)
        action = self.target_actor(features).tanh()
        if noise is not None:  # so that a narrow peak of the critics is no target
            std, most = self._settings.target_noise, self._settings.target_noise_clip
            action = (action + (std * noise).clamp(-most, most)).clamp(-1, 1)
        next_q = critic_values(self.target_critics, features, action).amin(dim=0)
        return batch.reward + batch.discount * next_q
