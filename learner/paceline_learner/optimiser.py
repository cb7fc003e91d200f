"""The one place where weights change."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Optimiser:
    """Adam over one set of parameters."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, grad_clip: float | None) -> None:
        self._parameters = list(parameters)
        self._grad_clip = grad_clip
        self._adam = torch.optim.Adam(self._parameters, lr, fused=True)

    def minimise(self, loss: Tensor) -> None:
        """One step. Other networks that `loss` runs through get no gradient, and cost none."""
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward(inputs=self._parameters)
        if self._grad_clip is not None:
            nn.utils.clip_grad_norm_(self._parameters, self._grad_clip, foreach=True)
        self._adam.step()


@torch.no_grad()
def move_towards(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: moves each weight of `target` the fraction `tau` of the way."""
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), tau)
