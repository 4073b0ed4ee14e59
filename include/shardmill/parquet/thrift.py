"""Thrift structs, as in Parquet's footers and page headers, read without their definitions."""

from typing import Any

from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TType
from thrift.transport.TTransport import TMemoryBuffer

_SCALARS = {
    TType.BOOL: "Bool",
    TType.BYTE: "Byte",
    TType.I16: "I16",
    TType.I32: "I32",
    TType.I64: "I64",
    TType.DOUBLE: "Double",
    TType.STRING: "Binary",
}


class Struct(dict[int, Any]):
    """Values by field id. Fields that are unknown to us pass through."""

    def __init__(self, *fields: tuple[int, int, Any]) -> None:
        self.kinds: dict[int, int] = {}
        for field in fields:
            self.put(*field)

    def put(self, field: int, kind: int, value: Any) -> None:
        self.kinds[field], self[field] = kind, value


class List(list[Any]):
    def __init__(self, kind: int, items: list[Any]) -> None:
        super().__init__(items)
        self.kind = kind


def decode(data: bytes | memoryview) -> tuple[Struct, int]:
    """The struct that `data` starts with, and its length."""
    source = TMemoryBuffer(bytes(data))
    return _read(TCompactProtocol(source), TType.STRUCT), source.cstringio_buf.tell()


def encode(fields: Struct) -> bytes:
    _write(TCompactProtocol(sink := TMemoryBuffer()), TType.STRUCT, fields)
    return bytes(sink.getvalue())


def _read(protocol: TCompactProtocol, kind: int) -> Any:
    if kind == TType.STRUCT:
        fields = Struct()
        protocol.readStructBegin()
        while (header := protocol.readFieldBegin())[1] != TType.STOP:
            _, inner, field = header
            fields.put(field, inner, _read(protocol, inner))
            protocol.readFieldEnd()
        protocol.readStructEnd()
        return fields
    if kind == TType.LIST:
        inner, count = protocol.readListBegin()
        items = List(inner, [_read(protocol, inner) for _ in range(count)])
        protocol.readListEnd()
        return items
    return getattr(protocol, f"read{_SCALARS[kind]}")()


def _write(protocol: TCompactProtocol, kind: int, value: Any) -> None:
    if kind == TType.STRUCT:
        protocol.writeStructBegin("")
        for field, item in sorted(value.items()):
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
