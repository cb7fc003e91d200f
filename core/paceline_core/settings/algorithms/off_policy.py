"""The settings of the algorithms that train from replay."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from paceline_core.data.returns import RunningReturns
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.base import (
    CriticSettings,
    Exploration,
    Layers,
    MemorySettings,
)
from paceline_core.settings.values import Auto, Count, Positive, Real, Schedule, Share, Whole
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.leaves import Box, MultiDiscrete

Tau = Annotated[Positive, Field(le=1)]

_USE_ON_POLICY = "use ppo, a2c, appo or impala"


class SequenceSettings(MemorySettings):
    """The base for those that draw sequences from replay when the policy has memory."""

    burn_in: Annotated[Whole, Field(le=10_000)] = 10
    """The steps before a sequence that the memory runs through, with no loss and no gradient, since
    the state that the worker stored came from older weights."""


class WithoutMemory:
    """As a first base, takes the settings of memory away from an algorithm that inherits them."""

    recurrent: ClassVar[Any] = None
    recurrent_size: ClassVar[Any] = 0
    max_seq_len: ClassVar[Any] = 1
    burn_in: ClassVar[Any] = 0


class SacSettings(SequenceSettings, CriticSettings):
    tau: Tau = 0.005
    """How far the target critics move towards the critics after each update."""

    initial_alpha: Positive = 1.0
    """The first value of the learned entropy temperature. With `init_from`, any value but 1
    replaces the earlier run's."""

    target_entropy: Auto[Real] = None
    """The entropy that the temperature aims for, with actions scaled to [-1, 1]. `auto` is minus
    the number of action axes, or half of log(n) for n Discrete actions. With masks it shrinks with
    the log of the number allowed."""

    def why_incompatible(self, spaces: Spaces) -> str | None:
        if why := _why_neither_box_nor_discrete(spaces):
            return why
        action, target = spaces.action_leaf, self.target_entropy
        if isinstance(action, Box):
            return _why_unbounded(action)
        most = math.log(action.size)
        if target is not None and not 0 <= target <= most:
            return f"target_entropy={target:g} is out of its actions' reach, 0 to {most:.4g}"
        return None

    def policy_spec(self, spaces: Spaces, prioritized: bool) -> PolicySpec:
        discrete = bool(spaces.action.choices)
        return self._common_spec(spaces, head="categorical" if discrete else "squashed_gaussian")


class FlashSacSettings(WithoutMemory, SacSettings):
    layer_norm: ClassVar[bool] = False  # type: ignore[misc]  # its blocks have batch norm

    hidden_sizes: Layers = (128, 128)
    """The width of the actor, once for each of its residual blocks."""

    critic_hidden_sizes: Auto[Layers] = None
    """The width of each critic, once for each of its blocks. `auto` is twice `hidden_sizes`."""

    initial_alpha: Positive = 0.01
    """The first value of the learned entropy temperature. With `init_from`, any value but the
    default replaces the earlier run's."""

    target_entropy: Auto[Real] = None
    """The entropy that the temperature aims for, with actions scaled to [-1, 1]. `auto` is that of
    a Gaussian with a standard deviation of 0.15, which is -0.48 for each action axis."""

    policy_delay: Count = 2
    """The actor and the temperature are updated once in this many updates."""

    num_atoms: Annotated[Count, Field(ge=2, le=10_000)] = 101
    """The returns, evenly spaced, to which a critic gives probabilities."""

    max_noise_hold: Annotated[Count, Field(le=10_000)] = 16
    """A worker keeps the noise on its actions for up to this many steps, and mostly for few. With 1
    it draws anew at every step."""

    @field_validator("hidden_sizes", "critic_hidden_sizes")
    @classmethod
    def _of_one_width(cls, sizes: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if sizes is not None and len(set(sizes)) != 1:
            raise ValueError("must give the same width for each residual block, as in [64, 64]")
        return sizes

    def running_returns(self) -> RunningReturns:
        return RunningReturns(self.gamma, self.clip_rewards)

    def why_incompatible(self, spaces: Spaces) -> str | None:
        return _why_not_bounded_box(spaces)

    def policy_spec(self, spaces: Spaces, prioritized: bool) -> PolicySpec:
        own = {"residual": True, "max_noise_hold": self.max_noise_hold}
        critics = self.critic_hidden_sizes or tuple(2 * width for width in self.hidden_sizes)
        spec = self._common_spec(spaces, head="squashed_gaussian", **own)
        return spec.model_copy(update={"critic_hidden_sizes": critics})


class GreedySettings(SequenceSettings):
    """The base for algorithms with a greedy policy, to which workers add exploration."""

    exploration_spread: Annotated[Real, Field(ge=0, le=100)] = 0.0
    """Makes envs explore differently, as in Ape-X. Env i of N raises its epsilon or noise to the
    power 1 + `exploration_spread` x i / (N - 1)."""

    worker_side_prioritization: bool = False
    """Gives new rows a priority from the worker's value estimates, not the highest so far."""


class TwinDelayedSettings(CriticSettings):
    """The settings of TD3's update, which TD3+BC shares."""

    tau: Tau = 0.005
    """How far the target networks move towards the trained ones after each update of the actor."""

    twin_q: bool = True
    """Trains two critics, and bootstraps from the lower."""

    policy_delay: Count = 2
    """The actor and the target networks are updated once in this many updates."""

    target_noise: Annotated[Real, Field(ge=0)] = 0.2
    """The standard deviation of the noise on the action that a target bootstraps from."""

    target_noise_clip: Positive = 0.5
    """Clips `target_noise` to plus or minus this."""

    @property
    def critic_count(self) -> int:
        return 2 if self.twin_q else 1


class Td3Settings(TwinDelayedSettings, GreedySettings):
    exploration_noise: Share = Schedule.constant(0.1)
    """The standard deviation of the noise on actions, with each axis scaled to [-1, 1]. May be a
    schedule."""

    @property
    def exploration(self) -> Exploration:
        return Exploration("exploration_noise", self.exploration_noise, self.exploration_spread)

    def why_incompatible(self, spaces: Spaces) -> str | None:
        return _why_not_bounded_box(spaces)

    def policy_spec(self, spaces: Spaces, prioritized: bool) -> PolicySpec:
        estimates = prioritized and self.worker_side_prioritization
        critics = self.critic_count if estimates else 0
        return self._common_spec(
            spaces, head="deterministic", estimates_values=estimates, critics=critics
        )


class DqnSettings(GreedySettings):
    epsilon: Share = Schedule((0, 10_000), (1.0, 0.05))
    """The chance of a random action. May be a schedule, over the steps of all workers together."""

    target_network_update_freq: Count = 500
    """Env steps, of all workers together, between copies to the target network."""

    double_q: bool = True
    """Double Q-learning: the trained network chooses the action that a target bootstraps from."""

    dueling: bool = True
    """Adds a state's value and each action's advantage, as separate outputs of the last layer."""

    num_quantiles: Annotated[Count, Field(le=1000)] = 1
    """Above 1 it is QR-DQN, which learns this many quantiles of each action's return, and acts on
    their mean."""

    @property
    def exploration(self) -> Exploration:
        return Exploration("epsilon", self.epsilon, self.exploration_spread)

    def why_incompatible(self, spaces: Spaces) -> str | None:
        return why_not_discrete(spaces)

    def policy_spec(self, spaces: Spaces, prioritized: bool) -> PolicySpec:
        estimates = prioritized and self.worker_side_prioritization
        return self._common_spec(
            spaces,
            head="q_values",
            dueling=self.dueling,
            num_quantiles=self.num_quantiles,
            estimates_values=estimates,
        )


def why_not_discrete(spaces: Spaces) -> str | None:
    if why := _why_neither_box_nor_discrete(spaces):
        return why
    if isinstance(action := spaces.action_leaf, Box):
        way = _USE_ON_POLICY if _why_unbounded(action) else "use sac or td3"
        return f"it needs Discrete actions, and the env's are a Box; {way}"
    return None


def _why_neither_box_nor_discrete(spaces: Spaces) -> str | None:
    if why := spaces.why_untrainable:
        return why
    if spaces.action.nesting is not None:
        return (
            f"it takes no Dict or Tuple actions; {_USE_ON_POLICY}, or wrap the env so that it "
            "takes one Box or one Discrete"
        )
    if isinstance(action := spaces.action_leaf, MultiDiscrete):
        return (
            "it takes no MultiDiscrete, MultiBinary or integer Box actions, and the env's are an "
            f"array of {action.dtype} choices; {_USE_ON_POLICY}, or wrap the env so that each "
            "combination is one Discrete action"
        )
    return None


def _why_not_bounded_box(spaces: Spaces) -> str | None:
    if why := _why_neither_box_nor_discrete(spaces):
        return why
    if isinstance(action := spaces.action_leaf, Box):
        return _why_unbounded(action)
    return "it needs continuous actions, and the env's are Discrete; use dqn or sac"


def _why_unbounded(action: Box) -> str | None:
    if not all(map(math.isfinite, action.low + action.high)):
        return "the env's action Box is unbounded; give each axis a finite low and high"
    return None
