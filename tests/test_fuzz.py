"""Damaged fragments and checkpoints get a clear error, and leave nothing behind.

`make fuzz` runs these with many more examples.
"""

import contextlib
import itertools
import shutil

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from paceline.storage.rewind import find_resume_point
from paceline.storage.run_directory import RunDirectory
from paceline_core.data.fragment import Fragment
from paceline_core.data.wire import decode_fragment, encode_fragment
from paceline_core.errors import InputError
from paceline_protos.v1 import fragment_pb2
from paceline_protos.v1.replay_pb2 import InsertRequest
from paceline_replay.client.connection import ShardClient
from paceline_replay.server.store import NStep
from parts.collecting import COUNTER_SCHEMA, collect
from parts.serving import CREDENTIALS, FREE, WORKER, serving
from running import ROOT

PLACES = st.integers(0, 1 << 20)
EXTREMES = st.sampled_from([0, 1, -1, 2, 7, 2**31, 2**62, 2**63 - 1, -(2**63)])


@st.composite
def damage(draw, data):
    """These bytes, but not the same."""
    place = draw(PLACES) % len(data)
    kind = draw(st.sampled_from(["flip", "cut", "insert", "remove", "overwrite"]))
    if kind == "flip":
        return (
            data[:place] + bytes([data[place] ^ 1 << draw(st.integers(0, 7))]) + data[place + 1 :]
        )
    if kind == "cut":
        return data[:place]
    noise = b"" if kind == "remove" else draw(st.binary(min_size=1, max_size=20))
    gap = 0 if kind == "insert" else len(noise) or draw(st.integers(1, 20))
    damaged = data[:place] + noise + data[place + gap :]
    return data[:-1] if damaged == data else damaged


def damage_a_column(message, data):
    """Damage that still parses, which random bytes seldom are."""
    column = data.draw(st.sampled_from([*message.slices, *message.observations, *message.steps]))
    values = np.frombuffer(column.data, column.dtype).copy()
    number = EXTREMES if values.dtype.kind != "f" else st.sampled_from([np.nan, np.inf, 0.5])
    match data.draw(st.sampled_from(["value", "value", "shape", "dtype", "name"])):
        case "value":
            values[data.draw(PLACES) % len(values)] = np.array(data.draw(number)).astype(
                values.dtype
            )
            column.data = values.tobytes()
        case "shape":
            column.shape[:] = [size % 2**64 for size in data.draw(st.lists(EXTREMES, max_size=3))]
        case "dtype":
            column.dtype = data.draw(
                st.sampled_from(["O", "<U9", ">f4", "<i8", "", "V99999999999"])
            )
        case "name":
            column.name = data.draw(st.sampled_from(["obs", "length", "reward", ""]))


@pytest.fixture(scope="module")
def shard():
    with serving(FREE, COUNTER_SCHEMA, [50], horizon=NStep(3, 0.9), alpha=0.6) as served:
        served.learner.join(WORKER)
        with contextlib.closing(ShardClient(served.peers.shards[0], CREDENTIALS)) as client:
            yield served, client, list(itertools.islice(collect(envs=2, context=2), 5))


@given(st.data())
def test_a_shard_stores_all_of_a_damaged_fragment_or_refuses_it(shard, data):
    served, client, experiences = shard
    sound = encode_fragment(Fragment(0, 0, 0, 1, data.draw(st.sampled_from(experiences))))
    message = fragment_pb2.Fragment.FromString(sound.SerializeToString())
    if data.draw(st.booleans()):
        damage_a_column(message, data)
    else:
        with contextlib.suppress(DecodeError):  # gRPC refuses those before the shard sees them
            message = fragment_pb2.Fragment.FromString(data.draw(damage(sound.SerializeToString())))
    message.serial = sound.serial = served.learner.acquire_permit(WORKER).serial

    def insert(fragment):
        client._link.insert(InsertRequest(fragment=fragment))

    store, steps = served.stores[0], served.ledger.steps_sampled
    before = store.transitions(store.places)
    try:
        insert(message)
    except grpc.RpcError as error:
        refusal = error.code(), error.details().partition(":")[0]
    else:
        refusal = None
    if refusal:
        assert refusal == (grpc.StatusCode.INVALID_ARGUMENT, "malformed fragment")
        np.testing.assert_equal(store.transitions(store.places), before)
        assert served.ledger.steps_sampled == steps
        insert(message := sound)  # which closes its permit
    stored = decode_fragment(message, COUNTER_SCHEMA).experience
    assert served.ledger.steps_sampled == steps + stored.num_steps
    assert store.rows_added == served.stats.shard_rows[0]
    assert all(np.isfinite(column).all() for column in store.transitions(store.places).values())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "run"
    run = RunDirectory(shutil.copytree(ROOT / "tests/fixtures/released-1/evaluated", path))
    settings = run.read_settings()
    return run, settings, find_resume_point(run, settings)


@given(st.data())
def test_a_damaged_checkpoint_is_never_resumed_from(saved, data):
    run, settings, whole = saved
    files = sorted([*whole.checkpoint.path.iterdir(), *run.fragments.iterdir()])
    path = data.draw(st.sampled_from(files))
    sound = path.read_bytes()
    damaged = data.draw(st.none() | damage(sound))
    path.unlink() if damaged is None else path.write_bytes(damaged)
    try:
        found = find_resume_point(run, settings)
    except InputError as error:
        found = str(error)
    finally:
        path.write_bytes(sound)
    if isinstance(found, str):  # both checkpoints need that segment
        assert path.suffix == ".log"
        assert "no whole checkpoint" in found
    elif found.checkpoint.path == whole.checkpoint.path:
        # Only white space among the checksums, or a part of the log that it does not need.
        assert path.name == "checksums.json" or path.suffix == ".log"
        assert found.checkpoint == whole.checkpoint
    else:
        assert found.checkpoint.path == run.checkpoints.newest_first()[1]
