"""Reading a stored file as a seekable stream."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import BinaryIO, cast

import pyarrow as pa
from fsspec.spec import AbstractBufferedFile

from shardmill.errors import StoreError, disk_errors
from shardmill.storage.interface import Entry, Storage

_READ_AHEAD = 8 << 20


@contextmanager
def open_content(storage: Storage, entry: Entry) -> Iterator[BinaryIO]:
    """Open a file with any `Content-Encoding` undone, unless its name ends in .gz, which then stands for that."""
    with open_file(storage, entry.path, entry.size) as stored:
        if not entry.is_gzipped or entry.path.lower().endswith(".gz"):
            yield stored
            return
        with TemporaryFile() as unpacked:  # some formats need to seek
            shutil.copyfileobj(pa.CompressedInputStream(stored, "gzip"), unpacked)
            unpacked.seek(0)
            yield unpacked


def open_file(storage: Storage, path: str, size: int) -> BinaryIO:
    if local := storage.local_path(path):
        with disk_errors(local):
            return local.open("rb")
    return cast(BinaryIO, _RemoteFile(storage, path, block_size=_READ_AHEAD, size=size))


class _RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """A seekable stream that reads ahead. fsspec calls its storage `fs`."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        if start == end:
            return b""
        data: bytes = self.fs.read(self.path, start, end - start)
        if len(data) != end - start:
            raise StoreError(f"{self.fs.location}/{self.path} changed while it was read.")
        return data
