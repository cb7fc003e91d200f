"""How much room a shard needs. `plan` and the store use the same sums."""

import math

from paceline_core.columns import ColumnType, Layout, row_bytes
from paceline_core.fragment import TERMINATED, Schema

# Episode ends add a slot each. This covers episodes of twenty steps; shorter ones grow the ring.
_SPARE_SLOTS_PER_STEP = 0.05
_ROW_TABLE_BYTES = 8


def slot_layout(schema: Schema) -> Layout:
    """A slot holds one observation, and the step that was taken from it."""
    return {**schema.observations, **schema.steps, TERMINATED: ColumnType("bool")}


def expected_slots(capacity: int, fragment_length: int) -> int:
    """Slots for `capacity` steps: each slice has one more, for its closing observation."""
    return math.ceil(capacity * (1 + 1 / fragment_length + _SPARE_SLOTS_PER_STEP)) + 1


def expected_bytes(schema: Schema, capacity: int, fragment_length: int) -> int:
    """The memory of a full shard."""
    slots = expected_slots(capacity, fragment_length)
    return slots * row_bytes(slot_layout(schema)) + capacity * _ROW_TABLE_BYTES
