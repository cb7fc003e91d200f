"""A policy's architecture as plain data: all that is needed, beside weights, to build it."""

from itertools import pairwise
from typing import Literal

from paceline_core.fragment import Schema
from paceline_core.spaces import PlainData, Spaces

HeadName = Literal["gaussian", "squashed_gaussian", "deterministic", "categorical", "q_values"]


class PolicySpec(PlainData):
    """Policy files hold this, so a new field needs a default that means what older files meant."""

    spaces: Spaces
    hidden_sizes: tuple[int, ...]
    head: HeadName
    filtered: bool = False
    dueling: bool = False
    estimates_values: bool = False  # whether workers add value columns to their fragments
    critics: int = 0  # carried along for those estimates, where the head gives no values
    records_behaviour: bool = False  # whether each step carries its distribution and its draw

    @property
    def fragment_schema(self) -> Schema:
        return Schema.of(self.spaces, self.estimates_values, self.records_behaviour)

    @property
    def layer_sizes(self) -> list[int]:
        actions = self.spaces.action.size
        outputs = 2 * actions if self.head == "squashed_gaussian" else actions + self.dueling
        return [self.spaces.observation.size, *self.hidden_sizes, outputs]

    @property
    def critic_sizes(self) -> list[int]:
        """The layers of a critic of continuous actions."""
        return [self.spaces.observation.size + self.spaces.action.size, *self.hidden_sizes, 1]

    @property
    def weight_bytes(self) -> int:
        networks = [self.layer_sizes] + [self.critic_sizes] * self.critics
        layers = [layer for sizes in networks for layer in pairwise(sizes)]
        statistics = 16 * self.spaces.observation.size * self.filtered
        log_stds = self.spaces.action.size * (self.head == "gaussian")
        numbers = sum((inputs + 1) * outputs for inputs, outputs in layers) + log_stds
        return 4 * numbers + statistics
