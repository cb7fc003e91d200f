"""Files of strict JSON, one object to a line, whose last line may still be being written."""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from paceline_core.errors import InputError


def as_json(mapping: Mapping[str, Any], indent: int | None = None) -> str:
    return json.dumps(mapping, indent=indent, allow_nan=False) + "\n"


def append_line(path: Path, mapping: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(as_json(mapping))


def cut_lines(path: Path, keep: Callable[[Any], bool]) -> None:
    if not path.exists():
        return
    size = 0
    with path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a damaged line may stay
                if not (line.endswith(b"\n") and keep(json.loads(line))):
                    break
            size += len(line)
    os.truncate(path, size)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Empty if there is no such file. A damaged line is left out, with a warning."""
    try:
        *lines, _unfinished = path.read_bytes().split(b"\n") if path.exists() else [b""]
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    objects = []
    for number, line in enumerate(lines, start=1):
        try:
            objects.append({**json.loads(line)})
        except (ValueError, TypeError):
            warnings.warn(f"{path}: line {number} is damaged, and is left out", stacklevel=2)
    return objects
