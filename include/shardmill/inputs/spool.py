"""Parsed rows and fetched files, kept between the readings of an input, so that each is parsed and fetched once."""

import os
import weakref
from collections.abc import Iterable, Iterator
from tempfile import TemporaryFile
from typing import BinaryIO

import pyarrow as pa

from shardmill.parquet.decoding import Span
from shardmill.runtime.caching import cached_property
from shardmill.runtime.scratch import work_folder

_SMALL_TABLE = 100_000  # bytes; writing and reading such a one costs more than parsing it
_IN_MEMORY = 64_000_000  # of those
_COLUMN_OVERHEAD = 1000


def spool_size(shard_size: int) -> int:
    """Return the room for a spool. Like everything else on local disk, it is a few shards."""
    return 4 * shard_size


class Spool:
    """Holds tables by the name of their file, while they fit its size. Its own file has no name, and goes with it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._used = 0
        self._room_in_memory = min(size, _IN_MEMORY)
        self._spans: dict[str, list[pa.Table | Span]] = {}  # each table, or where it is in the file

    def keep(self, name: str, tables: Iterable[pa.Table | None]) -> None:
        """Go through all the tables, and keep them unless one is None or there is no room."""
        start = self._used
        spans: list[pa.Table | Span] = []
        is_whole = True
        for table in tables:
            span = self._append(table) if is_whole and table is not None else None
            if span is None:
                is_whole = False
            else:
                spans.append(span)
        if is_whole:
            self._spans[name] = spans
        else:
            self._used = start

    def tables(self, name: str) -> Iterator[pa.Table] | None:
        """Return the tables of a file, or None if they were not kept."""
        if name not in self._spans:
            return None
        return (self._read(*kept) if isinstance(kept, tuple) else kept for kept in self._spans[name])

    def _read(self, start: int, length: int) -> pa.Table:
        buffer = pa.allocate_buffer(length)  # Arrow's pool saves the page faults of fresh memory
        filled = os.preadv(self._file.fileno(), [buffer], start)
        return pa.ipc.open_stream(buffer[:filled]).read_all()

    def _append(self, table: pa.Table) -> pa.Table | Span | None:
        start, size = self._used, table.get_total_buffer_size()
        in_memory = size + _COLUMN_OVERHEAD * table.num_columns
        if in_memory <= min(_SMALL_TABLE, self._room_in_memory):
            self._room_in_memory -= in_memory
            return table
        if start + size > self._size:
            return None
        try:
            self._file.seek(start)
            with pa.ipc.new_stream(self._file, table.schema) as writer:
                writer.write_table(table)
            self._file.flush()
        except OSError:  # the disk is full or cannot be written, which only costs time here
            self._size = 0
            return None
        self._used = self._file.tell()
        return start, self._used - start

    @cached_property
    def _file(self) -> BinaryIO:
        folder = work_folder()
        folder.mkdir(parents=True, exist_ok=True)
        file = TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as the spool)
        weakref.finalize(self, file.close)
        return file
