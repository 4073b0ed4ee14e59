"""Converting the values that a feature marks, however deep in lists and structs they lie."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shardmill.arrow.schemas import is_any_list
from shardmill.arrow.values import list_slots, null_mask
from shardmill.metadata.features import Feature, list_key, struct_fields

RowNumbers = NDArray[np.int64]
Convert = Callable[[pa.Array, Feature, RowNumbers], pa.Array]


def map_leaves(array: pa.Array, feature: Feature, convert: Convert, rows: RowNumbers | None = None) -> pa.Array:
    """Return a column with its marked values converted. `convert` also gets their feature, and each one's row."""
    if rows is None:
        rows = np.arange(len(array))
    key = list_key(feature)
    if key and is_any_list(array.type):
        item_rows = np.repeat(rows, _slots_per_row(array))
        return map_items(array, lambda items: map_leaves(items, feature[key], convert, item_rows))
    if "struct" in feature and types.is_struct(array.type):
        marked = struct_fields(feature)
        names = [field.name for field in array.type]
        children = [
            map_leaves(child, marked[name], convert, rows) if name in marked else child
            for name, child in zip(names, array.flatten(), strict=True)
        ]
        return pa.StructArray.from_arrays(children, names, mask=null_mask(array))
    return convert(array, feature, rows) if "dtype" in feature else array


def map_items(lists: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Return canonical lists, of fixed size or not, with the items of all rows converted at once.

    Arrow lets a null row have any items. They are nobody's values, so `convert` gets nulls in their place.
    """
    mask = null_mask(lists)
    if types.is_fixed_size_list(lists.type):
        items = _blank_null_rows(lists, list_slots(lists))
        return pa.FixedSizeListArray.from_arrays(convert(items), lists.type.list_size, mask=mask)
    offsets = np.asarray(lists.offsets)
    items = _blank_null_rows(lists, lists.values[offsets[0] : offsets[-1]])
    return pa.ListArray.from_arrays(offsets - offsets[0], convert(items), mask=mask)


def _blank_null_rows(lists: pa.Array, items: pa.Array) -> pa.Array:
    if not lists.null_count or items.null_count == len(items):
        return items
    is_hidden = np.repeat(np.asarray(lists.is_null()), _slots_per_row(lists))
    if not is_hidden.any():
        return items
    # Flattening a struct adds its nulls to those of its field, of any type, without copying the values.
    (blanked,) = pa.StructArray.from_arrays([items], ["item"], mask=pa.array(is_hidden)).flatten()
    return blanked


def _slots_per_row(lists: pa.Array) -> int | NDArray[np.int32]:
    if types.is_fixed_size_list(lists.type):
        return int(lists.type.list_size)
    return np.diff(np.asarray(lists.offsets))
