"""The networks of an on-policy algorithm, and the part of the loss that all of them share."""

from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from paceline_core.policy.actions import masked
from paceline_core.policy.distributions import distribution_of
from paceline_core.policy.networks import GaussianMlp, Mlp
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.on_policy import ActorCriticSettings
from paceline_learner.algorithms.protocol import Update
from paceline_learner.training.optimiser import Optimiser, Schedules
from paceline_learner.training.round_networks import Obs, RoundNetworks

# So that the first policy is close to the same in every state, and favours no action.
_LAST_LAYER_SCALE = 0.01


class ActorCritic(RoundNetworks):
    """A policy, a value network, and one optimiser for both.

    The critic stays with the learner, also where it shares the policy's hidden layers. An encoder
    and memory serve both networks, and learn from both losses.
    """

    SAVED: ClassVar = {"policy": "policy", "critic": "critic", "optimiser": "_optimiser"}

    def __init__(
        self, settings: ActorCriticSettings, spec: PolicySpec, init: Generator, device: torch.device
    ) -> None:
        self.policy = Policy(spec, init).to(device)
        assert isinstance(self.policy.network, Mlp)
        self.actor = self.policy.network
        self.distribution = distribution_of(self.policy.actions)
        with torch.no_grad():
            self.actor.weights[-1].mul_(_LAST_LAYER_SCALE)
            self.actor.biases[-1].zero_()
        if isinstance(self.actor, GaussianMlp):
            nn.init.constant_(self.actor.log_std, settings.log_std_init)

        own = [self.policy.features.size, *spec.critic_layers]
        sizes = [*(spec.hidden_sizes[-1:] if settings.vf_share_layers else own), 1]
        self.critic = Mlp(sizes, init, **spec.mlp_options).to(device)
        self._settings = settings
        networks = nn.ModuleList([self.actor, self.critic, self.policy.features])
        self.schedules = Schedules(settings, device)
        rates: dict[Tensor, Tensor] = dict.fromkeys(
            self.critic.parameters(), self.schedules.critic_lr
        )
        self._optimiser = Optimiser(
            networks.parameters(), self.schedules["lr"], settings.grad_clip, rates
        )

    def __call__(self, obs: Obs) -> tuple[Tensor, Tensor]:
        """Raw observations [B, ...] -> their distributions [B, outputs] and values [B]."""
        features = self.policy.features(obs)
        hidden = self.actor.hidden(features)
        value = self.critic(hidden if self._settings.vf_share_layers else features)
        return masked(self.actor.output(hidden), obs), value.squeeze(1)

    def outputs(self, obs: Obs) -> tuple[Tensor]:
        """The distributions alone."""
        return (masked(self.actor(self.policy.features(obs)), obs),)

    def values(self, obs: Obs) -> tuple[Tensor]:
        """The values alone."""
        features = self.policy.features(obs)
        hidden = self.actor.hidden(features) if self._settings.vf_share_layers else features
        return (self.critic(hidden).squeeze(1),)

    def minimise(
        self, policy_loss: Tensor, vf_loss: Tensor, out: Tensor, allowed: Tensor | None = None
    ) -> Update:
        """Takes one optimiser step on both losses and the entropy of `out` [B, outputs]."""
        has_bonus = any(self._settings.entropy_coeff.values)
        entropy = self.distribution.entropy(out if has_bonus else out.detach()).mean()
        bonus = self.schedules["entropy_coeff"] * entropy
        loss = policy_loss + self._settings.vf_loss_coeff * vf_loss - bonus
        kept = self._optimiser.minimise(loss, allowed)
        figures = {"policy_loss": policy_loss, "vf_loss": vf_loss, "entropy": entropy}
        return Update({name: figure.detach() for name, figure in figures.items()}, kept)
