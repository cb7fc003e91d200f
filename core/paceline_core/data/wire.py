"""Encodes fragments and columns as protobuf messages, and decodes them.

A worker's fragment and the rows that a shard draws both travel as named columns of raw bytes.
Decoding checks every name, dtype, shape and size against the run's schema.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import zstandard

from paceline_core.data.fragment import SLICE_LAYOUT, Ending, Experience, Fragment, Schema, Slices
from paceline_core.rpc.transport import MAX_MESSAGE_BYTES
from paceline_core.spaces.columns import Array, Columns, Layout
from paceline_protos.v1 import fragment_pb2 as pb

_LONGEST_EPISODE = 1 << 62  # so that adding a length cannot overflow
_LEAST_BYTES_TO_COMPRESS = 4096


class MalformedError(ValueError):
    """A message does not fit the run's schema."""


def encode_fragment(fragment: Fragment) -> pb.Fragment:
    return pb.Fragment(
        worker=fragment.worker,
        unroll_id=fragment.unroll_id,
        serial=fragment.serial,
        weights_version=fragment.weights_version,
        slices=encode_columns(vars(fragment.experience.slices)),
        observations=encode_columns(fragment.experience.observations),
        steps=encode_columns(fragment.experience.steps),
        episode_info=encode_info(fragment.episode_info),
        custom=fragment.custom,
        policy=fragment.policy,
        agents=fragment.agents,
        outcomes=fragment.outcomes,
    )


def encode_parts(parts: Sequence[Fragment]) -> pb.Fragment:
    """One message of the policies' parts of a fragment. A single part stands for itself."""
    messages = list(map(encode_fragment, parts))
    return pb.Fragment(parts=messages) if len(messages) > 1 else messages[0]


def parts_of(message: pb.Fragment) -> Sequence[pb.Fragment]:
    return message.parts or [message]


def decode_parts(message: pb.Fragment, schemas: Sequence[Schema]) -> list[Fragment]:
    """`schemas` has one for each policy."""
    parts = parts_of(message)
    if (policies := [part.policy for part in parts]) != sorted(set(policies)):
        raise MalformedError(f"its parts are not of one policy each, in order: {policies}")
    if policies[-1] >= len(schemas):
        raise MalformedError(f"there is no policy {policies[-1]}")
    return [decode_fragment(part, schemas[part.policy]) for part in parts]


def encode_info(info: Mapping[str, Sequence[float]]) -> list[pb.EpisodeInfo]:
    return [pb.EpisodeInfo(key=key, values=values) for key, values in info.items()]


def encode_columns(columns: Columns) -> list[pb.Column]:
    return [_encode_column(name, rows) for name, rows in columns.items()]


def _encode_column(name: str, rows: Array) -> pb.Column:
    """Only images are compressed, since other columns would hardly shrink."""
    data = raw = rows.tobytes()
    if rows.itemsize == 1 and rows.ndim > 2 and len(raw) >= _LEAST_BYTES_TO_COMPRESS:
        data = min(raw, zstandard.compress(raw, level=1), key=len)
    return pb.Column(
        name=name, dtype=rows.dtype.str, shape=rows.shape, data=data, compressed=data is not raw
    )


def decode_fragment(message: pb.Fragment, schema: Schema) -> Fragment:
    slices = decode_slices(message.slices)
    steps = sum(slices.length.tolist()) + sum(slices.context.tolist())  # no int64 overflow
    experience = Experience(
        slices,
        decode_columns(message.observations, schema.observations, steps + len(slices.length)),
        decode_columns(message.steps, schema.steps, steps),
    )
    if len(message.agents) not in (0, len(slices.length)):
        raise MalformedError(f"{len(slices.length)} slices name {len(message.agents)} agents")
    info = {each.key: list(each.values) for each in message.episode_info}
    return Fragment(
        message.worker,
        message.unroll_id,
        message.serial,
        message.weights_version,
        experience,
        info,
        dict(message.custom),
        message.policy,
        tuple(message.agents),
        tuple(message.outcomes),
    )


def decode_slices(messages: Sequence[pb.Column]) -> Slices:
    if not messages or not messages[0].shape:
        raise MalformedError("the slice table is missing")
    slices = Slices(**decode_table(messages, SLICE_LAYOUT))
    if not len(slices.length):
        raise MalformedError("the slice table is empty")
    valid = (
        (slices.length > 0)
        & (slices.context >= 0)
        & (slices.context <= slices.first_step)
        & (slices.first_step < _LONGEST_EPISODE)
        & (slices.ending <= Ending.TERMINATED | Ending.TRUNCATED)
    )
    if not valid.all():
        raise MalformedError(f"slice {valid.argmin()} has an impossible place, length or ending")
    return slices


def decode_table(messages: Sequence[pb.Column], layout: Layout) -> Columns:
    """As `decode_columns`, with as many rows as the first column says."""
    rows = messages[0].shape[0] if messages and messages[0].shape else 0
    return decode_columns(messages, layout, rows)


def decode_columns(messages: Sequence[pb.Column], layout: Layout, rows: int) -> Columns:
    """Read-only arrays with exactly the columns of `layout`, and `rows` rows each."""
    names = [message.name for message in messages]
    if sorted(names) != sorted(layout):
        raise MalformedError(f"expected the columns {list(layout)}, found {names}")
    columns = {}
    for name, message in zip(names, messages, strict=True):
        kind, data = layout[name], message.data  # each read of `data` would copy it
        expected = (np.dtype(kind.dtype).str, (rows, *kind.shape), rows * kind.row_bytes)
        if message.compressed:
            data = _decompress(name, data, expected[2])
        found = (message.dtype, tuple(message.shape), len(data))
        if found != expected:
            raise MalformedError(f"{name}: expected dtype, shape, bytes {expected}, found {found}")
        columns[name] = np.frombuffer(data, kind.dtype).reshape(rows, *kind.shape)
    return columns


def _decompress(name: str, data: bytes, size: int) -> bytes:
    try:
        # Checked first, since a few bytes can stand for more than the machine holds.
        if not zstandard.frame_content_size(data) == size <= MAX_MESSAGE_BYTES:
            raise MalformedError(f"{name}: does not unpack to {size} bytes that fit a message")
        return zstandard.decompress(data)
    except zstandard.ZstdError as error:
        raise MalformedError(f"{name}: {error}") from error
