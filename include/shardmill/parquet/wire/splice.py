"""Taking Parquet files of one row group apart into columns and pages, and joining those into new files.

pyarrow encodes a file on one thread. Splicing lets row groups be encoded on all cores, each with its own encodings,
and lets a shard end at an exact size.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import xxhash
from zlib_ng import zlib_ng

from shardmill.parquet.wire import thrift
from shardmill.parquet.wire.structs import (
    DATA_PAGE,
    DICTIONARY_PAGE,
    ENCODINGS,
    RLE,
    ColumnChunk,
    ColumnMetaData,
    DataPageHeader,
    FileMetaData,
    KeyValue,
    OffsetIndex,
    PageHeader,
    PageLocation,
    RowGroupMetaData,
    ValuesHeader,
)

Bytes = bytes | memoryview
MAGIC = b"PAR1"
DIGEST_KEY = b"xxh3"  # in a column chunk's metadata
_LENGTH_BYTES = 4  # a file ends with its footer, the footer's length, and MAGIC
_MAX_HEADER_BYTES = 256  # of a page without statistics


@dataclass(frozen=True)
class Page:
    """A dictionary page or a version 1 data page."""

    header: PageHeader
    body: Bytes

    @classmethod
    def of_data(cls, num_values: int, encoding: int, content_size: int, compressed: bytes) -> Self:
        header = _page_header(DATA_PAGE, content_size, compressed)
        header.data_page_header = DataPageHeader(num_values=num_values, encoding=encoding)
        return cls(header, compressed)

    @classmethod
    def of_dictionary(cls, entries: int, content_size: int, compressed: bytes) -> Self:
        header = _page_header(DICTIONARY_PAGE, content_size, compressed)
        header.dictionary_page_header = ValuesHeader(num_values=entries, encoding=ENCODINGS["PLAIN"])
        return cls(header, compressed)

    @property
    def is_dictionary(self) -> bool:
        return self.header.dictionary_page_header is not None

    @property
    def fits_checksum(self) -> bool:
        return self.header.crc == _crc(self.body)

    @property
    def num_values(self) -> int:
        """The number of a data page's values, nulls included, or of a dictionary's entries."""
        return self._values_header.num_values

    @property
    def encoding(self) -> int:
        return self._values_header.encoding

    @property
    def _values_header(self) -> ValuesHeader:
        values_header = self.header.dictionary_page_header or self.header.data_page_header
        if values_header is None:
            raise thrift.ThriftError("a page is neither a dictionary nor a version 1 data page")
        return values_header

    @classmethod
    def uncompressed(cls, is_dictionary: bool, encoding: int, num_values: int, size: int) -> Self:
        """Return such a page with zeros for its content, and no checksum."""
        header = PageHeader(
            type=DICTIONARY_PAGE if is_dictionary else DATA_PAGE, uncompressed_page_size=size, compressed_page_size=size
        )
        if is_dictionary:
            header.dictionary_page_header = ValuesHeader(num_values=num_values, encoding=encoding)
        else:
            header.data_page_header = DataPageHeader(num_values=num_values, encoding=encoding)
        return cls(header, np.zeros(size, np.uint8).data)


def _page_header(kind: int, content_size: int, body: bytes) -> PageHeader:
    return PageHeader(type=kind, uncompressed_page_size=content_size, compressed_page_size=len(body), crc=_crc(body))


def split_pages(data: Bytes) -> Iterator[Page]:
    """Cut the bytes of one column into its pages."""
    while data:
        header, start = thrift.decode(PageHeader, data[:_MAX_HEADER_BYTES])
        stop = start + max(0, header.compressed_page_size)
        yield Page(header, data[start:stop])
        data = data[stop:]


@dataclass(frozen=True)
class EncodedColumn:
    """One leaf column of one row group, apart from any file."""

    metadata: ColumnMetaData
    start: int  # the offsets in `metadata` and `offset_index` count as if the first page began here
    fragments: Sequence[Bytes]  # the pages with their headers, cut anywhere
    column_index: bytes | None
    offset_index: OffsetIndex | None

    @classmethod
    def from_chunk(cls, read: Callable[[int, int], Bytes], chunk: ColumnChunk) -> Self:
        """Take out of a file the column that an entry of its footer describes. `read` takes a start and a length."""
        column_index = offset_index = None
        if chunk.column_index_length:
            column_index = bytes(read(chunk.column_index_offset or 0, chunk.column_index_length))
        if chunk.offset_index_length:
            offset_index, _ = thrift.decode(
                OffsetIndex, read(chunk.offset_index_offset or 0, chunk.offset_index_length)
            )
        start, length = chunk.meta_data.span
        return cls(chunk.meta_data, start, [read(start, length)], column_index, offset_index)

    def record_digest(self) -> None:
        """Put a digest of all the column's bytes in its metadata.

        Parquet's own checksums leave out the page headers, where one wrong byte can change every value.
        """
        self.metadata.key_value_metadata = [self._digest()]

    @property
    def fits_digest(self) -> bool:
        return self._digest() in (self.metadata.key_value_metadata or ())

    def _digest(self) -> KeyValue:
        digest = xxhash.xxh3_64()
        for fragment in self.fragments:
            digest.update(fragment)
        return KeyValue(key=DIGEST_KEY, value=digest.hexdigest().encode())

    def with_pages(self, pages: Sequence[Page], first_rows: Sequence[int] | None) -> "EncodedColumn":
        """Return a column of this one's path, type and codec with other pages.

        It has a page index if `first_rows` says with which row each data page starts.
        """
        fragments: list[Bytes] = []
        locations: list[PageLocation] = []
        size = uncompressed_size = num_values = 0
        for page in pages:
            header = thrift.encode(page.header)
            fragments += [header, page.body]
            page_size = len(header) + len(page.body)
            if not page.is_dictionary:
                first_row = first_rows[len(locations)] if first_rows else 0
                locations.append(PageLocation(offset=size, compressed_page_size=page_size, first_row_index=first_row))
                num_values += page.num_values
            size += page_size
            uncompressed_size += len(header) + page.header.uncompressed_page_size

        metadata = ColumnMetaData(
            type=self.metadata.type,
            encodings=sorted({RLE} | {page.encoding for page in pages}),
            path_in_schema=self.metadata.path_in_schema,
            codec=self.metadata.codec,
            num_values=num_values,
            total_uncompressed_size=uncompressed_size,
            total_compressed_size=size,
            data_page_offset=locations[0].offset,
            dictionary_page_offset=0 if pages[0].is_dictionary else None,
        )
        offset_index = OffsetIndex(page_locations=locations) if first_rows else None
        return EncodedColumn(metadata, start=0, fragments=fragments, column_index=None, offset_index=offset_index)


@dataclass(frozen=True)
class EncodedGroup:
    """One row group, apart from any file."""

    footer: FileMetaData  # of any file with this group's schema
    rows: int
    columns: Sequence[EncodedColumn]

    @classmethod
    def from_file(cls, buffer: pa.Buffer) -> Self:
        """Take apart a Parquet file that has exactly one row group."""
        file = view(buffer)
        footer = read_footer(file)
        (group,) = footer.row_groups
        columns = [
            EncodedColumn.from_chunk(lambda start, length: file[start:][:length], chunk) for chunk in group.columns
        ]
        return cls(footer, group.num_rows, columns)

    def to_file(self) -> pa.Buffer:
        """Return a Parquet file of this group alone. That uses the group up, as `Splicer.add` does."""
        return concat_bytes(self.file_fragments())

    def file_fragments(self) -> list[Bytes]:
        """Return the bytes of that file: its start, the fragments of each column, and all that follows those."""
        splicer = Splicer()
        return [MAGIC, *splicer.add(self), b"".join(splicer.finish())]


def read_footer(file: Bytes) -> FileMetaData:
    """Decode the footer of a whole Parquet file."""
    footer, _ = thrift.decode(FileMetaData, footer_bytes(file))
    return footer


def footer_bytes(file: Bytes) -> Bytes:
    """Return the encoded footer of a whole Parquet file."""
    end = len(file) - _LENGTH_BYTES - len(MAGIC)
    length = int.from_bytes(file[end : end + _LENGTH_BYTES], "little")
    return file[end - length : end]


def file_ending(footer: bytes) -> bytes:
    """Return an encoded footer with the bytes that end a file."""
    return footer + len(footer).to_bytes(_LENGTH_BYTES, "little") + MAGIC


class Splicer:
    """Joins row groups into one file. Write MAGIC, then what each `add` returns, then the two parts from `finish`."""

    def __init__(self) -> None:
        self.size = len(MAGIC)  # of the file so far
        self._footer = FileMetaData(num_rows=0, row_groups=[])
        self._groups: list[RowGroupMetaData] = []
        self._column_indexes: list[tuple[ColumnChunk, bytes]] = []
        self._offset_indexes: list[tuple[ColumnChunk, bytes]] = []

    def add(self, group: EncodedGroup) -> list[Bytes]:
        """Take over a row group and return its pages. Its offsets are changed in place, so it can be added once."""
        self._footer = group.footer
        start = self.size
        chunks = [self._place(column) for column in group.columns]
        entry = RowGroupMetaData(
            columns=chunks,
            total_byte_size=sum(column.metadata.total_uncompressed_size for column in group.columns),
            num_rows=group.rows,
            file_offset=start,
            total_compressed_size=self.size - start,
        )
        self._groups.append(entry)
        return [fragment for column in group.columns for fragment in column.fragments]

    def finish(self) -> tuple[bytes, bytes]:
        """Return the page indexes, and the footer with the bytes that end a file."""
        indexes = bytearray()
        for chunk, index in self._column_indexes:
            chunk.column_index_offset = self.size + len(indexes)
            chunk.column_index_length = len(index)
            indexes += index
        for chunk, index in self._offset_indexes:
            chunk.offset_index_offset = self.size + len(indexes)
            chunk.offset_index_length = len(index)
            indexes += index

        num_rows = sum(group.num_rows for group in self._groups)
        footer = thrift.encode(replace(self._footer, num_rows=num_rows, row_groups=self._groups))
        return bytes(indexes), file_ending(footer)

    def _place(self, column: EncodedColumn) -> ColumnChunk:
        """Move a column's offsets to the end of the file, and return its entry for the footer."""
        metadata = column.metadata
        distance = self.size - column.start
        self.size += metadata.total_compressed_size
        metadata.data_page_offset += distance
        if metadata.dictionary_page_offset is not None:
            metadata.dictionary_page_offset += distance

        chunk = ColumnChunk(meta_data=metadata)
        if column.column_index:
            self._column_indexes.append((chunk, column.column_index))
        if column.offset_index:
            for location in column.offset_index.page_locations:
                location.offset += distance
            self._offset_indexes.append((chunk, thrift.encode(column.offset_index)))
        return chunk


def view(buffer: pa.Buffer) -> memoryview:
    """Return a buffer as unsigned bytes, without a copy."""
    return memoryview(buffer).cast("B")


def concat_bytes(fragments: Sequence[Bytes]) -> pa.Buffer:
    """Concatenate bytes in Arrow's pool, which saves the page faults of fresh memory, and without holding the GIL."""
    buffer = pa.allocate_buffer(sum(map(len, fragments)))
    sink = pa.FixedSizeBufferWriter(buffer)
    for fragment in fragments:
        sink.write(fragment)
    return buffer


def _crc(body: Bytes) -> int:
    """Return a page's checksum, signed as Thrift's integers are. The standard library's CRC is several times slower."""
    unsigned = zlib_ng.crc32(body)
    return unsigned - 2**32 if unsigned >= 2**31 else unsigned
