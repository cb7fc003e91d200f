"""The learner's side of each way of drawing from replay.

A row is always one step, and every sampler starts from rows that a reader has drawn, uniformly or
by priority. Hindsight and memory also need other steps of those rows' episodes, which may lie in
any shard. So they name each row by its episode and step, and ask all shards to look those up.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from paceline_core.spaces.columns import Columns, ColumnType, Layout, row_bytes
from paceline_protos.v1.replay_pb2 import LookUpResponse

EPISODE_ID = "episode_id"
STEP = "t"
STEPS = "steps"
STEP_NAME: Layout = {EPISODE_ID: ColumnType("int64"), STEP: ColumnType("int64")}

Draw = Callable[[], Columns]
LookUp = Callable[[Columns], Sequence[LookUpResponse]]  # puts the same questions to every shard


class Sampler(Protocol):
    """Turns drawn rows into the columns that batches are made from."""

    @property
    def layout(self) -> Layout:
        """The columns that a shard sends for a drawn row."""

    @property
    def steps_per_draw(self) -> int:
        """How many steps are trained on for each drawn row."""

    @property
    def bytes_per_draw(self) -> int: ...

    def sample(self, draw: Draw, look_up: LookUp) -> Columns:
        """One entry for each row that `draw` gives, with any `row_id` and `weight` of that row."""


@dataclass(frozen=True)
class StepSampler:
    """Plain replay: each drawn row is a whole n-step transition."""

    layout: Layout
    steps_per_draw = 1

    @property
    def bytes_per_draw(self) -> int:
        return row_bytes(self.layout)

    def sample(self, draw: Draw, look_up: LookUp) -> Columns:
        return draw()
