"""Reading some rows of a shard's column from just the pages that hold them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shardmill.arrow.values import as_array
from shardmill.parquet.decoding import Span, without_rows
from shardmill.parquet.lists.list_columns import ListColumn
from shardmill.parquet.pieces import counts_its_rows
from shardmill.parquet.wire import thrift
from shardmill.parquet.wire.flat_pages import NotFlatError
from shardmill.parquet.wire.splice import EncodedGroup, Page, split_pages, view
from shardmill.parquet.wire.structs import (
    DATA_PAGE,
    DICTIONARY_PAGE,
    ColumnChunk,
    ColumnMetaData,
    OffsetIndex,
    PageLocation,
)


class NotByPagesError(Exception):
    """These pages cannot be trusted alone. Reading the whole column, which has a digest, shows if it is damaged."""


@dataclass(frozen=True)
class PageRange:
    """Consecutive pages of one leaf column."""

    metadata: ColumnMetaData
    group_rows: int
    rows: range  # that they hold, in their group
    spans: Sequence[Span]  # their bytes, after those of the dictionary if there is one
    page_types: Sequence[int]  # that the page index promises

    @classmethod
    def holding(cls, wanted: range, chunk: ColumnChunk, offset_index: bytes, group_rows: int) -> Self:
        metadata = chunk.meta_data
        try:
            pages = _page_locations(offset_index)
        except thrift.ThriftError as error:
            raise NotByPagesError("the page index cannot be read") from error
        start = metadata.dictionary_page_offset or metadata.data_page_offset
        offsets = [page.offset for page in pages] + [start + metadata.total_compressed_size]
        first_rows = [page.first_row_index for page in pages] + [group_rows]
        is_gapless = all(
            page.offset + page.compressed_page_size == end for page, end in zip(pages, offsets[1:], strict=True)
        )
        is_ascending = all(row < next_row for row, next_row in pairwise(first_rows))
        if not is_gapless or not is_ascending or (offsets[0], first_rows[0]) != (metadata.data_page_offset, 0):
            raise NotByPagesError("the page index does not fit the column")
        first, stop = bisect_right(first_rows, wanted.start) - 1, bisect_left(first_rows, wanted.stop)
        spans = [(start, offsets[0] - start), (offsets[first], offsets[stop] - offsets[first])]
        page_types = [DICTIONARY_PAGE] * (offsets[0] > start) + [DATA_PAGE] * (stop - first)
        rows = range(first_rows[first], first_rows[stop])
        return cls(metadata, group_rows, rows, [span for span in spans if span[1]], page_types)

    def checked_pages(self, read: Callable[[Span], pa.Buffer]) -> list[Page]:
        try:
            pages = [page for span in self.spans for page in split_pages(view(read(span)))]
            is_sound = all(page.fits_checksum and page.encoding in self.metadata.encodings for page in pages)
        except thrift.ThriftError as error:
            raise NotByPagesError("a page's header cannot be read") from error
        if not is_sound:
            raise NotByPagesError("a page does not match its checksum, or has another encoding than its column")
        found_types = [DICTIONARY_PAGE if page.is_dictionary else DATA_PAGE for page in pages]
        if not found_types == [page.header.type for page in pages] == self.page_types:
            raise NotByPagesError("the pages are of other types than the page index says")
        return pages


@lru_cache(maxsize=4096)
def _page_locations(offset_index: bytes) -> list[PageLocation]:
    """Each piece of a group needs them."""
    return thrift.decode(OffsetIndex, offset_index)[0].page_locations


def can_read_by_pages(field: pa.Field, group_rows: int, value_count: int) -> bool:
    return counts_its_rows(field.type) or ListColumn.of(field, group_rows, value_count) is not None


def decode_column(
    field: pa.Field, leaves: Sequence[PageRange], read: Callable[[Span], pa.Buffer], wanted: range
) -> pa.Array:
    """Return the wanted rows of a column. The leaves of a struct are decoded apart, since their pages end apart."""

    def decode(only_field: pa.Field, leaf: PageRange) -> pa.Array:
        array = _decode_leaf(only_field, leaf, leaf.checked_pages(read))
        if len(array) != len(leaf.rows):
            raise NotByPagesError("the pages do not hold as many rows as the page index says")
        return array.slice(wanted.start - leaf.rows.start, len(wanted))

    if not types.is_struct(field.type):
        return decode(field, leaves[0])
    parts = [decode(field.with_type(pa.struct([child])), leaf) for child, leaf in zip(field.type, leaves, strict=True)]
    mask = parts[0].is_null() if parts[0].null_count else None
    return pa.StructArray.from_arrays([part.field(0) for part in parts], fields=list(field.type), mask=mask)


def _decode_leaf(field: pa.Field, leaf: PageRange, pages: list[Page]) -> pa.Array:
    if column := ListColumn.of(field, leaf.group_rows, leaf.metadata.num_values):
        try:
            return as_array(pa.chunked_array(column.decode_rows(pages, len(leaf.rows))))
        except NotFlatError as error:
            if not counts_its_rows(field.type):
                raise NotByPagesError("only flat pages show that a row of varying length is whole") from error
    template = _template(field)
    empty = replace(template.columns[0], metadata=replace(template.columns[0].metadata, codec=leaf.metadata.codec))
    file = EncodedGroup(template.footer, len(leaf.rows), [empty.with_pages(pages, first_rows=None)]).to_file()
    try:
        # More rows are asked for than there should be, so that a surplus shows.
        batches = pq.ParquetFile(file, pre_buffer=False).iter_batches(len(leaf.rows) + 1, use_threads=False)
        return as_array(pa.chunked_array([batch.column(0) for batch in batches], field.type))
    except (pa.ArrowException, OSError) as error:
        raise NotByPagesError("the pages cannot be decoded") from error


@lru_cache
def _template(field: pa.Field) -> EncodedGroup:
    sink = pa.BufferOutputStream()
    pq.write_table(without_rows(pa.schema([field])), sink, use_dictionary=False, write_statistics=False)
    return EncodedGroup.from_file(sink.getvalue())
