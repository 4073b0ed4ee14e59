"""JSON Lines and JSON arrays. Text stays text and integers stay exact, which Arrow's own reader does not promise."""

from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from itertools import chain
from types import NoneType
from typing import Any, BinaryIO

import pyarrow as pa

from shardmill.errors import DataError
from shardmill.names import MAX_DEPTH
from shardmill.sources.formats.base import UntypedFormat
from shardmill.sources.formats.json_rows import Rows, as_json, blocks
from shardmill.sources.formats.limits import check_columns
from shardmill.spec import Column, ReadOptions
from shardmill.tables.schemas import describe, quoted
from shardmill.tables.shapes import REFUSALS, first_refused

_MAX_FIELDS = 10_000
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_AS_WRITTEN = pa.decimal128(1)  # marks a field that is declared text or decimal and has numbers, which floats may round


class JsonFormat(UntypedFormat):
    """A JSON object for each row, one to a line or all in one array."""

    def inference(self) -> "_JsonInference":
        return _JsonInference(self.options, self.columns)

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[dict[str, Any]]:
        return _batches(stream, name, schema, self)


class _JsonInference:
    def __init__(self, options: ReadOptions, columns: Mapping[str, Column]) -> None:
        self._options = options
        self._declared = {name: column.dtype for name, column in columns.items() if column.dtype}
        self._types: dict[str, pa.DataType] = {}

    def add(self, stream: BinaryIO, name: str) -> None:
        for rows, unit, numbers in blocks(stream, name, self._options):
            keys = _keys(rows)
            check_columns(len(self._types.keys() | keys))
            for key in keys:
                known, values = self._types.setdefault(key, pa.null()), [row.get(key) for row in rows]
                if dtype := self._declared.get(key):
                    if dtype.startswith(("string", "decimal")) and set(map(type, values)) - {str, NoneType}:
                        self._types[key] = _AS_WRITTEN
                    continue
                try:
                    self._types[key] = _widened(known, values)
                except REFUSALS as error:
                    row = first_refused(values, lambda some, known=known: _widened(known, some))  # type: ignore[misc]
                    raise _refusal(f"{name}, {unit} {numbers[row]}", key, values[row], error) from None

    def schema(self) -> pa.Schema:
        return pa.schema(self._types.items())


def _batches(stream: BinaryIO, name: str, schema: pa.Schema, reader: JsonFormat) -> Iterator[dict[str, Any]]:
    exact = _AS_WRITTEN in schema.types
    stored_types = {}
    for field in schema:
        known = reader.corrections.dataset_type(reader.options.rename.get(field.name, field.name))
        stored_types[field.name] = _storable(field.type, known)
    for rows, unit, numbers in blocks(stream, name, reader.options, Decimal if exact else float, len(schema)):
        batch = {}
        for field in schema:
            values, as_written = [row.get(field.name) for row in rows], field.type == _AS_WRITTEN
            if exact and not as_written:
                values = _each_leaf(values, lambda leaf: float(leaf) if isinstance(leaf, Decimal) else leaf)
            if (declared := reader.columns.get(field.name)) and declared.dtype:
                batch[field.name] = _for_declared(values, declared, as_written)
                continue
            stored_type = stored_types[field.name]
            if stored_type != field.type:
                values = [_with_empty_objects_as_text(value, stored_type) for value in values]
            try:
                batch[field.name] = pa.array(values, stored_type)
            except REFUSALS as error:
                row = first_refused(values, lambda some, kind=stored_type: pa.array(some, kind))  # type: ignore[misc]
                raise _refusal(f"{name}, {unit} {numbers[row]}", field.name, values[row], error) from None
        yield batch


def _storable(kind: pa.DataType, known: pa.DataType | None) -> pa.DataType:
    """Parquet has no object without fields. Where all are `{}`, they take the dataset's fields, or else are text."""
    if pa.types.is_list(kind):
        known_item = known.value_type if isinstance(known, pa.ListType) else None
        return pa.list_(_storable(kind.value_type, known_item))
    if not pa.types.is_struct(kind):
        return kind
    known_fields = {field.name: field.type for field in known} if isinstance(known, pa.StructType) else {}
    if not kind.num_fields:
        return known if known_fields else pa.string()
    return pa.struct((field.name, _storable(field.type, known_fields.get(field.name))) for field in kind)


def _with_empty_objects_as_text(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, list):
        return [_with_empty_objects_as_text(item, kind.value_type) for item in value]
    if not isinstance(value, dict):
        return value
    if kind == pa.string():
        return "{}"
    return {key: _with_empty_objects_as_text(item, kind.field(key).type) for key, item in value.items()}


def _refusal(where: str, key: str, value: Any, error: Exception) -> DataError:
    if isinstance(error, UnicodeEncodeError):
        return DataError(f"{where}: field {quoted(key)} {_half_a_pair(error)}")
    return DataError(
        f"{where}: field {quoted(key)} is {as_json(value):.80}: {error}. Correct it, or declare the field's dtype "
        "under `columns`; as `string` it takes any value."
    )


def _half_a_pair(error: UnicodeEncodeError) -> str:
    return (
        f"holds \\u{ord(error.object[error.start]):04x}, half of a surrogate pair, which UTF-8 cannot store. "
        "Remove it, or restore the other half."
    )


def _for_declared(values: list[Any], declared: Column, as_written: bool) -> list[Any]:
    """Values of mixed kinds become their JSON text, which the declared dtype then keeps or parses."""
    mixed = {str} < set(map(type, values)) - {NoneType}
    if declared.shape is None and (declared.dtype == "string" or mixed):
        return list(map(_text, values))
    return _each_leaf(values, _text) if as_written else values


def _text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else as_json(value)


def _each_leaf(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_each_leaf(item, convert) for item in value]
    if isinstance(value, dict):
        return {key: _each_leaf(item, convert) for key, item in value.items()}
    return convert(value)


def _keys(objects: Rows) -> list[str]:
    keys = list(dict.fromkeys(chain.from_iterable(objects)))
    try:
        "".join(keys).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"a key {_half_a_pair(error)}") from None
    return keys


def _widened(known: pa.DataType, values: list[Any], depth: int = 0) -> pa.DataType:
    """The type that holds both `known` and `values`, worked out a level at a time."""
    kinds = set(map(type, values)) - {NoneType}
    if not kinds:
        return known
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    unknown, present = pa.types.is_null(known), [value for value in values if value is not None]
    if kinds == {list} and (unknown or pa.types.is_list(known)):
        return pa.list_(_widened(known if unknown else known.value_type, list(chain.from_iterable(present)), depth + 1))
    if kinds == {dict} and (unknown or pa.types.is_struct(known)):
        fields = {} if unknown else {field.name: field.type for field in known}
        if len(fields.keys() | (keys := _keys(present))) > _MAX_FIELDS:
            raise ValueError(f"its objects have more than {_MAX_FIELDS:,} different keys")
        for key in keys:
            fields[key] = _widened(fields.get(key, pa.null()), [value.get(key) for value in present], depth + 1)
        return pa.struct(fields.items())
    found = {_SCALARS.get(kind) for kind in kinds} | (set() if unknown else {known})
    if found == {pa.int64()} and not -(2**63) <= min(present) <= max(present) < 2**63:
        raise ValueError("it does not fit 64 bits")
    if found == {pa.int64(), pa.float64()}:
        return pa.float64()
    if len(found) > 1 or None in found:
        before = _SCALARS.get(type(present[0])) if unknown else known
        raise TypeError(f"earlier rows have {describe(before) if before else 'a ' + type(present[0]).__name__} there")
    return found.pop()
