"""A policy's architecture as plain data: all that is needed, beside weights, to build it."""

from typing import Literal

from paceline_core.spaces import PlainData, Spaces


class PolicySpec(PlainData):
    spaces: Spaces
    hidden_sizes: tuple[int, ...]
    head: Literal["squashed_gaussian"]
