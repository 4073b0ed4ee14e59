"""Thrift's compact encoding, in which Parquet stores footers and page headers, to and from dataclasses.

A dataclass declares only the fields that are used. The others pass through unchanged.
"""

import struct
import typing
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TException, TType
from thrift.transport.TTransport import TMemoryBuffer

I32: int = TType.I32
I64: int = TType.I64
BINARY: int = TType.STRING

_SCALAR_NAMES = {
    TType.BOOL: "Bool",
    TType.BYTE: "Byte",
    TType.I16: "I16",
    TType.I32: "I32",
    TType.I64: "I64",
    TType.DOUBLE: "Double",
    TType.STRING: "Binary",
}
_SCALAR_READERS = {wire_type: getattr(TCompactProtocol, f"read{name}") for wire_type, name in _SCALAR_NAMES.items()}
_SCALAR_WRITERS = {wire_type: getattr(TCompactProtocol, f"write{name}") for wire_type, name in _SCALAR_NAMES.items()}
# The library has no one error for bad input: it looks up type codes unchecked, and asserts its own state.
_MALFORMED = (TException, EOFError, LookupError, AssertionError, OverflowError, RecursionError, struct.error)


class ThriftError(ValueError):
    """The bytes are not the struct that was expected, or a value does not fit its field."""


@dataclass(kw_only=True)
class Struct:
    """A Thrift struct. A subclass declares a field as `name: Annotated[int, Field(3, I64)]`; None means absent."""

    undeclared: dict[int, tuple["FieldKind", Any]] = field(default_factory=dict)  # the kind and value, by field id


@dataclass(frozen=True)
class ListOf:
    """The kind of a field that holds a list."""

    item: "FieldKind"


FieldKind: TypeAlias = int | type[Struct] | ListOf  # an int is one of Thrift's type codes, such as I64
AnyStruct = TypeVar("AnyStruct", bound=Struct)
_declarations: dict[type[Struct], dict[int, tuple[str, FieldKind, int]]] = {}  # reading annotations is slow


@dataclass(frozen=True)
class Field:
    """How an attribute of a struct is stored."""

    id: int
    kind: FieldKind


@dataclass(frozen=True)
class _TypedList:
    """A list with the type code of its items, which is needed to write it back if no declaration gives it."""

    item_type: int
    items: list[Any]


def decode(kind: type[AnyStruct], data: bytes | memoryview) -> tuple[AnyStruct, int]:
    """Return the struct that `data` starts with, and its length in bytes."""
    source = TMemoryBuffer(bytes(data))
    try:
        decoded = _read_struct(TCompactProtocol(source), kind)
    except _MALFORMED as error:
        raise ThriftError(f"the bytes are not a {kind.__name__}: {error!r}") from error
    return decoded, source.cstringio_buf.tell()


def encode(value: Struct) -> bytes:
    """Return the bytes of a struct, with its fields in the order of their ids."""
    sink = TMemoryBuffer()
    try:
        _write_struct(TCompactProtocol(sink), value)
    except TException as error:
        raise ThriftError(f"a {type(value).__name__} cannot be encoded: {error}") from error
    return bytes(sink.getvalue())


def _declared_fields(kind: type[Struct]) -> dict[int, tuple[str, FieldKind, int]]:
    """Return the name, the kind and the type code of each declared field, by id."""
    if kind in _declarations:
        return _declarations[kind]
    declared = {}
    for name, hint in typing.get_type_hints(kind, include_extras=True).items():
        if typing.get_origin(hint) is typing.Annotated:
            _, stored_as = typing.get_args(hint)
            declared[stored_as.id] = (name, stored_as.kind, _wire_type(stored_as.kind))
    _declarations[kind] = declared
    return declared


def _wire_type(kind: FieldKind) -> int:
    if isinstance(kind, int):
        return kind
    return int(TType.LIST if isinstance(kind, ListOf) else TType.STRUCT)


def _read(protocol: TCompactProtocol, kind: FieldKind) -> Any:
    if isinstance(kind, ListOf):
        return _read_list(protocol, kind.item).items
    if not isinstance(kind, int):
        return _read_struct(protocol, kind)
    if kind == TType.STRUCT:
        return _read_struct(protocol, Struct)
    if kind == TType.LIST:
        return _read_list(protocol, None)
    return _SCALAR_READERS[kind](protocol)


def _read_list(protocol: TCompactProtocol, item_kind: FieldKind | None) -> _TypedList:
    item_type, count = protocol.readListBegin()
    items = [_read(protocol, item_kind or item_type) for _ in range(count)]
    protocol.readListEnd()
    return _TypedList(item_type, items)


def _read_struct(protocol: TCompactProtocol, kind: type[AnyStruct]) -> AnyStruct:
    declared = _declared_fields(kind)
    values: dict[str, Any] = {}
    undeclared: dict[int, tuple[FieldKind, Any]] = {}
    protocol.readStructBegin()
    while True:
        _, wire_type, field_id = protocol.readFieldBegin()
        if wire_type == TType.STOP:
            break
        if field_id in declared:
            name, field_kind, expected_type = declared[field_id]
            if wire_type != expected_type:
                raise ThriftError(f"{kind.__name__}.{name} has the wrong type")
            values[name] = _read(protocol, field_kind)
        else:
            undeclared[field_id] = (wire_type, _read(protocol, wire_type))
        protocol.readFieldEnd()
    protocol.readStructEnd()
    try:
        return kind(**values, undeclared=undeclared)
    except TypeError as error:
        raise ThriftError(f"a {kind.__name__} lacks a required field") from error


def _write(protocol: TCompactProtocol, kind: FieldKind, value: Any) -> None:
    if isinstance(value, Struct):
        _write_struct(protocol, value)
    elif isinstance(value, _TypedList):
        _write_list(protocol, value.item_type, value.items)
    elif isinstance(kind, ListOf):
        _write_list(protocol, kind.item, value)
    else:
        _SCALAR_WRITERS[kind](protocol, value)


def _write_list(protocol: TCompactProtocol, item_kind: FieldKind, items: list[Any]) -> None:
    protocol.writeListBegin(_wire_type(item_kind), len(items))
    for item in items:
        _write(protocol, item_kind, item)
    protocol.writeListEnd()


def _write_struct(protocol: TCompactProtocol, value: Struct) -> None:
    fields = dict(value.undeclared)
    for field_id, (name, kind, _) in _declared_fields(type(value)).items():
        content = getattr(value, name)
        if content is not None:
            fields[field_id] = (kind, content)
    protocol.writeStructBegin("")
    for field_id, (kind, content) in sorted(fields.items()):
        protocol.writeFieldBegin("", _wire_type(kind), field_id)
        _write(protocol, kind, content)
        protocol.writeFieldEnd()
    protocol.writeFieldStop()
    protocol.writeStructEnd()
