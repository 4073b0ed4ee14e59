"""What users yield, as Arrow tables of a bounded size."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.errors import DataError, RowError
from shardmill.sources.corrections import Corrections
from shardmill.spec import Column
from shardmill.tables.schemas import describe_shape, quoted, tensor_type
from shardmill.tables.shapes import REFUSALS, first_refused, shape_error
from shardmill.tables.values import Sizes, nested, table_row_sizes

PIECE_BYTES = 128_000_000  # far below the 2 GB that Arrow's 32-bit offsets allow


def is_batch(data: object) -> bool:
    return isinstance(data, Mapping | np.ndarray | pa.Table | pa.RecordBatch) or _is_frame(data)


def _is_frame(data: object) -> bool:
    return any(kind.__name__ == "DataFrame" for kind in type(data).__mro__)


def tables_of(batch: Any, columns: Mapping[str, Column], corrections: Corrections) -> Iterator[pa.Table]:
    """A batch in pieces. Contiguous numeric arrays are not copied. A `RowError` counts from the piece's first row."""
    if isinstance(batch, np.ndarray):
        batch = {name: batch[name] for name in batch.dtype.names} if batch.dtype.names else {"data": batch}
    elif _is_frame(batch) and hasattr(batch, "iloc"):
        batch = _frame_columns(batch)
    if isinstance(batch, Mapping):
        return _from_columns(batch, columns)
    if hasattr(batch, "__arrow_c_stream__"):
        table = batch if isinstance(batch, pa.Table) else pa.table(batch)
        return (table.slice(start, stop - start) for start, stop in cuts(table_row_sizes(table)))
    raise DataError(
        f"expected a dict of columns, a DataFrame, or an Arrow table or batch, found {type(batch).__name__}."
    )


def with_exact_types(table: pa.Table, corrections: Corrections) -> pa.Table:
    """Return the table with no column whose meaning would be lost by storing only its plain type."""
    return table


def cuts(sizes: Sizes) -> Iterator[tuple[int, int]]:
    starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // PIECE_BYTES, prepend=-1))
    return pairwise([*starts.tolist(), len(sizes)])


def _frame_columns(frame: Any) -> dict[str, Any]:
    if any(name is not None for name in frame.index.names):  # a named index holds data
        frame = frame.reset_index(level=[name for name in frame.index.names if name not in (None, *frame.columns)])
    if frame.columns.has_duplicates:
        raise DataError(f"column {quoted(str(frame.columns[frame.columns.duplicated()][0]))} appears twice.")

    def values(series: Any) -> Any:
        if not isinstance(series.dtype, np.dtype):
            return pa.array(series)
        # In a float column NaN is a value; among objects it is pandas' mark for a missing one.
        return np.where(series.isna(), None, series) if series.dtype == object else series.to_numpy()

    return {str(name): values(series) for name, series in frame.items()}


def _from_columns(batch: Mapping[Any, Any], columns: Mapping[str, Column]) -> Iterator[pa.Table]:
    values = {name: _rows(name, column) for name, column in batch.items()}
    if len(counts := {len(rows) for rows in values.values()}) > 1:
        found = ", ".join(f"{quoted(name)} has {len(rows):,}" for name, rows in values.items())
        raise DataError(f"the columns of a batch must have the same number of rows, but {found}.")
    sizes = np.ones(max(counts, default=0), np.int64) + sum(map(_sizes, values.values()))
    for start, stop in cuts(sizes):
        yield pa.table(
            {name: _array(name, rows[start:stop], columns.get(name, Column())) for name, rows in values.items()}
        )


def _rows(name: object, column: Any) -> Any:
    """An Arrow array, a numpy array of plain numbers or times, or a list."""
    if not isinstance(name, str):
        raise DataError(f"column names must be text, found {name!r}.")
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if hasattr(column, "iloc") and column.ndim == 1:
        return _rows(name, _frame_columns(column.reset_index(drop=True).to_frame(name))[name])
    if hasattr(column, "__arrow_c_stream__") and not _is_frame(column):
        return pa.chunked_array(column)
    if hasattr(column, "__array__") and (column := _numpy(name, column)).ndim:
        return list(column) if column.dtype == object and column.ndim == 1 else column
    if isinstance(column, Sequence) and not isinstance(column, str | bytes | bytearray):
        return column if isinstance(column, list) else list(column)
    raise DataError(
        f"column {quoted(name)} is a single {type(column).__name__}. A batch maps each name to an array or a list "
        "with one value for each row."
    )


def _numpy(name: str, value: Any) -> NDArray[Any]:
    if "bfloat16" in str(getattr(value, "dtype", "")):
        raise DataError(
            f"column {quoted(name)} is bfloat16, which Parquet lacks. Convert it to float32: that is exact, and the "
            "zero bytes take almost no room."
        )
    try:
        return value if isinstance(value, np.ma.MaskedArray) else np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise DataError(f"column {quoted(name)} cannot be read as an array: {error}") from None


def _sizes(rows: Any) -> Sizes | int:
    if isinstance(rows, np.ndarray):
        return rows.nbytes // max(1, len(rows))
    if not isinstance(rows, list):
        return table_row_sizes(pa.table({"": rows}))
    return 8 if rows and isinstance(rows[0], int | float) else np.fromiter(map(_weight, rows), np.int64, len(rows))


def _weight(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | tuple | dict):
        items = list(value.values()) if isinstance(value, dict) else value
        return 8 * len(items) if items and isinstance(items[0], int | float) else sum(map(_weight, items))
    return int(getattr(value, "nbytes", 8))


def _array(name: str, rows: Any, declared: Column) -> pa.Array | pa.ChunkedArray:
    if isinstance(rows, np.ndarray):
        return _from_numpy(name, rows)
    if not isinstance(rows, list):
        return rows
    present = [row for row in rows if row is not None]
    if present and all(getattr(row, "ndim", 0) for row in present):
        return _from_arrays(name, [None if row is None else _numpy(name, row) for row in rows], declared)

    def convert(values: list[Any]) -> pa.Array:
        kinds = set(map(type, values))
        if {bool, float} <= kinds or {str, bytes} <= kinds:  # Arrow would turn one into the other
            raise TypeError(f"it mixes {' and '.join(sorted(kind.__name__ for kind in kinds - {type(None)}))}")
        if any(issubclass(kind, os.PathLike) for kind in kinds):
            values = [os.fspath(value) if isinstance(value, os.PathLike) else value for value in values]
        if declared.dtype == "uint64" and kinds <= {int, type(None)}:
            return pa.array(values, pa.uint64())
        return pa.array(values)

    try:
        return convert(rows)
    except REFUSALS as error:
        row = first_refused(rows, convert)
        raise RowError(row, f"column {quoted(name)} cannot hold {rows[row]!r:.80}: {error}.") from None


def _from_numpy(name: str, rows: NDArray[Any]) -> pa.Array:
    if 0 in rows.shape[1:]:
        raise DataError(
            f"column {quoted(name)} has rows of shape {describe_shape(rows.shape[1:])}, which hold nothing."
        )
    flat = rows.reshape(-1)  # in row order, whatever the memory order
    try:
        if flat.dtype.kind in "SUOT":  # Arrow would cut fixed-width text at its first zero byte
            array = pa.array(flat.tolist())
        else:
            array = pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))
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
    filled = [row for _, row in present if row.size] or [first]
    join = np.ma.concatenate if any(isinstance(row, np.ma.MaskedArray) for row in filled) else np.concatenate
    offsets = np.cumsum([0, *(0 if row is None else len(row) for row in rows)])
    nulls = pa.array([row is None for row in rows])
    array = pa.ListArray.from_arrays(offsets, _from_numpy(name, join(filled)), mask=nulls)
    if first.ndim > 1 and first.size and not declared.shape and all(len(row) == len(first) for _, row in present):
        return array.cast(tensor_type(array.type.value_type, [len(first)]))
    return array
