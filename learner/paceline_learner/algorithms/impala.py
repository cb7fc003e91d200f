"""IMPALA: a policy gradient that V-trace corrects for lag (Espeholt et al. 2018, arXiv:1802.01561).

With `clip_param` it is APPO: V-trace evaluates a target network's policy, and the clipped objective
keeps the actor near that (Luo et al. 2020, arXiv:1912.00167).
"""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Generator, Tensor

from paceline_core.policy.actions import masked
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.on_policy import VtraceSettings
from paceline_learner.algorithms.actor_critic import ActorCritic
from paceline_learner.algorithms.extending.extensible import Extensible
from paceline_learner.algorithms.protocol import Figures, Update
from paceline_learner.training.batches import Rows, Trajectories, WholeRound
from paceline_learner.training.diagnostics import Diagnostics
from paceline_learner.training.losses import clipped_objective
from paceline_learner.training.optimiser import Polyak, target_of
from paceline_learner.training.returns import standardised, vtrace

# APPO's ratio is never more than this times the ratio to the policy that acted. An action that the
# target network all but rules out would otherwise get a huge one.
_MOST_RATIO_GAIN = 2.0


class Impala(Extensible[Rows]):
    """Trains an actor and a critic in rounds, with V-trace targets."""

    SAVED: ClassVar = {
        "networks": "networks",
        "target_actor": "target_actor",
        "target_features": "target_features",
        "period": "_period",
        "diagnostics": "_diagnostics",
    }
    base_algorithm = "impala"
    targets_each_pass = True  # V-trace is of the present values and policy
    _settings: VtraceSettings

    def __init__(
        self, settings: VtraceSettings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        self.networks = ActorCritic(settings, spec, init, noise.device)
        self.policy = self.networks.policy
        self.actor, self.features = self.networks.actor, self.policy.features
        self.target_actor = target_of(self.actor) if settings.clip_param else None
        self.target_features = target_of(self.features) if settings.clip_param else None
        self._distribution = self.networks.distribution
        self._settings = settings
        self._period = 0  # of target_network_update_freq steps, as of the last copy
        self._schedules = self.networks.schedules
        self._diagnostics = Diagnostics(noise.device)
        self._on_rows, self._on_round = self._capture(self._learn), self._capture(self._learn)
        self.bootstrapped = self.networks.bootstrapped

    def targets(self, trajectories: Trajectories) -> Rows:
        network = self.networks if self.target_actor is None else self._with_target_actor
        whole, (out, value) = self.networks.evaluate_round(trajectories, network)
        return self._with_targets(whole, out, value)

    def update(self, batch: Rows | WholeRound, step: int) -> Update:
        self._schedules.move_to(step)
        return (self._on_round if isinstance(batch, WholeRound) else self._on_rows)(batch)

    @torch.no_grad()
    def _with_targets(self, whole: WholeRound, out: Tensor, value: Tensor) -> Rows:
        """`out` [N, outputs] is of the policy that V-trace evaluates."""
        settings = self._settings
        log_prob = self._distribution.log_prob(out, whole.sample)
        old_log_prob = self._distribution.log_prob(whole.behaviour, whole.sample)
        ratio = (log_prob - old_log_prob).exp()

        target, advantage = vtrace(
            whole.with_values(value), ratio, settings.lambda_, settings.vtrace_clip_rho_threshold
        )
        self._diagnostics.note_targets(value, target)
        if settings.standardize_advantages:
            advantage = standardised(advantage)
        if self.target_actor is not None:
            advantage = self._weighted(advantage, ratio)
            old_log_prob = torch.maximum(log_prob, old_log_prob - math.log(_MOST_RATIO_GAIN))
        return whole.rows(old_log_prob, value, advantage, target)

    def _learn(self, batch: Rows | WholeRound) -> Update:
        (out, value), step = self.networks(batch.obs), self._schedules.step
        if isinstance(batch, WholeRound):
            evaluated = out if self.target_actor is None else self._target_outputs(batch.obs)
            batch = self._with_targets(batch, evaluated.detach(), value.detach())
        log_prob = self._distribution.log_prob(out, batch.sample)
        policy_loss = self.policy_loss(log_prob, batch.old_log_prob, batch.advantage, step)
        vf_loss = self.vf_loss(value, batch.old_value, batch.value_target)
        if self._settings.clip_param:
            clip = self._schedules["clip_param"]
            self._diagnostics.note_ratios(log_prob, batch.old_log_prob, clip)
        return self.networks.minimise(policy_loss, vf_loss, out)

    def finish_round(self, trajectories: Trajectories, step: int) -> Figures:
        self.networks.critic.follow(trajectories)
        period = step // self._settings.target_network_update_freq
        if self.target_actor and self.target_features and period != self._period:
            self._period = period
            Polyak([self.target_actor, self.target_features], [self.actor, self.features]).copy()
        return self._diagnostics.take()

    def policy_loss(
        self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, step: int
    ) -> Tensor:
        """The log-probabilities are of the actions taken. The tensors are [B]."""
        ratio = (log_prob - old_log_prob).exp()
        if self._settings.clip_param is None:
            return -(log_prob * self._weighted(advantage, ratio.detach())).mean()
        return clipped_objective(ratio, advantage, self._schedules.at("clip_param", step))

    def vf_loss(self, value: Tensor, old_value: Tensor, target: Tensor) -> Tensor:
        """All are [B]."""
        return (value - target).square().mean()

    def _with_target_actor(self, obs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        return self._target_outputs(obs), *self.networks.values(obs)

    def _target_outputs(self, obs: Mapping[str, Tensor]) -> Tensor:
        assert self.target_actor and self.target_features  # noqa: PT018
        return masked(self.target_actor(self.target_features(obs)), obs)

    def _weighted(self, advantage: Tensor, ratio: Tensor) -> Tensor:
        return ratio.clamp(max=self._settings.vtrace_clip_pg_rho_threshold) * advantage
