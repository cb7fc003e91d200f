"""What algorithms train on: tensors on the learner's device."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline_core.data.fragment import BEGINS
from paceline_core.policy.networks.layers import rows_of
from paceline_core.spaces.columns import Array
from paceline_learner.training.returns import Steps


class Batch(NamedTuple):
    """B n-step transitions on the learner's device. Observations and actions are raw."""

    obs: dict[str, Tensor]  # [B, ...] for each leaf, stacked; and any mask
    action: Tensor  # [B, ...]
    reward: Tensor  # [B]; the discounted sum over the window
    discount: Tensor  # [B]; gamma to the window's length, or 0 if it ends in termination
    next_obs: dict[str, Tensor]  # after the window; at an episode's end, its true last observation
    weight: Tensor  # [B]; importance weights, which are 1 in uniform replay


class Rows(NamedTuple):
    """Steps with their targets, in any order: those of a whole round, or of one minibatch."""

    obs: dict[str, Tensor]  # [B, ...] for each leaf, raw
    sample: Tensor  # [B] or [B, A]; the draw, before it was scaled and clipped into an action
    behaviour: Tensor  # [B, outputs]; the distribution that it was drawn from, or the Q-values
    old_log_prob: Tensor  # [B]; what the probability ratio is taken against; 0 for Q-values
    old_value: Tensor  # [B]
    advantage: Tensor  # [B]
    value_target: Tensor  # [B]

    def take(self, index: Tensor) -> "Rows":
        obs = {name: rows_of(leaf, index) for name, leaf in self.obs.items()}
        if BEGINS in obs:  # a minibatch may start in the middle of a sequence, or end there
            obs[BEGINS] |= index.diff(prepend=index[:1]) != 1
        return Rows(obs, *(column.index_select(0, index) for column in self[1:]))


class WholeRound(NamedTuple):
    """A round's N steps in their order, in shapes that do not depend on where episodes end."""

    obs: dict[str, Tensor]  # [N, ...] for each leaf, raw
    sample: Tensor
    behaviour: Tensor
    reward: Tensor
    discount: Tensor
    last: Tensor
    bootstrap: Tensor  # [N]; at a slice's last step, the value of the observation after it

    def with_values(self, value: Tensor) -> Steps:
        """`value` is [N]."""
        next_value = torch.where(self.last, self.bootstrap, value.roll(-1))
        return Steps(self.reward, self.discount, self.last, value, next_value)

    def rows(self, log_prob: Tensor, value: Tensor, advantage: Tensor, target: Tensor) -> Rows:
        """Every argument is [N]."""
        return Rows(self.obs, self.sample, self.behaviour, log_prob, value, advantage, target)


@dataclass(frozen=True)
class Trajectories:
    """A round's slices, one after another on the learner's device: N steps, and M observations."""

    obs: dict[str, Tensor]  # [M, ...] for each leaf, raw
    acted_on: Tensor  # [N]; each step's row of `obs`. What it led to is in the next row
    sample: Tensor  # [N] or [N, A]
    behaviour: Tensor  # [N, outputs]
    reward: Tensor  # [N], scaled
    discount: Tensor  # [N]
    last: Tensor  # [N]

    def __len__(self) -> int:
        return len(self.acted_on)

    def sequence_starts(self) -> Array | None:
        """For a policy with memory, the steps that begin the runs which are trained on whole."""
        if BEGINS not in self.obs:
            return None
        return np.flatnonzero(self.obs[BEGINS][self.acted_on].cpu().numpy())

    def as_round(self, bootstrap: Tensor) -> WholeRound:
        obs = {name: rows_of(leaf, self.acted_on) for name, leaf in self.obs.items()}
        columns = self.sample, self.behaviour, self.reward, self.discount, self.last
        return WholeRound(obs, *columns, bootstrap)
