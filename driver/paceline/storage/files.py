"""Writes files so that a crash leaves no half of one, and reads and writes files of JSON lines."""

import contextlib
import json
import os
import shutil
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline.system.directory import AnyPath, located, opened
from paceline.system.printable import printable
from paceline_core.errors import InputError


def write_atomically(path: AnyPath, data: bytes, private: bool = False) -> None:
    """A `private` file is the user's alone, from the moment that it exists."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        if private:
            partial.unlink(missing_ok=True)
            with located(partial) as (name, directory):
                os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory))
        write_and_sync(partial, [data])
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_and_sync(path: AnyPath, pieces: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
    sync(path)


def sync(path: AnyPath) -> None:
    """Returns once the disk has that file, or that directory's names."""
    with opened(path) as descriptor:
        os.fsync(descriptor)


def rename(path: AnyPath, target: AnyPath) -> None:
    with located(path) as (old, old_directory), located(target) as (new, new_directory):
        os.rename(old, new, src_dir_fd=old_directory, dst_dir_fd=new_directory)


def truncate(path: AnyPath, size: int) -> None:
    with path.open("r+b") as file:
        file.truncate(size)


def remove_tree(path: AnyPath) -> None:
    """Removes as much of it as can be removed."""
    with contextlib.suppress(FileNotFoundError), located(path) as (name, directory):
        shutil.rmtree(name, ignore_errors=True, dir_fd=directory)


@contextlib.contextmanager
def output_file(path: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """For a command's `--out`: yields a path to write to, which replaces `path` on success."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111  (which raises for an unknown user)
    if (suffix := path.suffix.lower()) not in suffixes:
        raise InputError(f"{path}: its name must end in {' or '.join(suffixes)}")
    try:
        if path.is_dir():
            raise InputError(f"{path}: is a directory")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as directory:
            yield (partial := Path(directory, f"output{suffix}").absolute())
            partial.replace(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from error


def as_json(mapping: Mapping[str, Any], indent: int | None = None) -> str:
    return json.dumps(mapping, indent=indent, allow_nan=False) + "\n"


def append_line(path: AnyPath, mapping: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(as_json(mapping))


def truncate_lines(path: AnyPath, keep: Callable[[Any], bool]) -> None:
    """Ends a file of JSON lines before the first line that is unfinished, or is not to be kept."""
    if not path.exists():
        return
    size = 0
    with path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a damaged line may stay
                if not (line.endswith(b"\n") and keep(json.loads(line))):
                    break
            size += len(line)
    truncate(path, size)


class LineReader:
    """Streams a file of JSON lines that may be growing. Each loop starts where the last stopped."""

    def __init__(self, path: AnyPath) -> None:
        self._path = path
        self._offset = self._number = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Empty if there is no such file. A damaged line is left out, with a warning."""
        try:
            with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
                file.seek(self._offset)
                while (line := file.readline()).endswith(b"\n"):
                    self._offset, self._number = self._offset + len(line), self._number + 1
                    if (found := _parsed(line)) is not None:
                        yield found
                    else:
                        where = printable(f"{self._path}: line {self._number}")
                        warnings.warn(f"{where} is damaged, and is left out", stacklevel=2)
        except OSError as error:
            raise InputError(f"{self._path}: cannot be read: {error.strerror}") from error

    def last(self) -> dict[str, Any]:
        """The last whole line, or an empty dict if there is none yet."""
        with self._path.open("rb") as file:
            lines = deque(file, maxlen=2)  # one may be being written, or was when the run died
        return next(filter(None, map(_parsed, reversed(lines))), {})


def _parsed(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        return found if isinstance(found := json.loads(line), dict) else None
    return None
