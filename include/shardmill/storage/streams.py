"""Reading a stored file as a seekable stream."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import BinaryIO, cast

import pyarrow as pa

from shardmill.errors import disk_errors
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
    from shardmill.storage.remote_file import RemoteFile  # local files need not wait for fsspec

    return cast(BinaryIO, RemoteFile(storage, path, block_size=_READ_AHEAD, size=size))
