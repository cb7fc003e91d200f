"""Losses that several algorithms share."""

from torch import Tensor


def squared_error(values: Tensor, target: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean squared error of the critics' `values` [critics, B] from `target` [B].

    Also each row's absolute error, [B], as the mean over the critics and detached.
    """
    error = values - target
    return (weight * error.square()).mean(), error.detach().abs().mean(dim=0)
