"""Dense tensors, encoded as flat values behind levels that are worked out once. See `parquet.tensors` for why."""

import math
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from shardmill.parquet.choice import WRITE_BATCH_VALUES, Choice, encoding_options
from shardmill.parquet.long_rows import Shape, has_long_rows, levels_from
from shardmill.parquet.splice import Page, joined, view
from shardmill.parquet.tensors import PAGE_VALUES, bare_pages, flat_table, levels


def dense_values(array: pa.Array, shape: Shape) -> pa.Array | None:
    """Return all the values of a tensor column in order, or None if something is null."""
    for _ in shape:
        if array.null_count:
            return None
        array = array.flatten()
    return None if array.null_count else array


def dense_pages(values: pa.Array, shape: Shape, choice: Choice) -> Iterator[Page]:
    """Encode flat values as the compressed pages of a nested column of this shape."""
    if has_long_rows(shape):
        yield from _pages_within_rows(values, shape, choice)
        return
    codec = pa.Codec("zstd", choice.level)
    options = encoding_options({"v": choice})
    values_per_row = math.prod(shape)
    values_per_page = values_per_row * max(1, PAGE_VALUES // values_per_row)
    # A dictionary that outgrows its limit ends a page after a write batch, so that too must be whole rows.
    values_per_batch = values_per_row * max(1, WRITE_BATCH_VALUES // values_per_row)
    # Pages that share no dictionary are made one by one.
    step = len(values) if options["use_dictionary"] else values_per_page

    for start in range(0, len(values), step):
        batches = flat_table(values.slice(start, step)).to_batches(values_per_page)
        table = pa.Table.from_batches(batches)
        for page in bare_pages(table, **options, max_rows_per_page=values_per_page, write_batch_size=values_per_batch):
            if page.is_dictionary:
                content = page.body
            else:
                page_levels = levels(shape, page.num_values // values_per_row)
                content = view(joined([page_levels, page.body]))
            yield page.with_content(content, codec)


def _pages_within_rows(values: pa.Array, shape: Shape, choice: Choice) -> Iterator[Page]:
    """Spread each row over pages. They are made one by one, so `choice` must not be a dictionary."""
    codec = pa.Codec("zstd", choice.level)
    options = encoding_options({"v": choice})
    values_per_row = math.prod(shape)
    for row_start in range(0, len(values), values_per_row):
        row = values.slice(row_start, values_per_row)
        for start in range(0, values_per_row, PAGE_VALUES):
            (page,) = bare_pages(flat_table(row.slice(start, PAGE_VALUES)), **options, max_rows_per_page=PAGE_VALUES)
            content = joined([levels_from(shape, start, page.num_values), page.body])
            stored = page.with_content(view(content), codec)
            yield replace(stored, body=bytes(stored.body))  # its buffer has room for the page uncompressed
