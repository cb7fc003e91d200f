"""What an on-policy algorithm trains on, and how it is made from a round's fragments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline_core.columns import Array, Columns, concatenate, take
from paceline_core.fragment import (
    BEGINS,
    BEHAVIOUR,
    MEMORY,
    REWARD,
    SAMPLE,
    Ending,
    Experience,
    Slices,
)
from paceline_core.networks import rows_of
from paceline_learner.on_policy.returns import Steps
from paceline_learner.on_policy.reward_scale import RewardScale
from paceline_learner.training.devices import to_device


class Rows(NamedTuple):
    """Steps with their targets, in any order: those of a whole round, or of one minibatch."""

    obs: dict[str, Tensor]  # [B, ...] for each leaf, raw
    sample: Tensor  # [B] or [B, A]; the draw, before it was scaled and clipped into an action
    behaviour: Tensor  # [B, outputs]; the distribution that it was drawn from
    old_log_prob: Tensor  # [B]; what the probability ratio is taken against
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


def make_trajectories(
    parts: Sequence[Experience],
    gamma: float,
    scale: RewardScale,
    drop_last: bool,
    device: torch.device,
    max_seq_len: int = 1,
) -> Trajectories:
    """Of parts that have no context.

    With `drop_last`, an unfinished slice ends one step sooner, which may leave none of it.
    """
    slices = Slices(**concatenate([vars(part.slices) for part in parts]))
    observations = concatenate([part.observations for part in parts])
    steps = concatenate([part.steps for part in parts])
    reward = scale.scaled(steps[REWARD], slices)
    if MEMORY in steps:
        observations |= _sequences(slices, steps[MEMORY], max_seq_len)

    kept = slices.length - (drop_last & (slices.ending == Ending.UNFINISHED))
    steps_left = np.repeat(kept, slices.length) - slices.places()  # counting this one
    last, keep = steps_left == 1, steps_left > 0
    terminated = last & np.repeat(slices.ended_by(Ending.TERMINATED), slices.length)

    columns = {
        "acted_on": slices.observation_rows(),
        "sample": steps[SAMPLE],
        "behaviour": steps[BEHAVIOUR],
        "reward": reward.astype(np.float32),
        "discount": np.where(terminated, np.float32(0), np.float32(gamma)),
        "last": last,
    }
    kept_columns = columns if keep.all() else take(columns, keep)
    return Trajectories(to_device(observations, device), **to_device(kept_columns, device))


def _sequences(slices: Slices, memory: Array, most_steps: int) -> Columns:
    """For each observation: whether a sequence begins there, and the worker's memory before it.

    A slice's closing observation has no step and so no memory; it goes on with the last sequence.
    """
    acted_on, rows = slices.observation_rows(), len(memory) + len(slices.length)
    begins, before = np.zeros(rows, bool), np.zeros((rows, memory.shape[1]), memory.dtype)
    begins[acted_on], before[acted_on] = slices.places() % most_steps == 0, memory
    return {BEGINS: begins, MEMORY: before}
