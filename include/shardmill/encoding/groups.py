"""Row groups: cut by decoded size, each encoded as a little Parquet file of its own and checked by decoding it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shardmill.encoding.choice import choose, writer_options
from shardmill.encoding.tokens import estimate_tokens
from shardmill.errors import CheckError, DataError
from shardmill.format.manifest import ColumnStats, TokenCount
from shardmill.format.schemas import conformed
from shardmill.format.values import Digest, Sizes, row_sizes, table_row_sizes
from shardmill.spec import Settings

GROUP_BYTES = 32_000_000  # decoded; the Hub's viewer reads at most 300 MB at once
_STEP_BYTES = 2_000_000  # encoded or decoded at a time, which keeps pyarrow's level arrays small and in the cache


class Cutter:
    """Gathers tables and cuts them into row groups, at the same rows however they were batched."""

    def __init__(self, target: int) -> None:
        self._target = target
        self._tables: list[pa.Table] = []
        self._sizes: list[Sizes] = []
        self._total = 0

    def add(self, table: pa.Table) -> Iterator[pa.Table]:
        self._tables.append(table)
        self._sizes.append(table_row_sizes(table))
        self._total += int(self._sizes[-1].sum())
        if self._total < self._target:
            return
        gathered, sizes = self._gathered(table.schema), np.concatenate(self._sizes)
        ends = np.cumsum(sizes)
        start = done = 0
        while self._total - done >= self._target:
            stop = int(np.searchsorted(ends, done + self._target)) + 1
            yield gathered.slice(start, stop - start)
            start, done = stop, int(ends[stop - 1])
        self._tables, self._sizes, self._total = [gathered.slice(start)], [sizes[start:]], self._total - done

    def rest(self, schema: pa.Schema) -> Iterator[pa.Table]:
        if self._total:
            yield self._gathered(schema)

    def _gathered(self, schema: pa.Schema) -> pa.Table:
        return pa.concat_tables(conformed(table, schema) for table in self._tables if len(table))


@dataclass(frozen=True)
class Group:
    file: pa.Buffer
    schema: pa.Schema
    columns: dict[str, ColumnStats]
    tokens: TokenCount | None


def encode_group(table: pa.Table, settings: Settings) -> Group:
    table = table.combine_chunks()
    choices = choose(table, settings.effort)
    raw = {name: int(row_sizes(table[name]).sum()) for name in table.column_names}
    step = max(1, len(table) * _STEP_BYTES // max(_STEP_BYTES, sum(raw.values())))
    sink = pa.BufferOutputStream()
    try:
        pq.write_table(
            pa.Table.from_batches(table.to_batches(step)),
            sink,
            row_group_size=len(table),
            **writer_options({path: choice for leaves in choices.values() for path, choice in leaves.items()}),
            write_statistics=[name for name in table.column_names if _has_true_bounds(table[name])],
            write_batch_size=16_384,
            write_page_index=True,
            write_page_checksum=True,
            use_content_defined_chunking=settings.content_defined_chunking,
        )
    except pa.ArrowException as error:
        raise DataError(f"Parquet cannot hold these rows: {error}") from None
    file = pq.ParquetFile(sink_bytes := sink.getvalue(), pre_buffer=False, page_checksum_verification=True)
    check_decoded(file, table, step)

    written = file.metadata.row_group(0)
    stored = (written.column(index).total_compressed_size for index in range(written.num_columns))
    columns = {
        name: ColumnStats(
            raw=raw[name],
            stored=sum(next(stored) for _ in leaves),
            encodings=tuple(sorted(set(map(str, leaves.values())))),
        )
        for name, leaves in choices.items()
    }
    return Group(
        sink_bytes, table.schema, columns, estimate_tokens(table, settings.tokens) if settings.tokens else None
    )


def check_decoded(file: pq.ParquetFile, source: pa.Table, batch_rows: int) -> None:
    expected, found = Digest(), Digest()
    expected.update(source)
    for batch in file.iter_batches(batch_rows, use_threads=False):
        found.update(conformed(pa.table(batch), source.schema))
    if found.name() != expected.name():
        raise CheckError(
            f"a row group does not decode to what was encoded: expected {expected.rows:,} rows with digest "
            f"{expected.name()}, found {found.rows:,} with {found.name()}. Nothing was published."
        )


def _has_true_bounds(column: pa.ChunkedArray) -> bool:
    """Minimum and maximum ignore NaN, so a reader that trusted them would skip rows that match its filter."""
    if types.is_floating(column.type):
        return not np.isnan(np.asarray(column.drop_null())).any()
    return not types.is_nested(column.type)
