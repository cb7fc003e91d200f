"""How a worker turns a head's output into an exploring action. Shapes are those of `heads`.

In numpy, whose calls cost a third of torch's on arrays this small. Each function is also given
every env's level of exploration, [B], which a distribution has no use for.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from paceline_core.columns import Array
from paceline_core.distributions import LOG_STD_RANGE
from paceline_core.heads import MASKED
from paceline_core.policy_spec import HeadName


def _normal(mean: Array, std: Array, rng: Generator) -> Array:
    drawn: Array = mean + std * rng.standard_normal(mean.shape, np.float32)
    return drawn


def _gaussian(out: Array, _level: Array, rng: Generator) -> Array:
    axes = out.shape[1] // 2
    return _normal(out[:, :axes], np.exp(out[:, axes:]), rng)


def _squashed_gaussian(out: Array, _level: Array, rng: Generator) -> Array:
    axes = out.shape[1] // 2
    return np.tanh(_normal(out[:, :axes], np.exp(out[:, axes:].clip(*LOG_STD_RANGE)), rng))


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


DRAWS: dict[HeadName, Callable[[Array, Array, Generator], Array]] = {
    "gaussian": _gaussian,
    "squashed_gaussian": _squashed_gaussian,
    "deterministic": _with_noise,
    "categorical": _softmax,
    "q_values": _epsilon_greedy,
}
