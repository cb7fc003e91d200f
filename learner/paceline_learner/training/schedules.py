"""The settings that follow the env step, as tensors that a captured update reads."""

import torch
from torch import Tensor

from paceline_core.settings.training import AlgorithmSettings


class Schedules:
    def __init__(self, settings: AlgorithmSettings, device: torch.device) -> None:
        self.step = 0
        self._schedules = schedules = settings.update_schedules
        self._values = {k: torch.full((), v.at(0), device=device) for k, v in schedules.items()}
        self._moving = [key for key, schedule in schedules.items() if len(schedule.steps) > 1]

    def __getitem__(self, key: str) -> Tensor:
        """Always the same tensor, []."""
        return self._values[key]

    def move_to(self, step: int) -> None:
        """Call this before each update, outside its captured part."""
        self.step = step
        for key in self._moving:
            self._values[key].fill_(self._schedules[key].at(step))

    def at(self, key: str, step: int) -> Tensor:
        """For the losses, which a subclass may call with a step of its own."""
        value = self._values[key]
        return value if step == self.step else value.new_full((), self._schedules[key].at(step))
