"""The one place where weights change."""

import copy
import math
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from paceline_core.features import MeanStdFilter
from paceline_core.settings.training import AlgorithmSettings

Network = TypeVar("Network", bound=nn.Module)


class NotFiniteError(ArithmeticError):
    """A loss or its gradient is NaN or infinite, and so has changed no weight."""


class Optimiser:
    """Adam over one set of parameters."""

    SAVED = ("_adam",)

    def __init__(self, parameters: Iterable[Tensor], settings: AlgorithmSettings) -> None:
        self._parameters = [each for each in parameters if each.requires_grad]
        self._lr = settings.lr
        self._grad_clip = settings.grad_clip
        self._adam = torch.optim.Adam(self._parameters, fused=True)

    def minimise(self, loss: Tensor, step: int) -> None:
        """One change, at the learning rate of that env step.

        Other networks that `loss` runs through get no gradient, and cost none.
        """
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward(inputs=self._parameters)
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        if not math.isfinite(norm + loss.detach()):
            raise NotFiniteError
        if self._grad_clip is not None:
            nn.utils.clip_grads_with_norm_(self._parameters, self._grad_clip, norm, foreach=True)
        self._adam.param_groups[0]["lr"] = self._lr.at(step)
        self._adam.step()


def target_of(network: Network) -> Network:
    """A copy whose weights change only through `move_towards`. A filter stays shared."""
    shared = {id(part): part for part in network.modules() if isinstance(part, MeanStdFilter)}
    return copy.deepcopy(network, shared).requires_grad_(False).eval()


@torch.no_grad()
def move_towards(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: moves each weight of `target` the fraction `tau` of the way."""
    if weights := tuple(target.parameters()):
        torch._foreach_lerp_(weights, list(source.parameters()), tau)
    for own, other in zip(target.buffers(), source.buffers(), strict=True):
        own.copy_(other)  # such as the statistics of a batch norm
