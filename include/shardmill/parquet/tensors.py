"""Dense tensors, decoded as flat values.

Parquet marks the place of every nested value with two levels, and pyarrow spends more time on those than on the values.
But where the shape is fixed and nothing is null, the levels of a page depend on its number of rows alone. So pyarrow
works them out once; they are put before the flat values when writing, and recognised and skipped when reading.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shardmill.parquet.decoding import batch_rows, column_span, decode_group, leaves_of
from shardmill.parquet.long_rows import Shape, has_long_rows, levels_from
from shardmill.parquet.splice import EncodedGroup, Page, split_pages, view
from shardmill.parquet.thrift import ThriftError
from shardmill.tables.schemas import tensor_parts, tensor_type
from shardmill.tables.values import as_array, nested

PAGE_VALUES = 1 << 20
# Levels for many different page lengths, as after content-defined chunking, would cost more than they save.
_MAX_PAGE_LENGTHS = 3


class NotDenseError(Exception):
    """A column's pages cannot be decoded as flat values, so pyarrow's nested reader has to take over."""


def dense_shape(field: pa.Field, rows: int, count_values: Callable[[], int]) -> Shape | None:
    """Return the shape of a column of fixed-shape numbers that is large enough to gain, and None for any other.

    One long row has a fixed shape even if its first dimension could vary. `count_values` is called only for that.
    """
    leaf, sizes = tensor_parts(field.type)
    is_numeric = types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf)
    if not sizes or not is_numeric or not all(sizes[1:]):
        return None
    # `levels` describes only a column which could hold a null at every depth.
    if not field.nullable or field.type != tensor_type(leaf, sizes):
        return None
    shape = tuple(size for size in sizes if size)
    if sizes[0]:
        fills_a_page = math.prod(shape) * max(1, rows) > PAGE_VALUES
        return shape if fills_a_page else None
    if rows != 1:
        return None
    shape_of_row = (count_values() // math.prod(shape), *shape)
    return shape_of_row if has_long_rows(shape_of_row) else None


@lru_cache(maxsize=128)
def levels(shape: Shape, rows: int) -> bytes:
    """Return the levels that a page of so many dense rows starts with, each kind after its length."""
    filler = nested(pa.array(np.zeros(rows * math.prod(shape), bool)), shape)
    (page,) = bare_pages(pa.table({"v": filler}), use_dictionary=False, max_rows_per_page=rows)
    end = 0
    for _ in ("repetition", "definition"):
        length = int.from_bytes(page.body[end : end + 4], "little")
        end += 4 + length
    return bytes(page.body[:end])


def flat_table(values: pa.Array) -> pa.Table:
    """Return a table of one column that cannot be null, which Parquet stores without levels."""
    return pa.table([values], pa.schema([pa.field("v", values.type, nullable=False)]))


def bare_pages(table: pa.Table, **options: Any) -> Iterator[Page]:
    """Encode a table with one leaf as uncompressed pages. `options` go to pyarrow's writer."""
    (column,) = EncodedGroup.from_file(_bare_file(table, **options)).columns
    (pages,) = column.pieces
    return split_pages(pages)


def decode_own_group(
    file: pq.ParquetFile, read: Callable[[int, int], pa.Buffer], group: int, columns: Sequence[str], batch_bytes: int
) -> Iterator[pa.Table]:
    """Do what `decode_group` does, faster, for a shard of shardmill's. `read` takes a start and a length."""
    metadata = file.metadata.row_group(group)
    schema = file.schema_arrow
    leaves = leaves_of(schema)

    def shape_of(name: str) -> Shape | None:
        return dense_shape(schema.field(name), metadata.num_rows, lambda: metadata.column(leaves[name][0]).num_values)

    shapes = {name: shape for name in columns if (shape := shape_of(name))}
    if not shapes:
        return decode_group(file, group, columns, batch_bytes)

    def decode_tensor(name: str) -> Iterator[pa.Table]:
        leaf_type, sizes = tensor_parts(schema.field(name).type)
        (leaf_index,) = leaves[name]
        start, length = column_span(metadata.column(leaf_index))
        data = view(read(start, length))
        rows_done = 0
        try:
            for array in decode_dense(data, leaf_type, shapes[name], metadata.num_rows):
                if sizes[0] is None:  # one row, of a column whose first dimension varies
                    array = pa.ListArray.from_arrays([0, shapes[name][0]], array.values)
                yield pa.table({name: array})
                rows_done += len(array)
        except NotDenseError:
            pass  # pyarrow takes over below, and says what is wrong if the column is damaged
        if rows_done < metadata.num_rows:
            yield from decode_group(file, group, [name], batch_bytes, skip=rows_done)

    streams = [decode_tensor(name) for name in shapes]
    other_columns = [name for name in columns if name not in shapes]
    if other_columns:
        streams.append(decode_group(file, group, other_columns, batch_bytes))
    max_rows = batch_rows(file, group, columns, batch_bytes)
    return _side_by_side(streams, columns, metadata.num_rows, max_rows)


def decode_dense(data: memoryview, leaf: pa.DataType, shape: Shape, rows: int) -> Iterator[pa.Array]:
    """Decode the bytes of a column, page by page.

    Raises `NotDenseError` on reaching anything but sound pages of whole rows without nulls, compressed with zstd.
    """
    if has_long_rows(shape):
        yield from _decode_long_rows(data, leaf, shape, rows)
        return
    values_per_row = math.prod(shape)
    dictionaries, data_pages = _regular_pages(data, rows, values_per_row)
    dictionaries = [page.with_content(_content(page)) for page in dictionaries]
    template = EncodedGroup.from_file(_empty_file(leaf))
    for page in data_pages:
        content = _content(page)
        dense_levels = levels(shape, page.num_values // values_per_row)
        if bytes(content[: len(dense_levels)]) != dense_levels:
            raise NotDenseError("some values are null")
        flat_page = page.with_content(content[len(dense_levels) :])
        yield nested(_flat_values(template, dictionaries, flat_page), shape)


def _decode_long_rows(data: memoryview, leaf: pa.DataType, shape: Shape, rows: int) -> Iterator[pa.Array]:
    """Decode a column whose rows are spread over pages, a row at a time."""
    values_per_row = math.prod(shape)
    dictionaries, data_pages = _regular_pages(data, rows * values_per_row, 1)
    if dictionaries or any(page.num_values > PAGE_VALUES for page in data_pages):
        raise NotDenseError("the rows were not spread over pages")
    template = EncodedGroup.from_file(_empty_file(leaf))
    pages = iter(data_pages)
    for _ in range(rows):
        row = np.empty(values_per_row, leaf.to_pandas_dtype())
        start = 0
        while start < values_per_row:
            page = next(pages)
            content = _content(page)
            dense_levels = levels_from(shape, start, page.num_values)
            stop = start + page.num_values
            if stop > values_per_row or bytes(content[: len(dense_levels)]) != dense_levels:
                raise NotDenseError("some values are null")
            row[start:stop] = np.asarray(_flat_values(template, [], page.with_content(content[len(dense_levels) :])))
            start = stop
        yield nested(pa.array(row), shape)


def _regular_pages(data: memoryview, rows: int, values_per_row: int) -> tuple[list[Page], list[Page]]:
    """Return a column's dictionary pages and its data pages, if their headers are those of dense rows."""
    try:
        pages = list(split_pages(data))
        dictionaries = [page for page in pages if page.is_dictionary]
        data_pages = [page for page in pages if not page.is_dictionary]
        lengths = [page.num_values for page in data_pages]
    except ThriftError as error:
        raise NotDenseError("a page's header cannot be read") from error
    if sum(lengths) != rows * values_per_row:
        raise NotDenseError("the pages do not hold every value of every row")
    if any(length <= 0 or length % values_per_row for length in lengths):
        raise NotDenseError("a page does not hold whole rows")
    if len(set(lengths)) > _MAX_PAGE_LENGTHS:
        raise NotDenseError("the pages have too many different lengths")
    return dictionaries, data_pages


def _content(page: Page) -> memoryview:
    if not 0 <= page.header.uncompressed_page_size < 2**31:
        raise NotDenseError("a page's header states an impossible size")
    try:
        return page.decompressed(pa.Codec("zstd"))
    except (pa.ArrowException, OSError) as error:
        raise NotDenseError("a page is not zstd data of the size that its header states") from error


def _flat_values(template: EncodedGroup, dictionaries: Sequence[Page], page: Page) -> pa.Array:
    """Decode a page without levels. pyarrow reads only files, so the page is put into one like `template`."""
    try:
        column = template.columns[0].with_pages([*dictionaries, page], values_per_row=1)
        file = EncodedGroup(template.footer, page.num_values, [column]).to_file()
        values = as_array(pq.ParquetFile(file, pre_buffer=False).reader.read_column(0))
    except (ThriftError, pa.ArrowException, OSError) as error:
        raise NotDenseError("a page's values cannot be decoded") from error
    if len(values) != page.num_values:
        raise NotDenseError("a page does not hold as many values as its header states")
    return values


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


@lru_cache
def _empty_file(leaf: pa.DataType) -> pa.Buffer:
    return _bare_file(flat_table(pa.array([], leaf)))


def _bare_file(table: pa.Table, **options: Any) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        row_group_size=max(1, len(table)),
        compression="none",
        write_statistics=False,
        store_schema=False,
        data_page_version="1.0",
        data_page_size=2**31 - 1,
        **options,
    )
    return sink.getvalue()
