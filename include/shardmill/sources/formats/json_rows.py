"""The objects of a JSON Lines file or a JSON array, a block at a time."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from typing import Any, BinaryIO, TextIO

from shardmill.errors import DataError
from shardmill.names import MAX_ROW_BYTES
from shardmill.sources.formats.base import as_text
from shardmill.sources.formats.limits import ROW_TOO_LARGE, TOO_DEEP, LineLimit
from shardmill.spec import ReadOptions
from shardmill.tables.schemas import quoted

Rows = list[dict[str, Any]]
Fraction = type[float] | type[Decimal]
_Parsed = Iterator[tuple[int, Any, int]]  # a value's number, the value, and the length of its text
_BLOCK = 4_000_000  # characters parsed at a time; as Python objects they take ten times that
_READ_AHEAD = 1 << 20  # characters of an array
_LONGEST_TOKEN = 16  # but for text and digits: an error this near the end may only mean that more has to be read
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_scalar = json.JSONEncoder(ensure_ascii=False).encode


def blocks(
    stream: BinaryIO, name: str, options: ReadOptions, fraction: Fraction = float, columns: int = 0
) -> Iterator[tuple[Rows, str, list[int]]]:
    """Objects, with the word and the numbers that say where each is. Each will be widened to so many `columns`."""
    limited = LineLimit(stream)
    text = as_text(limited, options)
    start = text.read(4096)
    while start.isspace() and len(start) < _BLOCK and (more := text.read(len(start))):
        start += more
    unit = "item" if start.lstrip().startswith("[") else "line"
    limited.applies = unit == "line"  # an array of any size may be on one line
    rows: Rows = []
    numbers: list[int] = []
    size = 0
    for number, value, length in (_items if unit == "item" else _lines)(start, text, name, fraction):
        if not isinstance(value, dict):
            raise DataError(f"{name}, {unit} {number}: expected an object, found {as_json(value):.80}.")
        rows.append(value)
        numbers.append(number)
        if (size := size + max(length, columns)) >= _BLOCK:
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
        if line and not line.isspace():
            try:
                yield number, decoder.decode(line), len(line)
            except DataError as error:
                raise DataError(f"{name}, line {number}: {error}") from None
            except RecursionError:
                raise DataError(f"{name}, line {number}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                raise DataError(
                    f"{name}, line {number}: not valid JSON ({error.msg}). "
                    "A file holds one object on each line, or one array of objects."
                ) from None


def _items(start: str, text: TextIO, name: str, fraction: Fraction) -> _Parsed:
    """Parse an array with the decoder that parses lines, so that the two cannot disagree about a value."""
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=fraction)
    window = _Window(start, text)
    number = 0
    try:
        window.take("[")
        has_more = not window.take("]")
        while has_more:
            value, length = window.value(decoder)
            number += 1
            yield number, value, length
            has_more = window.take(",")
            if not has_more and not window.take("]"):
                raise json.JSONDecodeError("Expecting ',' or ']'", "", 0)
        if window.peek():
            raise json.JSONDecodeError("More follows the array", "", 0)
    except DataError as error:
        raise DataError(f"{name}, item {number + 1}: {error}") from None
    except RecursionError:
        raise DataError(f"{name}, item {number + 1}: {TOO_DEEP}") from None
    except json.JSONDecodeError as error:
        raise DataError(f"{name}, after item {number}: not a valid JSON array ({error.msg}).") from None


class _Window:
    """The part of a JSON text that is being parsed, which grows until it holds a whole value."""

    def __init__(self, start: str, text: TextIO) -> None:
        self._text = text
        self._held = start
        self._position = 0

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end."""
        while True:
            found = _NOT_SPACE.search(self._held, self._position)
            if found:
                self._position = found.start()
                return found[0]
            self._held, self._position = self._text.read(_READ_AHEAD), 0
            if not self._held:
                return ""

    def take(self, character: str) -> bool:
        """Move past the next character if it is this one."""
        is_next = self.peek() == character
        if is_next:
            self._position += 1
        return is_next

    def value(self, decoder: json.JSONDecoder) -> tuple[Any, int]:
        """Parse the next value, and return it with the length of its text."""
        self.peek()
        while True:
            try:
                value, end = decoder.raw_decode(self._held, self._position)
            except json.JSONDecodeError as error:
                is_cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._held) - _LONGEST_TOKEN
                if not is_cut_off or not self._grow():
                    raise
            else:
                length = end - self._position
                self._position = end
                return value, length

    def _grow(self) -> bool:
        """Double what is held of an unfinished value. Return False at the end of the text."""
        unfinished = self._held[self._position :]
        if len(unfinished) >= MAX_ROW_BYTES:
            raise DataError(ROW_TOO_LARGE)
        more = self._text.read(min(max(_READ_AHEAD, len(unfinished)), MAX_ROW_BYTES - len(unfinished)))
        self._held, self._position = unfinished + more, 0
        return bool(more)
