"""Makes batch norm go by the statistics of all learners' rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline_core.policy.networks.residual import UnitBatchNorm
from paceline_core.torch_internals import BatchNorm
from paceline_learner.parallel.share import PartialShare


def pool_batch_norms(network: nn.Module, share: PartialShare) -> None:
    """Those of FlashSAC, and torch's own in a user's encoder or layers."""
    for part in network.modules():
        if isinstance(part, BatchNorm | UnitBatchNorm):
            part.forward = partial(_pooled, part.forward, share)  # type: ignore[method-assign]


def _pooled(forward: Callable[..., Tensor], share: PartialShare, *args: Any, **kwargs: Any) -> Any:
    with _Pooling(share):
        return forward(*args, **kwargs)


class _Pooling(TorchFunctionMode):
    def __init__(self, share: PartialShare) -> None:
        super().__init__()
        self._share = share

    def __torch_function__(
        self, func: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.batch_norm and kwargs["training"]:
            return self._batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_variance: Tensor | None,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """`x` is [B, units, ...]."""
        with torch.no_grad():
            variance, mean = (each.double() for each in torch.var_mean(x, _axes(x), correction=0))
            # Squares about 0 add up in one collective, and float64 keeps the variance's digits.
            own = torch.stack([torch.ones_like(mean), mean, variance.addcmul(mean, mean)])
            count, sums, squares = self._share.total(own * (x.numel() // x.shape[1]))
            mean = sums / count
            variance = (squares / count - mean * mean).clamp(min=0)
            if running_mean is not None and running_variance is not None:
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                unbiased = variance * count / (count - 1)
                running_variance.lerp_(unbiased.to(running_variance.dtype), momentum)
            statistics = torch.stack([mean, (variance + eps).rsqrt(), count]).to(x.dtype)
        normed: Tensor = _Normalise.apply(x, _by_unit(statistics, x), self._share)  # type: ignore[no-untyped-call]
        # A copy in any case, since an activation may change it in place.
        normed = normed.clone() if weight is None else normed * _by_unit(weight, x)
        return normed if bias is None else normed + _by_unit(bias, x)


class _Normalise(torch.autograd.Function):
    """Its gradient allows for the statistics, which depend on the rows of all learners."""

    @staticmethod
    def forward(context: Any, x: Tensor, statistics: Tensor, share: PartialShare) -> Tensor:
        context.share, (mean, inverse_std, count) = share, statistics
        normed: Tensor = (x - mean) * inverse_std
        context.save_for_backward(normed, inverse_std, count)
        return normed

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,), (normed, inverse_std, count) = gradients, context.saved_tensors
        own = torch.stack([each.sum(_axes(normed)) for each in (gradient, gradient * normed)])
        shift, slope = _by_unit(context.share.total(own), normed) / count
        return (gradient - shift - normed * slope) * inverse_std, None, None


def _axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _by_unit(values: Tensor, x: Tensor) -> Tensor:
    """[..., units] -> a shape that broadcasts against `x`."""
    return values.view(*values.shape, *[1] * (x.ndim - 2))
