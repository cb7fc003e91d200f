"""How a network's output [B, outputs] becomes an action: [B, A], or an index [B].

Several choices at once come as [B, D, options], and give [B, D].
The bounds of a Box lie at -1 and 1. Only `gaussian` goes past them, to be clipped for the env.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from paceline_core.distributions import mean_and_log_std
from paceline_core.policy_spec import HeadName
from paceline_core.spaces import MASK

# Its exponential is exactly 0. Unlike minus infinity, it gives no NaN when multiplied by that.
MASKED = -1e30


def masked(out: Tensor, obs: Mapping[str, Tensor]) -> Tensor:
    """Logits or values [B, options], with `MASKED` for those that `obs` does not allow."""
    return out.where(obs[MASK], MASKED) if MASK in obs else out


class Head(NamedTuple):
    greedy: Callable[[Tensor], Tensor]
    # Also given each env's level of exploration, [B], which a distribution has no use for.
    explore: Callable[[Tensor, Tensor, Generator], Tensor]


def _mean(out: Tensor) -> Tensor:
    return out.chunk(2, dim=1)[0]


def _normal(mean: Tensor, log_std: Tensor, generator: Generator) -> Tensor:
    return torch.addcmul(mean, log_std.exp(), torch.randn(mean.shape, generator=generator))


def _gaussian_draw(out: Tensor, _level: Tensor, generator: Generator) -> Tensor:
    mean, log_std = out.chunk(2, dim=1)
    return _normal(mean, log_std, generator)


def _squashed_mean(out: Tensor) -> Tensor:
    return _mean(out).tanh()


def _squashed_draw(out: Tensor, _level: Tensor, generator: Generator) -> Tensor:
    return _normal(*mean_and_log_std(out), generator).tanh()


def _with_noise(out: Tensor, std: Tensor, generator: Generator) -> Tensor:
    noise = torch.randn(out.shape, generator=generator)
    return torch.addcmul(out.tanh(), std[:, None], noise).clamp(-1, 1)


def _highest(out: Tensor) -> Tensor:
    return out.argmax(dim=-1)


def _softmax_draw(logits: Tensor, _level: Tensor, generator: Generator) -> Tensor:
    # The Gumbel-max trick.
    return _highest(logits - torch.empty_like(logits).exponential_(generator=generator).log())


def _epsilon_greedy(values: Tensor, epsilon: Tensor, generator: Generator) -> Tensor:
    at_random = torch.rand(len(values), generator=generator) < epsilon
    lots = torch.rand(values.shape, generator=generator).where(values > MASKED, MASKED)
    return _highest(lots.where(at_random[:, None], values))


HEADS: dict[HeadName, Head] = {
    "gaussian": Head(_mean, _gaussian_draw),
    "squashed_gaussian": Head(_squashed_mean, _squashed_draw),
    "deterministic": Head(torch.tanh, _with_noise),
    "categorical": Head(_highest, _softmax_draw),
    "q_values": Head(_highest, _epsilon_greedy),
}
