"""One file to an algorithm. None of them knows of gRPC, Ray or pacing."""

from typing import Protocol

import torch
from torch import Tensor

from paceline_core.policy import Policy
from paceline_core.settings.algorithms import AlgorithmSettings, SacSettings
from paceline_core.spaces import Spaces
from paceline_learner.algorithms.sac import Sac
from paceline_learner.batch import Batch


class Algorithm(Protocol):
    policy: Policy

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """Trains every network once. Returns losses and the like, as detached scalars."""


def build_algorithm(
    settings: AlgorithmSettings, spaces: Spaces, device: torch.device, seed: int
) -> Algorithm:
    if isinstance(settings, SacSettings):
        return Sac(settings, spaces, device, seed)
    raise TypeError(f"no algorithm takes {type(settings).__name__}")
