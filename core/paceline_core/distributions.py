"""Action distributions as plain functions, which cost far less than `torch.distributions`."""

import math

import torch
from torch import Tensor

_LOG_NORMALISER = 0.5 * math.log(2 * math.pi)
_LOG_STD_RANGE = (-20.0, 2.0)


def mean_and_log_std(out: Tensor) -> tuple[Tensor, Tensor]:
    """A network's output [B, 2A] as the parameters of a Gaussian, [B, A] each."""
    mean, log_std = out.chunk(2, dim=1)
    return mean, log_std.clamp(*_LOG_STD_RANGE)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A reparameterised draw of tanh(Normal(mean, std)), and its log-density.

    All arguments are [B, A], and `noise` is standard normal. Returns [B, A] and [B].
    """
    raw = torch.addcmul(mean, log_std.exp(), noise)
    # log(1 - tanh(x)^2), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - raw - torch.nn.functional.softplus(-2 * raw))
    log_density = -0.5 * noise.square() - _LOG_NORMALISER - log_std - log_slope
    return raw.tanh(), log_density.sum(dim=1)
