"""Implicit Q-learning (Kostrikov et al. 2021, arXiv:2110.06169).

In shapes, B is the rows of a batch, F the features, and A the axes of an action.
"""

import math
from functools import partial
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from paceline_core.policy.actions import masked
from paceline_core.policy.distributions import distribution_of
from paceline_core.policy.networks.layers import Mlp, critic_values, pick
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.offline import IqlSettings
from paceline_learner.algorithms.extending.extensible import Extensible
from paceline_learner.algorithms.protocol import Update
from paceline_learner.training.batches import Batch
from paceline_learner.training.losses import squared_error
from paceline_learner.training.optimiser import Optimiser, Polyak, Schedules, target_of

_LOG_STD_RANGE = (-5.0, 2.0)  # the authors'


class Iql(Extensible[Batch]):
    """Values only the dataset's own actions, and trains an actor to imitate the best of them.

    An encoder learns from the critics' loss alone, and the other networks use its features.
    """

    SAVED: ClassVar = {
        "policy": "policy",
        "log_std": "log_std",
        "value_network": "value_network",
        "critics": "critics",
        "target_critics": "target_critics",
        "target_features": "target_features",
        "value_optimiser": "_value_optimiser",
        "actor_optimiser": "_actor_optimiser",
        "critic_optimiser": "_critic_optimiser",
    }
    base_algorithm = "iql"
    _settings: IqlSettings

    def __init__(
        self, settings: IqlSettings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        device, action = noise.device, spec.spaces.action
        self.policy = Policy(spec, init).to(device)
        self.features = self.policy.features
        self._discrete = bool(action.choices)
        self._distribution = distribution_of(self.policy.actions)
        # Only the actor's loss reads the spread, so the policy itself is that of TD3.
        self.log_std = nn.Parameter(torch.zeros(action.axes, device=device))

        # The critics are laid out as SAC's and TD3's, which can therefore start from them.
        layers = [self.features.size, *spec.critic_layers]
        sizes = [*layers, action.size] if self._discrete else spec.critic_sizes(self.features.size)
        self.critics = Mlp(sizes, init, copies=2, **spec.mlp_options).to(device)
        self.value_network = Mlp([*layers, 1], init, **spec.mlp_options).to(device)
        self.target_critics = target_of(self.critics)
        self.target_features = target_of(self.features)

        self._settings = settings
        self._schedules = Schedules(settings, device)
        adam = partial(Optimiser, lr=self._schedules.critic_lr, grad_clip=settings.grad_clip)
        self._value_optimiser = adam(self.value_network.parameters())
        self._critic_optimiser = adam([*self.critics.parameters(), *self.features.parameters()])
        spread = [] if self._discrete else [self.log_std]
        self._actor_optimiser = adam(
            [*self.policy.network.parameters(), *spread], lr=self._schedules["lr"]
        )
        self._polyak = Polyak(
            [self.target_critics, self.target_features], [self.critics, self.features]
        )
        self._captured = self._capture(self._learn)

    def update(self, batch: Batch, step: int) -> Update:
        self._schedules.move_to(step)
        return self._captured(batch)

    def _learn(self, batch: Batch) -> Update:
        """Steps the value network, the actor and the critics. The last two see the new values."""
        features, taken = self.features(batch.obs), self.policy.actions.from_env(batch.action)
        fixed = features.detach()
        with torch.no_grad():
            seen = self.target_features(batch.obs) if self.features.learns else fixed
            target_q = self._q(self.target_critics, seen, taken).amin(dim=0)

        # A state's value is an upper expectile of those of the dataset's actions there.
        value_loss = self.value_loss(self._value(fixed), target_q)
        kept = self._value_optimiser.minimise(value_loss)
        with torch.no_grad():
            advantage = target_q - self._value(fixed)
            target = batch.reward + batch.discount * self._value(self.features(batch.next_obs))

        # The actor imitates each action, and the more so the better it is.
        most = math.log(self._settings.max_advantage_weight)
        weight = (self._settings.beta * advantage).clamp(max=most).exp()
        out = masked(self.policy.network(fixed), batch.obs)
        actor_loss = self.actor_loss(self._log_prob(out, taken), weight)
        kept = self._actor_optimiser.minimise(actor_loss, kept)

        # The critics bootstrap from the next state's value, so from no action outside the data.
        q = self._q(self.critics, features, taken)
        critic_loss = self.critic_loss(q, target, batch.weight)
        kept = self._critic_optimiser.minimise(critic_loss, kept)

        self._polyak.move(self._settings.tau * kept)
        figures = {
            "value_loss": value_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "critic_loss": critic_loss.detach(),
            "advantage_weight": weight.mean(),
            "q_mean": q.detach().mean(),
        }
        return Update(figures, kept)

    def value_loss(self, value: Tensor, q: Tensor) -> Tensor:
        """`q` is the lower target critic's value of the dataset's actions. Both are [B]."""
        gap, expectile = q - value, self._settings.expectile
        squares = gap.square()
        return torch.where(gap < 0, (1 - expectile) * squares, expectile * squares).mean()

    def actor_loss(self, log_prob: Tensor, weight: Tensor) -> Tensor:
        """The dataset's actions have these log-probabilities and advantage weights, [B] each."""
        return -(weight * log_prob).mean()

    def critic_loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """`q` is both critics' values of the dataset's actions, [2, B]. The others are [B]."""
        return squared_error(q, target, weight)

    def _value(self, features: Tensor) -> Tensor:
        """[B, F] -> [B]."""
        value: Tensor = self.value_network(features)
        return value.squeeze(1)

    def _q(self, critics: Mlp, features: Tensor, taken: Tensor) -> Tensor:
        """[B, F], and indices [B] or actions [B, A] -> [2, B]."""
        if self._discrete:
            return pick(critics(features), taken)
        return critic_values(critics, features, taken)

    def _log_prob(self, out: Tensor, taken: Tensor) -> Tensor:
        """[B]. Only a Gaussian's mean is squashed, so an action on a bound has a finite density."""
        if not self._discrete:
            out = torch.cat([out.tanh(), self.log_std.clamp(*_LOG_STD_RANGE).expand_as(out)], dim=1)
        return self._distribution.log_prob(out, taken)
