"""Opening input files, which must be as they were planned. Small ones are fetched whole, and side by side."""

import io
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import BinaryIO

import pyarrow as pa

from shardmill.errors import InputUnavailableError
from shardmill.input_formats import MAX_POINTER_BYTES, refuse_pointer
from shardmill.inputs.discovery import Input
from shardmill.inputs.layout import Keys
from shardmill.inputs.spool import Spool
from shardmill.locations import Credentials, Location
from shardmill.runtime.threads import parallel_map
from shardmill.storage import open_storage
from shardmill.storage.interface import Entry, Storage
from shardmill.storage.local_files import FileVersion, has_version, stamp_of
from shardmill.storage.streams import open_content

_SMALL_FILE = 2_000_000
_FILES_AHEAD = 1024
_BYTES_AHEAD = 32_000_000
_FETCHES_AT_ONCE = 32


@dataclass(frozen=True)
class InputFile:
    """A file to read, wherever it lies."""

    name: str
    open: Callable[[], AbstractContextManager[BinaryIO]]
    keys: Keys = field(default_factory=dict)  # from its key=value folders; they become columns
    size: int | None = None


def _is_as_planned(planned: Input, entry: Entry) -> bool:
    if planned.stamp is None:
        return entry.version == planned.version
    return has_version(planned.name, FileVersion(planned.version, planned.stamp))


@contextmanager
def open_input(planned: Input, credentials: Credentials) -> Iterator[BinaryIO]:
    """Open a file, which must be as it was planned both before and after it is read."""
    storage = _storage_of(planned, credentials)

    def unchanged() -> Entry:
        if planned.revision:
            return Entry(planned.path, planned.size, planned.version)
        entry = storage.stat(planned.path)
        if entry is None or not _is_as_planned(planned, entry):
            raise InputUnavailableError(
                f"{planned.name} has changed or gone since the run was planned. Start a new run."
            )
        return entry

    with open_content(storage, unchanged()) as stream:
        yield stream
    unchanged()


class InputOpener:
    """Opens some files, which are mostly asked for in their order. What it fetches, it keeps in the spool."""

    def __init__(self, files: Sequence[Input], credentials: Credentials, spool: Spool) -> None:
        self._credentials = credentials
        self._spool = spool
        self._remote = [file for file in files if file.stamp is None and file.size <= _SMALL_FILE]
        self._places = {file.name: place for place, file in enumerate(self._remote)}
        self._fetched: dict[str, bytes] = {}

    def file(self, planned: Input) -> InputFile:
        return InputFile(planned.name, partial(self._open, planned), planned.keys, planned.size)

    def contents(self, files: Sequence[Input]) -> list[bytes]:
        """Return some files whole, whatever their size."""
        remote = {file.name: file for file in files if file.stamp is None}
        found = {name: content for name in remote if (content := self._spooled(name)) is not None}
        found |= self._fetch([file for name, file in remote.items() if name not in found])
        return [self._read(file) if file.stamp else found[file.name] for file in files]

    def _open(self, planned: Input) -> AbstractContextManager[BinaryIO]:
        if planned.size > _SMALL_FILE or planned.is_gzipped:
            return self._stream(planned)
        return io.BytesIO(self._content(planned))

    @contextmanager
    def _stream(self, planned: Input) -> Iterator[BinaryIO]:
        with open_input(planned, self._credentials) as stream:
            if planned.size < MAX_POINTER_BYTES:
                refuse_pointer(planned.name, stream.read(MAX_POINTER_BYTES))
                stream.seek(0)
            yield stream

    def _content(self, planned: Input) -> bytes:
        if planned.stamp:
            return self._read(planned)
        if planned.name not in self._fetched:
            if (content := self._spooled(planned.name)) is not None:
                return content
            ahead = self._remote[self._places[planned.name] :][:_FILES_AHEAD]
            self._fetched = self._fetch(
                ahead[: bisect_left(list(accumulate(one.size for one in ahead)), _BYTES_AHEAD) + 1]
            )
        return self._fetched[planned.name]

    def _fetch(self, files: Sequence[Input]) -> dict[str, bytes]:
        contents = parallel_map(self._read, files, _FETCHES_AT_ONCE)
        fetched = {file.name: content for file, content in zip(files, contents, strict=True)}
        for name, content in fetched.items():
            self._spool.keep(f"content of {name}", [pa.table([pa.array([content], pa.binary())], ["content"])])
        return fetched

    def _spooled(self, name: str) -> bytes | None:
        return next((table[0][0].as_py() for table in self._spool.tables(f"content of {name}") or ()), None)

    def _read(self, planned: Input) -> bytes:
        content = _local_content(planned) if planned.stamp else self._remote_content(planned)
        if content is None:  # only the long way knows whether the file has changed, and says so
            with open_input(planned, self._credentials) as stream:
                content = stream.read()
        refuse_pointer(planned.name, content)
        return content

    def _remote_content(self, planned: Input) -> bytes | None:
        """Return None unless one request shows that the file is as it was planned."""
        if planned.is_gzipped or planned.revision:
            return None
        content, version = _storage_of(planned, self._credentials).read_versioned(planned.path)
        is_plain = content is not None and len(content) == planned.size  # not every listing shows a `Content-Encoding`
        return content if is_plain and version == planned.version else None


def _local_content(planned: Input) -> bytes | None:
    """Return None unless the file's stamp shows that it is as it was planned."""
    try:
        descriptor = os.open(planned.name, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        content = os.read(descriptor, planned.size)
        return content if len(content) == planned.size and stamp_of(os.fstat(descriptor)) == planned.stamp else None
    except OSError:
        return None
    finally:
        os.close(descriptor)


def _storage_of(planned: Input, credentials: Credentials) -> Storage:
    return open_storage(Location.parse(planned.root), credentials).at(planned.revision)
