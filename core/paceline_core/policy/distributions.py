"""Action distributions: in torch for the losses, and in numpy for a worker's draws.

The torch ones are plain arithmetic, which costs far less than `torch.distributions`. On arrays as
small as a worker's, numpy's calls cost a third of torch's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from paceline_core.policy.actions import MASKED, Actions
from paceline_core.policy.networks.layers import pick
from paceline_core.policy.spec import HeadName
from paceline_core.spaces.columns import Array, Columns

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
    # log(1 - tanh(x)^2) is log 4 - 2 log(e^x + e^-x), which stays finite where tanh rounds to 1.
    terms = log_std.sub(torch.logaddexp(raw, -raw), alpha=2).addcmul(noise, noise, value=0.5)
    return raw.tanh(), -mean.shape[1] * (_LOG_NORMALISER + math.log(4)) - terms.sum(dim=1)


class Distribution(Protocol):
    """A family of distributions. `out`, `old` and `new` are a network's outputs, [B, outputs]."""

    def log_prob(self, out: Tensor, sample: Tensor) -> Tensor:
        """The log-probability of each row's sample, [B]."""

    def entropy(self, out: Tensor) -> Tensor:
        """The entropy of each row, [B]."""

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        """The exact KL(old || new), [B]."""


class Categorical:
    """Outputs are logits [B, n], and samples are indices [B]."""

    def log_prob(self, out: Tensor, sample: Tensor) -> Tensor:
        return pick(out.log_softmax(dim=-1), sample)

    def entropy(self, out: Tensor) -> Tensor:
        log_probs = out.log_softmax(dim=-1)
        return -(log_probs.exp() * log_probs).sum(dim=-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        log_probs = old.log_softmax(dim=-1)
        return (log_probs.exp() * (log_probs - new.log_softmax(dim=-1))).sum(dim=-1)


class MultiCategorical:
    """Independent choices. Outputs are the logits of all of them, and samples are [B, D]."""

    def __init__(self, by_choice: Callable[[Tensor], Tensor]) -> None:
        """`by_choice` makes outputs [B, D, most options]."""
        self._by_choice = by_choice
        self._each = Categorical()

    def log_prob(self, out: Tensor, sample: Tensor) -> Tensor:
        return self._each.log_prob(self._by_choice(out), sample).sum(dim=1)

    def entropy(self, out: Tensor) -> Tensor:
        return self._each.entropy(self._by_choice(out)).sum(dim=1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return self._each.kl(self._by_choice(old), self._by_choice(new)).sum(dim=1)


class Gaussian:
    """Outputs are the means and then the log stds of independent axes. Samples are [B, A]."""

    def log_prob(self, out: Tensor, sample: Tensor) -> Tensor:
        mean, log_std = out.chunk(2, dim=1)
        noise = (sample - mean) / log_std.exp()
        return (-0.5 * noise.square() - log_std - _LOG_NORMALISER).sum(dim=1)

    def entropy(self, out: Tensor) -> Tensor:
        return (out.chunk(2, dim=1)[1] + (0.5 + _LOG_NORMALISER)).sum(dim=1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        mean_gap, log_std_gap = (old - new).chunk(2, dim=1)
        shift = mean_gap / new.chunk(2, dim=1)[1].exp()
        return (0.5 * ((2 * log_std_gap).expm1() + shift.square()) - log_std_gap).sum(dim=1)


class Mixed:
    """Choices and axes, all independent. Samples are the indices and then the point, [B, D + A]."""

    def __init__(self, by_choice: Callable[[Tensor], Tensor], options: int, choices: int) -> None:
        self._discrete, self._continuous = MultiCategorical(by_choice), Gaussian()
        self._options, self._choices = options, choices

    def log_prob(self, out: Tensor, sample: Tensor) -> Tensor:
        index, point = sample[:, : self._choices].long(), sample[:, self._choices :]
        of_point = self._continuous.log_prob(out[:, self._options :], point)
        return self._discrete.log_prob(out, index) + of_point

    def entropy(self, out: Tensor) -> Tensor:
        return self._discrete.entropy(out) + self._continuous.entropy(out[:, self._options :])

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        of_axes = self._continuous.kl(old[:, self._options :], new[:, self._options :])
        return self._discrete.kl(old, new) + of_axes


def distribution_of(actions: Actions) -> Distribution:
    """That of an on-policy algorithm."""
    if actions.by_choice is None:
        return Gaussian() if actions.axes else Categorical()
    if actions.axes:
        return Mixed(actions.by_choice, actions.options, actions.choices)
    return MultiCategorical(actions.by_choice)


def _normal(mean: Array, std: Array, rng: Generator) -> Array:
    drawn: Array = mean + std * rng.standard_normal(mean.shape, np.float32)
    return drawn


def _gaussian(out: Array, _level: Array, rng: Generator) -> Array:
    axes = out.shape[1] // 2
    return _normal(out[:, :axes], np.exp(out[:, axes:]), rng)


def _squashed_gaussian(out: Array, _level: Array, rng: Generator) -> Array:
    axes = out.shape[1] // 2
    return np.tanh(_normal(out[:, :axes], np.exp(out[:, axes:].clip(*_LOG_STD_RANGE)), rng))


def _with_noise(out: Array, std: Array, rng: Generator) -> Array:
    return _normal(np.tanh(out), std[:, None], rng).clip(-1, 1)


def _softmax(logits: Array, _level: Array, rng: Generator) -> Array:
    index: Array = (logits + rng.gumbel(size=logits.shape)).argmax(axis=-1)  # the Gumbel-max trick
    return index


def _epsilon_greedy(values: Array, epsilon: Array, rng: Generator) -> Array:
    at_random = rng.random(len(values)) < epsilon
    lots = np.where(values > np.float32(MASKED), rng.random(values.shape), -1)
    index: Array = np.where(at_random[:, None], lots, values).argmax(axis=-1)
    return index


_DRAWS: dict[HeadName, Callable[[Array, Array, Generator], Array]] = {
    "gaussian": _gaussian,
    "squashed_gaussian": _squashed_gaussian,
    "deterministic": _with_noise,
    "categorical": _softmax,
    "q_values": _epsilon_greedy,
}


def draw(heads: Sequence[HeadName], columns: Columns, levels: Array, rng: Generator) -> Array:
    """An exploring sample. It takes what `Actions.by_head` gave for each head out of `columns`.

    `levels` is each env's epsilon or noise, [B], which only the greedy heads use.
    """
    if len(heads) == 1:
        return _DRAWS[heads[0]](columns.pop(heads[0]), levels, rng)
    parts = [_DRAWS[head](columns.pop(head), levels, rng) for head in heads]
    return np.concatenate(parts, axis=1, dtype=np.float32)
