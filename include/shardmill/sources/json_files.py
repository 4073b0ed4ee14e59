"""JSON Lines and JSON arrays. Text stays text and integers stay exact, which Arrow's own reader does not promise."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from types import NoneType, SimpleNamespace
from typing import Any, TextIO

import ijson
import pyarrow as pa

from shardmill.errors import DataError
from shardmill.format.schemas import describe, quoted
from shardmill.names import MAX_DEPTH
from shardmill.sources.batches import REFUSALS, first_refused
from shardmill.spec import Column

Rows = list[dict[str, Any]]
_BLOCK = 4_000_000  # characters parsed at a time; as Python objects they take ten times that
_MAX_FIELDS = 10_000
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


class Inference:
    def __init__(self, columns: Mapping[str, Column]) -> None:
        self._declared = {name for name, column in columns.items() if column.dtype}
        self._types: dict[str, pa.DataType] = {}

    def add(self, text: TextIO, name: str) -> None:
        for rows, unit, numbers in _blocks(text, name):
            for key in _keys(rows):
                known = self._types.setdefault(key, pa.null())
                if key in self._declared:
                    continue
                values = [row.get(key) for row in rows]
                try:
                    self._types[key] = _widened(known, values)
                except REFUSALS as error:
                    row = first_refused(values, lambda some, known=known: _widened(known, some))  # type: ignore[misc]
                    raise _refusal(f"{name}, {unit} {numbers[row]}", key, values[row], error) from None

    def schema(self) -> pa.Schema:
        return pa.schema(self._types.items())


def read(text: TextIO, name: str, schema: pa.Schema, columns: Mapping[str, Column]) -> Iterator[dict[str, Any]]:
    for rows, unit, numbers in _blocks(text, name):
        batch = {}
        for field in schema:
            values = [row.get(field.name) for row in rows]
            if (declared := columns.get(field.name)) and declared.dtype:
                batch[field.name] = _for_declared(values, declared)
                continue
            try:
                batch[field.name] = pa.array(values, field.type)
            except REFUSALS as error:
                row = first_refused(values, lambda some, kind=field.type: pa.array(some, kind))  # type: ignore[misc]
                raise _refusal(f"{name}, {unit} {numbers[row]}", field.name, values[row], error) from None
        yield batch


def _refusal(where: str, key: str, value: Any, error: Exception) -> DataError:
    return DataError(
        f"{where}: field {quoted(key)} is {json.dumps(value):.80}: {error}. Correct it, or declare the field's dtype "
        "under `columns`; as `string` it takes any value."
    )


def _for_declared(values: list[Any], declared: Column) -> list[Any]:
    """Values of mixed kinds become their JSON text, which the declared dtype then keeps or parses."""
    kinds = set(map(type, values)) - {NoneType}
    mixed = str in kinds and len(kinds) > 1
    exact = (declared.dtype or "").startswith("decimal") and not kinds & {list, dict}
    if declared.shape is None and (declared.dtype == "string" or mixed or exact):
        return [value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False) for value in values]
    return values


def _keys(objects: Rows) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(objects)))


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


def _blocks(text: TextIO, name: str) -> Iterator[tuple[Rows, str, list[int]]]:
    """Objects a block at a time, with the word and the numbers that say where each is."""
    start = text.read(4096)
    unit = "item" if start.lstrip().startswith("[") else "line"
    rows: Rows = []
    numbers: list[int] = []
    size = 0
    for number, value, length in (_items if unit == "item" else _lines)(start, text, name):
        if not isinstance(value, dict):
            raise DataError(f"{name}, {unit} {number}: expected an object, found {json.dumps(value):.80}.")
        rows.append(value)
        numbers.append(number)
        if (size := size + length) >= _BLOCK:
            yield rows, unit, numbers
            rows, numbers, size = [], [], 0
    if rows:
        yield rows, unit, numbers


def _lines(start: str, text: TextIO, name: str) -> Iterator[tuple[int, Any, int]]:
    if "\0" in start:
        raise UnicodeError("it holds zero bytes")
    first = (start + text.readline()).replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
    for number, line in enumerate(chain(first, text), 1):
        if line.strip():
            try:
                yield number, json.loads(line), len(line)
            except (json.JSONDecodeError, RecursionError) as error:
                raise DataError(
                    f"{name}, line {number}: not valid JSON ({getattr(error, 'msg', 'it nests too deep')}). "
                    "A file holds one object on each line, or one array of objects."
                ) from None


def _items(start: str, text: TextIO, name: str) -> Iterator[tuple[int, Any, int]]:
    pieces = chain([start], iter(lambda: text.read(65536), ""))
    fed = number = 0

    def feed(size: int) -> bytes:
        nonlocal fed
        piece = next(pieces, "").encode() if size else b""
        fed += len(piece)
        return piece

    try:
        for number, value in enumerate(ijson.items(SimpleNamespace(read=feed), "item", use_float=True), 1):
            length, fed = fed, 0
            yield number, value, length
    except ijson.JSONError as error:
        reason = " ".join(str(error).split())
        raise DataError(f"{name}, after item {number}: not a valid JSON array ({reason:.200}).") from None
