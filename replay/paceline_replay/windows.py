"""N-step windows: which ones a fragment completes, and what they sum to."""

from dataclasses import dataclass

import numpy as np

from paceline_core.columns import Array
from paceline_core.fragment import ACTION_VALUE, REWARD, VALUE, Ending, Experience, Slices


@dataclass(frozen=True)
class Windows:
    """Stretches of consecutive steps of one episode. Every array has one entry for each."""

    step_row: Array  # where it starts in the fragment's step columns
    observation_row: Array  # and in its observation columns
    length: Array
    terminated: Array  # whether its last step terminated the episode
    earlier: Array  # how many observations before its first belong to that one's frame stack


@dataclass(frozen=True)
class Horizon:
    n_step: int
    gamma: float
    frame_stack: int = 1
    clip_rewards: float | None = None

    def windows(self, slices: Slices) -> Windows:
        """The windows whose last step is one of the slices' own, in order. Some start in context.

        So each step starts exactly one window, in whichever fragment completes it.
        """
        rows, n = slices.step_rows, self.n_step
        first, counts = self.starts(slices)
        owner = np.repeat(np.arange(len(rows)), counts)
        start = np.arange(len(owner)) - (np.cumsum(counts) - counts - first)[owner]
        steps_left = rows[owner] - start
        step_row = (np.cumsum(rows) - rows)[owner] + start
        terminated = slices.ended_by(Ending.TERMINATED)[owner] & (steps_left <= n)
        earlier = np.minimum(start, self.frame_stack - 1)
        return Windows(step_row, step_row + owner, np.minimum(steps_left, n), terminated, earlier)

    def starts(self, slices: Slices) -> tuple[Array, Array]:
        """For each slice, the step row at which its first window starts, and how many it has."""
        rows, n = slices.step_rows, self.n_step
        first = np.maximum(0, slices.context - (n - 1))
        stop = np.where(slices.ending, rows, rows - (n - 1))  # only an ending cuts windows short
        return first, np.maximum(0, stop - first)

    def reward(self, rewards: Array, start: Array, length: Array) -> Array:
        """The discounted sum of `length` rewards from each `start`. `rewards` may be a ring."""
        offsets = np.arange(self.n_step)
        gathered = rewards[(start[:, None] + offsets) % len(rewards)]
        if self.clip_rewards is not None:
            gathered = gathered.clip(-self.clip_rewards, self.clip_rewards)
        sums: Array = (gathered * self.gamma**offsets).sum(1, where=offsets < length[:, None])
        return sums

    def discount(self, length: Array, terminated: Array) -> Array:
        """What the value at a window's end is multiplied by."""
        return np.where(terminated, 0.0, np.power(self.gamma, length, dtype=np.float64))

    def errors(self, experience: Experience, windows: Windows) -> Array:
        """The absolute error of each window, by the estimates that the worker sent along."""
        reward = self.reward(experience.steps[REWARD], windows.step_row, windows.length)
        value = experience.observations[VALUE][windows.observation_row + windows.length]
        target = reward + self.discount(windows.length, windows.terminated) * value
        errors: Array = np.abs(target - experience.steps[ACTION_VALUE][windows.step_row])
        return errors
