"""CSV files and the types of their cells. A column is a number only if every cell in every file says so."""

import csv
import logging
from collections.abc import Iterator, Mapping
from typing import BinaryIO, TextIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shardmill.errors import DataError
from shardmill.sources.formats.base import UntypedFormat, as_text
from shardmill.sources.formats.csv_rows import CsvRows
from shardmill.spec import Column, ReadOptions
from shardmill.tables.schemas import describe, quoted
from shardmill.tables.shapes import REFUSALS, arrow_type, first_refused

log = logging.getLogger(__name__)

# Missing, in a column of numbers or truth values. In text these stay text: NA is Namibia.
_MARKERS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", r"\N")
_NUMBERS = {"int", "float", "comma", "1.234", "1,234"}
_WHOLE = r"(0|[1-9]\d*)"  # a leading zero makes it a code, not a number
_EXPONENT = r"([eE][-+]?\d{1,3})?"


class CsvFormat(UntypedFormat):
    """A table of delimited text."""

    parse_errors = (csv.Error,)

    def inference(self) -> "_CsvInference":
        return _CsvInference(self.options, self.columns)

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[pa.Table]:
        return _tables(as_text(stream, self.options), name, schema, self.options)


def _number(mark: str) -> str:
    return rf"-?({_WHOLE}([{mark}]\d*)?|[{mark}]\d+){_EXPONENT}"


def _grouped(mark: str) -> str:
    return rf"-?[1-9]\d{{0,2}}([{',' if mark == '.' else '.'} \x{{a0}}\x{{202f}}]\d{{3}})+"


def _patterns(decimal: str | None) -> dict[str, str]:
    """The kinds of cell; the first that matches counts."""
    first = {
        "int": r"0|-?[1-9]\d{0,14}",
        "long": r"-?[1-9]\d*",
        "bool": "(?i:true|false)",
        "infinite": "-?(?i:inf|infinity)",
    }
    if decimal:
        return first | {
            "grouped int": _grouped(decimal),
            "float": rf"{_number(decimal)}|{_grouped(decimal)}[{decimal}]\d+",
        }
    return first | {
        "1.234": r"-?[1-9]\d{0,2}\.\d{3}",
        "1,234": r"-?[1-9]\d{0,2},\d{3}",
        "float": _number("."),
        "comma": _number(","),
        "grouped": rf"-?[1-9]\d{{0,2}}(,\d{{3}})+|{_grouped('.')}\.\d+|{_grouped(',')},\d+",
    }


class _CsvInference:
    def __init__(self, options: ReadOptions, columns: Mapping[str, Column]) -> None:
        self._options = options
        self._declared = {name: _read_type(column.dtype) for name, column in columns.items() if column.dtype}
        self._kinds: dict[str, set[str]] = {}

    def add(self, stream: BinaryIO, name: str) -> None:
        text = as_text(stream, self._options)
        rows = CsvRows(text, name, self._options)
        seen: dict[str, dict[str, tuple[int, str]]] = {column: {} for column in rows.header}  # an example of each kind
        for lines, columns in rows.blocks():
            for column, cells in columns.items():
                if "text" not in seen[column] and self._declared.get(column) != pa.string():
                    for kind, row in self._classified(pa.array(cells, pa.string())):
                        seen[column].setdefault(kind, (lines[row], cells[row]))
        for column, kinds in seen.items():
            if column in self._declared or not kinds.keys() & {"text", "bool"}:
                self._check_marks(name, column, kinds, rows.delimiter)
            elif "text" in kinds and kinds.keys() & _NUMBERS and "text" not in self._kinds.get(column, ()):
                line, cell = kinds["text"]
                if not cell.strip().isdigit():  # a code with a leading zero is no surprise
                    rows.notes.append(
                        f"column {quoted(column)} has numbers, but stays text for {quoted(cell):.40} on line {line}"
                    )
            self._kinds.setdefault(column, set()).update(kinds)
        for note in rows.notes:
            log.warning("%s: %s.", name, note)

    def schema(self) -> pa.Schema:
        return pa.schema((name, self._declared.get(name) or _type_of(kinds)) for name, kinds in self._kinds.items())

    def _classified(self, cells: pa.Array) -> Iterator[tuple[str, int]]:
        trimmed = pc.utf8_trim_whitespace(cells)
        rest = pc.unique(trimmed.filter(pc.invert(pc.is_in(cells, _nulls(self._options, pa.string())))))
        patterns: dict[str, str | None] = {"marker": None, **_patterns(self._options.decimal), "text": "(?s:.*)"}
        for kind, pattern in patterns.items():
            markers = _nulls(self._options, pa.float64())
            matches = pc.match_substring_regex(rest, f"^({pattern})$") if pattern else pc.is_in(rest, markers)
            if len(found := rest.filter(matches)):
                too_long = kind == "long" and not all(-(2**63) <= int(text[:30]) < 2**63 for text in found.to_pylist())
                yield "text" if too_long else kind, pc.index(trimmed, found[0]).as_py()
                if not len(rest := rest.filter(pc.invert(matches))):
                    return

    @staticmethod
    def _check_marks(name: str, column: str, kinds: dict[str, tuple[int, str]], delimiter: str) -> None:
        """Semicolons separate fields where commas mark decimals, so only there is 1,5 taken as a number unasked."""
        commas, points = kinds.keys() & {"comma", "1,234"}, kinds.keys() & {"float", "1.234"}
        doubtful = kinds.keys() & {"grouped"}
        if commas and (delimiter != ";" or "comma" not in kinds or points):
            doubtful |= commas
        if delimiter == ";" and points == {"1.234"}:
            doubtful |= points
        if doubtful:
            line, cell = kinds[min(doubtful)]
            raise DataError(
                f"{name}, line {line}: {quoted(cell)} in column {quoted(column)} can be read in more than one way. "
                'Set `decimal` to "," or "." to name the decimal mark, or declare the column as `string`.'
            )


def _type_of(kinds: set[str]) -> pa.DataType:
    values = kinds - {"marker"}
    if not kinds:
        return pa.null()
    if values == {"bool"}:
        return pa.bool_()
    if values and values <= {"int", "long", "grouped int"}:
        return pa.int64()
    # A float would round a long integer.
    return pa.string() if not values or values & {"text", "bool", "long"} else pa.float64()


def _read_type(dtype: str) -> pa.DataType:
    """Floats are narrowed later, where the error is measured; labels and paths of media are text until then."""
    if dtype in ("image", "audio", "label"):
        return pa.string()
    return pa.float64() if dtype.startswith("float") else arrow_type(dtype)


def _nulls(options: ReadOptions, kind: pa.DataType) -> pa.Array:
    is_text = kind in (pa.string(), pa.binary())
    markers = options.null_markers
    if markers is None:
        markers = ("",) if is_text else _MARKERS
    return pa.array(markers if is_text else ("", *markers), pa.string())


def _tables(text: TextIO, name: str, schema: pa.Schema, options: ReadOptions) -> Iterator[pa.Table]:
    for lines, columns in CsvRows(text, name, options).blocks():
        arrays = []
        for field in schema:
            cells = pa.array(columns.get(field.name, [None] * len(lines)), pa.string())
            try:
                arrays.append(_converted(cells, field.type, options))
            except REFUSALS:
                row = first_refused(cells, lambda some, kind=field.type: _converted(some, kind, options))  # type: ignore[misc]
                raise DataError(
                    f"{name}, line {lines[row]}: column {quoted(field.name)} is {describe(field.type)}, which cannot "
                    f"hold {quoted(cells[row].as_py()):.80}. Correct it, add it to `null_markers`, or declare `string`."
                ) from None
        yield pa.Table.from_arrays(arrays, schema=schema)


def _converted(cells: pa.Array, kind: pa.DataType, options: ReadOptions) -> pa.Array:
    if types.is_null(kind):
        return pa.nulls(len(cells))
    if kind not in (pa.string(), pa.binary()):
        cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.is_in(cells, _nulls(options, kind)), None, cells)
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        if mark := options.decimal:
            grouped = pc.match_substring_regex(cells, rf"^{_grouped(mark)}([{mark}]\d+)?$")
            if mark == "," and pc.any(pc.and_not(pc.match_substring(cells, "."), grouped)).as_py():
                raise ValueError("a point where the decimal mark is a comma")
            cells = pc.if_else(grouped, pc.replace_substring_regex(cells, rf"[^-\d{mark}]", ""), cells)
        if mark != ".":
            cells = pc.replace_substring(cells, ",", ".")
    values = cells.cast(kind)
    if types.is_floating(kind) and pc.any(pc.and_(pc.is_inf(values), pc.match_substring_regex(cells, r"\d"))).as_py():
        raise OverflowError("beyond float64")
    return values
