"""The networks of an on-policy algorithm, and the part of the loss that all of them share."""

from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from paceline_core.data.fragment import STATE
from paceline_core.policy.actions import masked
from paceline_core.policy.distributions import distribution_of
from paceline_core.policy.networks.features import MeanStdFilter
from paceline_core.policy.networks.layers import GaussianMlp, Mlp, rows_of
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.on_policy import ActorCriticSettings
from paceline_learner.algorithms.protocol import Update
from paceline_learner.training.batches import Trajectories
from paceline_learner.training.optimiser import Optimiser, Schedules
from paceline_learner.training.round_networks import Obs, RoundNetworks

# So that the first policy is close to the same in every state, and favours no action.
_LAST_LAYER_SCALE = 0.01


class Critic(Mlp):
    """A value network. A central one also reads the global state (MAPPO, arXiv:2103.01955)."""

    def __init__(
        self, spec: PolicySpec, features: int, shares_layers: bool, init: Generator
    ) -> None:
        """It starts from `features`, or if it `shares_layers` from the policy's last hidden one."""
        state = spec.spaces.state_size
        own = spec.hidden_sizes[-1] if shares_layers else features
        # The state meets none of the policy's layers, so it needs the critic's own.
        layers = () if shares_layers and not state else spec.critic_layers
        super().__init__([own + state, *layers, 1], init, **spec.mlp_options)
        self._is_central = bool(state)
        self.filter = MeanStdFilter(state) if state and spec.filtered else None

    def value(self, own: Tensor, obs: Obs) -> Tensor:
        """`own` [B, inputs] is what the policy made of `obs`. Returns [B]."""
        if self._is_central:
            state = self.filter.forward(obs[STATE].double()) if self.filter else obs[STATE]
            own = torch.cat([own, state], dim=1)
        return self.forward(own).squeeze(1)

    def follow(self, trajectories: Trajectories) -> None:
        """Adds a finished round's states to the filter's statistics."""
        if self.filter:
            self.filter.add(rows_of(trajectories.obs[STATE], trajectories.acted_on).double())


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

        features = self.policy.features.size
        self.critic = Critic(spec, features, settings.vf_share_layers, init).to(device)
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
        value = self.critic.value(hidden if self._settings.vf_share_layers else features, obs)
        return masked(self.actor.output(hidden), obs), value

    def outputs(self, obs: Obs) -> tuple[Tensor]:
        """The distributions alone."""
        return (masked(self.actor(self.policy.features(obs)), obs),)

    def values(self, obs: Obs) -> tuple[Tensor]:
        """The values alone."""
        features = self.policy.features(obs)
        hidden = self.actor.hidden(features) if self._settings.vf_share_layers else features
        return (self.critic.value(hidden, obs),)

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
