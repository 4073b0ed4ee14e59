"""What kinds of value a column of cells spells, and those values."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shardmill.arrow.selecting import filter_rows, take_rows
from shardmill.inputs.formats.base import EXACT_INTEGERS, float_would_change, overflows
from shardmill.inputs.formats.exact_types import in_type, is_number
from shardmill.inputs.formats.lines import matches_whole
from shardmill.spec import ReadOptions

# Missing, in a column of numbers or truth values. In text these stay text: NA is Namibia.
_MARKERS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", r"\N")
_WHOLE = r"(0|[1-9]\d*)"  # a leading zero makes it a code, not a number
_INT = r"0|-?[1-9]\d{0,14}"  # which a float holds exactly
_BOOL = "(?i:true|false)"
_EXPONENT = r"([eE][-+]?\d{1,3})"
_FIRST_CELLS = 64
_TEXT_TYPES = (pa.string(), pa.binary())

# The kinds of cell, besides "marker" and "infinite".
FRACTIONS = frozenset({"float", "comma", "1.234", "1,234", "grouped"})
NUMBERS = FRACTIONS | {"int", "long", "grouped int"}
CODES = frozenset({"code", "huge"})  # digits that no int64 gives back: 02116 or +1555, and too many
WORDS = frozenset({"text", "bool"})


class Sighting(NamedTuple):
    """The cells of one kind, among some of a column."""

    row: int  # of the first
    cells: int
    different: int


def _number(mark: str) -> str:
    return rf"-?({_WHOLE}([{mark}]\d*)?|[{mark}]\d+){_EXPONENT}?"


def _grouped(mark: str) -> str:
    return rf"-?[1-9]\d{{0,2}}([{',' if mark == '.' else '.'} \x{{a0}}\x{{202f}}]\d{{3}})+"


def _patterns(decimal: str | None) -> dict[str, str]:
    """Return the pattern of each kind of cell but "marker" and "text". The first that matches counts."""
    first = {
        "int": _INT,
        "long": r"-?[1-9]\d*",
        "code": r"[0+]\d+",
        "bool": _BOOL,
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


def new_kinds(cells: pa.Array, known: Collection[str], options: ReadOptions) -> dict[str, Sighting]:
    """Return the kinds of cell that can change what is concluded from the `known` ones."""
    first_kinds = {} if known else _kinds(cells[:_FIRST_CELLS], options)
    if len(cells) <= _FIRST_CELLS and not known:
        return first_kinds
    if _are_unsurprising(cells, {*known, *first_kinds}, options):
        return first_kinds
    return _kinds(cells, options)


def _are_unsurprising(cells: pa.Array, known: set[str], options: ReadOptions) -> bool:
    """Whether all cells are plain numbers or markers, like those seen before. One match settles the whole column."""
    patterns = [_literal(marker) for marker in _markers(options, pa.float64() if known else pa.string())]
    if known & {"int", "long", "float", "comma"}:
        patterns.append(_INT)
    if "long" in known:
        patterns.append(r"-?([1-9]\d{0,17}|[1-8]\d{18})")
    if "bool" in known:
        patterns.append(_BOOL)
    for kind, mark in (("float", options.decimal or "."), ("comma", ",")):
        if kind in known:
            patterns.append(rf"-?{_WHOLE}[{mark}]\d*{_EXPONENT}?")
    if "float" in known:
        patterns.append(rf"-?{_WHOLE}{_EXPONENT}")
    cell = f"(?:{'|'.join(patterns)})"
    as_one_list = pa.ListArray.from_arrays(np.array([0, len(cells)], np.int32), cells.view(pa.binary()))
    joined = pc.binary_join(as_one_list, b"\xff")[0].as_buffer()  # a byte that UTF-8 never has
    return bool(patterns) and matches_whole(joined, rf"{cell}(?:\xff{cell})*")


def _literal(text: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in text.encode())


def _kinds(cells: pa.Array, options: ReadOptions) -> dict[str, Sighting]:
    """Return every kind of cell."""
    distinct, counts = pc.value_counts(cells).flatten()
    places = np.flatnonzero(~np.asarray(_is_in(distinct, _markers(options, pa.string()))))  # of those without a kind
    left = pc.utf8_trim_whitespace(take_rows(distinct, places))
    kinds: dict[str, Sighting] = {}
    for kind, pattern in {"marker": None, **_patterns(options.decimal), "text": "(?s:.*)"}.items():
        if not len(places):
            break
        if pattern is None:
            matches = _is_in(left, _markers(options, pa.float64()))
        else:
            matches = pc.match_substring_regex(left, f"^({pattern})$")
        if matches.true_count:
            found, places = places[np.asarray(matches)], places[~np.asarray(matches)]
            is_huge = kind == "long" and not _fit_int64(filter_rows(left, matches))
            first_row = pc.index(cells, distinct[found[0]]).as_py()
            kinds["huge" if is_huge else kind] = Sighting(first_row, int(np.asarray(counts)[found].sum()), len(found))
            left = filter_rows(left, pc.invert(matches))
    return kinds


def _fit_int64(digits: pa.Array) -> bool:
    try:
        digits.cast(pa.int64())
    except pa.ArrowInvalid:
        return False
    return True


def type_of(kinds: set[str]) -> pa.DataType:
    """Return the type that holds cells of all these kinds."""
    values = kinds - {"marker"}
    if not kinds:
        return pa.null()
    if values == {"bool"}:
        return pa.bool_()
    if values and values <= {"int", "long", "grouped int"}:
        return pa.int64()
    # A float would round a long integer.
    return pa.string() if not values or values & {*WORDS, *CODES, "long"} else pa.float64()


def _markers(options: ReadOptions, kind: pa.DataType) -> tuple[str, ...]:
    """Return the cells that mean missing in a column of this type."""
    if kind in _TEXT_TYPES:
        return ("",) if options.null_markers is None else options.null_markers
    return _MARKERS if options.null_markers is None else ("", *options.null_markers)


def _is_in(cells: pa.Array, texts: Iterable[str]) -> pa.BooleanArray:
    return pc.is_in(cells, pa.array(texts, pa.string()))


def cell_values(cells: pa.Array, kind: pa.DataType, options: ReadOptions, may_round: bool) -> pa.Array:
    """Return the values that cells spell, or raise one of `REFUSALS`."""
    if types.is_null(kind):
        return pa.nulls(len(cells))
    if kind in _TEXT_TYPES:
        return _with_nulls(cells, _markers(options, kind)).cast(kind)
    # The range of all the cells' bytes shows which steps no cell needs.
    characters = np.frombuffer(cells.buffers()[2] or b"", np.uint8)
    lowest, highest = chr(characters.min(initial=0x7F)), chr(characters.max(initial=0))
    last_separator = "." if options.decimal == "," else ","  # a space comes before both
    is_bare = lowest > last_separator and highest.isascii()
    markers = _markers(options, kind)
    if is_bare:
        markers = tuple(marker for marker in markers if all(lowest <= character <= highest for character in marker))
    else:
        cells = pc.utf8_trim_whitespace(cells)
    cells = _with_nulls(cells, markers)
    if is_number(kind) and not is_bare:
        cells = _with_decimal_point(cells, options.decimal)
    if types.is_floating(kind):
        return in_type(_floats(cells, may_round), kind)
    if types.is_integer(kind) and lowest <= ".":  # pandas writes 2.0 in a column of integers with gaps
        with suppress(pa.ArrowInvalid):
            return cells.cast(kind)
        cells = pc.replace_substring_regex(cells, r"(\d)\.0*$", r"\1")
    return cells.cast(kind)


def _floats(cells: pa.Array, may_round: bool) -> pa.Array:
    values = cells.cast(pa.float64())
    large = pc.unique(filter_rows(cells, pc.greater_equal(pc.abs(values), float(EXACT_INTEGERS))))
    doubtful = filter_rows(large, pc.match_substring_regex(large, r"\d{16}|[eE]\+?\d{3}")).to_pylist()
    if any(map(overflows if may_round else float_would_change, doubtful)):
        raise OverflowError("beyond float64")
    return values


def is_empty(cells: pa.Array) -> pa.BooleanArray:
    return pc.invert(pc.binary_length(cells).cast(pa.bool_()))


def _with_nulls(cells: pa.Array, markers: tuple[str, ...]) -> pa.Array:
    is_missing = is_empty(cells) if markers == ("",) else _is_in(cells, markers)
    return pc.if_else(is_missing, None, cells) if is_missing.true_count else cells


def _with_decimal_point(cells: pa.Array, mark: str | None) -> pa.Array:
    """Return numbers without separators of thousands, and with a point as their decimal mark."""
    if mark:
        grouped = pc.match_substring_regex(cells, rf"^{_grouped(mark)}([{mark}]\d+)?$")
        if mark == "," and pc.and_not(pc.match_substring(cells, "."), grouped).true_count:
            raise ValueError("a point where the decimal mark is a comma")
        if grouped.true_count:
            cells = pc.if_else(grouped, pc.replace_substring_regex(cells, rf"[^-\d{mark}]", ""), cells)
    return cells if mark == "." else pc.replace_substring(cells, ",", ".")
