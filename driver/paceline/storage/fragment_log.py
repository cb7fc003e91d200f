"""The fragment log: counted fragments on disk, in the order in which the ledger counted them.

So what a run had counted at any moment is a prefix of its log. The log is a directory of segments,
which are read in the order of their names. docs/run-directory.md gives the format.
"""

import contextlib
import itertools
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Literal

from google.protobuf.message import DecodeError

from paceline.storage.files import sync, truncate
from paceline.system.directory import AnyPath
from paceline_core.data.fragment import Fragment, Schema
from paceline_core.data.wire import decode_parts
from paceline_core.errors import InputError
from paceline_core.policy.spec import PolicySpec
from paceline_core.spaces.agents import UNNAMED
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.leaves import PlainData
from paceline_protos.v1 import fragment_pb2

_SEGMENT_BYTES = 256 << 20
# A record's length, the CRC-32 of that length, and the CRC-32 of its bytes. The first checksum
# tells a damaged length from a record that is still being written.
_FRAME = struct.Struct("<III")


class _Header(PlainData):
    paceline_log_format: Literal[1] = 1
    first_fragment: int  # counting from 0, so that a missing segment shows
    spaces: Spaces
    with_values: bool
    with_behaviour: bool
    memory_size: int
    policies: dict[str, Spaces] | None = None  # of a multi-agent run, where `spaces` is the first

    @property
    def schemas(self) -> list[Schema]:
        columns = self.with_values, self.with_behaviour, self.memory_size
        return [Schema.of(spaces, *columns) for spaces in self.by_policy.values()]

    @property
    def by_policy(self) -> dict[str, Spaces]:
        return self.policies or {UNNAMED: self.spaces}


class LogWriter:
    """Appends to a log that already holds that many `fragments`, in a new segment."""

    def __init__(
        self, directory: AnyPath, specs: Mapping[str, PolicySpec], fragments: int = 0
    ) -> None:
        directory.mkdir(exist_ok=True)
        self._directory = directory
        self._specs = specs
        self._fragments = self._synced = fragments
        self._begin_segment()

    def append(self, fragment: bytes) -> None:
        """Adds a serialised fragment."""
        if self._file.tell() >= self._segment_bytes and self._fragments > self._segment_start:
            self._file.close()
            self._begin_segment()
        self._write(fragment)
        self._fragments += 1

    def sync(self, end_segment: bool) -> None:
        """Returns once the disk has all that was appended. Another thread may append meanwhile."""
        since, self._synced = self._synced, self._segment_start
        for first, path in _segments(self._directory).items():
            if first >= since:
                sync(path)
        sync(self._directory)
        if end_segment:
            self._segment_bytes = 0

    def close(self) -> None:
        self._file.close()

    def _begin_segment(self) -> None:
        self._segment_start, self._segment_bytes = self._fragments, _SEGMENT_BYTES
        self._file = (self._directory / f"{self._fragments:012}.log").open("xb")
        spec = next(iter(self._specs.values()))
        spaces = {name: own.spaces for name, own in self._specs.items()}
        header = _Header(
            first_fragment=self._fragments,
            spaces=spec.spaces,
            with_values=spec.estimates_values,
            with_behaviour=spec.records_behaviour,
            memory_size=spec.memory_size,
            policies=None if UNNAMED in spaces else spaces,
        )
        self._write(header.model_dump_json().encode())

    def _write(self, record: bytes) -> None:
        frame = _FRAME.pack(len(record), _checksum_of(len(record)), zlib.crc32(record))
        self._file.writelines([frame, record])
        self._file.flush()


class LogReader:
    """Reads a whole log. Damage raises `InputError`, but an unfinished last record does not."""

    def __init__(self, directory: AnyPath) -> None:
        self._segments = list(_segments(directory).values())
        if not self._segments:
            raise InputError(f"{directory}: the fragment log is missing")
        with _opened(self._segments[0]) as records:
            self.policies = _Header.model_validate_json(next(records, b"")).by_policy

    def __iter__(self) -> Iterator[Fragment]:
        return self.read(lambda _: None)

    def read(self, on_progress: Callable[[float], None]) -> Iterator[Fragment]:
        """Each policy's part of each. `on_progress` is given the share that has been read."""
        count, done, size = 0, 0, sum(path.stat().st_size for path in self._segments)
        for path in self._segments:
            with _opened(path) as records:
                if (first := next(records, None)) is None:
                    continue
                header = _Header.model_validate_json(first)
                if header.first_fragment != count:
                    raise ValueError(f"it follows {count} fragments, not {header.first_fragment}")
                schemas = header.schemas
                for record in records:
                    yield from decode_parts(fragment_pb2.Fragment.FromString(record), schemas)
                    count, done = count + 1, done + _FRAME.size + len(record)
                    on_progress(min(1, done / size))


def read_numbered(directory: AnyPath, numbers: range) -> Iterator[tuple[int, bytes]]:
    """These serialised fragments, counting from 1. Raises `InputError` unless all are whole."""
    segments, wanted = _segments(directory), numbers.start
    for first, following in itertools.pairwise([*segments, numbers.stop]):
        if first < wanted <= following and wanted < numbers.stop:
            with _opened(segments[first]) as records:
                last = min(following, numbers.stop - 1)
                for record in itertools.islice(records, wanted - first, last - first + 1):
                    yield wanted, record
                    wanted += 1
    if wanted < numbers.stop:
        raise InputError(f"{directory}: fragment {wanted} is missing from the log")


def last_segment_of(directory: AnyPath, fragments: int) -> range:
    """The numbers that must be whole for `truncate_log` to keep that many."""
    firsts = [first for first in _segments(directory) if first < fragments]
    return range(max(firsts, default=0) + 1, fragments + 1)


def truncate_log(directory: AnyPath, fragments: int) -> None:
    """Keeps the first `fragments` fragments, and removes the rest."""
    for first, path in reversed(_segments(directory).items()):
        if first >= fragments:
            path.unlink()
            continue
        try:
            with _opened(path) as records:
                kept = itertools.islice(records, 1 + fragments - first)
                size = sum(_FRAME.size + len(record) for record in kept)
        except InputError:
            return  # then the checkpoint needs none of it
        truncate(path, size)
        sync(path)
        return


def drop_all_but(directory: AnyPath, needed: Sequence[range]) -> None:
    """Removes the segments that hold none of these fragments. The last always stays."""
    for (first, path), (following, _) in itertools.pairwise(_segments(directory).items()):
        if not any(each.start <= following and first + 1 < each.stop for each in needed):
            path.unlink()


def _segments(directory: AnyPath) -> dict[int, AnyPath]:
    """The log's files in order, keyed by how many fragments come before each."""
    paths: Iterable[AnyPath] = directory.glob("[0-9]" * 12 + ".log")
    return {int(path.stem): path for path in sorted(paths, key=str)}


@contextlib.contextmanager
def _opened(path: AnyPath) -> Iterator[Iterator[bytes]]:
    try:
        with path.open("rb") as file:
            yield _records(file)
    except (OSError, ValueError, DecodeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: not a readable part of a fragment log: {cause}") from error


def _records(file: IO[bytes]) -> Iterator[bytes]:
    size = os.fstat(file.fileno()).st_size
    while (start := file.tell()) + _FRAME.size <= size:
        length, length_checksum, checksum = _FRAME.unpack(file.read(_FRAME.size))
        sound = _checksum_of(length) == length_checksum
        if sound and start + _FRAME.size + length > size:
            return
        if not sound or zlib.crc32(record := file.read(length)) != checksum:
            raise ValueError(f"the record at byte {start} fails its checksum")
        yield record


def _checksum_of(length: int) -> int:
    return zlib.crc32(length.to_bytes(4, "little"))
