"""Losses that several algorithms share."""

import torch
from torch import Tensor


def squared_error(values: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """The weighted mean squared error of the critics' `values` [critics, B] from `target` [B]."""
    return (weight * (values - target).square()).mean()


def absolute_errors(values: Tensor, target: Tensor) -> Tensor:
    """Each row's absolute TD error, [B]: the mean over the critics, detached."""
    return (values.detach() - target).abs().mean(dim=0)


def clipped_objective(ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """Minus the mean of ratio x advantage, which gains nothing past 1 ± `clip`. Both are [B]."""
    clipped = ratio.clamp(1 - clip, 1 + clip)
    return -torch.minimum(ratio * advantage, clipped * advantage).mean()
