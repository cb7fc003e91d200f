"""The one place where weights change.

Nothing here branches on a value. A change that must not be made is masked by `kept`, a bool [].
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from paceline_core.errors import RunError
from paceline_core.policy.features import MeanStdFilter
from paceline_core.settings.training import AlgorithmSettings

Network = TypeVar("Network", bound=nn.Module)


class Optimiser:
    """Adam over one set of parameters, which leaves out any change that is not finite."""

    SAVED = ("_adam",)

    def __init__(self, parameters: Iterable[Tensor], lr: Tensor, grad_clip: float | None) -> None:
        self._parameters = [each for each in parameters if each.requires_grad]
        self._lr = lr
        self._grad_clip = grad_clip
        self._adam = Adam(self._parameters)

    def minimise(self, loss: Tensor, allowed: Tensor | None = None) -> Tensor:
        """One change, if `allowed`. Returns whether it was kept."""
        return self.step(self.gradients(loss), loss.detach().reshape(()), allowed)

    def gradients(self, loss: Tensor) -> dict[int, Tensor]:
        """By the place of each parameter that has one. Other networks get none, and cost none."""
        if loss.numel() != 1:
            raise RunError(f"a loss must be one number, and this has the shape {list(loss.shape)}")
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward(inputs=self._parameters)
        return {n: each.grad for n, each in enumerate(self._parameters) if each.grad is not None}

    @torch.no_grad()
    def step(self, gradients: dict[int, Tensor], loss: Tensor, allowed: Tensor | None) -> Tensor:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm([*gradients.values()])))
        finite: Tensor = (norm + loss).abs() < math.inf
        kept = finite if allowed is None else finite & allowed
        excess = None if self._grad_clip is None else (norm.float() / self._grad_clip).clamp(min=1)
        self._adam.step(gradients, self._lr, excess, kept)
        return kept


class Adam:
    """With torch's defaults, and straight on its fused kernel.

    `torch.optim` imports a compiler, which takes over a second, and its bookkeeping costs more
    than a small network's step does.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        steps = parameters[0].new_zeros(len(parameters), dtype=torch.float32).unbind()
        self.moments = [  # by parameter, under the names that checkpoints hold
            {"step": step, "exp_avg": mean, "exp_avg_sq": square}
            for step, mean, square in zip(
                steps, _zeros(parameters), _zeros(parameters), strict=True
            )
        ]

    def step(
        self, gradients: dict[int, Tensor], lr: Tensor, divisor: Tensor | None, kept: Tensor
    ) -> None:
        """Gradients are divided by `divisor`. The last three are []."""
        by_dtype, counted = defaultdict(list), kept.float()  # the kernel takes one dtype at a time
        for place, gradient in gradients.items():
            own = self.moments[place]
            row = self._parameters[place], gradient, own["exp_avg"], own["exp_avg_sq"], own["step"]
            by_dtype[gradient.dtype].append(row)
        for rows in by_dtype.values():
            *tensors, steps = zip(*rows, strict=True)
            torch._foreach_add_(steps, [counted] * len(steps))
            torch._fused_adam_(
                *(*tensors, (), steps),
                lr=lr,
                beta1=0.9,
                beta2=0.999,
                weight_decay=0.0,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
                found_inf=1 - counted,
            )


def _zeros(like: Sequence[Tensor]) -> Iterator[Tensor]:
    """Those of one dtype are views of one tensor, so that compiled Adam is one loop."""
    wholes: dict[torch.dtype, Tensor] = {}
    used: Counter[torch.dtype] = Counter()
    for each in like:
        if (dtype := each.dtype) not in wholes:
            wholes[dtype] = each.new_zeros(sum(t.numel() for t in like if t.dtype == dtype))
        yield wholes[dtype].as_strided(each.shape, torch.empty_like(each).stride(), used[dtype])
        used[dtype] += each.numel()


def target_of(network: Network) -> Network:
    """A copy whose weights change only through `Polyak`. A filter stays shared."""
    shared = {id(part): part for part in network.modules() if isinstance(part, MeanStdFilter)}
    return copy.deepcopy(network, shared).requires_grad_(False).eval()


class Polyak:
    """Moves target networks towards the trained ones."""

    def __init__(self, targets: Sequence[nn.Module], sources: Sequence[nn.Module]) -> None:
        # Walking a small module costs more than averaging it, so that is done once.
        own, others = nn.ModuleList(targets), nn.ModuleList(sources)
        self._weights: list[Tensor] = list(own.parameters())
        self._sources: list[Tensor] = list(others.parameters())
        self._with_buffers = [  # such as the statistics of a batch norm
            (target, source)
            for target, source in zip(own.modules(), others.modules(), strict=True)
            if target is not source and list(target.buffers(recurse=False))
        ]

    @torch.no_grad()
    def move(self, tau: Tensor) -> None:
        """Each weight goes that fraction, [], of the way. Buffers are copied."""
        torch._foreach_lerp_(self._weights, self._sources, [tau] * len(self._weights))
        self._copy_buffers()

    @torch.no_grad()
    def copy(self) -> None:
        for weight, source in zip(self._weights, self._sources, strict=True):
            weight.copy_(source)
        self._copy_buffers()

    def _copy_buffers(self) -> None:
        for target, source in self._with_buffers:
            for own, other in zip(target.buffers(False), source.buffers(False), strict=True):
                own.copy_(other)


# The settings that follow the env step, as tensors that a captured update reads.


class Schedules:
    def __init__(self, settings: AlgorithmSettings, device: torch.device) -> None:
        self.step = 0
        self._schedules = schedules = settings.update_schedules
        self._values = {k: torch.full((), v.at(0), device=device) for k, v in schedules.items()}
        self._moving = [key for key, schedule in schedules.items() if len(schedule.steps) > 1]

    def __getitem__(self, key: str) -> Tensor:
        """Always the same tensor, []."""
        return self._values[key]

    def move_to(self, step: int) -> None:
        """Call this before each update, outside its captured part."""
        self.step = step
        for key in self._moving:
            self._values[key].fill_(self._schedules[key].at(step))

    def at(self, key: str, step: int) -> Tensor:
        """For the losses, which a subclass may call with a step of its own."""
        value = self._values[key]
        return value if step == self.step else value.new_full((), self._schedules[key].at(step))
