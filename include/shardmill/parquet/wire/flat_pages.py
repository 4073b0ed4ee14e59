"""Pages of values without levels, by pyarrow, which reads and writes only whole files."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.arrow.values import as_array
from shardmill.parquet.wire.splice import EncodedGroup, Page, split_pages, view
from shardmill.parquet.wire.thrift import ThriftError


class NotFlatError(Exception):
    """A column's pages cannot be decoded as flat values, so pyarrow's nested reader has to take over."""


def flat_table(values: pa.Array) -> pa.Table:
    """Return a table of one column that cannot be null, which Parquet stores without levels."""
    return pa.table([values], pa.schema([pa.field("v", values.type, nullable=False)]))


def bare_pages(table: pa.Table, **options: Any) -> Iterator[Page]:
    """Encode a table with one leaf as uncompressed pages. `options` go to pyarrow's writer."""
    (column,) = EncodedGroup.from_file(_bare_file(table, **options)).columns
    (pages,) = column.fragments
    return split_pages(pages)


class FlatDecoder:
    """The pages of one list column of numbers, compressed with zstd. Anything amiss raises `NotFlatError`."""

    def __init__(self, pages: Iterable[Page], leaf: pa.DataType) -> None:
        try:
            pages = list(pages)
            self.pages = [page for page in pages if not page.is_dictionary]
            self.level_counts = [page.num_values for page in self.pages]
        except ThriftError as error:
            raise NotFlatError("a page's header cannot be read") from error
        if min(self.level_counts, default=0) <= 0:
            raise NotFlatError("a page is empty")
        self._dictionaries = [
            page.uncompressed(self.content(page), page.num_values) for page in pages if page.is_dictionary
        ]
        self._template = _template(leaf)

    @staticmethod
    def content(page: Page) -> memoryview:
        size = page.header.uncompressed_page_size
        if not 0 <= size < 2**31:
            raise NotFlatError("a page's header states an impossible size")
        try:
            return view(pa.Codec("zstd").decompress(page.body, size))
        except (pa.ArrowException, OSError) as error:
            raise NotFlatError("a page is not zstd data of the size that its header states") from error

    def values_after(self, levels: bytes, page: Page, content: memoryview, count: int) -> pa.Array:
        """Decode the `count` values of a page that must start with these levels, as a file of their own."""
        if bytes(content[: len(levels)]) != levels:
            raise NotFlatError("some values are null")
        try:
            flat_page = page.uncompressed(content[len(levels) :], count)
            column = self._template.columns[0].with_pages([*self._dictionaries, flat_page], first_rows=None)
            file = EncodedGroup(self._template.footer, count, [column]).to_file()
            values = as_array(pq.ParquetFile(file, pre_buffer=False).reader.read_column(0))
        except (ThriftError, pa.ArrowException, OSError) as error:
            raise NotFlatError("a page's values cannot be decoded") from error
        if len(values) != count:
            raise NotFlatError("a page does not hold as many values as its header states")
        return values


@lru_cache
def _template(leaf: pa.DataType) -> EncodedGroup:
    return EncodedGroup.from_file(_bare_file(flat_table(pa.array([], leaf))))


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
