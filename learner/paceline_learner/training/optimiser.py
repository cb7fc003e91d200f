"""The one place where weights change: Adam, target networks, and the schedules that they read.

This code runs within captured updates, so it never branches on a tensor's value. A step that must
not be taken is masked instead, by `kept`, a bool []. In shapes, [] is a 0-d tensor.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from paceline_core.errors import RunError
from paceline_core.policy.networks.features import MeanStdFilter
from paceline_core.settings.algorithms.base import AlgorithmSettings
from paceline_core.torch_internals import foreach_add_, foreach_lerp_, foreach_norm, fused_adam_
from paceline_learner.parallel.share import ALONE, Gradients

Network = TypeVar("Network", bound=nn.Module)


class Optimiser:
    """Adam with torch's defaults, and gradient clipping. It skips a step that is not finite.

    It calls torch's fused kernel itself. `torch.optim` imports a compiler, which takes over a
    second, and its bookkeeping costs more than a small network's step does.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: Tensor,
        grad_clip: float | None,
        other_rates: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        """`lr` is [], and is read at each step. Take it from `Schedules`.

        `other_rates` replaces it for some parameters. The gradient is still clipped as a whole.
        """
        self.moments: list[dict[str, Tensor]] = []  # by parameter, under the checkpoints' keys
        self.learner_share = ALONE
        self._parameters: list[Tensor] = []
        self._rates: list[Tensor] = []  # by parameter
        self._lr, self._other_rates = lr, other_rates or {}
        self._grad_clip = grad_clip
        self.add(parameters)

    def add(self, parameters: Iterable[Tensor]) -> None:
        """A step changes only those parameters on which its loss depends."""
        trained = [each for each in parameters if each.requires_grad]
        rates = [self._other_rates.get(each, self._lr) for each in trained]
        counts = [self._lr.new_zeros((), dtype=torch.float32)] * len(trained)
        zeros = (_zeros(like, rates) for like in (counts, trained, trained))
        self._parameters += trained
        self._rates += rates
        self.moments += [
            {"step": step, "exp_avg": mean, "exp_avg_sq": square}
            for step, mean, square in zip(*zeros, strict=True)
        ]

    def minimise(self, loss: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Takes one step down `loss`, unless `allowed`, a bool [], is False. Returns `kept`."""
        gradients = self.gradients(loss := self.learner_share.weighted(loss))
        whole = self.learner_share.summed(gradients, loss.detach().reshape(()), self._parameters)
        return self.step(*whole, allowed)

    def gradients(self, loss: Tensor) -> Gradients:
        """Backpropagates to this optimiser's parameters alone, so other networks cost nothing."""
        if loss.numel() != 1:
            raise RunError(f"a loss must be one number, and this has the shape {list(loss.shape)}")
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward(inputs=self._parameters)
        return {n: each.grad for n, each in enumerate(self._parameters) if each.grad is not None}

    @torch.no_grad()
    def step(self, gradients: Gradients, loss: Tensor, allowed: Tensor | None) -> Tensor:
        """Clips and applies the gradients, if they and the loss are finite. Returns `kept`."""
        norm = torch.linalg.vector_norm(torch.stack(foreach_norm([*gradients.values()])))
        finite: Tensor = (norm + loss).abs() < math.inf
        kept = finite if allowed is None else finite & allowed
        excess = None if self._grad_clip is None else (norm.float() / self._grad_clip).clamp(min=1)
        self._adam(gradients, excess, kept.float())
        return kept

    def _adam(self, gradients: Gradients, divisor: Tensor | None, kept: Tensor) -> None:
        """Changes the weights and moments in place, by `gradients / divisor`. `kept` is 1 or 0."""
        groups = defaultdict(list)  # the kernel takes one dtype and one rate at a time
        for index, gradient in gradients.items():
            own = self.moments[index]
            row = self._parameters[index], gradient, own["exp_avg"], own["exp_avg_sq"], own["step"]
            groups[gradient.dtype, self._rates[index]].append(row)
        for (_, rate), rows in groups.items():
            weights, grads, means, squares, steps = zip(*rows, strict=True)
            foreach_add_(steps, [kept] * len(steps))
            fused_adam_(
                *(weights, grads, means, squares, (), steps),
                lr=rate,
                beta1=0.9,
                beta2=0.999,
                weight_decay=0.0,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
                found_inf=1 - kept,
            )


def _zeros(like: Sequence[Tensor], rates: Sequence[Tensor]) -> Iterator[Tensor]:
    """Zeros like each tensor, in one buffer per dtype and rate: compiled Adam is then one loop."""
    sizes: Counter[tuple[torch.dtype, Tensor]] = Counter()
    places = []
    for each, rate in zip(like, rates, strict=True):
        places.append((group := (each.dtype, rate), sizes[group]))
        sizes[group] += each.numel()
    buffers = {group: like[0].new_zeros(size, dtype=group[0]) for group, size in sizes.items()}
    for each, (group, start) in zip(like, places, strict=True):
        yield buffers[group].as_strided(each.shape, torch.empty_like(each).stride(), start)


def target_of(network: Network) -> Network:
    """A target network: a copy that only `Polyak` changes. It shares any observation filter."""
    shared = {id(part): part for part in network.modules() if isinstance(part, MeanStdFilter)}
    target = copy.deepcopy(network, shared).requires_grad_(False).eval()
    for part in target.modules():
        if isinstance(part, nn.RNNBase):  # cuDNN wants its weights in one block, as no copy's are
            part.flatten_parameters()
    return target


class Polyak:
    """Moves target networks towards the trained ones, their `sources`."""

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
        """A soft update: weights go the fraction `tau`, [], of the way. Buffers are copied."""
        foreach_lerp_(self._weights, self._sources, [tau] * len(self._weights))
        self._copy_buffers()

    @torch.no_grad()
    def copy(self) -> None:
        """A hard update."""
        for weight, source in zip(self._weights, self._sources, strict=True):
            weight.copy_(source)
        self._copy_buffers()

    def _copy_buffers(self) -> None:
        for target, source in self._with_buffers:
            for own, other in zip(target.buffers(False), source.buffers(False), strict=True):
                own.copy_(other)


class Schedules:
    """The settings that follow the env step, such as `lr`, as tensors for a captured update."""

    def __init__(self, settings: AlgorithmSettings, device: torch.device) -> None:
        self.step = 0
        self._schedules = schedules = settings.update_schedules
        self._values = {k: torch.full((), v.at(0), device=device) for k, v in schedules.items()}
        self._moving = [key for key, schedule in schedules.items() if len(schedule.steps) > 1]

    def __getitem__(self, key: str) -> Tensor:
        """The setting's present value, []. It is always the same tensor."""
        return self._values[key]

    @property
    def critic_lr(self) -> Tensor:
        """The critics' rate, []: the very tensor of `lr`, unless they have one of their own."""
        return self._values.get("critic_lr", self._values["lr"])

    def move_to(self, step: int) -> None:
        """Call this before each update, outside its captured part."""
        self.step = step
        for key in self._moving:
            self._values[key].fill_(self._schedules[key].at(step))

    def at(self, key: str, step: int) -> Tensor:
        """The value at any step, since a subclass may call a loss with a step of its own."""
        value = self._values[key]
        return value if step == self.step else value.new_full((), self._schedules[key].at(step))
