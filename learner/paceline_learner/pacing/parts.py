"""Where one policy's steps lie among those of the whole run, which its schedules follow."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple


class Part(NamedTuple):
    """A policy's part of a counted fragment. Checkpoints hold it in this order."""

    last_step: int  # of the policy's own
    last_run_step: int
    steps: int
    run_steps: int  # those of the whole fragment, over which its own are taken to be spread evenly


class Parts:
    """Those that have not been trained past. A run's only policy needs none."""

    def __init__(self, saved: Iterable[Iterable[int]] = ()) -> None:
        self.held = deque(Part(*each) for each in saved)

    def in_run_steps(self, step: int) -> int:
        for part in self.held:
            if (later := part.last_step - step) >= 0:
                return part.last_run_step - later * part.run_steps // part.steps
        return step

    def forget_before(self, step: int) -> None:
        while self.held and self.held[0].last_step < step:
            self.held.popleft()
