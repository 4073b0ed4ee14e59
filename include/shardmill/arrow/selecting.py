"""The one safe way to select rows. `make lint` forbids Arrow's own `take`, `filter` and `drop_null` elsewhere.

Those kernels (in pyarrow 25 to 27 at least) ignore an offset in a fixed-size list of fixed-size lists, which is how a
tensor is stored. On a slice they return other rows' values or stray memory, or crash. A copy has no offsets.
"""

from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

Selectable = TypeVar("Selectable", pa.Table, pa.ChunkedArray, pa.Array)


def take_rows(rows: Selectable, indices: Any) -> Selectable:
    """Return the rows at these indices. A null index gives a null row."""
    return _without_offsets(rows).take(indices)


def look_up(table: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    """Return `table[indices]` for a flat table. numpy would first widen the indices, and take twice as long."""
    found = pa.array(table).take(indices.ravel())
    return np.frombuffer(found.buffers()[1], table.dtype, indices.size).reshape(indices.shape)


def filter_rows(rows: Selectable, mask: Any) -> Selectable:
    """Return the rows at which an array of booleans is true.

    The mask cannot be an expression: Arrow would evaluate one on slices of its own.
    """
    return _without_offsets(rows).filter(mask if isinstance(mask, pa.Array | pa.ChunkedArray) else pa.array(mask))


def drop_nulls(column: Selectable) -> Selectable:
    """Return the rows of a column that are not null."""
    if not column.null_count:
        return column
    return column[:0] if column.null_count == len(column) else _without_offsets(column).drop_null()


def _without_offsets(rows: Selectable) -> Selectable:
    if isinstance(rows, pa.Table):
        if not rows.num_columns:  # rebuilding it would lose its number of rows
            return rows
        return pa.Table.from_arrays([_without_offsets(column) for column in rows.columns], schema=rows.schema)
    if not types.is_nested(getattr(rows.type, "storage_type", rows.type)):
        return rows
    if isinstance(rows, pa.ChunkedArray):
        return pa.chunked_array([_without_offsets(chunk) for chunk in rows.chunks], rows.type)
    return pa.concat_arrays([rows])
