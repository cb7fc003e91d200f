"""One file to an algorithm. None of them knows of gRPC, Ray or pacing."""

import torch

from paceline_core.policy_spec import PolicySpec
from paceline_core.settings.algorithms import (
    AlgorithmSettings,
    DqnSettings,
    SacSettings,
    Td3Settings,
)
from paceline_learner.algorithms.dqn import Dqn
from paceline_learner.algorithms.protocol import Algorithm
from paceline_learner.algorithms.sac import Sac
from paceline_learner.algorithms.td3 import Td3


def build_algorithm(
    settings: AlgorithmSettings, spec: PolicySpec, device: torch.device, seed: int
) -> Algorithm:
    init = torch.Generator().manual_seed(seed)  # on the CPU, so every device starts alike
    noise = torch.Generator(device).manual_seed(seed + 1)
    match settings:
        case SacSettings():
            return Sac(settings, spec, init, noise)
        case Td3Settings():
            return Td3(settings, spec, init, noise)
        case DqnSettings():
            return Dqn(settings, spec, init, device)
    raise TypeError(f"no algorithm takes {type(settings).__name__}")
