"""Which observations are images, and the shapes of the networks that read them. No torch."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from paceline_core.spaces.leaves import Box, Leaf

Channels = Literal["first", "last"]  # among the last three axes
ChannelsSetting = Literal["auto"] | Channels | dict[str, Channels]

LEAST_SIDE = 5
_LEAST_SIDE_FOR_PUBLISHED = 36
_SMALL_ENOUGH = 8  # a side that needs no more halving

IMPALA_CHANNELS = (16, 32, 32)
IMAGE_FEATURES = {"nature": 512, "small": 256, "impala": 256}  # what each makes of one image


class Image(NamedTuple):
    """How a policy reads a leaf that is an image."""

    channels: int  # with any axes that come before them, as in frames that the env has stacked
    height: int
    width: int
    channels_at: Channels
    scale: float  # what makes its largest value 1


class Convolution(NamedTuple):
    channels: int
    kernel: int
    stride: int
    padding: int


_PUBLISHED = {  # by Mnih et al., in 2015 and in 2013 (arXiv:1312.5602)
    "nature": [Convolution(32, 8, 4, 0), Convolution(64, 4, 2, 0), Convolution(64, 3, 1, 0)],
    "small": [Convolution(16, 8, 4, 0), Convolution(32, 4, 2, 0)],
}


def channels_of(leaves: Mapping[str, Leaf], setting: ChannelsSetting) -> dict[str, Channels]:
    """Where each image that has an axis of channels has it, by `image_channels`."""
    found: dict[str, Channels] = {}
    for name, leaf in leaves.items():
        if len(leaf.shape) >= 3 and image_of(leaf):
            first, middle, last = leaf.shape[-3:]
            is_last = middle != last and (first == middle or last < min(first, middle))
            found[name] = "last" if is_last else "first"
            if isinstance(setting, dict):
                found[name] = setting.get(name, found[name])
            elif setting != "auto":
                found[name] = setting
    return found


def image_of(leaf: Leaf, channels: Channels | None = None) -> Image | None:
    """A Box of three axes or more is an image, and so is one of two that holds bytes up to 255.

    Without `channels` they are where policy files that do not say had them: at the shorter end.
    """
    if not isinstance(leaf, Box) or not leaf.size:
        return None
    grey = len(leaf.shape) == 2 and leaf.dtype == "uint8" and max(leaf.high) == 255
    if not grey and len(leaf.shape) < 3:
        return None
    first, middle, last = (1, *leaf.shape)[-3:]
    if channels is None:
        channels = "last" if middle != last and (first == middle or last < first) else "first"
    height, width = (first, middle) if channels == "last" else (middle, last)
    if min(height, width) < LEAST_SIDE:
        return None
    largest = max(map(abs, leaf.low + leaf.high))
    scale = 1 / largest if 0 < largest <= 1 << 16 else 1.0  # a larger bound stands for none
    return Image(leaf.size // (height * width), height, width, channels, scale)


def plain_layers(image: Image, network: str) -> list[Convolution]:
    """The published convolutions of `nature` or `small`.

    An image that those would shrink to nothing gets finer ones.
    """
    first, second, *others = _PUBLISHED[network]
    if (side := min(image.height, image.width)) < _LEAST_SIDE_FOR_PUBLISHED:
        first = Convolution(first.channels, 3, 2 if side / 2 > _SMALL_ENOUGH else 1, 1)
        second = Convolution(second.channels, 3, 2 if side > _SMALL_ENOUGH else 1, 1)
    return [first, second, *others]


def convolved_size(image: Image, network: str) -> int:
    """The numbers that the last convolution of a built-in network leaves."""
    pools = [Convolution(channels, 3, 2, 1) for channels in IMPALA_CHANNELS]
    layers, sides = pools if network == "impala" else plain_layers(image, network), image[1:3]
    for _, kernel, stride, padding in layers:
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in sides)
        sides = height, width
    return layers[-1].channels * math.prod(sides)
