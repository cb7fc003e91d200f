"""One file to an algorithm. None of them knows of gRPC, Ray or pacing."""

from typing import Any

import torch

from paceline_core.errors import InputError
from paceline_core.policy.encoders import BuiltInEncoder
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.off_policy import DqnSettings, SacSettings, Td3Settings
from paceline_core.settings.on_policy import PpoSettings, VtraceSettings
from paceline_core.settings.training import AlgorithmSettings
from paceline_core.user_code import find
from paceline_learner.algorithms.dqn import Dqn
from paceline_learner.algorithms.impala import Impala
from paceline_learner.algorithms.ppo import Ppo
from paceline_learner.algorithms.protocol import Algorithm, RoundAlgorithm
from paceline_learner.algorithms.sac import Sac
from paceline_learner.algorithms.td3 import Td3
from paceline_learner.training.saving import parts_of

_CLASSES: dict[type[AlgorithmSettings], type[Any]] = {
    SacSettings: Sac,
    Td3Settings: Td3,
    DqnSettings: Dqn,
    PpoSettings: Ppo,
    VtraceSettings: Impala,
}


def class_for(settings: AlgorithmSettings, own_class: str | None) -> type[Any]:
    """The built-in class that takes these settings, or the user's subclass of it."""
    built_in = _CLASSES[type(settings)]
    found = built_in if own_class is None else find(own_class)
    if not isinstance(found, type) or not issubclass(found, built_in):
        name = f"paceline.algorithms.{built_in.__name__}"
        raise InputError(f"its base_algorithm needs a subclass of {name}")
    return found


def build_algorithm(
    settings: AlgorithmSettings,
    spec: PolicySpec,
    device: torch.device,
    seed: int,
    own_class: str | None = None,
) -> Algorithm | RoundAlgorithm:
    init = torch.Generator().manual_seed(seed)  # on the CPU, so every device starts alike
    noise = torch.Generator(device).manual_seed(seed + 1)
    built: Algorithm | RoundAlgorithm = class_for(settings, own_class)(settings, spec, init, noise)
    return built


def convolve_in_bf16(algorithm: Algorithm | RoundAlgorithm) -> None:
    """In all its networks, targets too. Weights stay float32."""
    for network in (part for part in parts_of(algorithm) if isinstance(part, torch.nn.Module)):
        for module in network.modules():
            if isinstance(module, BuiltInEncoder):
                module.in_bf16 = True
