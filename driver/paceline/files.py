"""Changing files so that a crash leaves the old one or the new one, and never a part."""

import contextlib
import os
import shutil
from collections.abc import Iterable

from paceline.held import Place, located, opened


def write_whole(path: Place, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        write_through(partial, [data])
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_through(path: Place, pieces: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
    sync(path)


def sync(path: Place) -> None:
    """Returns once the disk has that file, or that directory's names."""
    with opened(path) as descriptor:
        os.fsync(descriptor)


def rename(path: Place, target: Place) -> None:
    with located(path) as (old, old_directory), located(target) as (new, new_directory):
        os.rename(old, new, src_dir_fd=old_directory, dst_dir_fd=new_directory)


def truncate(path: Place, size: int) -> None:
    with path.open("r+b") as file:
        file.truncate(size)


def remove_tree(path: Place) -> None:
    """As much of it as can be removed."""
    with contextlib.suppress(FileNotFoundError), located(path) as (name, directory):
        shutil.rmtree(name, ignore_errors=True, dir_fd=directory)
