"""Row groups: cut by decoded size, each encoded as a little Parquet file of its own and checked by decoding it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shardmill.errors import CheckError, DataError
from shardmill.metadata.manifest import ColumnStats, TokenCount
from shardmill.names import MAX_ROW_BYTES
from shardmill.parquet.choice import LONG_ROW_BYTES, WRITE_BATCH_VALUES, TableChoices, choose, writer_options
from shardmill.parquet.long_rows import Shape, has_long_rows
from shardmill.parquet.splice import EncodedColumn, EncodedGroup
from shardmill.parquet.tensor_pages import dense_pages, dense_values
from shardmill.parquet.tensors import decode_own_group, dense_shape
from shardmill.spec import Settings
from shardmill.tables.digests import Digest
from shardmill.tables.schemas import conformed, is_any_list, quoted
from shardmill.tables.sizes import row_sizes, table_row_sizes
from shardmill.tables.values import Sizes, as_array, is_bytes
from shardmill.tokenizing import estimate_tokens

GROUP_BYTES = 32_000_000  # decoded; the Hub's viewer reads at most 300 MB at once
_STEP_BYTES = 2_000_000  # encoded or decoded at a time, which keeps pyarrow's level arrays small and in the cache


class Cutter:
    """Gathers tables and cuts them into row groups, at the same rows however they were batched."""

    def __init__(self, target_bytes: int) -> None:
        self._target_bytes = target_bytes
        self._tables: list[pa.Table] = []
        self._row_sizes: list[Sizes] = []
        self._waiting_bytes = 0

    def add(self, table: pa.Table) -> Iterator[pa.Table]:
        """Take more rows, and yield the row groups that they complete."""
        self._tables.append(table)
        self._row_sizes.append(table_row_sizes(table))
        if self._row_sizes[-1].max(initial=0) > MAX_ROW_BYTES:
            _check_row_limit(table)
        self._waiting_bytes += int(self._row_sizes[-1].sum())
        if self._waiting_bytes < self._target_bytes:
            return

        gathered = self._gathered(table.schema)
        sizes = np.concatenate(self._row_sizes)
        row_ends = np.cumsum(sizes)
        start = cut_bytes = 0
        while self._waiting_bytes - cut_bytes >= self._target_bytes:
            last_row = int(np.searchsorted(row_ends, cut_bytes + self._target_bytes))
            if last_row > start and sizes[last_row] > GROUP_BYTES:  # alone, it can be encoded in far less memory
                last_row -= 1
            yield gathered.slice(start, last_row + 1 - start)
            start = last_row + 1
            cut_bytes = int(row_ends[last_row])
        self._tables = [gathered.slice(start)]
        self._row_sizes = [sizes[start:]]
        self._waiting_bytes -= cut_bytes

    def rest(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield the rows that are left, if there are any, as a last row group."""
        if self._waiting_bytes:
            yield self._gathered(schema)

    def _gathered(self, schema: pa.Schema) -> pa.Table:
        return pa.concat_tables(conformed(table, schema) for table in self._tables if len(table))


def _check_row_limit(table: pa.Table) -> None:
    """Refuse a row whose values, without the offsets that `table_row_sizes` adds, are past the limit."""
    sizes = np.stack([row_sizes(column) for column in table.columns])
    largest_row = sizes[:, sizes.sum(axis=0).argmax()]
    if largest_row.sum() > MAX_ROW_BYTES:
        column_name = table.column_names[largest_row.argmax()]
        raise DataError(
            f"a row has {largest_row.sum():,} bytes, most in column {quoted(column_name)}, "
            f"and the limit is {MAX_ROW_BYTES / 1e9:g} GB. Cut it into several rows."
        )


@dataclass(frozen=True)
class GroupFile:
    """One row group as a Parquet file in memory, with what the manifest will say about it."""

    file: pa.Buffer
    schema: pa.Schema
    columns: dict[str, ColumnStats]
    tokens: TokenCount | None


def encode_group(table: pa.Table, settings: Settings) -> GroupFile:
    """Choose encodings for the rows, write them as one row group, and check that it decodes to the same rows."""
    table = table.combine_chunks()
    choices = choose(table, settings.effort)
    try:
        file = _write_group(table, choices, settings.content_defined_chunking)
    except pa.ArrowException as error:
        raise DataError(f"Parquet cannot hold these rows: {error}") from None
    check_decoded(file, table)
    columns = _column_stats(file, table, choices)
    tokens = estimate_tokens(table, settings.tokens) if settings.tokens else None
    return GroupFile(file, table.schema, columns, tokens)


def _column_stats(file: pa.Buffer, table: pa.Table, choices: TableChoices) -> dict[str, ColumnStats]:
    metadata = pq.read_metadata(file).row_group(0)
    leaf_sizes = (metadata.column(index).total_compressed_size for index in range(metadata.num_columns))
    stats = {}
    for name, leaves in choices.items():
        raw = int(row_sizes(table[name]).sum())
        stored = sum(islice(leaf_sizes, len(leaves)))
        encodings = {str(choice) for choice in leaves.values()}
        stats[name] = ColumnStats(raw=raw, stored=stored, encodings=tuple(sorted(encodings)))
    return stats


def _write_group(table: pa.Table, choices: TableChoices, content_defined_chunking: bool) -> pa.Buffer:
    """pyarrow writes the schema and most columns; dense tensors are spliced in between them."""
    tensors = _dense_tensors(table, long_rows_only=content_defined_chunking)
    if not tensors:
        return _write_with_pyarrow(table, choices, content_defined_chunking)

    template = EncodedGroup.from_file(_write_with_pyarrow(table.slice(0, 0), choices))
    others = table.drop_columns(list(tensors))
    other_leaves: Iterator[EncodedColumn] = iter(())
    if others.num_columns:
        other_leaves = iter(
            EncodedGroup.from_file(_write_with_pyarrow(others, choices, content_defined_chunking)).columns
        )

    columns: list[EncodedColumn] = []
    for name, leaves in choices.items():
        if name in tensors:
            values, shape = tensors[name]
            (choice,) = leaves.values()
            pages = list(dense_pages(values, shape, choice))
            empty_column = template.columns[len(columns)]
            columns.append(empty_column.with_pages(pages, values_per_row=math.prod(shape)))
        else:
            columns.extend(islice(other_leaves, len(leaves)))
    return EncodedGroup(template.footer, len(table), columns).to_file()


def _dense_tensors(table: pa.Table, long_rows_only: bool) -> dict[str, tuple[pa.Array, Shape]]:
    """Return the flat values and the shape of each column that can be written as a dense tensor."""
    tensors = {}
    for field in table.schema:
        shape = dense_shape(field, len(table), partial(_value_count, table[field.name]))
        if shape is None or (long_rows_only and not has_long_rows(shape)):
            continue
        values = dense_values(as_array(table[field.name]), shape)
        if values is not None:
            tensors[field.name] = (values, shape)
    return tensors


def _value_count(column: pa.ChunkedArray) -> int:
    values = as_array(column)
    while is_any_list(values.type):
        values = values.flatten()
    return len(values)


def _write_with_pyarrow(table: pa.Table, choices: TableChoices, content_defined_chunking: bool = False) -> pa.Buffer:
    table_bytes = int(table_row_sizes(table).sum())
    rows_per_step = max(1, len(table) * _STEP_BYTES // max(_STEP_BYTES, table_bytes))
    choices_by_path = {path: choice for leaves in choices.values() for path, choice in leaves.items()}
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_batches(table.to_batches(rows_per_step), table.schema),
        sink,
        row_group_size=max(1, len(table)),
        **writer_options(choices_by_path),
        write_statistics=[name for name in table.column_names if _has_true_bounds(table[name])],
        write_batch_size=WRITE_BATCH_VALUES,
        write_page_index=True,
        write_page_checksum=True,
        use_content_defined_chunking=content_defined_chunking,
    )
    return sink.getvalue()


def check_decoded(file: pa.Buffer, source: pa.Table) -> None:
    """Raise `CheckError` unless a file of one row group decodes to `source`, bit for bit."""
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
    if is_bytes(column.type):  # Parquet keeps no bounds this long, yet pyarrow would copy them several times
        return bool(row_sizes(column).max(initial=0) <= LONG_ROW_BYTES)
    return not types.is_nested(column.type)
