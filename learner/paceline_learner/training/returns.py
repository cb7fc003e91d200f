"""Advantages and value targets, for slices that lie one after another.

Every tensor is [N], with one entry for each step.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Steps(NamedTuple):
    """What GAE and V-trace need to know of each step."""

    reward: Tensor
    discount: Tensor  # gamma, or 0 where the step terminated its episode; truncation keeps gamma
    last: Tensor  # True for the last step of each slice, however that ends
    value: Tensor  # of the observation that the step was taken from
    next_value: Tensor  # of the one that it led to, before any reset

    @property
    def errors(self) -> Tensor:
        return self.reward + self.discount * self.next_value - self.value


def sum_ahead(terms: Tensor, decay: Tensor, last: Tensor) -> Tensor:
    """x[t] = terms[t] + decay[t] x[t + 1], which starts afresh at each `last` step.

    Each pass doubles the steps that every sum covers, so log2(N) passes serve all slices at once.
    """
    sums, carried = terms, decay.masked_fill(last, 0)
    for reach in (1 << power for power in range(max(0, len(terms) - 1).bit_length())):
        sums = sums.addcmul(carried, sums.roll(-reach))  # what rolls round is carried by a 0
        carried = carried * carried.roll(-reach)
    return sums


def gae(steps: Steps, lam: float) -> Tensor:
    """Advantages (Schulman et al. 2016, arXiv:1506.02438). Adding values gives lambda returns."""
    return sum_ahead(steps.errors, lam * steps.discount, steps.last)


def vtrace(steps: Steps, ratio: Tensor, lam: float, rho_clip: float) -> tuple[Tensor, Tensor]:
    """Value targets, and advantages that still lack their own step's importance weight.

    `ratio` is each action's probability now, over what it was when the action was taken. Traces
    are clipped at 1 (Espeholt et al. 2018, arXiv:1802.01561). As in rlax, `lam` also weighs an
    advantage's first step ahead, so that on-policy it is GAE's.
    """
    trace = lam * steps.discount * ratio.clamp(max=1)
    target = steps.value + sum_ahead(ratio.clamp(max=rho_clip) * steps.errors, trace, steps.last)
    ahead = steps.next_value.lerp(target.roll(-1), lam)
    next_target = torch.where(steps.last, steps.next_value, ahead)
    return target, steps._replace(next_value=next_target).errors


def standardised(advantage: Tensor) -> Tensor:
    return (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
