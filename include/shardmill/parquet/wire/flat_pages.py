"""Pages of values without levels. Most go through pyarrow, which reads and writes only whole files."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from shardmill.arrow.selecting import take_rows
from shardmill.arrow.values import as_array
from shardmill.parquet.wire.bit_packing import ByteArray, packed_bytes, with_lengths
from shardmill.parquet.wire.splice import Bytes, EncodedGroup, Page, split_pages, view
from shardmill.parquet.wire.structs import ENCODINGS
from shardmill.parquet.wire.thrift import ThriftError
from shardmill.runtime.caching import cached_property

_FRAMING_BYTES = 4096  # more than the page headers or the footer of a file with one flat column


class NotFlatError(Exception):
    """A column's pages cannot be decoded as flat values, so pyarrow's nested reader has to take over."""


def flat_table(values: pa.Array) -> pa.Table:
    """Return a table of one column that cannot be null, which Parquet stores without levels."""
    return pa.table([values], pa.schema([pa.field("v", values.type, nullable=False)]))


def plain_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return what a page holds such numbers as. Parquet has no integers of under 32 bits."""
    return np.dtype(np.int32) if dtype.kind in "iu" and dtype.itemsize < 4 else dtype


def bare_pages(table: pa.Table, **options: Any) -> Iterator[Page]:
    """Encode a table with one leaf as uncompressed pages. `options` go to pyarrow's writer."""
    (column,) = EncodedGroup.from_file(_bare_file(table, **options)).columns
    (pages,) = column.fragments
    return split_pages(pages)


def mixed_runs(levels: ByteArray, highest: int) -> bytes:
    """Encode levels as pyarrow does, in repeated and packed runs.

    Parquet encodes the indices of a dictionary in the same way. So each level is written as an index, which takes a
    quarter of the time that writing lists with these levels would.
    """
    entries = [bytes([level]) for level in range(highest + 1)]
    column = pa.DictionaryArray.from_arrays(levels, pa.array(entries), safe=False)
    dictionary, page = bare_pages(flat_table(column), max_rows_per_page=len(levels))
    if dictionary.body != with_lengths(*entries) or page.body[0] != highest.bit_length():
        raise NotFlatError(f"pyarrow {pa.__version__} has renumbered a dictionary")
    return bytes(page.body[1:])


class PageContent:
    """A decompressed page, with room on either side, so that its values can become a file without being copied."""

    def __init__(self, page: Page, room: int = 0) -> None:
        size = page.header.uncompressed_page_size
        if not 0 <= size < 2**31:
            raise NotFlatError("a page's header states an impossible size")
        self.page = page
        self._buffer = pa.allocate_buffer(room + size + _FRAMING_BYTES)
        self._start, self._stop = room, room + size
        try:
            # The output has room to spare, so a page that is too long shows as well.
            found = zstandard.ZstdDecompressor().stream_reader(page.body).readinto(view(self._buffer)[room:])
        except zstandard.ZstdError as error:
            raise NotFlatError("a page is not zstd data") from error
        if found != size:
            raise NotFlatError("a page is not of the size that its header states")
        self.data = view(self._buffer)[self._start : self._stop]

    def framed(self, before: bytes, skip: int, after: Bytes) -> pa.Buffer:
        """Return `data[skip:]` between other bytes, which overwrite what was skipped."""
        start, stop = self._start + skip - len(before), self._stop + len(after)
        file = view(self._buffer)[start:stop]
        file[: len(before)] = before
        file[-len(after) :] = after
        return self._buffer[start:stop]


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
        if len(pages) > len(self.pages) + 1:
            raise NotFlatError("there are several dictionaries")
        self._dictionary = next((PageContent(page) for page in pages if page.is_dictionary), None)
        self._leaf = leaf

    def content(self, page: Page) -> PageContent:
        return PageContent(page, room=_FRAMING_BYTES + len(self._dictionary.data if self._dictionary else b""))

    def values_after(self, levels: bytes, content: PageContent, count: int) -> pa.Array:
        """Decode the `count` values of a page that must start with these levels."""
        if bytes(content.data[: len(levels)]) != levels:
            raise NotFlatError("some values are null")
        try:
            values = self._of_whole_bytes(content.page, content.data[len(levels) :], count)
            if values is None:
                values = self._by_pyarrow(content, len(levels), count)
        except (ThriftError, pa.ArrowException, OSError) as error:
            raise NotFlatError("a page's values cannot be decoded") from error
        if len(values) != count:
            raise NotFlatError("a page does not hold as many values as its header states")
        return values

    def _of_whole_bytes(self, page: Page, data: memoryview, count: int) -> pa.Array | None:
        """Look up indices of one or two bytes, several times as fast as pyarrow. Return None for any other page."""
        if page.encoding != ENCODINGS["RLE_DICTIONARY"] or not data or data[0] not in (8, 16):
            return None
        packed = packed_bytes(data[1:], count, width=data[0])
        if packed is None:
            return None
        return take_rows(self._entries, pa.array(packed.view(f"<u{data[0] // 8}")[:count]))

    @cached_property
    def _entries(self) -> pa.Array:
        if self._dictionary is None:
            raise NotFlatError("there are indices, but no dictionary")
        dtype = np.dtype(self._leaf.to_pandas_dtype())
        stored = plain_dtype(dtype)
        if len(self._dictionary.data) != self._dictionary.page.num_values * stored.itemsize:
            raise NotFlatError("the dictionary does not hold as many entries as its header states")
        return pa.array(np.frombuffer(self._dictionary.data, stored).astype(dtype, copy=False))

    def _by_pyarrow(self, content: PageContent, skip: int, count: int) -> pa.Array:
        """Make the values a file of their own, and read that."""
        entries = self._dictionary
        shapes = (
            [_PageShape(True, entries.page.encoding, entries.page.num_values, len(entries.data))] if entries else []
        )
        shapes.append(_PageShape(False, content.page.encoding, count, len(content.data) - skip))
        *before, after = _frame(self._leaf, *shapes)
        file = content.framed(bytes(entries.data if entries else b"").join(before), skip, after)
        return as_array(pq.ParquetFile(file, pre_buffer=False).reader.read_column(0))


class _PageShape(NamedTuple):
    is_dictionary: bool
    encoding: int
    values: int
    size: int


@lru_cache(maxsize=1024)
def _frame(leaf: pa.DataType, *shapes: _PageShape) -> list[bytes]:
    """Return what a file of such uncompressed pages has before each one's content, and after the last.

    A tensor's pages are all alike, and Thrift is slow.
    """
    template = _template(leaf)
    pages = [Page.uncompressed(*shape) for shape in shapes]
    column = template.columns[0].with_pages(pages, first_rows=None)
    start, *parts, end = EncodedGroup(template.footer, shapes[-1].values, [column]).file_fragments()
    first, *others = map(bytes, parts[::2])
    return [bytes(start) + first, *others, bytes(end)]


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
