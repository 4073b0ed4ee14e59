"""Bringing a column to a declared shape, and finding the row that does not fit."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import types

from shardmill.arrow.pandas_import import to_python
from shardmill.arrow.schemas import describe, describe_shape, quoted, tensor_parts, tensor_type
from shardmill.errors import RowError
from shardmill.spec import Column

REFUSALS = (pa.ArrowException, ValueError, TypeError, OverflowError)


def arrow_type(dtype: str) -> pa.DataType:
    """Return the Arrow type that a spec's `dtype` names."""
    if match := re.fullmatch(r"timestamp\[(\w+), ?tz=(.+)\]", dtype):
        return pa.timestamp(*match.groups())
    if match := re.fullmatch(r"decimal\((\d+), ?(\d+)\)", dtype):
        return (pa.decimal128 if int(match[1]) <= 38 else pa.decimal256)(int(match[1]), int(match[2]))
    return pa.type_for_alias(dtype)


def first_refused(values: Any, convert: Callable[[Any], object]) -> int:
    """The row at which `convert` starts to refuse `values`, found by halving."""
    good, bad = 0, len(values)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            convert(values[:middle])
            good = middle
        except REFUSALS:
            bad = middle
    return good


def shape_error(row: int, name: str, expected: str, found: Sequence[int | None], declared: bool) -> RowError:
    """Return the error for a row whose shape is not the declared one, or not that of the rows before it."""
    advice = "change `shape` under `columns`" if declared else "declare its `shape` under `columns`"
    return RowError(
        row,
        f"column {quoted(name)} {'is declared' if declared else 'starts as'} {expected} but this row is "
        f"{describe_shape(found)}. Reshape it at the source, or {advice} (null for a first dimension that varies).",
    )


def cast_to_shape(name: str, array: pa.Array, declared: Column) -> pa.Array:
    """Return the column in its declared shape, or raise a `RowError` for the first row that does not fit."""
    if declared.shape is None:
        return array
    leaf, found = tensor_parts(array.type)
    target = tensor_type(leaf, declared.shape)

    def convert(rows: pa.Array) -> pa.Array:
        if rows.null_count == len(rows):
            return pa.nulls(len(rows), target)
        if len(found) != len(declared.shape or ()) and not types.is_null(leaf):
            raise TypeError("another rank")
        return pa.concat_arrays([rows]).cast(target)

    try:
        return array if array.type == target else convert(array)
    except REFUSALS:
        row = first_refused(array, convert)
        expected = describe(tensor_type(arrow_type(declared.dtype) if declared.dtype else leaf, declared.shape))
        raise shape_error(row, name, expected, _shape_of(to_python(array.slice(row, 1))[0]), declared=True) from None


def _shape_of(value: Any) -> list[int | None]:
    """None stands for a dimension whose length varies within the value."""
    shape: list[int | None] = []
    level = [value]
    while level := [item for item in level if isinstance(item, list)]:
        sizes = set(map(len, level))
        shape.append(sizes.pop() if len(sizes) == 1 else None)
        level = [inner for item in level for inner in item]
    return shape
