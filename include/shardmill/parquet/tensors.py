"""Dense tensors, decoded as flat values.

Parquet marks the place of every nested value with two levels, and pyarrow spends more time on those than on the values.
But where the shape is fixed and nothing is null, the levels of a page depend on its number of rows alone. So pyarrow
works them out once; they are put before the flat values when writing, and recognised and skipped when reading.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shardmill.parquet.decoding import batch_rows, column_span, decode_group, leaves_of
from shardmill.parquet.splice import EncodedGroup, Page, split_pages, view
from shardmill.tables.schemas import tensor_parts, tensor_type
from shardmill.tables.values import as_array, nested

Shape = tuple[int, ...]
PAGE_VALUES = 1 << 20
_MAX_ROW_VALUES = 1 << 24  # pyarrow ends a flat row group at 2**26 values, which a group and one more row must fit


def dense_shape(field: pa.Field, rows: int) -> Shape | None:
    """The shape of a column of fixed-shape numbers that is large enough to gain."""
    leaf, sizes = tensor_parts(field.type)
    shape = tuple(size for size in sizes if size)
    numeric = types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf)
    plain = field.nullable and field.type == tensor_type(leaf, shape)
    suitable = PAGE_VALUES / max(1, rows) < math.prod(shape) <= _MAX_ROW_VALUES
    return shape if numeric and plain and shape and suitable else None


@lru_cache(maxsize=128)
def levels(shape: Shape, rows: int) -> bytes:
    """What a page of so many rows starts with: each kind of level, after its length."""
    filler = nested(pa.array(np.zeros(rows * math.prod(shape), bool)), shape)
    (page,) = bare_pages(pa.table({"v": filler}), use_dictionary=False, max_rows_per_page=rows)
    end = 0
    for _ in ("repetition", "definition"):
        end += 4 + int.from_bytes(page.body[end : end + 4], "little")
    return bytes(page.body[:end])


def flat_table(values: pa.Array) -> pa.Table:
    """Values that cannot be null are stored without levels."""
    return pa.table([values], pa.schema([pa.field("v", values.type, nullable=False)]))


def bare_pages(table: pa.Table, **options: Any) -> Iterator[Page]:
    """The uncompressed pages of a table with one leaf."""
    return split_pages(EncodedGroup.from_file(_bare_file(table, **options)).columns[0].pieces[0])


def decode_own_group(
    file: pq.ParquetFile, read: Callable[[int, int], pa.Buffer], group: int, columns: Sequence[str], batch_bytes: int
) -> Iterator[pa.Table]:
    """`decode_group` for a shard of shardmill's. `read` takes a start and a length."""
    metadata, schema = file.metadata.row_group(group), file.schema_arrow
    shapes = {name: shape for name in columns if (shape := dense_shape(schema.field(name), metadata.num_rows))}
    if not shapes:
        return decode_group(file, group, columns, batch_bytes)

    def tensors(name: str) -> Iterator[pa.Table]:
        leaf, done = tensor_parts(schema.field(name).type)[0], 0
        data = view(read(*column_span(metadata.column(leaves_of(schema)[name][0]))))
        with suppress(Exception):  # pyarrow takes over below, and says what is wrong if the column is damaged
            for array in decode_dense(data, leaf, shapes[name], metadata.num_rows):
                yield pa.table({name: array})
                done += len(array)
        if done < metadata.num_rows:
            yield from decode_group(file, group, [name], batch_bytes, skip=done)

    others = [name for name in columns if name not in shapes]
    streams = [*map(tensors, shapes), *([decode_group(file, group, others, batch_bytes)] if others else [])]
    return _side_by_side(streams, columns, metadata.num_rows, batch_rows(file, group, columns, batch_bytes))


def decode_dense(data: memoryview, leaf: pa.DataType, shape: Shape, rows: int) -> Iterator[pa.Array]:
    """A column, page by page. It raises at anything but dense rows, compressed with zstd."""
    pages, width, codec = list(split_pages(data)), math.prod(shape), pa.Codec("zstd")
    counts = [page.num_values for page in pages if not page.is_dictionary]
    # Levels for many different page lengths, as after content-defined chunking, would cost more than they save.
    if sum(counts) != rows * width or len(set(counts)) > 3:
        raise ValueError("the pages are irregular")
    dictionary = [page.with_content(page.decompressed(codec)) for page in pages if page.is_dictionary]
    empty = EncodedGroup.from_file(_empty_file(leaf))
    for page in (page for page in pages if not page.is_dictionary):
        content, expected = page.decompressed(codec), levels(shape, page.num_values // width)
        if page.num_values % width or bytes(content[: len(expected)]) != expected:
            raise ValueError("some values are null")
        column = empty.columns[0].with_pages([*dictionary, page.with_content(content[len(expected) :])], 1)
        flat = pq.ParquetFile(EncodedGroup(empty.footer, page.num_values, [column]).to_file(), pre_buffer=False)
        values = as_array(flat.reader.read_column(0))
        if len(values) != page.num_values:
            raise ValueError("a page's header is damaged")
        yield nested(values, shape)


def _side_by_side(streams: list[Iterator[pa.Table]], names: Sequence[str], rows: int, most: int) -> Iterator[pa.Table]:
    """Streams of other columns of the same rows, each cut in its own places, as one stream."""
    waiting = [pa.table({})] * len(streams)
    while rows:
        waiting = [table if len(table) else next(stream) for table, stream in zip(waiting, streams, strict=True)]
        count = min(most, *map(len, waiting))
        found = {name: table[name][:count] for table in waiting for name in table.column_names}
        yield pa.table({name: found[name] for name in names})
        waiting, rows = [table.slice(count) for table in waiting], rows - count


@lru_cache
def _empty_file(leaf: pa.DataType) -> pa.Buffer:
    return _bare_file(flat_table(pa.array([], leaf)))


def _bare_file(table: pa.Table, **options: Any) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    bare = {"compression": "none", "write_statistics": False, "store_schema": False, "data_page_version": "1.0"}
    pq.write_table(table, sink, max(1, len(table)), **bare, data_page_size=2**31 - 1, **options)
    return sink.getvalue()
