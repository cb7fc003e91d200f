"""Runs a policy for workers and evaluation, which call it often on small batches."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import safetensors.numpy
from torch import Tensor

from paceline_core.data.fragment import BEHAVIOUR, SAMPLE
from paceline_core.policy.distributions import draw
from paceline_core.policy.policy import Policy
from paceline_core.policy.tracing import TracedInNumpy
from paceline_core.policy.weights import load_weights
from paceline_core.spaces.codec import ACTION, MASK
from paceline_core.spaces.columns import Array, Columns, put
from paceline_core.spaces.leaves import Box, Discrete
from paceline_protos.v1.learner_pb2 import Exploration


class Actor:
    """Acts with a policy: in numpy if it has no encoder or memory. Not thread-safe."""

    def __init__(self, policy: Policy) -> None:
        plain = not policy.features.learns  # an encoder is large, or may be the user's
        self.spec = policy.spec
        self.has_memory = bool(policy.spec.recurrent)
        self._policy = policy
        self._heads = policy.actions.heads
        self._hold = NoiseHold(most) if (most := policy.spec.max_noise_hold) > 1 else None
        state = policy.state_dict()  # `load` writes into it, which beats `load_state_dict`
        self._weights = {name: tensor.numpy() for name, tensor in state.items()} if plain else None
        self.act = TracedInNumpy(policy.forward, plain)
        self._outputs = TracedInNumpy(self._head_inputs, plain)
        self._to_env = TracedInNumpy(lambda drawn: policy.actions.to_env(drawn[SAMPLE]))

    def load(self, weights: bytes) -> None:
        if self._weights is None:
            load_weights(self._policy, weights)
        else:
            put(self._weights, ..., safetensors.numpy.load(weights))

    def explore(self, obs: Columns, levels: Array, rng: np.random.Generator) -> Columns:
        """Draws exploring actions; `act` gives greedy ones. `levels` [B] is epsilon or noise."""
        chosen, rng = self._outputs(obs), self._hold.source(rng) if self._hold else rng
        drawn = {SAMPLE: draw(self._heads, chosen, levels, rng)}
        return self._to_env(drawn) | chosen | (drawn if BEHAVIOUR in chosen else {})

    def exploring(
        self, levels: Array | None, rng: np.random.Generator
    ) -> Callable[[Columns], Columns]:
        """`explore` at these levels; or without any, uniform actions."""
        if levels is None:
            return partial(self._uniform, rng=rng)
        return partial(self.explore, levels=levels, rng=rng)

    def _uniform(self, obs: Columns, rng: np.random.Generator) -> Columns:
        # The memory follows the episode, for replay and for when the warm-up ends.
        memory = self.act(obs) if self.has_memory else {}
        action, count = self.spec.spaces.action_leaf, len(next(iter(obs.values())))
        if isinstance(action, Discrete):
            return memory | {ACTION: action.uniform(rng, count, obs.get(MASK))}
        assert isinstance(action, Box), "the algorithms that warm up take no other"
        return memory | {ACTION: action.uniform(rng, count)}

    def _head_inputs(self, obs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        out, memory = self._policy.outputs(obs)
        behaviour = {BEHAVIOUR: out} if self._policy.spec.records_behaviour else {}
        return self._policy.actions.by_head(out) | behaviour | memory


def levels_of(exploration: Exploration, count: int) -> Array | None:
    """A worker's rungs of the ladder of epsilons or noises. None during a uniform warm-up."""
    if exploration.uniform:
        return None
    exponents = np.linspace(exploration.first_exponent, exploration.last_exponent, count)
    levels: Array = (exploration.level**exponents).astype(np.float32)
    return levels


class NoiseHold:
    """Repeats the same random numbers for k steps, where P(k) goes as 1 / k² up to `most_steps`.

    A worker's envs share k, and each has its own noise.
    """

    def __init__(self, most_steps: int) -> None:
        weights = np.arange(1, most_steps + 1) ** -2.0
        self._shares = weights.cumsum()[:-1] / weights.sum()
        self._steps_left = 0
        self._seed = 0

    def source(self, rng: np.random.Generator) -> np.random.Generator:
        """Where this step's noise is to be drawn from."""
        if not self._steps_left:
            self._steps_left = 1 + int(self._shares.searchsorted(rng.random()))
            self._seed = int(rng.integers(1 << 63))
        self._steps_left -= 1
        return np.random.default_rng(self._seed)
