"""Joining Parquet files of one row group each into one file, without touching their pages.

pyarrow encodes a file on one thread. Splicing lets row groups be encoded on all cores, each with its own encodings,
and lets a shard end at an exact size. Only offsets change; the numbers below are field ids in parquet.thrift.
"""

import struct
from typing import Any

from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TType
from thrift.transport.TTransport import TMemoryBuffer

MAGIC = b"PAR1"
_FILE_ROWS, _FILE_GROUPS = 3, 4
_GROUP_COLUMNS, _GROUP_ROWS, _GROUP_OFFSET, _GROUP_SIZE, _GROUP_ORDINAL = 1, 3, 5, 6, 7
_CHUNK_OFFSET, _CHUNK_META, _CHUNK_OFFSET_INDEX, _CHUNK_COLUMN_INDEX = 2, 3, 4, 6  # an index's length is the next id
_META_PAGE_OFFSETS = (9, 10, 11)
_INDEX_PAGES, _PAGE_OFFSET = 1, 1
_SCALARS = {
    TType.BOOL: "Bool",
    TType.BYTE: "Byte",
    TType.I16: "I16",
    TType.I32: "I32",
    TType.I64: "I64",
    TType.DOUBLE: "Double",
    TType.STRING: "Binary",
}


class _Struct(dict[int, Any]):
    """A Thrift struct read without its definition, so that fields unknown to us pass through."""

    def __init__(self) -> None:
        self.kinds: dict[int, int] = {}

    def shift(self, distance: int, *fields: int) -> None:
        for field in fields:
            if self.get(field):
                self[field] += distance


class _List(list[Any]):
    kind: int


class Splicer:
    """Write MAGIC, then what each `add` returns, then the two parts from `finish`."""

    def __init__(self) -> None:
        self.size = len(MAGIC)
        self._file = _Struct()
        self._column_indexes: list[tuple[_Struct, bytes]] = []
        self._offset_indexes: list[tuple[_Struct, bytes]] = []

    def add(self, file: memoryview) -> tuple[int, memoryview]:
        """Take in a file's row group; return its row count and its pages."""
        (length,) = struct.unpack("<I", file[-8:-4])
        metadata = _decode(file[-8 - length : -8])
        (group,) = metadata[_FILE_GROUPS]
        distance = self.size - len(MAGIC)
        group.shift(distance, _GROUP_OFFSET)
        group.pop(_GROUP_ORDINAL, None)
        for chunk in group[_GROUP_COLUMNS]:
            chunk.shift(distance, _CHUNK_OFFSET)
            chunk[_CHUNK_META].shift(distance, *_META_PAGE_OFFSETS)
            if _CHUNK_COLUMN_INDEX in chunk:
                self._column_indexes.append((chunk, _index(file, chunk, _CHUNK_COLUMN_INDEX)))
            if _CHUNK_OFFSET_INDEX in chunk:
                index = _decode(_index(file, chunk, _CHUNK_OFFSET_INDEX))
                for page in index[_INDEX_PAGES]:
                    page.shift(distance, _PAGE_OFFSET)
                self._offset_indexes.append((chunk, _encode(index)))
        if self._file:
            self._file[_FILE_GROUPS].append(group)
            self._file[_FILE_ROWS] += group[_GROUP_ROWS]
        else:
            self._file = metadata
        self.size += group[_GROUP_SIZE]
        return group[_GROUP_ROWS], file[len(MAGIC) : len(MAGIC) + group[_GROUP_SIZE]]

    def finish(self) -> tuple[bytes, bytes]:
        """The page indexes, and the footer."""
        indexes = bytearray()
        for field, entries in (
            (_CHUNK_COLUMN_INDEX, self._column_indexes),
            (_CHUNK_OFFSET_INDEX, self._offset_indexes),
        ):
            for chunk, index in entries:
                chunk[field], chunk[field + 1] = self.size + len(indexes), len(index)
                indexes += index
        metadata = _encode(self._file)
        return bytes(indexes), metadata + struct.pack("<I", len(metadata)) + MAGIC


def _index(file: memoryview, chunk: _Struct, field: int) -> bytes:
    return bytes(file[chunk[field] : chunk[field] + chunk[field + 1]])


def _decode(data: bytes | memoryview) -> _Struct:
    fields: _Struct = _read(TCompactProtocol(TMemoryBuffer(bytes(data))), TType.STRUCT)
    return fields


def _encode(fields: _Struct) -> bytes:
    _write(TCompactProtocol(sink := TMemoryBuffer()), TType.STRUCT, fields)
    return bytes(sink.getvalue())


def _read(protocol: TCompactProtocol, kind: int) -> Any:
    if kind == TType.STRUCT:
        fields = _Struct()
        protocol.readStructBegin()
        while (header := protocol.readFieldBegin())[1] != TType.STOP:
            _, inner, field = header
            fields.kinds[field], fields[field] = inner, _read(protocol, inner)
            protocol.readFieldEnd()
        protocol.readStructEnd()
        return fields
    if kind == TType.LIST:
        items = _List()
        items.kind, count = protocol.readListBegin()
        items.extend(_read(protocol, items.kind) for _ in range(count))
        protocol.readListEnd()
        return items
    return getattr(protocol, f"read{_SCALARS[kind]}")()


def _write(protocol: TCompactProtocol, kind: int, value: Any) -> None:
    if kind == TType.STRUCT:
        protocol.writeStructBegin("")
        for field, item in value.items():
            protocol.writeFieldBegin("", value.kinds[field], field)
            _write(protocol, value.kinds[field], item)
            protocol.writeFieldEnd()
        protocol.writeFieldStop()
        protocol.writeStructEnd()
    elif kind == TType.LIST:
        protocol.writeListBegin(value.kind, len(value))
        for item in value:
            _write(protocol, value.kind, item)
        protocol.writeListEnd()
    else:
        getattr(protocol, f"write{_SCALARS[kind]}")(value)
