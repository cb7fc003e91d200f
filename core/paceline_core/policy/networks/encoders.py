"""Encoders, which turn an observation's leaves, as floats, into one vector."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from paceline_core.errors import InputError
from paceline_core.policy.spec import PolicySpec
from paceline_core.spaces.images import (
    IMAGE_FEATURES,
    IMPALA_CHANNELS,
    Image,
    convolved_size,
    plain_layers,
)
from paceline_core.user_code import find

_MOTION_GAIN = 4.0  # differences are zero in most pixels, and would be faint beside a frame


class BuiltInEncoder(nn.Module):
    """Each image goes through a network of its own, and every other leaf is flattened."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.size = spec.encoded_size
        self.in_bf16 = False  # for the learner alone to set
        plain = partial(_plain, network=spec.encoder, frames=spec.frame_stack)
        build = _impala if spec.encoder == "impala" else plain
        self._networks = {
            name: build(image._replace(channels=image.channels * spec.frame_stack))
            for name, image in spec.images.items()
        }
        self.networks = nn.ModuleList(self._networks.values())  # which takes any leaf's name

    def forward(self, leaves: Mapping[str, Tensor]) -> Tensor:
        """Leaves of [B, ...] -> [B, size]."""
        parts = [
            self._encode_image(name, leaf) if name in self._networks else _flat(leaf)
            for name, leaf in leaves.items()
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _encode_image(self, name: str, image: Tensor) -> Tensor:
        # Weights that were cast and kept would go stale in a CUDA graph.
        bf16 = partial(torch.autocast, image.device.type, torch.bfloat16, cache_enabled=False)
        with bf16() if self.in_bf16 else nullcontext():
            features: Tensor = self._networks[name](image)
        return features.float()


class UserEncoder(nn.Module):
    """The user's module, which gets the leaves nested as the env's observations are."""

    def __init__(self, spec: PolicySpec, example: Mapping[str, Tensor]) -> None:
        """`example` is a batch of leaves."""
        super().__init__()
        self._codec = spec.spaces.observation
        boxes = {
            name: gymnasium.spaces.Box(-np.inf, np.inf, tuple(leaf.shape[1:]), np.float32)
            for name, leaf in example.items()
        }
        build, keywords = find(spec.encoder), copy.deepcopy(spec.encoder_config)  # it may pop some
        if keywords:
            _require_taken(keywords, build)
        self.module = build(_as_space(self._codec.unflatten(boxes)), **keywords)
        if not isinstance(self.module, nn.Module):
            raise InputError(f"it gives a {type(self.module).__name__}, not a torch.nn.Module")
        with torch.no_grad():
            modes = {part: part.training for part in self.modules()}
            out = self.eval()(example)
        for part, mode in modes.items():  # as the user's constructor left them
            part.training = mode
        rows = len(next(iter(example.values())))
        if not isinstance(out, Tensor) or out.ndim != 2 or len(out) != rows:
            found = list(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
            raise InputError(f"for {rows} rows it gives {found}, not a tensor [{rows}, features]")
        if out.dtype != torch.float32:
            raise InputError(f"it gives {out.dtype}, not torch.float32")
        self.size = out.shape[1]

    def forward(self, leaves: Mapping[str, Tensor]) -> Tensor:
        """Leaves of [B, ...] -> [B, size]."""
        copies = {name: leaf.clone() for name, leaf in leaves.items()}  # which it may change
        encoded: Tensor = self.module(self._codec.unflatten(copies))
        return encoded


def _require_taken(keywords: Iterable[str], build: Callable[..., object]) -> None:
    after_space = [*inspect.signature(build).parameters.values()][1:]
    if any(each.kind is each.VAR_KEYWORD for each in after_space):
        return
    taken = [each.name for each in after_space if each.kind is not each.VAR_POSITIONAL]
    if unknown := [key for key in keywords if key not in taken]:
        raise InputError(
            f"it does not take the {', '.join(unknown)} of encoder_config; after the space it "
            f"takes {', '.join(taken) or 'nothing'}"
        )


def _flat(leaf: Tensor) -> Tensor:
    return leaf if leaf.ndim == 2 else leaf.unsqueeze(-1).flatten(1)


def _as_space(nested: object) -> gymnasium.Space[object]:
    if isinstance(nested, dict):
        return gymnasium.spaces.Dict([(key, _as_space(part)) for key, part in nested.items()])
    if isinstance(nested, tuple):
        return gymnasium.spaces.Tuple(map(_as_space, nested))
    assert isinstance(nested, gymnasium.Space)
    return nested


def _plain(image: Image, network: str, frames: int) -> nn.Module:
    """`nature` or `small`: convolutions one after another, and then a linear layer."""
    layers, inputs = nn.Sequential(), image.channels
    for channels, *geometry in plain_layers(image, network):
        reads_motion = network == "small" and frames > 1 and not layers
        kind = partial(_MotionConv, frames) if reads_motion else nn.Conv2d
        layers.extend([kind(inputs, channels, *geometry), nn.ReLU(inplace=True)])  # type: ignore[arg-type]
        inputs = channels
    layers.extend(_to_features(image, network))
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            # With torch's own start, little of an image's contrast is left after four layers.
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    return layers


def _impala(image: Image) -> nn.Module:
    """The large network of Espeholt et al. 2018, arXiv:1802.01561."""
    layers, inputs = nn.Sequential(), image.channels
    for channels in IMPALA_CHANNELS:
        layers.extend([nn.Conv2d(inputs, channels, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)])
        layers.extend([_Residual(channels), _Residual(channels)])
        inputs = channels
    return layers.extend([nn.ReLU(), *_to_features(image, "impala")])


def _to_features(image: Image, network: str) -> list[nn.Module]:
    linear = nn.Linear(convolved_size(image, network), IMAGE_FEATURES[network])
    return [nn.Flatten(), linear, nn.ReLU(inplace=True)]


class _MotionConv(nn.Conv2d):
    """Convolves a stack's newest frame, and how each older one differs from that.

    A plain convolution can compute the same. But its gradients mostly show the background that
    all frames share, so it needs several times the updates to notice a small thing that moves.
    """

    def __init__(self, frames: int, *geometry: Any) -> None:
        super().__init__(*geometry)
        self._frames = frames

    def forward(self, stack: Tensor) -> Tensor:
        """[B, frames x channels, height, width], oldest first."""
        # It is linear, so the kernels are subtracted in place of the far larger images.
        kernels = self.weight.unflatten(1, (self._frames, -1))
        older = _MOTION_GAIN * kernels[:, :-1]
        newest = kernels[:, -1:] - older.sum(dim=1, keepdim=True)
        weight = torch.cat([older, newest], dim=1).flatten(1, 2)
        return nn.functional.conv2d(stack, weight, self.bias, self.stride, self.padding)


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(x.relu()).relu_())
        return x + change
