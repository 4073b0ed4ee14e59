"""Small views of Arrow arrays that pyarrow lacks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

Sizes = NDArray[np.int64]


def as_array(column: pa.ChunkedArray) -> pa.Array:
    """Return a column as one array, copied only if it is in fragments."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def nest_values(values: pa.Array, shape: Sequence[int]) -> pa.Array:
    """Return flat values as rows of this shape, without a copy."""
    for size in reversed(shape):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def list_slots(array: pa.FixedSizeListArray) -> pa.Array:
    """Return the items of all rows. Unlike `flatten`, this keeps the slots of null rows."""
    size = array.type.list_size
    return array.values.slice(array.offset * size, len(array) * size)


def list_items(array: pa.Array) -> pa.Array:
    """Return the items of all rows that are not null. Arrow's `flatten` fails on no items of an extension type."""
    return array.flatten() if lengths(array).any() else array.values[:0]


def null_mask(array: pa.Array) -> pa.Array | None:
    """Return which rows are null, or None if none is, as pyarrow's `mask` arguments expect."""
    return array.is_null() if array.null_count else None


def run_indices(array: pa.RunEndEncodedArray) -> Sizes:
    """Return, for each row, the place of its value in `array.values`."""
    rows = np.arange(array.offset, array.offset + len(array))
    return np.searchsorted(np.asarray(array.run_ends), rows, side="right")


def as_list(array: pa.Array) -> pa.Array:
    """Return a map as the list of entries that it is, and any other array unchanged."""
    if types.is_map(array.type):
        kind = pa.list_(array.values.type)
        return pa.Array.from_buffers(
            kind, len(array), array.buffers()[:2], offset=array.offset, children=[array.values]
        )
    return array


def is_bytes(kind: pa.DataType) -> bool:
    """Whether this is text or binary data of varying length."""
    return kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary(), pa.string_view(), pa.binary_view())


def byte_offsets(array: pa.Array) -> NDArray[np.int32]:
    """Return where in its data each value of a canonical string or binary array starts, and where the last ends."""
    return np.frombuffer(array.buffers()[1], np.int32, count=array.offset + len(array) + 1)[array.offset :]


def lengths(array: pa.Array) -> Sizes:
    """Return the bytes of each text, or the items of each list; 0 for null."""
    if array.type in (pa.string_view(), pa.binary_view()):
        array = array.cast(pa.large_binary())
    if array.type in (pa.string(), pa.binary()) and len(array) and not array.null_count:
        offsets = byte_offsets(array)
        return np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)
    measure = pc.binary_length if is_bytes(array.type) else pc.list_value_length
    return np.asarray(measure(array).fill_null(0), dtype=np.int64)


def can_hold(dtype: np.dtype[Any], value: float) -> bool:
    """Whether a numeric or boolean dtype has this value, or for floats one close to it."""
    if dtype.kind == "f":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return float(value).is_integer() and least <= value <= most
