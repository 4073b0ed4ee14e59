"""Taking Parquet files of one row group apart into columns and pages, and joining those into new files.

pyarrow encodes a file on one thread. Splicing lets row groups be encoded on all cores, each with its own encodings,
and lets a shard end at an exact size. The numbers below are field ids and enum values in parquet.thrift.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import xxhash
from thrift.Thrift import TType
from zlib_ng import zlib_ng

from shardmill.parquet.thrift import List, Struct, decode, encode

Bytes = bytes | memoryview
MAGIC = b"PAR1"
DIGEST_KEY = b"xxh3"  # in a column chunk's metadata
_FILE_ROWS, _FILE_GROUPS = 3, 4
_GROUP_COLUMNS, _GROUP_PLAIN_SIZE, _GROUP_ROWS, _GROUP_OFFSET, _GROUP_SIZE = 1, 2, 3, 5, 6
_CHUNK_OFFSET, _CHUNK_META, _CHUNK_OFFSET_INDEX, _CHUNK_COLUMN_INDEX = 2, 3, 4, 6  # an index's length is the next id
_META_TYPE, _META_ENCODINGS, _META_PATH, _META_CODEC, _META_VALUES, _META_PLAIN_SIZE, _META_SIZE = range(1, 8)
_META_PAIRS, _META_DATA_OFFSET, _META_DICTIONARY_OFFSET = 8, 9, 11
_PAIR_KEY, _PAIR_VALUE = 1, 2
_INDEX_PAGES, _PLACE_OFFSET, _PLACE_SIZE, _PLACE_ROW = 1, 1, 2, 3
_PAGE_PLAIN_SIZE, _PAGE_SIZE, _PAGE_CRC, _PAGE_DATA, _PAGE_DICTIONARY = 2, 3, 4, 5, 7
_DATA_VALUES, _DATA_ENCODING = 1, 2
_RLE = 3
_MAX_HEADER = 256  # of a page without statistics


@dataclass(frozen=True)
class Page:
    """A dictionary page or a version 1 data page."""

    header: Struct
    body: Bytes

    @property
    def values(self) -> int:
        """0 for a dictionary."""
        return 0 if _PAGE_DICTIONARY in self.header else int(self.header[_PAGE_DATA][_DATA_VALUES])

    def decompressed(self, codec: pa.Codec) -> memoryview:
        return view(codec.decompress(self.body, self.header[_PAGE_PLAIN_SIZE]))

    def with_content(self, content: Bytes, codec: pa.Codec | None = None) -> "Page":
        """A page like this one with other content. Only a compressed one is to be stored, and gets a checksum."""
        body = view(codec.compress(content)) if codec else content
        kept = ((field, self.header.kinds[field], self.header[field]) for field in self.header if field != _PAGE_CRC)
        header = Struct(*kept, (_PAGE_PLAIN_SIZE, TType.I32, len(content)), (_PAGE_SIZE, TType.I32, len(body)))
        if codec:
            header.put(_PAGE_CRC, TType.I32, _crc(body))
        return Page(header, body)


def split_pages(data: Bytes) -> Iterator[Page]:
    while data:
        header, start = decode(data[:_MAX_HEADER])
        stop = start + max(0, header[_PAGE_SIZE])
        yield Page(header, data[start:stop])
        data = data[stop:]


@dataclass(frozen=True)
class EncodedColumn:
    """One leaf of one row group. Its offsets count as if its first page began at `start`."""

    meta: Struct
    start: int
    pieces: Sequence[Bytes]
    column_index: bytes | None
    offset_index: Struct | None

    def record_digest(self) -> None:
        """Parquet's own checksums leave out the page headers, where one wrong byte can change every value."""
        digest = xxhash.xxh3_64()
        for piece in self.pieces:
            digest.update(piece)
        pair = Struct((_PAIR_KEY, TType.STRING, DIGEST_KEY), (_PAIR_VALUE, TType.STRING, digest.hexdigest().encode()))
        self.meta.put(_META_PAIRS, TType.LIST, List(TType.STRUCT, [pair]))

    def with_pages(self, pages: Sequence[Page], row_values: int) -> "EncodedColumn":
        """A column of this one's path, type and codec, with other pages, each of whole rows."""
        pieces: list[Bytes] = []
        places, size, plain_size, values = [], 0, 0, 0
        for page in pages:
            pieces += [header := encode(page.header), page.body]
            length = len(header) + len(page.body)
            if page.values:
                row = (_PLACE_ROW, TType.I64, values // row_values)
                places.append(Struct((_PLACE_OFFSET, TType.I64, size), (_PLACE_SIZE, TType.I32, length), row))
            size, values = size + length, values + page.values
            plain_size += len(header) + page.header[_PAGE_PLAIN_SIZE]
        used = {page.header[_PAGE_DATA if page.values else _PAGE_DICTIONARY][_DATA_ENCODING] for page in pages}
        meta = Struct(
            *((field, self.meta.kinds[field], self.meta[field]) for field in (_META_TYPE, _META_PATH, _META_CODEC)),
            (_META_ENCODINGS, TType.LIST, List(TType.I32, sorted({_RLE, *used}))),
            (_META_VALUES, TType.I64, values),
            (_META_PLAIN_SIZE, TType.I64, plain_size),
            (_META_SIZE, TType.I64, size),
            (_META_DATA_OFFSET, TType.I64, places[0][_PLACE_OFFSET]),
        )
        if not pages[0].values:
            meta.put(_META_DICTIONARY_OFFSET, TType.I64, 0)
        return EncodedColumn(meta, 0, pieces, None, Struct((_INDEX_PAGES, TType.LIST, List(TType.STRUCT, places))))


@dataclass(frozen=True)
class EncodedGroup:
    footer: Struct  # of a file with this group's schema
    rows: int
    columns: Sequence[EncodedColumn]

    @classmethod
    def from_file(cls, buffer: pa.Buffer) -> Self:
        file = view(buffer)
        (length,) = struct.unpack("<I", file[-8:-4])
        footer, _ = decode(file[-8 - length : -8])
        (group,) = footer[_FILE_GROUPS]
        columns = []
        for chunk in group[_GROUP_COLUMNS]:
            meta = chunk[_CHUNK_META]
            start = meta.get(_META_DICTIONARY_OFFSET, meta[_META_DATA_OFFSET])
            column_index, offset_index = (
                bytes(file[chunk[field] :][: chunk[field + 1]]) if field in chunk else None
                for field in (_CHUNK_COLUMN_INDEX, _CHUNK_OFFSET_INDEX)
            )
            pages = [file[start:][: meta[_META_SIZE]]]
            columns.append(
                EncodedColumn(meta, start, pages, column_index, decode(offset_index)[0] if offset_index else None)
            )
        return cls(footer, group[_GROUP_ROWS], columns)

    def to_file(self) -> pa.Buffer:
        splicer = Splicer()
        return joined([MAGIC, *splicer.add(self), *splicer.finish()])


class Splicer:
    """Write MAGIC, then what each `add` returns, then the two parts from `finish`."""

    def __init__(self) -> None:
        self.size = len(MAGIC)
        self._footer = Struct()
        self._groups: list[Struct] = []
        self._indexes: dict[int, list[tuple[Struct, bytes]]] = {_CHUNK_COLUMN_INDEX: [], _CHUNK_OFFSET_INDEX: []}

    def add(self, group: EncodedGroup) -> list[Bytes]:
        """Take over a row group, changing its offsets, and return its pages."""
        self._footer, start = group.footer, self.size
        chunks = [self._place(column) for column in group.columns]
        self._groups.append(
            Struct(
                (_GROUP_COLUMNS, TType.LIST, List(TType.STRUCT, chunks)),
                (_GROUP_PLAIN_SIZE, TType.I64, sum(column.meta[_META_PLAIN_SIZE] for column in group.columns)),
                (_GROUP_ROWS, TType.I64, group.rows),
                (_GROUP_OFFSET, TType.I64, start),
                (_GROUP_SIZE, TType.I64, self.size - start),
            )
        )
        return [piece for column in group.columns for piece in column.pieces]

    def finish(self) -> tuple[bytes, bytes]:
        """The page indexes, and the footer."""
        indexes = bytearray()
        for field, entries in self._indexes.items():
            for chunk, index in entries:
                chunk.put(field, TType.I64, self.size + len(indexes))
                chunk.put(field + 1, TType.I32, len(index))
                indexes += index
        self._footer[_FILE_ROWS] = sum(group[_GROUP_ROWS] for group in self._groups)
        self._footer[_FILE_GROUPS] = List(TType.STRUCT, self._groups)
        footer = encode(self._footer)
        return bytes(indexes), footer + struct.pack("<I", len(footer)) + MAGIC

    def _place(self, column: EncodedColumn) -> Struct:
        distance = self.size - column.start
        self.size += column.meta[_META_SIZE]
        for field in column.meta.keys() & {_META_DATA_OFFSET, _META_DICTIONARY_OFFSET}:
            column.meta[field] += distance
        chunk = Struct((_CHUNK_OFFSET, TType.I64, 0), (_CHUNK_META, TType.STRUCT, column.meta))
        if column.column_index:
            self._indexes[_CHUNK_COLUMN_INDEX].append((chunk, column.column_index))
        if column.offset_index:
            for place in column.offset_index[_INDEX_PAGES]:
                place[_PLACE_OFFSET] += distance
            self._indexes[_CHUNK_OFFSET_INDEX].append((chunk, encode(column.offset_index)))
        return chunk


def view(buffer: pa.Buffer) -> memoryview:
    return memoryview(buffer).cast("B")


def joined(pieces: Sequence[Bytes]) -> pa.Buffer:
    """In Arrow's pool, which saves the page faults of fresh memory, and without holding the GIL."""
    buffer = pa.allocate_buffer(sum(map(len, pieces)))
    sink = pa.FixedSizeBufferWriter(buffer)
    for piece in pieces:
        sink.write(piece)
    return buffer


def _crc(body: Bytes) -> int:
    """Signed, as Thrift's integers are. The standard library's CRC is several times slower."""
    return (zlib_ng.crc32(body) ^ 2**31) - 2**31
