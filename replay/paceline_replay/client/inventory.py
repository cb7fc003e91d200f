"""Which rows a shard holds, named by where the fragment log has them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from paceline_core.columns import Array
from paceline_core.state import State, pack, unpack

# A row's origin is its fragment's number times this, plus its place among that fragment's rows.
# No message holds as many steps.
ORIGINS_PER_FRAGMENT = 1 << 28


@dataclass(frozen=True)
class Inventory:
    origins: Array  # int64, rising
    priorities: Array | None  # float64, one for each row
    extras: State  # random state and the like

    def to_bytes(self) -> bytes:
        starts, lengths = runs(self.origins)
        rows = {"first_origins": self.origins[starts], "lengths": lengths}
        return pack({**rows, "priorities": self.priorities, "extras": self.extras})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        state = unpack(data)
        lengths = state["lengths"]
        offsets = np.repeat(state["first_origins"] - (np.cumsum(lengths) - lengths), lengths)
        return cls(offsets + np.arange(len(offsets)), state["priorities"], state["extras"])


def runs(origins: Array) -> tuple[Array, Array]:
    """Where each stretch of one fragment's consecutive rows starts, and how long it is."""
    starts = np.flatnonzero(np.diff(origins, prepend=-2) != 1)
    return starts, np.diff(starts, append=len(origins))
