"""How much room a shard needs. `plan` and the store use the same sums."""

import math

from paceline_core.columns import ColumnType, Layout, row_bytes
from paceline_core.fragment import Schema

# A row is an n-step window: the slot in which it starts, how it ends, and which row it is.
ROW_LAYOUT: Layout = {
    "slot": ColumnType("int64"),
    "length": ColumnType("uint16"),
    "earlier": ColumnType("uint16"),
    "terminated": ColumnType("bool"),
    "origin": ColumnType("int64"),
}
PRIORITY_BYTES_PER_ROW = 10  # a double, and its share of the tree above it

# Episode ends add a slot each. This covers episodes of fifty steps; shorter ones grow the ring.
_SPARE_SLOTS_PER_STEP = 0.02


def slot_layout(schema: Schema) -> Layout:
    """A slot holds one observation, and the step that was taken from it."""
    return {**schema.observations, **schema.steps}


def expected_slots(capacity: int, fragment_length: int, context: int) -> int:
    """Slots for `capacity` steps: each slice also has its context, and a closing observation."""
    extra = 1 + context
    return math.ceil(capacity * (1 + extra / fragment_length + _SPARE_SLOTS_PER_STEP)) + extra


def expected_bytes(schema: Schema, capacity: int, slots: int) -> int:
    """The memory of a full store."""
    return slots * row_bytes(slot_layout(schema)) + capacity * row_bytes(ROW_LAYOUT)
