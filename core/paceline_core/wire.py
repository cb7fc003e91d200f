"""Columns and fragments as protobuf messages. Decoding trusts nothing but the run's schema."""

from collections.abc import Sequence

import numpy as np

from paceline_core.columns import Columns, Layout
from paceline_core.fragment import SLICE_LAYOUT, Ending, Experience, Fragment, Schema, Slices
from paceline_protos.v1 import fragment_pb2

_LONGEST_EPISODE = 1 << 62  # so that adding a length cannot overflow


class MalformedError(ValueError):
    """A message does not fit the run's schema."""


def encode_columns(columns: Columns) -> list[fragment_pb2.Column]:
    return [
        fragment_pb2.Column(name=name, dtype=rows.dtype.str, shape=rows.shape, data=rows.tobytes())
        for name, rows in columns.items()
    ]


def decode_columns(messages: Sequence[fragment_pb2.Column], layout: Layout, rows: int) -> Columns:
    """Read-only arrays with exactly the columns of `layout`, and `rows` rows each."""
    names = [message.name for message in messages]
    if sorted(names) != sorted(layout):
        raise MalformedError(f"expected the columns {list(layout)}, found {names}")
    columns = {}
    for name, message in zip(names, messages, strict=True):
        kind, data = layout[name], message.data  # each read of `data` would copy it
        expected = (np.dtype(kind.dtype).str, (rows, *kind.shape), rows * kind.row_bytes)
        found = (message.dtype, tuple(message.shape), len(data))
        if found != expected:
            raise MalformedError(f"{name}: expected dtype, shape, bytes {expected}, found {found}")
        columns[name] = np.frombuffer(data, kind.dtype).reshape(rows, *kind.shape)
    return columns


def decode_table(messages: Sequence[fragment_pb2.Column], layout: Layout) -> Columns:
    """As `decode_columns`, with as many rows as the first column says."""
    rows = messages[0].shape[0] if messages and messages[0].shape else 0
    return decode_columns(messages, layout, rows)


def encode_fragment(fragment: Fragment) -> fragment_pb2.Fragment:
    return fragment_pb2.Fragment(
        worker=fragment.worker,
        unroll_id=fragment.unroll_id,
        serial=fragment.serial,
        weights_version=fragment.weights_version,
        slices=encode_columns(vars(fragment.experience.slices)),
        observations=encode_columns(fragment.experience.observations),
        steps=encode_columns(fragment.experience.steps),
    )


def decode_fragment(message: fragment_pb2.Fragment, schema: Schema) -> Fragment:
    slices = decode_slices(message.slices)
    steps = sum(slices.length.tolist()) + sum(slices.context.tolist())  # Python's cannot overflow
    experience = Experience(
        slices,
        decode_columns(message.observations, schema.observations, steps + len(slices.length)),
        decode_columns(message.steps, schema.steps, steps),
    )
    return Fragment(
        message.worker, message.unroll_id, message.serial, message.weights_version, experience
    )


def decode_slices(messages: Sequence[fragment_pb2.Column]) -> Slices:
    if not messages or not messages[0].shape:
        raise MalformedError("the slice table is missing")
    slices = Slices(**decode_table(messages, SLICE_LAYOUT))
    if not len(slices.length):
        raise MalformedError("the slice table is empty")
    sound = (
        (slices.length > 0)
        & (slices.context >= 0)
        & (slices.context <= slices.first_step)
        & (slices.first_step < _LONGEST_EPISODE)
        & (slices.ending <= Ending.TERMINATED | Ending.TRUNCATED)
    )
    if not sound.all():
        raise MalformedError(f"slice {sound.argmin()} has an impossible place, length or ending")
    return slices
