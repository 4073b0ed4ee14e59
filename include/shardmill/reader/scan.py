"""Scans: the matching rows of the wanted columns, in order, as Arrow batches."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from shardmill.reader.catalog import Catalog
from shardmill.reader.fetching import DataFile
from shardmill.reader.filters import Filter
from shardmill.tables.schemas import conformed
from shardmill.threads import ordered_map

_THREADS = 4
_DECODED_AHEAD = 128_000_000  # of one row group; the rest of a larger one is decoded as it is asked for


@dataclass(frozen=True)
class RowGroup:
    file: DataFile
    index: int
    first_row: int  # in its file
    rows: int


def row_groups(catalog: Catalog, file: DataFile) -> list[RowGroup]:
    counts = catalog.group_rows(file)
    starts = np.cumsum([0, *counts]).tolist()
    return [RowGroup(file, index, starts[index], rows) for index, rows in enumerate(counts)]


@dataclass(frozen=True)
class Scan:
    catalog: Catalog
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
        left = float("inf") if self.limit is None else self.limit
        with closing(self._groups()) as wanted, closing(ordered_map(self._read, wanted, _THREADS, _THREADS)) as groups:
            for table in (table for tables in groups for table in tables):
                for batch in table.to_batches():
                    if rows := int(min(len(batch), left)):
                        yield batch.slice(0, rows)
                    if not (left := left - rows):
                        return

    def _groups(self) -> Generator[RowGroup, None, None]:
        files = self.catalog.files(self.filter.may_match) if self.filter else self.catalog.files()
        rows = 0
        with closing(ordered_map(self._matching_groups, files, 8, 8)) as found:
            for group in (group for groups in found for group in groups if group.rows):
                if self.limit is not None and rows >= self.limit:
                    return
                rows += 0 if self.filter else group.rows
                yield group

    def _matching_groups(self, file: DataFile) -> list[RowGroup]:
        groups, fetcher = row_groups(self.catalog, file), self.catalog.fetcher
        if not self.filter:
            return groups
        stored = fetcher.footer(file).schema_arrow
        return [
            groups[index] for index in self.filter.groups(fetcher.footer_bytes(file), stored, file.keys, len(groups))
        ]

    def _read(self, group: RowGroup) -> Iterable[pa.Table]:
        tables, ahead, size = self._tables(group), [], 0
        for table in tables:
            ahead.append(table)
            if (size := size + table.nbytes) > _DECODED_AHEAD:
                break
        return (table for some in (ahead, tables) for table in some)

    def _tables(self, group: RowGroup) -> Iterator[pa.Table]:
        needed = self.catalog.select([*self.columns.names, *(self.filter.columns if self.filter else ())])
        file, position = group.file, group.first_row
        if needed.names:
            decoded = self.catalog.fetcher.tables(file, group.index, needed.names, self.batch_bytes)
        else:
            decoded = iter([pa.table({"": pa.nulls(group.rows)}).select([])])
        for part in decoded:
            table = self.catalog.conformed(part, file, needed)
            if self.path_column:
                table = table.append_column(self.path_column, pa.repeat(file.path, len(part)))
            if self.row_id_column:
                # A shard is named after its content, so a row keeps its id for as long as its shard is published.
                first = np.uint64(xxhash.xxh3_64_intdigest(file.path.encode()))
                table = table.append_column(
                    self.row_id_column, [first + np.arange(position, position + len(part), dtype=np.uint64)]
                )
            position += len(part)
            yield conformed(table.filter(self.filter.expression) if self.filter else table, self.schema)
