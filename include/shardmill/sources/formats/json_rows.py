"""The objects of a JSON Lines file or a JSON array, a block at a time."""

import json
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from types import SimpleNamespace
from typing import Any, TextIO

import ijson

from shardmill.errors import DataError
from shardmill.tables.schemas import quoted

Rows = list[dict[str, Any]]
Fraction = type[float] | type[Decimal]
_Parsed = Iterator[tuple[int, Any, int]]  # a value's number, the value, and the length of its text
_BLOCK = 4_000_000  # characters parsed at a time; as Python objects they take ten times that
_scalar = json.JSONEncoder(ensure_ascii=False).encode


def blocks(text: TextIO, name: str, fraction: Fraction = float) -> Iterator[tuple[Rows, str, list[int]]]:
    """Objects, with the word and the numbers that say where each is."""
    start = text.read(4096)
    unit = "item" if start.lstrip().startswith("[") else "line"
    rows: Rows = []
    numbers: list[int] = []
    size = 0
    for number, value, length in (_items if unit == "item" else _lines)(start, text, name, fraction):
        if not isinstance(value, dict):
            raise DataError(f"{name}, {unit} {number}: expected an object, found {as_json(value):.80}.")
        rows.append(value)
        numbers.append(number)
        if (size := size + length) >= _BLOCK:
            yield rows, unit, numbers
            rows, numbers, size = [], [], 0
    if rows:
        yield rows, unit, numbers


def as_json(value: Any) -> str:
    """As `json.dumps` writes it, which cannot write a Decimal without rounding it."""
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_scalar(key)}: {as_json(item)}" for key, item in value.items()) + "}"
    return str(value) if isinstance(value, Decimal) else _scalar(value)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Left to themselves, parsers keep the last value of a repeated key."""
    if len(found := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if as_json(value) != as_json(found[key]):
                raise DataError(f"an object has {quoted(key)} twice, with different values. Remove one.")
    return found


def _lines(start: str, text: TextIO, name: str, fraction: Fraction) -> _Parsed:
    if "\0" in start:
        raise UnicodeError("it holds zero bytes")
    first = (start + text.readline()).replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=fraction)
    for number, line in enumerate(chain(first, text), 1):
        if line.strip():
            try:
                yield number, decoder.decode(line), len(line)
            except DataError as error:
                raise DataError(f"{name}, line {number}: {error}") from None
            except (json.JSONDecodeError, RecursionError) as error:
                raise DataError(
                    f"{name}, line {number}: not valid JSON ({getattr(error, 'msg', 'it nests too deep')}). "
                    "A file holds one object on each line, or one array of objects."
                ) from None


class _Pairs:
    """ijson's stand-in for an object, which keeps repeated keys."""

    def __init__(self) -> None:
        self.pairs: list[tuple[str, Any]] = []

    def __setitem__(self, key: str, value: Any) -> None:
        self.pairs.append((key, value))


def _items(start: str, text: TextIO, name: str, fraction: Fraction) -> _Parsed:
    pieces = chain([start], iter(lambda: text.read(65536), ""))
    fed = number = 0

    def feed(size: int) -> bytes:
        nonlocal fed
        piece = next(pieces, "").encode() if size else b""
        fed += len(piece)
        return piece

    def built(value: Any) -> Any:
        if isinstance(value, Decimal):  # asked for floats, ijson would refuse long integers
            return fraction(value)
        if isinstance(value, _Pairs):
            return _object([(key, built(item)) for key, item in value.pairs])
        return list(map(built, value)) if isinstance(value, list) else value

    try:
        for number, value in enumerate(ijson.items(SimpleNamespace(read=feed), "item", map_type=_Pairs), 1):
            length, fed = fed, 0
            yield number, built(value), length
    except DataError as error:
        raise DataError(f"{name}, item {number}: {error}") from None
    except RecursionError:
        raise DataError(f"{name}, item {number}: it nests too deep.") from None
    except ijson.JSONError as error:
        reason = " ".join(str(error).split())
        raise DataError(f"{name}, after item {number}: not a valid JSON array ({reason:.200}).") from None
