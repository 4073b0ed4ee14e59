"""What users yield, as Arrow tables of a bounded size."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.schemas import quoted, tensor_parts
from shardmill.arrow.sizes import is_fixed_size, is_simple, table_row_sizes, table_size
from shardmill.arrow.values import Sizes
from shardmill.convert import frames
from shardmill.convert.hf_datasets import is_dataset
from shardmill.convert.ndarrays import as_numpy, narrow_float_of
from shardmill.convert.python_values import from_array, from_list
from shardmill.errors import DataError
from shardmill.names import MAX_DEPTH
from shardmill.spec import Column

SLICE_BYTES = 128_000_000  # far below the 2 GB that Arrow's 32-bit offsets allow
_SLICE_ROWS = 1 << 20  # since a size or a split for each row may take more memory than the rows
_HOW_TO_PASS_ROWS = (
    "A dict is a batch, which maps each name to an array or a list with one value for each row. If this is one row, "
    "pass rows as `{name: [row[name] for row in rows] for name in rows[0]}`, or as a `datasets.Dataset`."
)


def is_batch(data: object) -> bool:
    """Whether this holds rows itself, as opposed to yielding batches."""
    is_table = isinstance(data, Mapping | np.ndarray | pa.Table | pa.RecordBatch)
    return is_table or frames.is_frame(data) or is_dataset(data)


def tables_of(batch: Any, columns: Mapping[str, Column]) -> Iterator[pa.Table]:
    """A batch in slices. Contiguous numeric arrays are not copied. A `RowError` counts from the slice's first row."""
    if isinstance(batch, np.ndarray):
        batch = {name: batch[name] for name in batch.dtype.names} if batch.dtype.names else {"data": batch}
    elif frames.is_frame(batch) and frames.is_pandas(batch):
        batch = frames.pandas_columns(batch)
    elif frames.is_frame(batch) and frames.is_polars(batch):
        batch = {series.name: series for series in batch.get_columns()}
    if isinstance(batch, Mapping):
        return _from_columns(batch, columns)
    if hasattr(batch, "__arrow_c_stream__"):
        return _slices(_arrow_table(batch))
    raise DataError(
        f"expected a dict of columns, a DataFrame, or an Arrow table or batch, found {type(batch).__name__}."
    )


def cuts(sizes: Sizes) -> Iterator[tuple[int, int]]:
    """Return the start and stop of slices of rows with these sizes."""
    if len(sizes) and sizes.sum() <= SLICE_BYTES:
        return iter([(0, len(sizes))])
    starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // SLICE_BYTES, prepend=-1))
    return pairwise([*starts.tolist(), len(sizes)])


def _slices(table: pa.Table) -> Iterator[pa.Table]:
    for first in range(0, len(table), _SLICE_ROWS):
        rows = table.slice(first, _SLICE_ROWS)
        if all(map(is_simple, rows.schema.types)) and table_size(rows) <= SLICE_BYTES:
            yield rows
        else:
            yield from (rows.slice(start, stop - start) for start, stop in cuts(table_row_sizes(rows)))


def _arrow_table(batch: Any) -> pa.Table:
    try:
        return batch if isinstance(batch, pa.Table) else pa.table(batch)
    except pa.ArrowException as error:
        raise DataError(
            f"this {type(batch).__name__} cannot be read as a table: {error}. Pass a dict of its columns."
        ) from None


def _from_columns(batch: Mapping[Any, Any], columns: Mapping[str, Column]) -> Iterator[pa.Table]:
    values = {name: _rows(name, column) for name, column in batch.items()}
    if len(counts := {len(rows) for rows in values.values()}) > 1:
        found = ", ".join(f"{quoted(name)} has {len(rows):,}" for name, rows in values.items())
        raise DataError(f"the columns of a batch must have the same number of rows, but {found}. {_HOW_TO_PASS_ROWS}")
    for start, stop in _cuts_of_columns(list(values.values()), max(counts, default=0)):
        fields, arrays = [], []
        for name, rows in values.items():
            part = rows[start:stop]
            array = _array(name, part, columns.get(name, Column()))
            given = part if isinstance(part, list) else batch[name]
            fields.append(pa.field(name, array.type, metadata=_field_metadata(given, array.type)))
            arrays.append(array)
        yield pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _cuts_of_columns(columns: list[Any], count: int) -> Iterator[tuple[int, int]]:
    # The type of Python's values is inferred for each part, so those are not cut sooner than their size asks.
    has_objects = any(isinstance(rows, list) or getattr(rows, "dtype", None) == np.dtype(object) for rows in columns)
    step = max(1, count) if has_objects else _SLICE_ROWS
    for first in range(0, count, step):
        some_rows = columns if has_objects else [rows[first : first + step] for rows in columns]
        if not has_objects and sum(map(_plain_size, some_rows)) <= SLICE_BYTES:
            yield first, min(first + step, count)
            continue
        sizes = np.ones(min(step, count - first), np.int64) + sum(map(_sizes, some_rows))
        yield from ((first + start, first + stop) for start, stop in cuts(sizes))


def _plain_size(rows: Any) -> float:
    """Return the bytes of an array, or infinity if only a look at each row would tell what they grow to."""
    return float(rows.nbytes) if isinstance(rows, np.ndarray) or is_simple(rows.type) else math.inf


def _field_metadata(given: Any, kind: pa.DataType) -> dict[bytes, bytes] | None:
    """Return what the Arrow type does not say of the column as it was given."""
    if frames.is_polars(given):
        return frames.polars_metadata(given)
    if tensor_parts(kind)[0] == pa.float32() and (narrow := narrow_float_of(given)):
        return narrow.mark
    return None


def _rows(name: object, column: Any) -> Any:
    """An Arrow array, a numpy array of plain numbers or times, or a list."""
    if not isinstance(name, str):
        raise DataError(f"column names must be text, found {name!r}.")
    if is_dataset(column):
        raise DataError(f"{quoted(name)} is a whole dataset, not a column. Push each split by itself, with `split`.")
    if frames.is_pandas(column) and column.ndim == 1:
        column = frames.pandas_values(name, column)
    elif frames.is_polars(column) and not frames.is_frame(column):
        column = frames.polars_values(name, column)
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if hasattr(column, "__arrow_c_stream__") and not frames.is_frame(column):
        return pa.chunked_array(column)
    if hasattr(column, "__array__") and (column := as_numpy(name, column)).ndim:
        return list(column) if column.dtype == object and column.ndim == 1 else column
    if isinstance(column, Sequence) and not isinstance(column, str | bytes | bytearray):
        return column if isinstance(column, list) else list(column)
    raise DataError(f"column {quoted(name)} is a single {type(column).__name__}. {_HOW_TO_PASS_ROWS}")


def _sizes(rows: Any) -> Sizes | int:
    if isinstance(rows, np.ndarray):
        return rows.nbytes // max(1, len(rows))
    if not isinstance(rows, list):
        column = pa.table({"": rows})
        return table_size(column[:1]) if is_fixed_size(rows.type) else table_row_sizes(column)
    return 8 if rows and isinstance(rows[0], int | float) else np.fromiter(map(_weight, rows), np.int64, len(rows))


def _weight(value: Any, depth: int = 0) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | tuple | dict):
        if depth > MAX_DEPTH:  # it is refused later; a value may even hold itself
            return 0
        items = list(value.values()) if isinstance(value, dict) else value
        if items and isinstance(items[0], int | float):
            return 8 * len(items)
        return sum(_weight(item, depth + 1) for item in items)
    return int(getattr(value, "nbytes", 8))


def _array(name: str, rows: Any, declared: Column) -> pa.Array | pa.ChunkedArray:
    if isinstance(rows, np.ndarray):
        return from_array(name, rows)
    if isinstance(rows, list):
        return from_list(name, rows, declared)
    return rows
