import numpy as np
import pytest

from paceline_core.data.fragment import Fragment
from paceline_core.data.wire import (
    MalformedError,
    decode_columns,
    decode_fragment,
    encode_columns,
    encode_fragment,
)
from paceline_core.spaces.columns import ColumnType
from paceline_protos.v1 import fragment_pb2
from parts.collecting import COUNTER_SCHEMA, collect


def fragment_with_context():
    fragments = collect(envs=2, length=4, context=2)
    next(fragments)
    return Fragment(1, 2, 3, 4, next(fragments))


def test_a_fragment_survives_the_wire():
    sent = fragment_with_context()
    message = fragment_pb2.Fragment.FromString(encode_fragment(sent).SerializeToString())
    got = decode_fragment(message, COUNTER_SCHEMA)
    assert (got.worker, got.unroll_id, got.serial, got.weights_version) == (1, 2, 3, 4)
    assert sent.experience.slices.context.any()
    np.testing.assert_equal(vars(got.experience.slices), vars(sent.experience.slices))
    np.testing.assert_equal(got.experience.observations, sent.experience.observations)
    np.testing.assert_equal(got.experience.steps, sent.experience.steps)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float16", "float64"])
def test_columns_keep_their_dtype_and_order(dtype):
    column = np.arange(24).reshape(4, 3, 2).astype(dtype).T  # not contiguous
    got = decode_columns(encode_columns({"x": column}), {"x": ColumnType(dtype, (3, 4))}, 2)
    np.testing.assert_array_equal(got["x"], column, strict=True)


def set_slices(message, name, value):
    (column,) = (column for column in message.slices if column.name == name)
    column.data = np.full(column.shape[0], value, column.dtype).tobytes()


@pytest.mark.parametrize(
    "damage",
    [
        lambda m: m.ClearField("slices"),
        lambda m: m.steps.pop(),
        lambda m: m.steps.append(m.steps[0]),
        lambda m: setattr(m.observations[0], "dtype", "<i4"),
        lambda m: setattr(m.observations[0], "data", m.observations[0].data[:-1]),
        lambda m: m.observations[0].shape.reverse(),
        lambda m: set_slices(m, "length", 2**62),
        lambda m: set_slices(m, "context", -1),
        lambda m: set_slices(m, "first_step", 0),
        lambda m: set_slices(m, "ending", 4),
    ],
)
def test_a_damaged_fragment_is_refused(damage):
    message = encode_fragment(fragment_with_context())
    damage(message)
    with pytest.raises(MalformedError):
        decode_fragment(message, COUNTER_SCHEMA)
