"""Arrow columns as numpy arrays of the stored dtype and shape."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shardmill.arrow.values import lengths

Array = NDArray[Any]
Batch = dict[str, Array]


def to_numpy(array: pa.Array) -> tuple[Array, Array | None]:
    """The values, and a mask of the same shape if some are null. Text, ragged rows and structs become objects."""
    kind = array.type
    if types.is_fixed_size_list(kind):
        size = kind.list_size
        values, mask = to_numpy(array.values.slice(array.offset * size, len(array) * size))
        values = values.reshape(len(array), size, *values.shape[1:])
        mask = None if mask is None else mask.reshape(values.shape)
        if array.null_count:
            mask = np.zeros(values.shape, bool) if mask is None else mask
            mask[np.asarray(array.is_null())] = True
        return values, mask
    if types.is_list(kind):
        flat = masked(*to_numpy(array.flatten())).copy()
        ends = np.cumsum(lengths(array)).tolist()
        rows = _objects(map(flat.__getitem__, map(slice, [0, *ends], ends)), len(array))
        rows[np.asarray(array.is_null())] = None
        return rows, None
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        if not array.null_count:
            return np.asarray(array), None
        return np.asarray(array.fill_null(pa.scalar(0).cast(kind))), np.array(array.is_null())
    if types.is_nested(kind):
        return _objects(array.to_pylist(), len(array)), None
    return array.to_numpy(zero_copy_only=False), None  # a null time is NaT, and a null object None


def blank(rows: int, like: Array) -> Array:
    """Room for more such rows. Booleans start as false; numbers are in Arrow's pool, which saves page faults."""
    shape = (rows, *like.shape[1:])
    if like.dtype.kind not in "fiu":
        return np.zeros(shape, like.dtype)
    return np.frombuffer(pa.allocate_buffer(rows * like[0].nbytes), like.dtype).reshape(shape)


def masked(values: Array, mask: Array | None) -> Array:
    return values if mask is None or not mask.any() else np.ma.MaskedArray(values, mask)


def _objects(items: Iterable[Any], count: int) -> Array:
    return np.fromiter(items, dtype=object, count=count)
