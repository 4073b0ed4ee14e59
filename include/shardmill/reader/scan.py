"""Scans: the matching rows of the wanted columns, in order, as Arrow batches."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import xxhash

from shardmill.arrow.schemas import conform
from shardmill.arrow.selecting import filter_rows
from shardmill.reader.data_files import DataFile
from shardmill.reader.filters import Filter
from shardmill.reader.index import Index, RowGroup
from shardmill.runtime.threads import ordered_map

_THREADS = 4
_DECODED_AHEAD = 128_000_000  # of one row group; the rest of a larger one is decoded as it is asked for


@dataclass(frozen=True)
class Scan:
    index: Index
    columns: pa.Schema
    filter: Filter | None
    limit: int | None
    batch_bytes: int
    path_column: str | None
    row_id_column: str | None

    @property
    def schema(self) -> pa.Schema:
        added = [(self.path_column, pa.string()), (self.row_id_column, pa.uint64())]
        return pa.schema([*self.columns, *((name, kind) for name, kind in added if name)])

    def batches(self) -> Generator[pa.RecordBatch, None, None]:
        left = math.inf if self.limit is None else self.limit
        with closing(self._groups()) as wanted, closing(ordered_map(self._read, wanted, _THREADS, _THREADS)) as groups:
            for table in chain.from_iterable(groups):
                for batch in table.to_batches():
                    rows = int(min(len(batch), left))
                    if rows:
                        yield batch.slice(0, rows)
                    left -= rows
                    if not left:
                        return

    def _groups(self) -> Generator[RowGroup, None, None]:
        files = self.index.iter_files(self.filter.may_match if self.filter else None)
        certain_rows = 0  # with a filter, no row is certain before it is read
        with closing(ordered_map(self._matching_groups, files, 8, 8)) as found:
            for group in chain.from_iterable(found):
                if self.limit is not None and certain_rows >= self.limit:
                    return
                if group.rows:
                    certain_rows += 0 if self.filter else group.rows
                    yield group

    def _matching_groups(self, file: DataFile) -> list[RowGroup]:
        return self.filter.groups_of(file, self.index) if self.filter else self.index.groups(file)

    def _read(self, group: RowGroup) -> Iterable[pa.Table]:
        """Decode the start of a row group on this thread, and leave the rest to whoever iterates the result."""
        tables = self._tables(group)
        ahead, size = [], 0
        for table in tables:
            ahead.append(table)
            size += table.nbytes
            if size > _DECODED_AHEAD:
                break
        return chain(ahead, tables)

    def _tables(self, group: RowGroup) -> Iterator[pa.Table]:
        needed = self.index.select([*self.columns.names, *(self.filter.columns if self.filter else ())])
        # A shard is named after its content, so a row keeps its id for as long as its shard is published.
        first_id = np.uint64(xxhash.xxh3_64_intdigest(group.file.path.encode()))
        position = group.first_row
        for table in self.index.tables(group, needed, self.batch_bytes):
            rows = len(table)
            if self.path_column:
                table = table.append_column(self.path_column, pa.repeat(group.file.path, rows))
            if self.row_id_column:
                ids = first_id + np.arange(position, position + rows, dtype=np.uint64)
                table = table.append_column(self.row_id_column, [ids])
            position += rows
            yield conform(filter_rows(table, self.filter.matches(table)) if self.filter else table, self.schema)
