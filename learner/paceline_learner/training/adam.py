"""Adam, straight on torch's fused kernel.

`torch.optim` imports a compiler, which takes over a second, and its bookkeeping costs
more than a small network's step does.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


class Adam:
    """With torch's defaults. A parameter that has no gradient is passed over."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self.moments = [  # by parameter, under the names that checkpoints hold
            {
                "step": each.new_zeros((), dtype=torch.float32),
                "exp_avg": torch.zeros_like(each),
                "exp_avg_sq": torch.zeros_like(each),
            }
            for each in parameters
        ]

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor | None, left_out: Tensor | None) -> None:
        """Gradients are divided by `divisor`. Nothing changes if `left_out` is 1. Both are []."""
        by_dtype = defaultdict(list)  # the kernel takes one at a time
        for each, own in zip(self._parameters, self.moments, strict=True):
            if each.grad is not None:
                row = each, each.grad, own["exp_avg"], own["exp_avg_sq"], own["step"]
                by_dtype[each.dtype].append(row)
        for rows in by_dtype.values():
            weights, gradients, means, squares, steps = zip(*rows, strict=True)
            torch._foreach_add_(steps, 1)
            torch._fused_adam_(
                *(weights, gradients, means, squares, (), steps),
                lr=lr,
                beta1=0.9,
                beta2=0.999,
                weight_decay=0.0,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
                found_inf=left_out,
            )
            if left_out is not None:
                torch._foreach_sub_(steps, [left_out] * len(steps))
