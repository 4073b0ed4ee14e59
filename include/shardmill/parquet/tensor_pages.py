"""Dense tensors, encoded as flat values behind levels that are worked out once. See `parquet.tensors` for why."""

import math
from collections.abc import Iterator

import pyarrow as pa

from shardmill.parquet.choice import Choice, encoding_options
from shardmill.parquet.splice import Page, joined, view
from shardmill.parquet.tensors import PAGE_VALUES, Shape, bare_pages, flat_table, levels


def dense_values(array: pa.Array, shape: Shape) -> pa.Array | None:
    """All the values in order, unless something is null."""
    for _ in shape:
        if array.null_count:
            return None
        array = array.flatten()
    return None if array.null_count else array


def dense_pages(values: pa.Array, shape: Shape, choice: Choice) -> Iterator[Page]:
    width, codec = math.prod(shape), pa.Codec("zstd", choice.level)
    page_values = width * max(1, PAGE_VALUES // width)
    options = encoding_options({"v": choice})
    step = len(values) if options["use_dictionary"] else page_values  # pages that share nothing are made one by one
    for start in range(0, len(values), step):
        table = pa.Table.from_batches(flat_table(values.slice(start, step)).to_batches(page_values))
        # A dictionary that outgrows its limit ends a page after a write batch, so that too must be whole rows.
        batch = width * max(1, 16_384 // width)
        for page in bare_pages(table, **options, max_rows_per_page=page_values, write_batch_size=batch):
            content = (
                view(joined([levels(shape, page.num_values // width), page.body]))
                if not page.is_dictionary
                else page.body
            )
            yield page.with_content(content, codec)
