"""The objects of a JSON Lines file or a JSON array: a block at a time by Arrow, or one at a time by Python."""

import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from shardmill.arrow.schemas import quoted
from shardmill.errors import DataError
from shardmill.inputs.file_names import extension_of
from shardmill.inputs.formats.base import EXACT_INTEGERS, ROW_TOO_LARGE, TOO_DEEP, float_would_change, rows_per_table
from shardmill.inputs.formats.lines import Block, contains, join_blocks, line_blocks, utf8_chunks
from shardmill.runtime.units import list_some
from shardmill.spec import ReadOptions

JsonRows = list[dict[str, Any]]
_DOUBTFUL_NUMBER = r"[:,\[]\s*(-0|-?\d{16,}(\.0+)?|-?[\d.]+[eE]\+?\d{3,}|-?\d{300}[\d.]*)\s*[,\]}]"
_LAYOUT = "A file holds one object on each line, or one array of objects, as pandas writes with orient='records'."
_scalar = json.JSONEncoder(ensure_ascii=False).encode
# Outside text, a tab is white space as a line end is. Within text it is as invalid.
_WITHOUT_LINE_ENDS = bytes.maketrans(b"\r\n", b"\t\t")
_IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class JsonFile:
    """One file, as blocks in which each line is an object."""

    def __init__(self, stream: BinaryIO, name: str, options: ReadOptions) -> None:
        self._name = name
        chunks = utf8_chunks(stream, options.encoding)
        first = next(chunks)
        self._is_array = bool(re.match(rb"[ \t\r\n]*\[", first))
        self._chunks = chain([first], chunks)
        self._is_said_to_be_lines = options.format == "jsonl" or extension_of(name) in ("jsonl", "ndjson")

    def where(self, number: int) -> str:
        """Return the place of an object, for a message."""
        return f"{self._name}, {'item' if self._is_array else 'line'} {number}"

    def blocks(self) -> Iterator[Block]:
        if not self._is_array:
            blocks = line_blocks(self._chunks)
            top = list(islice(blocks, 2))
            if top and not self._is_said_to_be_lines:
                self._check_not_one_table(join_blocks(top))
            yield from chain(top, blocks)
            return
        items = 0
        try:
            for block in line_blocks(items_as_lines(self._chunks), too_long=ROW_TOO_LARGE):
                items += block.line_count
                yield block
        except BrokenArrayError as error:
            raise self._invalid(items + 1, str(error)) from None

    def _check_not_one_table(self, top: Block) -> None:
        """Refuse a lone object that may hold the rows: in a list, or by column or index as pandas writes them."""
        if contains(top.data, r"\S\s*[\r\n]\s*\S"):
            return
        for row in self.rows(top)[0]:
            lists_objects = any(
                isinstance(value, list) and value and isinstance(value[0], dict) for value in row.values()
            )
            if lists_objects or (row and all(isinstance(value, list | dict) and value for value in row.values())):
                raise DataError(
                    f"{self._name} is one object, with the keys {list_some(list(map(quoted, row)))}, which may hold "
                    "the rows.",
                    f"{_LAYOUT} If this object is one row, set `format` to jsonl.",
                )

    def table(self, block: Block, schema: pa.Schema) -> pa.Table | None:
        """Parse a block by Arrow. Return None if it does not fit the schema, or Python might read it otherwise."""
        if not re.match(rb"\s*\{", block.data):  # Arrow would skip a byte order mark, for one
            return None
        try:
            table = pa.json.read_json(
                pa.BufferReader(block.data),
                pa.json.ReadOptions(use_threads=False, block_size=len(block.data) + 1),
                pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
            )
            table.validate(full=True)  # pyarrow 25 does not check that text is UTF-8
        except pa.ArrowInvalid:
            return None
        # Arrow also takes two objects on a line, and one object on several.
        if len(table) != block.line_count and (self._is_array or len(table) != _filled_lines(block.data)):
            return None
        if all(column.null_count for column in table.columns) and contains(block.data, r"(?m)^[ \t\r]*null"):
            return None  # pyarrow 25 takes a bare null for a row
        arrays = (array for column in table.columns for array in column.chunks)
        if any(map(_may_hold_changed_integer, arrays)) and contains(block.data, _DOUBTFUL_NUMBER):
            return None
        return table

    def rows(self, block: Block, keeps_digits: bool = False) -> tuple[JsonRows, list[int]]:
        """Parse a block by Python, and return the objects with their numbers.

        A number with a point or an exponent is a `Decimal` if a float would change it, or with `keeps_digits`.
        """
        parse_float = exact_number if contains(block.data, _DOUBTFUL_NUMBER) else float
        decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=Decimal if keeps_digits else parse_float)
        rows: JsonRows = []
        numbers: list[int] = []
        for number, line in enumerate(block.lines(), block.first_line):
            if line.isspace() and not self._is_array:
                continue
            try:
                value = decoder.decode(line.rstrip("\r\n"))
            except DataError as error:
                raise DataError(f"{self.where(number)}: {error}") from None
            except RecursionError:
                raise DataError(f"{self.where(number)}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                if error.pos == len(error.doc) and error.doc.rstrip().endswith(("{", "[", ",")) and not self._is_array:
                    raise DataError(f"{self.where(number)}: an object goes on beyond its line.", _LAYOUT) from None
                raise self._invalid(number, error.msg) from None
            if not isinstance(value, dict):
                raise DataError(f"{self.where(number)}: expected an object, found {as_json(value):.80}.")
            rows.append(value)
            numbers.append(number)
        return rows, numbers

    def _invalid(self, number: int, cause: str) -> DataError:
        if self._is_array:
            return DataError(f"{self._name}, after item {number - 1}: not a valid JSON array ({cause}).")
        return DataError(f"{self.where(number)}: not valid JSON ({cause}).", _LAYOUT)


def table_sized(block: Block, schema: pa.Schema) -> Iterator[Block]:
    """Cut a block into as many as it takes for each to make a table of bounded size."""
    return block.fragments(1 + len(block.data) * rows_per_table(schema) // block.line_count)


def _filled_lines(data: bytes) -> int:
    """Count the lines that are long enough for an object."""
    line_ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    lengths = np.diff(line_ends, prepend=-1, append=len(data)) - 1
    return int(np.count_nonzero(lengths >= len("{}")))


def _may_hold_changed_integer(array: pa.Array) -> bool:
    """Among floats, Arrow rounds a long integer, and takes the integer -0 for -0.0."""
    if pa.types.is_struct(array.type):
        return any(map(_may_hold_changed_integer, array.flatten()))
    if pa.types.is_list(array.type):
        return _may_hold_changed_integer(array.values)
    if not pa.types.is_floating(array.type):
        return False
    values = np.asarray(array)
    return bool(((np.abs(values) >= EXACT_INTEGERS) | ((values == 0) & np.signbit(values))).any())


def exact_number(text: str) -> float | Decimal:
    return Decimal(text) if float_would_change(text) else float(text)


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


class BrokenArrayError(Exception):
    """The brackets of the array itself are wrong. Whether an item is valid is left to its parser."""


def items_as_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield chunks of a text that starts with "[", without that, and with a line end after each item."""
    scanner = _Scanner()
    has_begun = False
    for chunk in chunks:
        lines, after_array = scanner.rewritten(chunk.translate(_WITHOUT_LINE_ENDS))
        has_begun = has_begun or scanner.commas > 0 or bool(lines.strip(b" \t\n"))
        if has_begun:  # an empty array gives no line, since a blank one stands for a missing item
            yield lines
        if after_array.strip(b" \t"):
            raise BrokenArrayError("More follows the array")
    if not scanner.is_closed:
        raise BrokenArrayError("The array is not closed")


class _Scanner:
    """Follows quotes and brackets from one chunk to the next."""

    def __init__(self) -> None:
        self.is_closed = False
        self.commas = 0  # between items
        self._depth = 0
        self._quotes = 0
        self._open_escape = b""  # a backslash that ended the last chunk

    def rewritten(self, chunk: bytes) -> tuple[bytes, bytes]:
        """Return the part of a chunk that is within the array, as lines, and the part that follows the array."""
        if self.is_closed:
            return b"", chunk
        positions, marks = self._marks_outside_text(chunk)
        changes = _DEPTH_CHANGES[marks]
        depths = self._depth + np.cumsum(changes)  # after each mark
        self._depth += int(changes.sum())

        lines = np.frombuffer(chunk, np.uint8).copy()
        lines[positions[(depths == 1) & (changes == 1)]] = ord(" ")
        commas = positions[(depths == 1) & (marks == ord(","))]
        lines[commas] = ord("\n")
        self.commas += len(commas)
        closings = positions[depths == 0]
        if not len(closings):
            return lines.tobytes(), b""
        end = int(closings[0])
        if chunk[end] != ord("]"):
            raise BrokenArrayError("Expecting ',' or ']'")
        self.is_closed = True
        return lines[:end].tobytes() + b"\n", chunk[end + 1 :]

    def _marks_outside_text(self, chunk: bytes) -> tuple[NDArray[np.intp], NDArray[np.uint8]]:
        """Return the positions of the brackets and commas that are not between quotes, and those characters."""
        escaped = self._open_escape + chunk
        unescaped = escaped.replace(b"\\\\", b"__").replace(b'\\"', b"__")[len(self._open_escape) :]
        self._open_escape = b"\\" if unescaped.endswith(b"\\") else b""
        positions = np.flatnonzero(np.frombuffer(unescaped.translate(_IS_MARK), bool))
        marks = np.frombuffer(unescaped, np.uint8)[positions]
        is_quote = marks == ord('"')
        is_outside = ~is_quote & ((self._quotes + np.cumsum(is_quote)) % 2 == 0)
        self._quotes += int(np.count_nonzero(is_quote))
        return positions[is_outside], marks[is_outside]
