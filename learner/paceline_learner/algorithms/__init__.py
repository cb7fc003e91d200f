"""One file to an algorithm. None of them knows of gRPC, Ray or pacing."""

import torch

from paceline_core.policy_spec import PolicySpec
from paceline_core.settings.off_policy import DqnSettings, SacSettings, Td3Settings
from paceline_core.settings.on_policy import PpoSettings, VtraceSettings
from paceline_core.settings.training import AlgorithmSettings
from paceline_learner.algorithms.dqn import Dqn
from paceline_learner.algorithms.impala import Impala
from paceline_learner.algorithms.ppo import Ppo
from paceline_learner.algorithms.protocol import Algorithm, RoundAlgorithm
from paceline_learner.algorithms.sac import Sac
from paceline_learner.algorithms.td3 import Td3


def build_algorithm(
    settings: AlgorithmSettings, spec: PolicySpec, device: torch.device, seed: int
) -> Algorithm | RoundAlgorithm:
    init = torch.Generator().manual_seed(seed)  # on the CPU, so every device starts alike
    noise = torch.Generator(device).manual_seed(seed + 1)
    match settings:
        case SacSettings():
            return Sac(settings, spec, init, noise)
        case Td3Settings():
            return Td3(settings, spec, init, noise)
        case DqnSettings():
            return Dqn(settings, spec, init, device)
        case PpoSettings():
            return Ppo(settings, spec, init, device)
        case VtraceSettings():
            return Impala(settings, spec, init, device)
    raise TypeError(f"no algorithm takes {type(settings).__name__}")
