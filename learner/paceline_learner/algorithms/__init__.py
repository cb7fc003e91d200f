"""One file to an algorithm. None of them knows of gRPC, Ray or pacing.

To add one, write a class with the members that `protocol.py` lists, and enter it in `CLASSES`.
docs/architecture.md has all the steps.
"""

import inspect
from contextlib import nullcontext
from typing import Any

import torch

from paceline_core.errors import InputError, RunError
from paceline_core.policy.networks.encoders import BuiltInEncoder
from paceline_core.policy.networks.features import drawing_from
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.base import AlgorithmSettings
from paceline_core.settings.algorithms.off_policy import (
    DqnSettings,
    FlashSacSettings,
    SacSettings,
    Td3Settings,
)
from paceline_core.settings.algorithms.offline import BcSettings, IqlSettings, Td3BcSettings
from paceline_core.settings.algorithms.on_policy import (
    OnPolicySettings,
    PpoSettings,
    PqnSettings,
    VtraceSettings,
)
from paceline_core.user_code import find
from paceline_learner.algorithms.dqn import Dqn
from paceline_learner.algorithms.extending.extensible import Extensible, adopt_layers
from paceline_learner.algorithms.flash_sac import FlashSac
from paceline_learner.algorithms.impala import Impala
from paceline_learner.algorithms.offline.bc import Bc
from paceline_learner.algorithms.offline.iql import Iql
from paceline_learner.algorithms.offline.td3_bc import Td3Bc
from paceline_learner.algorithms.ppo import Ppo
from paceline_learner.algorithms.pqn import Pqn
from paceline_learner.algorithms.protocol import Algorithm, RoundAlgorithm
from paceline_learner.algorithms.qr_dqn import QrDqn
from paceline_learner.algorithms.sac import Sac
from paceline_learner.algorithms.td3 import Td3
from paceline_learner.parallel.batch_norm import pool_batch_norms
from paceline_learner.parallel.share import PartialShare
from paceline_learner.training.diagnostics import Diagnostics
from paceline_learner.training.optimiser import Optimiser
from paceline_learner.training.round_networks import RoundNetworks
from paceline_learner.training.saving import parts_of

# Each class needs a settings class of its own, even one that adds no field.
CLASSES: dict[type[AlgorithmSettings], type[Any]] = {
    SacSettings: Sac,
    FlashSacSettings: FlashSac,
    Td3Settings: Td3,
    DqnSettings: Dqn,
    PpoSettings: Ppo,
    VtraceSettings: Impala,
    PqnSettings: Pqn,
    IqlSettings: Iql,
    Td3BcSettings: Td3Bc,
    BcSettings: Bc,
}


def build_algorithm(
    settings: AlgorithmSettings,
    spec: PolicySpec,
    device: torch.device,
    seed: int,
    own_class: str | None = None,
) -> Algorithm | RoundAlgorithm:
    """Builds the class that takes these settings, or `own_class`, the user's subclass of it."""
    init = torch.Generator().manual_seed(seed)  # on the CPU, so every device starts alike
    noise = torch.Generator(device).manual_seed(seed + 1)
    kind = _class_for(settings, own_class)
    # A subclass's own layers start from torch's global generator.
    with drawing_from(torch.Generator().manual_seed(seed + 2)) if own_class else nullcontext():
        built: Algorithm | RoundAlgorithm = kind(settings, spec, init, noise)
    _check_members(built, RoundAlgorithm if isinstance(settings, OnPolicySettings) else Algorithm)
    if own_class:
        adopt_layers(built, device)
    return built


def convolve_in_bf16(algorithm: Algorithm | RoundAlgorithm) -> None:
    """Has all its networks, targets too, convolve in bfloat16. Weights stay float32."""
    for network in (part for part in parts_of(algorithm) if isinstance(part, torch.nn.Module)):
        for module in network.modules():
            if isinstance(module, BuiltInEncoder):
                module.in_bf16 = True


def share_batches(algorithm: Algorithm | RoundAlgorithm, share: PartialShare) -> None:
    """Makes it one of several learners', which together train as one on the whole batch."""
    for part in (algorithm, *parts_of(algorithm)):
        if isinstance(part, torch.nn.Module):
            pool_batch_norms(part, share)
        elif isinstance(part, Extensible | Optimiser | RoundNetworks | Diagnostics):
            part.learner_share = share


def _class_for(settings: AlgorithmSettings, own_class: str | None) -> type[Any]:
    if (built_in := CLASSES.get(type(settings))) is None:
        raise RunError(f"no class takes {type(settings).__name__}; add it to CLASSES in {__file__}")
    chosen_by = "its base_algorithm"
    if isinstance(settings, DqnSettings) and settings.num_quantiles > 1:
        built_in, chosen_by = QrDqn, f"num_quantiles={settings.num_quantiles}"
    found = built_in if own_class is None else find(own_class)
    if not isinstance(found, type) or not issubclass(found, built_in):
        name = f"paceline.algorithms.{built_in.__name__}"
        raise InputError(f"{chosen_by} needs a subclass of {name}")
    return found


def _check_members(built: Any, protocol: type) -> None:
    """Names what is missing now, and not at the first update or checkpoint that needs it."""
    kind, saved = type(built).__name__, getattr(built, "SAVED", {})
    if not isinstance(saved, dict):
        raise RunError(f"{kind}.SAVED must be a dict from checkpoint keys to attribute names")
    declared = [name for base in protocol.__mro__ for name in inspect.get_annotations(base)]
    members = {name for name in (*declared, *dir(protocol)) if not name.startswith("_")}
    if missing := sorted(name for name in members | {*saved.values()} if not hasattr(built, name)):
        where = f"{protocol.__module__}.{protocol.__name__}"
        raise RunError(f"{kind} lacks {', '.join(missing)}, which {where} or SAVED names")
