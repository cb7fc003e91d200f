"""The one place where weights change."""

import copy
import math
from collections.abc import Iterable
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from paceline_core.errors import RunError
from paceline_core.features import MeanStdFilter
from paceline_core.settings.training import AlgorithmSettings
from paceline_learner.training.adam import Adam
from paceline_learner.training.devices import works_apart

Network = TypeVar("Network", bound=nn.Module)
_SURVEYS: WeakKeyDictionary[nn.Module, tuple[tuple[Tensor, ...], bool]] = WeakKeyDictionary()


class NotFiniteError(ArithmeticError):
    """A loss or its gradient is NaN or infinite, and so has changed no weight."""


class Optimiser:
    """Adam over one set of parameters."""

    SAVED = ("_adam",)

    def __init__(self, parameters: Iterable[Tensor], settings: AlgorithmSettings) -> None:
        self._parameters = [each for each in parameters if each.requires_grad]
        self._lr = settings.lr
        self._grad_clip = settings.grad_clip
        self._adam = Adam(self._parameters)
        self._left_out: list[Tensor] = []

    def minimise(self, loss: Tensor, step: int) -> None:
        """One change, at the learning rate of that env step.

        Other networks that `loss` runs through get no gradient, and cost none. Where a loss or
        its gradient is not finite, a CPU raises, and a GPU leaves the change out by itself.
        """
        if loss.numel() != 1:
            raise RunError(f"a loss must be one number, and this has the shape {list(loss.shape)}")
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward(inputs=self._parameters)
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        total, left_out = norm + loss.detach(), None
        if works_apart(total.device):
            self._left_out.append(left_out := total.isfinite().logical_not().float().reshape(()))
        elif not math.isfinite(total):
            raise NotFiniteError
        excess = None if self._grad_clip is None else (norm.float() / self._grad_clip).clamp_(min=1)
        self._adam.step(self._lr.at(step), excess, left_out)

    def take_left_out(self) -> list[Tensor]:
        """On a GPU, a scalar for each change since the last call: 1 if it was left out."""
        flags, self._left_out = self._left_out, []
        return flags


def target_of(network: Network) -> Network:
    """A copy whose weights change only through `move_towards`. A filter stays shared."""
    shared = {id(part): part for part in network.modules() if isinstance(part, MeanStdFilter)}
    return copy.deepcopy(network, shared).requires_grad_(False).eval()


@torch.no_grad()
def move_towards(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: moves each weight of `target` the fraction `tau` of the way."""
    weights, has_buffers = _survey(target)
    if weights:
        torch._foreach_lerp_(weights, _survey(source)[0], tau)
    if has_buffers:  # such as the statistics of a batch norm
        for own, other in zip(target.buffers(), source.buffers(), strict=True):
            own.copy_(other)


def _survey(module: nn.Module) -> tuple[tuple[Tensor, ...], bool]:
    """Its weights, and whether it has buffers. Walking a small module costs more than averaging."""
    if module not in _SURVEYS:
        _SURVEYS[module] = tuple(module.parameters()), bool(list(module.buffers()))
    return _SURVEYS[module]
