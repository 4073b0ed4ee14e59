"""A column that is a Python list or a numpy array, as an Arrow array, or refused with the row that does not fit."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.arrow.schemas import describe_shape, quoted, tensor_type
from shardmill.arrow.shapes import REFUSALS, first_refused, shape_error
from shardmill.arrow.values import nested
from shardmill.convert.ndarrays import as_numpy, flat_array, joined
from shardmill.convert.python_values import ObjectConverter
from shardmill.errors import DataError, RowError
from shardmill.spec import Column


def from_list(name: str, rows: list[Any], declared: Column) -> pa.Array:
    """Return a list with one value for each row as an array."""
    present = [row for row in rows if row is not None]
    if present and all(getattr(row, "ndim", 0) for row in present):
        arrays = [None if row is None else as_numpy(name, row) for row in rows]
        return _from_arrays(name, arrays, declared)
    try:
        return ObjectConverter(name).convert(rows)
    except REFUSALS as error:
        row = first_refused(rows, ObjectConverter(name).convert)
        raise RowError(row, f"column {quoted(name)} cannot hold {rows[row]!r:.80}: {error}.") from None


def from_array(name: str, rows: NDArray[Any]) -> pa.Array:
    """Return an array whose first dimension is the rows. Contiguous numbers are not copied."""
    if 0 in rows.shape[1:]:
        raise DataError(
            f"column {quoted(name)} has rows of shape {describe_shape(rows.shape[1:])}, which hold nothing."
        )
    flat = rows.reshape(-1)  # in row order, whatever the memory order
    try:
        array = ObjectConverter(name).convert(flat.tolist()) if flat.dtype == object else flat_array(flat)
    except REFUSALS as error:
        raise DataError(f"column {quoted(name)} is {rows.dtype}, which Parquet cannot hold: {error}.") from None
    return nested(array, rows.shape[1:])


def _from_arrays(name: str, rows: list[NDArray[Any] | None], declared: Column) -> pa.Array:
    """One array for each row. They may differ in their first dimension only."""
    present = [(index, row) for index, row in enumerate(rows) if row is not None]
    first = next((row for _, row in present if row.size), present[0][1])
    shape = declared.shape or first.shape
    for index, row in present:
        if row.shape[1:] != shape[1:]:
            expected = f"{declared.dtype or first.dtype}{describe_shape(shape)}"
            raise shape_error(index, name, expected, row.shape, declared.shape is not None)
        if row.size and row.dtype.name != first.dtype.name and row.dtype.kind not in "SU" and not declared.dtype:
            raise RowError(index, f"column {quoted(name)} starts as {first.dtype} but this row is {row.dtype}.")
    try:
        items = joined([row for _, row in present if row.size] or [first])
    except REFUSALS as error:
        raise DataError(f"column {quoted(name)} has rows of several dtypes, and {error}.") from None
    offsets = np.cumsum([0, *(0 if row is None else len(row) for row in rows)])
    nulls = pa.array([row is None for row in rows])
    array = pa.ListArray.from_arrays(offsets, from_array(name, items), mask=nulls)
    if first.ndim > 1 and first.size and not declared.shape and all(len(row) == len(first) for _, row in present):
        return array.cast(tensor_type(array.type.value_type, [len(first)]))
    return array
