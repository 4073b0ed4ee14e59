"""Dense tensors, as flat values behind levels that are worked out once.

Parquet marks the place of every nested value with two levels, and pyarrow spends more time on those than on the values.
But where the shape is fixed and nothing is null, the levels of a page depend on its number of rows alone. So they
are worked out once, put before the flat values when writing, and recognised and skipped when reading.

pyarrow holds a whole row's levels and widened values at once, many times the size of a row of bytes. But a version 1
page may end in the middle of a row, as long as its column has no page index. So very long rows are cut into pages of
equal length, each with levels of its own.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa

from shardmill.arrow.values import nest_values
from shardmill.parquet.lists.flat_encoding import PAGE_VALUES, PagePlan
from shardmill.parquet.wire.bit_packing import ByteArray, packed_run, repeated_run, with_lengths
from shardmill.parquet.wire.flat_pages import FlatDecoder, NotFlatError, mixed_runs

Shape = tuple[int, ...]
# Levels for many different page lengths, as after content-defined chunking, would cost more than they save.
_MAX_PAGE_LENGTHS = 3
_MAX_ROW_VALUES = 1 << 24


def dense_pages(shape: Shape, rows: int) -> Iterator[PagePlan]:
    """Divide rows of this shape among pages."""
    values_per_row = math.prod(shape)
    rows_per_page = max(1, PAGE_VALUES // values_per_row)
    for first_row in range(0, rows, rows_per_page):
        page_rows = min(rows_per_page, rows - first_row)
        start, count = first_row * values_per_row, page_rows * values_per_row
        yield PagePlan(dense_levels(shape, page_rows), count, slice(start, start + count), first_row)


def decode_dense(decoder: FlatDecoder, shape: Shape, rows: int) -> Iterator[pa.Array]:
    """Decode a column page by page. Raises `NotFlatError` on reaching anything but whole rows without nulls."""
    values_per_row = math.prod(shape)
    counts = decoder.level_counts
    if sum(counts) != rows * values_per_row:
        raise NotFlatError("the pages do not hold every value of every row")
    if any(count % values_per_row for count in counts):
        raise NotFlatError("a page does not hold whole rows")
    if len(set(counts)) > _MAX_PAGE_LENGTHS:
        raise NotFlatError("the pages have too many different lengths")
    for page in decoder.pages:
        levels = dense_levels(shape, page.num_values // values_per_row)
        yield nest_values(decoder.values_after(levels, decoder.content(page), page.num_values), shape)


@lru_cache(maxsize=128)
def dense_levels(shape: Shape, rows: int) -> bytes:
    """Return the levels that a page of so many dense rows starts with."""
    repetition = np.tile(_repetition(shape, 0, math.prod(shape)), rows)
    return with_lengths(mixed_runs(repetition, len(shape)), _all_defined(shape, len(repetition)))


def has_long_rows(shape: Shape) -> bool:
    """Whether rows of this shape are spread over several pages."""
    return math.prod(shape) > _MAX_ROW_VALUES


def pages_within_rows(shape: Shape, rows: int) -> Iterator[PagePlan]:
    """Spread each row over pages."""
    values_per_row = math.prod(shape)
    for row in range(rows):
        for offset in range(0, values_per_row, PAGE_VALUES):
            start, count = row * values_per_row + offset, min(PAGE_VALUES, values_per_row - offset)
            yield PagePlan(_levels_within_row(shape, offset, count), count, slice(start, start + count), first_row=None)


def decode_long_rows(decoder: FlatDecoder, leaf: pa.DataType, shape: Shape, rows: int) -> Iterator[pa.Array]:
    """Decode a row at a time. Raises `NotFlatError` on reaching anything that `pages_within_rows` does not make."""
    values_per_row = math.prod(shape)
    if sum(decoder.level_counts) != rows * values_per_row or max(decoder.level_counts) > PAGE_VALUES:
        raise NotFlatError("the rows were not spread over pages")
    pages = iter(decoder.pages)
    for _ in range(rows):
        row = np.empty(values_per_row, leaf.to_pandas_dtype())
        start = 0
        while start < values_per_row:
            page = next(pages)
            count = page.num_values
            if start + count > values_per_row:
                raise NotFlatError("a page has values of two rows")
            values = decoder.values_after(_levels_within_row(shape, start, count), decoder.content(page), count)
            row[start : start + count] = np.asarray(values)
            start += count
        yield nest_values(pa.array(row), shape)


def _levels_within_row(shape: Shape, start: int, count: int) -> bytes:
    """Return the levels of a page with `count` values from position `start` of a row."""
    repetition = packed_run(_repetition(shape, start, count), len(shape).bit_length())
    return with_lengths(repetition, _all_defined(shape, count))


def _repetition(shape: Shape, start: int, count: int) -> ByteArray:
    """A value that starts an item of an outer list has that list's level."""
    depth = len(shape)
    repetition = np.full(count, depth, np.uint8)
    for level in reversed(range(depth)):
        item_values = math.prod(shape[level:])
        repetition[-start % item_values :: item_values] = level
    return repetition


def _all_defined(shape: Shape, count: int) -> bytes:
    return repeated_run(2 * len(shape) + 1, count)  # each list could be null or empty, and the value null
