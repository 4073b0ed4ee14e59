"""Dense tensors, as flat values behind levels that are worked out once.

Parquet marks the place of every nested value with two levels, and pyarrow spends more time on those than on the values.
But where the shape is fixed and nothing is null, the levels of a page depend on its number of rows alone. So pyarrow
works them out once; they are put before the flat values when writing, and recognised and skipped when reading.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa

from shardmill.arrow.values import nested
from shardmill.parquet.lists.flat_encoding import PAGE_VALUES, PagePlan
from shardmill.parquet.wire.bit_packing import split_levels
from shardmill.parquet.wire.flat_pages import FlatDecoder, NotFlatError, bare_pages

Shape = tuple[int, ...]
# Levels for many different page lengths, as after content-defined chunking, would cost more than they save.
_MAX_PAGE_LENGTHS = 3


def dense_pages(shape: Shape, rows: int) -> Iterator[PagePlan]:
    """Divide rows of this shape among pages."""
    values_per_row = math.prod(shape)
    rows_per_page = max(1, PAGE_VALUES // values_per_row)
    for first_row in range(0, rows, rows_per_page):
        page_rows = min(rows_per_page, rows - first_row)
        start, count = first_row * values_per_row, page_rows * values_per_row
        yield PagePlan(_levels(shape, page_rows), count, slice(start, start + count), first_row)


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
        levels = _levels(shape, page.num_values // values_per_row)
        yield nested(decoder.values_after(levels, page, decoder.content(page), page.num_values), shape)


@lru_cache(maxsize=128)
def _levels(shape: Shape, rows: int) -> bytes:
    """Return the levels that a page of so many dense rows starts with."""
    filler = nested(pa.array(np.zeros(rows * math.prod(shape), bool)), shape)
    (page,) = bare_pages(pa.table({"v": filler}), use_dictionary=False, max_rows_per_page=rows)
    _, _, values = split_levels(memoryview(page.body))
    return bytes(page.body[: len(page.body) - len(values)])
