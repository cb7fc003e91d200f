"""The settings of the algorithms that train from a dataset, and take no steps of their own."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from paceline_core.policy.spec import HeadName, PolicySpec
from paceline_core.settings.algorithms.base import AlgorithmSettings, CriticSettings
from paceline_core.settings.algorithms.off_policy import Tau, TwinDelayedSettings
from paceline_core.settings.values import Positive, Real
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.leaves import Box, MultiDiscrete


class OfflineSettings(AlgorithmSettings):
    """The base for offline algorithms. Their schedules count updates."""

    def why_incompatible(self, spaces: Spaces) -> str | None:
        if why := spaces.why_untrainable:
            return why
        if spaces.action.nesting is not None or isinstance(spaces.action_leaf, MultiDiscrete):
            return "it needs actions that are one Box of floats or one Discrete"
        action, squashes = spaces.action_leaf, self._head(spaces) == "deterministic"
        if squashes and isinstance(action, Box) and not np.isfinite(action.bounds()).all():
            return (
                "the action Box is unbounded; give each axis a finite low and high, or use bc "
                "with squash_actions=false"
            )
        return None

    def policy_spec(self, spaces: Spaces, prioritized: bool) -> PolicySpec:
        return self._common_spec(spaces, head=self._head(spaces))

    def _head(self, spaces: Spaces) -> HeadName:
        return "categorical" if spaces.action.choices else "deterministic"


class IqlSettings(OfflineSettings, CriticSettings):
    expectile: Annotated[Real, Field(gt=0, lt=1)] = 0.7
    """The expectile of the dataset's action values that a state's value aims for. 0.5 values the
    policy that made the data, and near 1 the best actions in it."""

    beta: Positive = 3.0
    """The inverse temperature: the actor imitates each action with the weight exp(`beta` x
    advantage). Advantages are in the units of the rewards, so larger rewards need a lower one."""

    max_advantage_weight: Annotated[Real, Field(ge=1, le=1e30)] = 100.0
    """The most that this weight may be."""

    tau: Tau = 0.005
    """How far the target critics move towards the critics after each update."""


class Td3BcSettings(OfflineSettings, TwinDelayedSettings):
    q_weight: Positive = 2.5
    """The paper's alpha: the weight of the critic's value in the actor's loss, against the squared
    distance to the dataset's action. Values are first divided by their mean size."""

    def why_incompatible(self, spaces: Spaces) -> str | None:
        why = super().why_incompatible(spaces)
        if not why and spaces.action.choices:
            return "it needs continuous actions, and these are Discrete; use iql or bc"
        return why

    def policy_spec(self, spaces: Spaces, prioritized: bool) -> PolicySpec:
        # The filter is on by default, which must not be a fault where there are only images.
        spec = super().policy_spec(spaces, prioritized)
        return spec.model_copy(update={"filtered": bool(spec.filtered_leaves)})


class BcSettings(OfflineSettings):
    # It reads no rewards.
    gamma: ClassVar[float] = 1.0  # type: ignore[misc]
    clip_rewards: ClassVar[None] = None  # type: ignore[misc]

    squash_actions: bool = True
    """Bounds Box actions with tanh, as SAC and TD3 do. False gives the Gaussian policy of PPO and
    its kin, whose mean is clipped. Choose it for the algorithm that will start from the result."""

    def why_incompatible(self, spaces: Spaces) -> str | None:
        why = super().why_incompatible(spaces)
        if not why and spaces.action.choices and not self.squash_actions:
            return "squash_actions=false has no effect on Discrete actions"
        return why

    def _head(self, spaces: Spaces) -> HeadName:
        return super()._head(spaces) if self.squash_actions or spaces.action.choices else "gaussian"
