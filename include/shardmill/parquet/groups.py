"""Row groups: cut by decoded size, each encoded as a little Parquet file of its own and checked by decoding it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shardmill.errors import CheckError, DataError
from shardmill.metadata.manifest import ColumnStats, TokenCount
from shardmill.parquet.choice import Choice, choose, writer_options
from shardmill.parquet.splice import EncodedColumn, EncodedGroup
from shardmill.parquet.tensor_pages import dense_pages, dense_values
from shardmill.parquet.tensors import decode_own_group, dense_shape
from shardmill.spec import Settings
from shardmill.tables.schemas import conformed
from shardmill.tables.values import Digest, Sizes, as_array, row_sizes, table_row_sizes
from shardmill.tokenizing import estimate_tokens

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
class GroupFile:
    file: pa.Buffer
    schema: pa.Schema
    columns: dict[str, ColumnStats]
    tokens: TokenCount | None


def encode_group(table: pa.Table, settings: Settings) -> GroupFile:
    table = table.combine_chunks()
    choices = choose(table, settings.effort)
    raw = {name: int(row_sizes(table[name]).sum()) for name in table.column_names}
    try:
        file = _file(table, choices, settings.content_defined_chunking)
    except pa.ArrowException as error:
        raise DataError(f"Parquet cannot hold these rows: {error}") from None
    check_decoded(file, table)

    written = pq.read_metadata(file).row_group(0)
    stored = (written.column(index).total_compressed_size for index in range(written.num_columns))
    columns = {
        name: ColumnStats(
            raw=raw[name],
            stored=sum(next(stored) for _ in leaves),
            encodings=tuple(sorted(set(map(str, leaves.values())))),
        )
        for name, leaves in choices.items()
    }
    return GroupFile(file, table.schema, columns, estimate_tokens(table, settings.tokens) if settings.tokens else None)


def _file(table: pa.Table, choices: dict[str, dict[str, Choice]], chunking: bool) -> pa.Buffer:
    """pyarrow writes the schema and most columns; dense tensors are spliced in between them."""
    shapes = {field.name: shape for field in table.schema if (shape := dense_shape(field, len(table))) and not chunking}
    dense = {
        name: values for name in shapes if (values := dense_values(as_array(table[name]), shapes[name])) is not None
    }
    if not dense:
        return _written(table, choices, chunking)
    empty, others = EncodedGroup.from_file(_written(table.slice(0, 0), choices)), table.drop_columns(list(dense))
    written = iter(EncodedGroup.from_file(_written(others, choices)).columns if others.num_columns else ())
    columns: list[EncodedColumn] = []
    for name, leaves in choices.items():
        for choice in leaves.values():
            if name in dense:
                pages = list(dense_pages(dense[name], shapes[name], choice))
                columns.append(empty.columns[len(columns)].with_pages(pages, math.prod(shapes[name])))
            else:
                columns.append(next(written))
    return EncodedGroup(empty.footer, len(table), columns).to_file()


def _written(table: pa.Table, choices: dict[str, dict[str, Choice]], chunking: bool = False) -> pa.Buffer:
    step = max(1, len(table) * _STEP_BYTES // max(_STEP_BYTES, int(table_row_sizes(table).sum())))
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_batches(table.to_batches(step), table.schema),
        sink,
        row_group_size=max(1, len(table)),
        **writer_options({path: choice for leaves in choices.values() for path, choice in leaves.items()}),
        write_statistics=[name for name in table.column_names if _has_true_bounds(table[name])],
        write_batch_size=16_384,
        write_page_index=True,
        write_page_checksum=True,
        use_content_defined_chunking=chunking,
    )
    return sink.getvalue()


def check_decoded(file: pa.Buffer, source: pa.Table) -> None:
    expected, found = Digest(), Digest()
    expected.update(source)
    parquet = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
    for table in decode_own_group(parquet, file.slice, 0, source.column_names, _STEP_BYTES):
        found.update(conformed(table, source.schema))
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
