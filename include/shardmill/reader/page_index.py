"""Where the pages of a shard lie."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.parquet.decoding import leaves_of
from shardmill.parquet.page_ranges import NotByPagesError, PageRange, Span, can_read_by_pages
from shardmill.parquet.wire.splice import read_footer
from shardmill.runtime.caching import cached_property

_WORTH_PAGING = 1_000_000  # values or bytes of a column in one group; fewer are likely to be one page


class PageIndex:
    """A shard's footer, parsed once for all its pieces, and the offset indexes of its columns."""

    def __init__(self, footer: bytes, read: Callable[[Span], pa.Buffer]) -> None:
        schema = pq.ParquetFile(pa.BufferReader(footer)).schema_arrow
        self.fields = {field.name: field for field in schema}
        self._leaves = leaves_of(schema)
        self._groups = read_footer(footer).row_groups
        self._read = read

    def pages(self, group: int, column: str, rows: range) -> list[PageRange]:
        """Return, for each leaf of a column, the pages that hold some rows of a group."""
        group_rows = self._groups[group].num_rows
        chunks = [self._groups[group].columns[leaf] for leaf in self._leaves[column]]
        size = sum(max(chunk.meta_data.num_values, chunk.meta_data.total_uncompressed_size) for chunk in chunks)
        if size < _WORTH_PAGING or not can_read_by_pages(
            self.fields[column], group_rows, chunks[0].meta_data.num_values
        ):
            raise NotByPagesError("the column is small, or of a type whose pages cannot be checked alone")
        ranges = []
        for chunk in chunks:
            if not chunk.offset_index_offset or not chunk.offset_index_length:
                raise NotByPagesError("the column has no page index")
            first, indexes = self._offset_indexes
            index = indexes[chunk.offset_index_offset - first :][: chunk.offset_index_length]
            ranges.append(PageRange.holding(rows, chunk, index, group_rows))
        return ranges

    @cached_property
    def _offset_indexes(self) -> tuple[int, bytes]:
        """Where the first starts, and the bytes of all. They lie together, and so take one request."""
        chunks = [chunk for group in self._groups for chunk in group.columns]
        start = min(filter(None, (chunk.offset_index_offset for chunk in chunks)))
        return start, bytes(self._read((start, sum(chunk.offset_index_length or 0 for chunk in chunks))))
