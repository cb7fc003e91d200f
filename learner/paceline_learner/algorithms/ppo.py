"""PPO, with clipping and an adaptive KL penalty (Schulman et al. 2017, arXiv:1707.06347).

With neither, and one update on all of a round, it is A2C (Mnih et al. 2016, arXiv:1602.01783).
"""

import torch
from torch import Generator, Tensor

from paceline_core.policy_spec import PolicySpec
from paceline_core.settings.on_policy import KL_COEFF_RANGE, PpoSettings
from paceline_learner.algorithms.actor_critic import ActorCritic
from paceline_learner.algorithms.losses import clipped_objective
from paceline_learner.algorithms.protocol import Figures
from paceline_learner.on_policy.returns import gae, standardised
from paceline_learner.on_policy.trajectories import Rows, Trajectories

_KL_TOLERANCE = 1.5


class Ppo:
    SAVED = ("networks", "kl_coeff")
    base_algorithm = "ppo"
    targets_each_pass = False

    def __init__(
        self, settings: PpoSettings, spec: PolicySpec, init: Generator, noise: Generator
    ) -> None:
        self.networks = ActorCritic(settings, spec, init, noise.device)
        self.policy = self.networks.policy
        self.kl_coeff = settings.kl_coeff
        self._distribution = self.networks.distribution
        self._settings = settings

    @torch.no_grad()
    def targets(self, trajectories: Trajectories) -> Rows:
        _, values = self.networks.survey(trajectories.obs)
        steps = trajectories.with_values(values)
        advantage = gae(steps, self._settings.lambda_)
        value_target = steps.value + advantage
        if self._settings.standardize_advantages:
            advantage = standardised(advantage)
        log_prob = self._distribution.log_prob(trajectories.behaviour, trajectories.sample)
        return trajectories.rows(log_prob, steps.value, advantage, value_target)

    def update(self, batch: Rows, step: int) -> Figures | None:
        out, value = self.networks(batch.obs)
        log_prob = self._distribution.log_prob(out, batch.sample)
        policy_loss = self.policy_loss(log_prob, batch.old_log_prob, batch.advantage, step)
        if self.kl_coeff or self._settings.kl_stop:
            kl = self._distribution.kl(batch.behaviour, out).mean()
            if self._settings.kl_stop and kl > self._settings.kl_stop:
                return None
            policy_loss = policy_loss + self.kl_coeff * kl
        vf_loss = self.vf_loss(value, batch.old_value, batch.value_target)
        return self.networks.minimise(policy_loss, vf_loss, out, step)

    @torch.no_grad()
    def finish_round(self, rows: Rows, step: int) -> Figures:
        out, _ = self.networks.survey(rows.obs)
        kl = self._distribution.kl(rows.behaviour, out).mean()
        if self.kl_coeff and self._settings.kl_target:
            self.kl_coeff = adapted(self.kl_coeff, kl.item() / self._settings.kl_target)
        return {"kl": kl, "kl_coeff": kl.new_full((), self.kl_coeff, dtype=torch.float64)}

    def policy_loss(
        self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, step: int
    ) -> Tensor:
        """Of the actions taken. The tensors are [B]."""
        ratio = (log_prob - old_log_prob).exp()
        if self._settings.clip_param is None:
            return -(ratio * advantage).mean()
        return clipped_objective(ratio, advantage, self._settings.clip_param.at(step))

    def vf_loss(self, value: Tensor, old_value: Tensor, target: Tensor) -> Tensor:
        """All are [B]. Moving a value further than the clip gains nothing, but may cost."""
        error = (value - target).square()
        if (clip := self._settings.vf_clip_param) is not None:
            near = value.clamp(old_value - clip, old_value + clip)
            error = torch.maximum(error, (near - target).square())
        return error.mean()


def adapted(kl_coeff: float, kl_over_target: float) -> float:
    lowest, highest = KL_COEFF_RANGE
    if kl_over_target > _KL_TOLERANCE:
        return min(2 * kl_coeff, highest)
    if kl_over_target < 1 / _KL_TOLERANCE and kl_coeff > lowest:
        return max(kl_coeff / 2, lowest)
    return kl_coeff
