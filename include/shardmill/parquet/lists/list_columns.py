"""Which columns are lists of numbers that shardmill puts into pages itself, and reading a row group that has some."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shardmill.arrow.schemas import tensor_parts, tensor_type
from shardmill.parquet.decoding import column_span, decode_rows, leaves_of
from shardmill.parquet.lists.flat_encoding import PAGE_VALUES, PagePlan
from shardmill.parquet.lists.ragged import decode_ragged, ragged_pages
from shardmill.parquet.lists.tensors import (
    Shape,
    decode_dense,
    decode_long_rows,
    dense_pages,
    has_long_rows,
    pages_within_rows,
)
from shardmill.parquet.wire.flat_pages import FlatDecoder, NotFlatError
from shardmill.parquet.wire.splice import Page, split_pages, view


@dataclass(frozen=True)
class ListColumn:
    """A column of one row group that is lists of numbers, of which only the outermost may vary in length."""

    leaf: pa.DataType
    length: int | None  # of the outermost list, if its type fixes that
    item_shape: Shape
    rows: int
    value_count: int

    @classmethod
    def of(cls, field: pa.Field, rows: int, value_count: int) -> Self | None:
        """Return None for any other column, and for one that is too small to gain."""
        leaf, sizes = tensor_parts(field.type)
        is_numeric = types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf)
        if not sizes or not is_numeric or not all(sizes[1:]) or value_count <= PAGE_VALUES:
            return None
        # The levels are those of a column which could hold a null at every depth.
        if not field.nullable or field.type != tensor_type(leaf, sizes):
            return None
        return cls(leaf, sizes[0], tuple(size for size in sizes[1:] if size), rows, value_count)

    @property
    def long_row_shape(self) -> Shape | None:
        """The shape of the rows, if they are spread over pages. One row has a shape even if its length could vary."""
        if self.length is None and self.rows != 1:
            return None
        shape = (self.length or self.value_count // math.prod(self.item_shape), *self.item_shape)
        return shape if has_long_rows(shape) else None

    def page_plans(self, column: pa.Array) -> Iterator[PagePlan]:
        if self.long_row_shape:
            return pages_within_rows(self.long_row_shape, self.rows)
        if self.length is None:
            return ragged_pages(column, self.item_shape)
        return dense_pages((self.length, *self.item_shape), self.rows)

    def decode(self, pages: Iterable[Page]) -> Iterator[pa.Array]:
        """Decode the column. Raises `NotFlatError` at a page that `page_plans` would not give."""
        if shape := self.long_row_shape:
            for row in decode_long_rows(FlatDecoder(pages, self.leaf), self.leaf, shape, self.rows):
                yield row if self.length else pa.ListArray.from_arrays([0, shape[0]], row.values)
        else:
            yield from self.decode_rows(pages, self.rows)

    def decode_rows(self, pages: Iterable[Page], rows: int) -> Iterator[pa.Array]:
        """Decode some of the column's pages, which hold so many whole rows."""
        decoder = FlatDecoder(pages, self.leaf)
        if self.length is None:
            return decode_ragged(decoder, self.item_shape, rows)
        return decode_dense(decoder, (self.length, *self.item_shape), rows)


def flat_values(column: pa.Array) -> pa.Array | None:
    """Return all the values of a list column in order, or None if anything but a row of varying length is null."""
    if types.is_list(column.type):
        column = column.flatten()
    while types.is_fixed_size_list(column.type) and not column.null_count:
        column = column.flatten()
    return None if column.null_count else column


def decode_own_group(
    file: pq.ParquetFile, read: Callable[[int, int], pa.Buffer], group: int, columns: Sequence[str], batch_rows: int
) -> Iterator[pa.Table]:
    """Do what `decode_rows` does, faster, for a shard of shardmill's. `read` takes a start and a length."""
    metadata = file.metadata.row_group(group)
    schema = file.schema_arrow
    leaves = leaves_of(schema)

    def decode_list(name: str, column: ListColumn) -> Iterator[pa.Table]:
        start, length = column_span(metadata.column(leaves[name][0]))
        rows_done = 0
        try:
            for array in column.decode(split_pages(view(read(start, length)))):
                yield pa.table({name: array})
                rows_done += len(array)
        except NotFlatError:
            pass  # pyarrow takes over below, and says what is wrong if the column is damaged
        if rows_done < metadata.num_rows:
            yield from decode_rows(file, group, [name], batch_rows, skip=rows_done)

    streams, other_columns = [], []
    for name in columns:
        column = ListColumn.of(schema.field(name), metadata.num_rows, metadata.column(leaves[name][0]).num_values)
        if column:
            streams.append(decode_list(name, column))
        else:
            other_columns.append(name)
    if not streams:
        return decode_rows(file, group, columns, batch_rows)
    if other_columns:
        streams.append(decode_rows(file, group, other_columns, batch_rows))
    return _side_by_side(streams, columns, metadata.num_rows, batch_rows)


def _side_by_side(
    streams: list[Iterator[pa.Table]], names: Sequence[str], rows: int, max_rows: int
) -> Iterator[pa.Table]:
    """Join streams that hold different columns of the same rows, each cut in its own places, into one stream."""
    waiting = [pa.table({})] * len(streams)
    while rows:
        waiting = [table if len(table) else next(stream) for table, stream in zip(waiting, streams, strict=True)]
        count = min(max_rows, *map(len, waiting))
        columns = {name: table[name][:count] for table in waiting for name in table.column_names}
        yield pa.table({name: columns[name] for name in names})
        waiting = [table.slice(count) for table in waiting]
        rows -= count
