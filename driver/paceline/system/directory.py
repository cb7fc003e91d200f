"""A directory that is reached through a descriptor, whatever becomes of its name.

A driver can be suspended between any check and its next write. Meanwhile its directory may be
moved or removed, and another run may take the name. No path here can lead into that one.
"""

import contextlib
import errno
import fcntl
import fnmatch
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any, Literal

_LOCK_TRIES = 10
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class HeldDirectory:
    """A directory that is held open, and may be locked."""

    def __init__(self, path: Path) -> None:
        self.path = path  # where it was when it was opened
        self._closing = contextlib.ExitStack()
        self._descriptor: int | None = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._closing.callback(os.close, self._descriptor)
        self._lock: tuple[str, os.stat_result] | None = None

    @property
    def root(self) -> "HeldPath":
        return HeldPath(self, PurePath())

    def lock(self, name: str) -> None:
        """Raises `BlockingIOError` if it is taken. The lock ends with this process."""
        file = self._closing.enter_context((self.root / name).open("a"))
        # Other machines see only a file's lock, and the directory's outlasts that file's removal.
        for descriptor in (file.fileno(), self.descriptor()):
            _lock(descriptor)
            self._closing.callback(_unlock, descriptor, os.getpid())
        self._lock = name, os.fstat(file.fileno())

    def descriptor(self) -> int:
        """Raises `FileNotFoundError` once it is closed, or its lock file has been removed."""
        if self._descriptor is None or (self._lock and not _is_at(*self._lock, self._descriptor)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return self._descriptor

    @property
    def fate(self) -> Literal["moved", "removed"] | None:
        """What has happened to the directory, or None if it is still in its place."""
        try:
            own = os.fstat(self.descriptor())
        except FileNotFoundError:
            return "removed"
        return None if _is_at(str(self.path), own) else "moved"

    def close(self) -> None:
        self._descriptor = None
        self._closing.close()


@dataclass(frozen=True)
class HeldPath:
    """A path inside a `HeldDirectory`, with the part of `Path`'s interface that Paceline uses.

    It is not an `os.PathLike`, so nothing can open it by name.
    """

    directory: HeldDirectory
    relative: PurePath

    def __str__(self) -> str:
        return str(self.directory.path / self.relative)

    def __truediv__(self, name: str) -> "HeldPath":
        return replace(self, relative=self.relative / name)

    @property
    def name(self) -> str:
        return self.relative.name

    @property
    def stem(self) -> str:
        return self.relative.stem

    @property
    def parent(self) -> "HeldPath":
        return replace(self, relative=self.relative.parent)

    def with_name(self, name: str) -> "HeldPath":
        return replace(self, relative=self.relative.with_name(name))

    def with_suffix(self, suffix: str) -> "HeldPath":
        return replace(self, relative=self.relative.with_suffix(suffix))

    def stat(self) -> os.stat_result:
        with located(self) as (name, descriptor):
            return os.stat(name, dir_fd=descriptor)

    def exists(self) -> bool:
        with _unless_gone():
            return bool(self.stat())
        return False

    def glob(self, pattern: str) -> list["HeldPath"]:
        """Matches this directory's own entries only."""
        with _unless_gone(), opened(self) as descriptor:
            names = os.listdir(descriptor)  # noqa: PTH208
            return [self / name for name in fnmatch.filter(names, pattern)]
        return []

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        with located(self) as (name, descriptor):
            opener = partial(os.open, mode=0o666, dir_fd=descriptor)
            return open(name, mode, opener=opener, **options)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return bytes(file.read())

    def touch(self) -> None:
        self.open("ab").close()

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        if parents and len(self.relative.parts) > 1:
            self.parent.mkdir(parents=True, exist_ok=True)
        allowed = [FileExistsError] if exist_ok else []
        with contextlib.suppress(*allowed), located(self) as (name, descriptor):
            os.mkdir(name, dir_fd=descriptor)

    def unlink(self, missing_ok: bool = False) -> None:
        allowed = [FileNotFoundError] if missing_ok else []
        with contextlib.suppress(*allowed), located(self) as (name, descriptor):
            os.unlink(name, dir_fd=descriptor)


AnyPath = Path | HeldPath


@contextlib.contextmanager
def located(path: AnyPath) -> Iterator[tuple[str, int | None]]:
    """The name and the `dir_fd` for a system call. Its errors then have the whole path."""
    try:
        if isinstance(path, HeldPath):
            yield str(path.relative), path.directory.descriptor()
        else:
            yield str(path), None
    except OSError as error:
        error.filename = str(path)
        raise


@contextlib.contextmanager
def opened(path: AnyPath) -> Iterator[int]:
    """A descriptor of a file or a directory, for reading."""
    with located(path) as (name, directory):
        descriptor = os.open(name, os.O_RDONLY, dir_fd=directory)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _is_at(name: str, file: os.stat_result, directory: int | None = None) -> bool:
    with _unless_gone():
        return os.path.samestat(file, os.stat(name, dir_fd=directory))
    return False


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _GONE:
            raise


def _lock(descriptor: int) -> None:
    """Tries for a moment, since whoever asks if a run is live takes the lock for an instant."""
    for _ in range(_LOCK_TRIES - 1):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.02)
    return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _unlock(descriptor: int, owner: int) -> None:
    """Closing would not do, since a process that the user's script has forked shares the lock."""
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
