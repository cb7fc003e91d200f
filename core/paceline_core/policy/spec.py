"""A policy's architecture as plain data: all that is needed, beside weights, to build it."""

from itertools import pairwise
from typing import Any, Literal

from pydantic import Field

from paceline_core.data.fragment import Schema
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.images import IMAGE_FEATURES, Channels, Image, convolved_size, image_of
from paceline_core.spaces.leaves import Box, PlainData

# `mixed` is a categorical head and a gaussian one, side by side.
HeadName = Literal[
    "gaussian", "squashed_gaussian", "deterministic", "categorical", "q_values", "mixed"
]
Activation = Literal["relu", "tanh", "elu", "silu"]
Recurrent = Literal["lstm", "gru"]

BLOCK_EXPANSION = 4  # how much wider a residual block is inside
FLAT = "flat"  # the encoder that has no weights
BUILT_IN_ENCODERS = (*IMAGE_FEATURES, FLAT)


class PolicySpec(PlainData):
    """A policy's architecture. Files store it, so a new field's default must suit older files."""

    spaces: Spaces
    hidden_sizes: tuple[int, ...]
    head: HeadName
    activation: Activation = "relu"
    layer_norm: bool = False
    critic_hidden_sizes: tuple[int, ...] | None = None  # None for `hidden_sizes`
    residual: bool = False  # whether each hidden size stands for a residual block, as in FlashSAC
    max_noise_hold: int = 1  # the most steps for which a worker repeats its noise
    filtered: bool = False
    dueling: bool = False
    num_quantiles: int = 1  # of each action's return, where the head gives their means
    estimates_values: bool = False  # whether workers add value columns to their fragments
    critics: int = 0  # carried along for those estimates, where the head gives no values
    records_behaviour: bool = False  # whether each step carries its distribution and its draw
    encoder: str = FLAT  # a built-in one, or the user's `module:Class`
    encoder_config: dict[str, Any] = Field(default_factory=dict)  # keywords for the user's
    frame_stack: int = 1
    recurrent: Recurrent | None = None
    recurrent_size: int = 0
    image_channels: dict[str, Channels] = Field(default_factory=dict)  # by leaf

    @property
    def fragment_schema(self) -> Schema:
        return Schema.of(
            self.spaces, self.estimates_values, self.records_behaviour, self.memory_size
        )

    @property
    def stored_schema(self) -> Schema:
        """The columns that replay keeps."""
        return Schema.of(self.spaces, memory_size=self.memory_size)

    @property
    def has_distribution(self) -> bool:
        """Whether it can draw actions by itself. To the others, workers add epsilon or noise."""
        return self.head not in ("deterministic", "q_values")

    @property
    def log_stds(self) -> int:
        """How many spreads it learns that are the same in every state."""
        return self.spaces.action.axes if self.head in ("gaussian", "mixed") else 0

    @property
    def memory_size(self) -> int:
        """The numbers that the policy carries from one step to the next."""
        return self.recurrent_size * {None: 0, "gru": 1, "lstm": 2}[self.recurrent]

    @property
    def images(self) -> dict[str, Image]:
        """The leaves that are read as images."""
        leaves = {} if self.encoder == FLAT else self.spaces.observation.leaves
        read = {
            name: image_of(leaf, self.image_channels.get(name)) for name, leaf in leaves.items()
        }
        return {name: image for name, image in read.items() if image}

    @property
    def filtered_leaves(self) -> dict[str, int]:
        """The size of each leaf that the observation filter standardises."""
        leaves = self.spaces.observation.leaves if self.filtered else {}
        return {
            name: leaf.size
            for name, leaf in leaves.items()
            if isinstance(leaf, Box) and leaf.size and name not in self.images
        }

    @property
    def encoded_size(self) -> int:
        """What a built-in encoder makes of an observation."""
        images, leaves = self.images, self.spaces.observation.leaves
        flat = sum(leaf.size for name, leaf in leaves.items() if name not in images)
        return self.frame_stack * flat + len(images) * IMAGE_FEATURES.get(self.encoder, 0)

    @property
    def mlp_options(self) -> dict[str, Any]:
        """The keywords of every `Mlp` of its algorithm, critics too."""
        return {"activation": self.activation, "layer_norm": self.layer_norm}

    @property
    def critic_layers(self) -> tuple[int, ...]:
        """The sizes of a critic's hidden layers."""
        return self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes

    def layer_sizes(self, features: int) -> list[int]:
        actions = self.spaces.action.size
        outputs = 2 * actions if self.head == "squashed_gaussian" else actions + self.dueling
        return [features, *self.hidden_sizes, outputs * self.num_quantiles]

    def critic_sizes(self, features: int) -> list[int]:
        """The layers of a critic of continuous actions."""
        return [features + self.spaces.action.size, *self.critic_layers, 1]

    @property
    def weight_bytes(self) -> int:
        """The size of the weights, without convolutions, which are small, or a user's encoder."""
        encoded = self.encoded_size if self.encoder in BUILT_IN_ENCODERS else 0
        features = self.recurrent_size if self.recurrent else encoded
        networks = [self.layer_sizes(features)] + [self.critic_sizes(features)] * self.critics
        normalised = sum(sum(sizes[1:-1]) for sizes in networks) if self.layer_norm else 0
        residual = _residual_numbers(networks.pop(0)) if self.residual else 0
        if outputs := IMAGE_FEATURES.get(self.encoder):
            sizes = [convolved_size(image, self.encoder) for image in self.images.values()]
            networks += [[size, outputs] for size in sizes]
        gates = {None: 0, "gru": 3, "lstm": 4}[self.recurrent] * self.recurrent_size
        networks += [[encoded, gates], [self.recurrent_size, gates]]
        layers = [layer for sizes in networks for layer in pairwise(sizes)]
        numbers = sum((inputs + 1) * outputs for inputs, outputs in layers) + self.log_stds
        return 4 * (numbers + 2 * normalised + residual) + 16 * sum(self.filtered_leaves.values())


def _residual_numbers(sizes: list[int]) -> int:
    """Those of a `ResidualNetwork`. A batch norm has four for each unit."""
    inputs, width, *_, outputs = sizes
    inner = BLOCK_EXPANSION * width
    block = 2 * width * inner + 4 * (inner + width)
    return (4 + width) * inputs + len(sizes[1:-1]) * block + width + (width + 1) * outputs
