"""Keeps numbers that would ruin training from leaving the worker."""

import numpy as np

from paceline_core.errors import RunError
from paceline_core.fragment import Experience


def check_finite(experience: Experience) -> None:
    """Raises `RunError`, naming the episode, step and field of the first NaN or infinity."""
    slices = experience.slices
    # Observations first: a bad one also spoils the action chosen from it.
    for columns, closing_rows in ((experience.observations, 1), (experience.steps, 0)):
        for name, column in columns.items():
            if column.dtype.kind != "f" or np.isfinite(column).all():
                continue
            row = np.argwhere(~np.isfinite(column))[0, 0]
            rows = slices.step_rows + closing_rows
            starts = np.cumsum(rows) - rows
            index = np.searchsorted(starts, row, side="right") - 1
            step = slices.first_step[index] - slices.context[index] + row - starts[index]
            raise RunError(
                f"{name} is not finite at step {step} of episode {slices.episode_id[index]}"
            )
