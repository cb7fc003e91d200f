"""The files that commands write where the user says: whole, or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from paceline_core.errors import InputError


@contextlib.contextmanager
def output_file(path: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` if nothing is raised."""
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
