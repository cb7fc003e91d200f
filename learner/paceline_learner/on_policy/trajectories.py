"""Makes a round's fragments into trajectories, with their rewards scaled."""

from collections.abc import Sequence

import numpy as np
import torch

from paceline_core.data.fragment import (
    BEGINS,
    BEHAVIOUR,
    LIFE_LOST,
    MEMORY,
    REWARD,
    SAMPLE,
    Ending,
    Experience,
    Slices,
)
from paceline_core.data.moments import Moments
from paceline_core.data.returns import ReturnSizes, RunningReturns, by_slice
from paceline_core.data.state import State
from paceline_core.spaces.columns import Array, Columns, concatenate, take
from paceline_learner.pacing.stats import moments_state
from paceline_learner.training.batches import Trajectories
from paceline_learner.training.devices import to_device

_STD_FLOOR = 1e-8
_MOST_DEVIATIONS = 10.0  # returns that have hardly varied so far would make rewards huge


def make_trajectories(
    parts: Sequence[Experience],
    gamma: float,
    scale: "RewardScale",
    drop_last: bool,
    device: torch.device,
    max_seq_len: int = 1,
) -> Trajectories:
    """Joins the parts, which must have no context, and moves them to the device.

    With `drop_last`, an unfinished slice ends one step sooner, which may leave none of it.
    """
    slices = Slices(**concatenate([vars(part.slices) for part in parts]))
    observations = concatenate([part.observations for part in parts])
    steps = concatenate([part.steps for part in parts])
    reward = scale.scaled(steps[REWARD], slices)
    if MEMORY in steps:
        observations |= _sequences(slices, steps[MEMORY], max_seq_len)

    kept = slices.length - (drop_last & (slices.ending == Ending.UNFINISHED))
    steps_left = np.repeat(kept, slices.length) - slices.places()  # counting this one
    last, keep = steps_left == 1, steps_left > 0
    terminated = last & np.repeat(slices.ended_by(Ending.TERMINATED), slices.length)
    terminated |= steps.get(LIFE_LOST, False)

    columns = {
        "acted_on": slices.observation_rows(),
        "sample": steps[SAMPLE],
        "behaviour": steps[BEHAVIOUR],
        "reward": reward.astype(np.float32),
        "discount": np.where(terminated, np.float32(0), np.float32(gamma)),
        "last": last,
    }
    kept_columns = columns if keep.all() else take(columns, keep)
    return Trajectories(to_device(observations, device), **to_device(kept_columns, device))


def _sequences(slices: Slices, memory: Array, most_steps: int) -> Columns:
    """For each observation: whether a sequence begins there, and the worker's memory before it.

    A slice's closing observation has no step and so no memory; it goes on with the last sequence.
    """
    acted_on, rows = slices.observation_rows(), len(memory) + len(slices.length)
    begins, before = np.zeros(rows, bool), np.zeros((rows, memory.shape[1]), memory.dtype)
    begins[acted_on], before[acted_on] = slices.places() % most_steps == 0, memory
    return {BEGINS: begins, MEMORY: before}


class RewardScale:
    """Scales the rewards that an on-policy loss sees. Fragments keep the env's own.

    It multiplies by `factor`; or with none, divides by the spread of the discounted return so far.
    """

    def __init__(self, factor: float | None, gamma: float, clip: float | None = None) -> None:
        """Rewards are clipped before they are scaled."""
        self._clip = clip
        self._factor = factor
        self._returns = RunningReturns(gamma, clip=None)

    def scaled(self, reward: Array, slices: Slices) -> Array:
        """Give it each step once, and the slices of an episode in their order."""
        if self._clip is not None:
            reward = reward.clip(-self._clip, self._clip)
        if self._factor is not None:
            return reward * self._factor
        std = np.sqrt(self._returns.add(by_slice(reward, slices)).moments.variance) + _STD_FLOOR
        scaled: Array = np.clip(reward / std, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return scaled

    def state(self) -> State:
        sizes = self._returns.sizes
        return {"moments": moments_state(sizes.moments if sizes else None)}

    def restore(self, state: State) -> None:
        if moments := Moments.from_state(state["moments"]):
            self._returns.sizes = ReturnSizes(moments, largest=0)  # which is not read here
