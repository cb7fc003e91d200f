import importlib
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from running import ROOT

PROTOS = sorted((ROOT / "protos").rglob("*.proto"))


@pytest.mark.parametrize("proto", PROTOS, ids=lambda path: path.stem)
def test_stubs_match_their_proto_file(proto):
    command = [Path(sys.executable).with_name("buf"), "build", "--exclude-source-info", "-o", "-"]
    built = subprocess.run(command, cwd=ROOT / "protos", check=True, capture_output=True).stdout
    (source,) = (f for f in FileDescriptorSet.FromString(built).file if f.name.endswith(proto.name))
    source.DiscardUnknownFields()
    for message in source.message_type:
        for part in (message, *message.nested_type):
            for field in part.field:
                field.ClearField("json_name")

    stubs = importlib.import_module(f"paceline_protos.v1.{proto.stem}_pb2")
    assert FileDescriptorProto.FromString(stubs.DESCRIPTOR.serialized_pb) == source, "make protos"


@pytest.mark.parametrize("proto", PROTOS, ids=lambda path: path.stem)
def test_stubs_do_not_refuse_older_runtimes(proto):
    assert "runtime_version" not in proto.with_name(f"{proto.stem}_pb2.py").read_text()
    assert "GRPC_GENERATED_VERSION" not in proto.with_name(f"{proto.stem}_pb2_grpc.py").read_text()
