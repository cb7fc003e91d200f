"""Writing files so that a crash leaves the old one or the new one, and never a part."""

import os
from collections.abc import Iterable
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        write_through(partial, [data])
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_through(path: Path, pieces: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
    sync(path)


def sync(path: Path) -> None:
    """Returns once the disk has that file, or that directory's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
