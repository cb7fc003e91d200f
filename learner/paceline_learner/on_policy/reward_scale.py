"""Scales rewards on their way into an on-policy loss. Fragments keep the env's own."""

import numpy as np
import torch

from paceline_core.columns import Array
from paceline_core.fragment import Slices
from paceline_core.moments import Moments
from paceline_core.state import State
from paceline_learner.on_policy.returns import sum_ahead

_STD_FLOOR = 1e-8
_MOST_DEVIATIONS = 10.0  # returns that have hardly varied so far would make rewards huge


class RewardScale:
    """By a fixed factor; or with none, by the spread of the discounted return so far."""

    def __init__(self, factor: float | None, gamma: float, clip: float | None = None) -> None:
        """Rewards are clipped before they are scaled."""
        self._clip = clip
        self._factor = factor
        self._gamma = gamma
        self._moments: Moments | None = None
        self._returns: dict[int, float] = {}  # of unfinished episodes, by their id

    def scaled(self, reward: Array, slices: Slices) -> Array:
        """Give it each step once, and the slices of an episode in their order."""
        if self._clip is not None:
            reward = reward.clip(-self._clip, self._clip)
        if self._factor is not None:
            return reward * self._factor
        new = Moments.of(self._returns_so_far(reward, slices)[:, None])
        self._moments = new if self._moments is None else self._moments.merged(new)
        std = np.sqrt(self._moments.variance) + _STD_FLOOR
        scaled: Array = np.clip(reward / std, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return scaled

    def state(self) -> State:
        """Episodes under way do not outlive a checkpoint."""
        return {"moments": self._moments and vars(self._moments)}

    def restore(self, state: State) -> None:
        self._moments = Moments.from_state(state["moments"])

    def _returns_so_far(self, reward: Array, slices: Slices) -> Array:
        """For each step, its reward plus gamma times this sum at the step before."""
        ends, place = np.cumsum(slices.length), slices.places()
        backwards, first = torch.from_numpy(reward).flip(0), torch.from_numpy(place == 0).flip(0)
        own = sum_ahead(backwards, torch.full_like(backwards, self._gamma), first).flip(0).numpy()

        before = []
        table = slices.episode_id, slices.length, slices.ending, own[ends - 1]
        for episode, length, ending, total in zip(*(each.tolist() for each in table), strict=True):
            before.append(self._returns.pop(episode, 0.0))
            if not ending:
                self._returns[episode] = total + self._gamma**length * before[-1]
        returns: Array = own + self._gamma ** (place + 1) * np.repeat(before, slices.length)
        return returns
