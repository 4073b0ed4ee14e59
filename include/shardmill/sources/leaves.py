"""Converting the values that a feature marks, however deep in lists and structs they lie."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shardmill.metadata.features import Feature, list_key, struct_fields
from shardmill.tables.values import list_slots, null_mask

RowNumbers = NDArray[np.int64]
Convert = Callable[[pa.Array, Feature, RowNumbers], pa.Array]


def map_leaves(array: pa.Array, feature: Feature, convert: Convert, rows: RowNumbers | None = None) -> pa.Array:
    """Return a plain column with its marked values converted. `convert` also gets their feature, and each one's row."""
    if rows is None:
        rows = np.arange(len(array))
    key = list_key(feature)
    if key and types.is_fixed_size_list(array.type):
        size = array.type.list_size
        items = map_leaves(list_slots(array), feature[key], convert, np.repeat(rows, size))
        return pa.FixedSizeListArray.from_arrays(items, size, mask=null_mask(array))
    if key and types.is_list(array.type):
        offsets = np.asarray(array.offsets)
        items = array.values[offsets[0] : offsets[-1]]
        items = map_leaves(items, feature[key], convert, np.repeat(rows, np.diff(offsets)))
        return pa.ListArray.from_arrays(offsets - offsets[0], items, mask=null_mask(array))
    if "struct" in feature and types.is_struct(array.type):
        marked = struct_fields(feature)
        names = [field.name for field in array.type]
        children = [
            map_leaves(child, marked[name], convert, rows) if name in marked else child
            for name, child in zip(names, array.flatten(), strict=True)
        ]
        return pa.StructArray.from_arrays(children, names, mask=null_mask(array))
    return convert(array, feature, rows) if "dtype" in feature else array
