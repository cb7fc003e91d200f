"""Files of strict JSON, one object to a line, whose last line may still be being written."""

import contextlib
import json
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paceline.files import truncate
from paceline.held import Place
from paceline.printable import printable
from paceline_core.errors import InputError


def as_json(mapping: Mapping[str, Any], indent: int | None = None) -> str:
    return json.dumps(mapping, indent=indent, allow_nan=False) + "\n"


def append_line(path: Place, mapping: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(as_json(mapping))


def cut_lines(path: Place, keep: Callable[[Any], bool]) -> None:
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
    """Holds one line at a time. Each loop over it goes on where the one before has stopped."""

    def __init__(self, path: Place) -> None:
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
        """Empty if there is none yet."""
        with self._path.open("rb") as file:
            lines = deque(file, maxlen=2)  # one may be being written, or was when the run died
        return next(filter(None, map(_parsed, reversed(lines))), {})


def _parsed(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        return found if isinstance(found := json.loads(line), dict) else None
    return None
