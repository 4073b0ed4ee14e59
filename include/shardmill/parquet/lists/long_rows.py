"""Dense tensors whose rows are each too long for a page.

pyarrow holds a whole row's levels and widened values at once, many times the size of a row of bytes. But a version 1
page may end in the middle of a row, as long as its column has no page index. So such rows are cut into pages of equal
length, whose levels are worked out here.
"""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.arrow.values import nested
from shardmill.parquet.lists.flat_encoding import PAGE_VALUES, PagePlan
from shardmill.parquet.lists.tensors import Shape
from shardmill.parquet.wire.bit_packing import packed_run, repeated_run, with_lengths
from shardmill.parquet.wire.flat_pages import FlatDecoder, NotFlatError

_MAX_ROW_VALUES = 1 << 24


def has_long_rows(shape: Shape) -> bool:
    """Whether rows of this shape are spread over several pages."""
    return math.prod(shape) > _MAX_ROW_VALUES


def pages_within_rows(shape: Shape, rows: int) -> Iterator[PagePlan]:
    """Spread each row over pages."""
    values_per_row = math.prod(shape)
    for row in range(rows):
        for offset in range(0, values_per_row, PAGE_VALUES):
            start, count = row * values_per_row + offset, min(PAGE_VALUES, values_per_row - offset)
            yield PagePlan(_levels(shape, offset, count), count, slice(start, start + count), first_row=None)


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
            values = decoder.values_after(_levels(shape, start, count), page, decoder.content(page), count)
            row[start : start + count] = np.asarray(values)
            start += count
        yield nested(pa.array(row), shape)


def _levels(shape: Shape, start: int, count: int) -> bytes:
    """Return the levels of a page with `count` values from position `start` of a row."""
    depth = len(shape)
    repetition = np.full(count, depth, np.uint8)
    for level in reversed(range(depth)):  # a value that starts an item of an outer list has that list's level
        item_values = math.prod(shape[level:])
        repetition[-start % item_values :: item_values] = level
    fully_defined = 2 * depth + 1  # each list could be null or empty, and the value null
    return with_lengths(packed_run(repetition, depth.bit_length()), repeated_run(fully_defined, count))
