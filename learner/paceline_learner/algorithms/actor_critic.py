"""The networks of an on-policy algorithm, and the part of the loss that all of them share."""

from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from paceline_core.data.fragment import BEGINS
from paceline_core.policy.actions import masked
from paceline_core.policy.distributions import distribution_of
from paceline_core.policy.networks import GaussianMlp, Mlp, rows_of
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.on_policy import OnPolicySettings
from paceline_learner.algorithms.protocol import Update
from paceline_learner.training.batches import Trajectories, WholeRound
from paceline_learner.training.optimiser import Optimiser, Schedules

# So that the first policy is close to the same in every state, and favours no action.
_LAST_LAYER_SCALE = 0.01
_MOST_FEATURES = 1 << 22  # at a time, since a round of images is far larger as floats

Obs = Mapping[str, Tensor]
Network = Callable[[Obs], tuple[Tensor, ...]]


class ActorCritic:
    """A policy, a value network, and one optimiser for both.

    The critic stays with the learner, also where it shares the policy's hidden layers. An encoder
    and memory serve both networks, and learn from both losses.
    """

    SAVED: ClassVar = {"policy": "policy", "critic": "critic", "optimiser": "_optimiser"}

    def __init__(
        self, settings: OnPolicySettings, spec: PolicySpec, init: Generator, device: torch.device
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

    @torch.no_grad()
    def evaluate(self, obs: Obs, network: Network) -> list[Tensor]:
        """What `network` gives for a whole round, a piece at a time."""
        spec = self.policy.spec
        rows = max(1, _MOST_FEATURES // (spec.frame_stack * spec.spaces.observation.size))
        columns = zip(*map(network, _pieces(obs, rows)), strict=True)
        return [torch.cat(pieces) if len(pieces) > 1 else pieces[0] for pieces in columns]

    def evaluate_round(
        self, trajectories: Trajectories, network: Network
    ) -> tuple[WholeRound, list[Tensor]]:
        """The round, and what `network` gives for each of its steps. Values must come last."""
        found, acted_on = self.evaluate(trajectories.obs, network), trajectories.acted_on
        whole = trajectories.as_round(rows_of(found[-1], acted_on + 1))
        return whole, [rows_of(each, acted_on) for each in found]

    def bootstrapped(self, trajectories: Trajectories) -> WholeRound:
        """The round, from only the observations that close its slices. Not for memory."""
        lasts = trajectories.last.nonzero().squeeze(1)
        closing = rows_of(trajectories.acted_on, lasts) + 1
        obs = {name: rows_of(leaf, closing) for name, leaf in trajectories.obs.items()}
        (values,) = self.evaluate(obs, self.values)
        bootstrap = torch.zeros_like(trajectories.reward).index_copy_(0, lasts, values)
        return trajectories.as_round(bootstrap)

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


def _pieces(obs: Obs, rows: int) -> Iterator[Obs]:
    """Splits `obs` into pieces of about `rows` rows, without cutting a sequence."""
    cuts = list(range(rows, len(next(iter(obs.values()))), rows))
    if BEGINS in obs:
        firsts = obs[BEGINS].nonzero().squeeze(1).cpu().numpy()
        cuts = sorted(set(firsts[firsts.searchsorted(cuts, "right") - 1].tolist()) - {0})
    for leaves in zip(*(leaf.tensor_split(cuts) for leaf in obs.values()), strict=True):
        yield dict(zip(obs, leaves, strict=True))
