"""The policy file, without torch. In format 2, it holds a multi-agent run's policies by name."""

import json
from collections.abc import Mapping

import safetensors.numpy

from paceline_core.spaces.agents import UNNAMED
from paceline_core.spaces.columns import Columns

_FORMAT, _ONE, _NAMED = "paceline_policy_format", "1", "2"


def policy_file(arrays: Columns, spec_json: str) -> bytes:
    return safetensors.numpy.save(arrays, {_FORMAT: _ONE, "spec": spec_json})


def spec_json_of(data: bytes) -> str:
    """That of a file with one policy."""
    return _metadata(data).get("spec", "")


def join_policies(files: Mapping[str, bytes]) -> bytes:
    """One file from those of each policy. A tensor's name begins with its policy's number."""
    if UNNAMED in files:
        return files[UNNAMED]
    arrays = {
        f"{number}.{key}": array
        for number, data in enumerate(files.values())
        for key, array in safetensors.numpy.load(data).items()
    }
    specs = {name: spec_json_of(data) for name, data in files.items()}
    return safetensors.numpy.save(arrays, {_FORMAT: _NAMED, "specs": json.dumps(specs)})


def split_policies(data: bytes) -> dict[str, bytes]:
    """The reverse of `join_policies`. Raises `ValueError` or `SafetensorError` if it is damaged."""
    if (version := (metadata := _metadata(data)).get(_FORMAT)) == _ONE:
        return {UNNAMED: data}
    if version != _NAMED:
        raise ValueError(f"its format is {version}, and this Paceline reads {_ONE} and {_NAMED}")
    by_number: dict[str, Columns] = {}
    for name, array in safetensors.numpy.load(data).items():
        number, _, key = name.partition(".")
        by_number.setdefault(number, {})[key] = array
    specs = enumerate(json.loads(metadata.get("specs", "")).items())
    return {name: policy_file(by_number.get(str(at), {}), spec) for at, (name, spec) in specs}


def _metadata(data: bytes) -> dict[str, str]:
    """safetensors itself reads it only from a path."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return header.get("__metadata__", {}) if isinstance(header, dict) else {}
