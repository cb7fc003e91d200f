"""PPO, with clipping and an adaptive KL penalty (Schulman et al. 2017, arXiv:1707.06347).

With neither, and one update on all of a round, it is A2C (Mnih et al. 2016, arXiv:1602.01783).
"""

from typing import ClassVar

import torch
from torch import Generator, Tensor

from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.on_policy import KL_COEFF_RANGE, PpoSettings
from paceline_learner.algorithms.actor_critic import ActorCritic
from paceline_learner.algorithms.extending.extensible import Extensible
from paceline_learner.algorithms.protocol import Figures, Update
from paceline_learner.training.batches import Rows, Trajectories, WholeRound
from paceline_learner.training.diagnostics import Diagnostics
from paceline_learner.training.losses import clipped_objective
from paceline_learner.training.returns import gae, standardised

_KL_TOLERANCE = 1.5
_UPDATES_BETWEEN_KLS = 10  # where the KL is only reported, and not worth a pass after each update


class Ppo(Extensible[Rows]):
    """Trains an actor and a critic in rounds, with GAE targets."""

    SAVED: ClassVar = {
        "networks": "networks",
        "kl_coeff": "kl_coeff",
        "diagnostics": "_diagnostics",
    }
    base_algorithm = "ppo"
    targets_each_pass = False
    _settings: PpoSettings

    def __init__(
        self, settings: PpoSettings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        self.networks = ActorCritic(settings, spec, init, noise.device)
        self.policy = self.networks.policy
        self.features = self.policy.features
        self._kl_weight = settings.kl_coeff
        self._distribution = self.networks.distribution
        self._settings = settings
        self._schedules = self.networks.schedules
        self._kl_coeff = torch.zeros((), device=noise.device)  # `kl_coeff`, for a captured update
        self._stopped = torch.zeros((), dtype=torch.bool, device=noise.device)  # by `kl_stop`
        self._updates_to_kl = 0
        self._diagnostics = Diagnostics(noise.device)
        self._on_rows, self._on_round = self._capture(self._learn), self._capture(self._learn)
        self.bootstrapped = self.networks.bootstrapped

    @property
    def kl_coeff(self) -> float:
        return self._kl_weight

    @kl_coeff.setter
    def kl_coeff(self, adapted: float) -> None:
        """A run may be resumed with the penalty turned on or off, or fixed at a new weight."""
        if adapted and self._settings.adapts_kl_coeff:
            self._kl_weight = adapted

    def targets(self, trajectories: Trajectories) -> Rows:
        whole, (value,) = self.networks.evaluate_round(trajectories, self.networks.values)
        return self._with_targets(whole, value)

    def update(self, batch: Rows | WholeRound, step: int) -> Update:
        self._schedules.move_to(step)
        self._kl_coeff.fill_(self.kl_coeff)
        self._updates_to_kl -= 1
        return (self._on_round if isinstance(batch, WholeRound) else self._on_rows)(batch)

    @torch.no_grad()
    def _with_targets(self, whole: WholeRound, value: Tensor) -> Rows:
        advantage = gae(whole.with_values(value), self._settings.lambda_)
        value_target = value + advantage
        self._diagnostics.note_targets(value, value_target)
        if self._settings.standardize_advantages:
            advantage = standardised(advantage)
        log_prob = self._distribution.log_prob(whole.behaviour, whole.sample)
        return whole.rows(log_prob, value, advantage, value_target)

    def _learn(self, batch: Rows | WholeRound) -> Update:
        settings, step = self._settings, self._schedules.step
        out, value = self.networks(batch.obs)
        if isinstance(batch, WholeRound):
            batch = self._with_targets(batch, value.detach())
        log_prob = self._distribution.log_prob(out, batch.sample)
        policy_loss = self.policy_loss(log_prob, batch.old_log_prob, batch.advantage, step)
        vf_loss = self.vf_loss(value, batch.old_value, batch.value_target)
        if settings.clip_param:
            clip = self._schedules["clip_param"]
            self._diagnostics.note_ratios(log_prob, batch.old_log_prob, clip)
        if settings.kl_coeff or settings.kl_stop:
            kl = self._distribution.kl(batch.behaviour, out).mean()
            policy_loss = policy_loss + self._kl_coeff * kl
        if not settings.kl_stop:
            return self.networks.minimise(policy_loss, vf_loss, out)
        self._stopped |= self.learner_share.mean(kl.detach()) > settings.kl_stop
        update = self.networks.minimise(policy_loss, vf_loss, out, allowed=~self._stopped)
        return update._replace(stopped=self._stopped.clone())

    @torch.no_grad()
    def finish_round(self, trajectories: Trajectories, step: int) -> Figures:
        self._stopped.zero_()
        self.networks.critic.follow(trajectories)
        figures = self._diagnostics.take()
        if not self.kl_coeff and self._updates_to_kl > 0:
            return figures
        self._updates_to_kl = _UPDATES_BETWEEN_KLS
        (out,) = self.networks.evaluate(trajectories.obs, self.networks.outputs)
        kls = self._distribution.kl(trajectories.behaviour, out[trajectories.acted_on])
        kl = self.learner_share.mean(kls)  # or rounding could set the learners' weights apart
        if self.kl_coeff and self._settings.kl_target:
            self.kl_coeff = adapted(self.kl_coeff, kl.item() / self._settings.kl_target)
        kl_coeff = kl.new_full((), self.kl_coeff, dtype=torch.float64)
        return figures | {"kl": kl, "kl_coeff": kl_coeff}

    def policy_loss(
        self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, step: int
    ) -> Tensor:
        """The log-probabilities are of the actions taken. The tensors are [B]."""
        ratio = (log_prob - old_log_prob).exp()
        if self._settings.clip_param is None:
            return -(ratio * advantage).mean()
        return clipped_objective(ratio, advantage, self._schedules.at("clip_param", step))

    def vf_loss(self, value: Tensor, old_value: Tensor, target: Tensor) -> Tensor:
        """All are [B]. Moving a value further than the clip gains nothing, but may cost."""
        error = (value - target).square()
        if (clip := self._settings.vf_clip_param) is not None:
            near = value.clamp(old_value - clip, old_value + clip)
            error = torch.maximum(error, (near - target).square())
        return error.mean()


def adapted(kl_coeff: float, kl_over_target: float) -> float:
    """The KL penalty's next weight: doubled or halved if the KL is far from its target."""
    lowest, highest = KL_COEFF_RANGE
    if kl_over_target > _KL_TOLERANCE:
        return min(2 * kl_coeff, highest)
    if kl_over_target < 1 / _KL_TOLERANCE and kl_coeff > lowest:
        return max(kl_coeff / 2, lowest)
    return kl_coeff
