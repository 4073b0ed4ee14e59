"""The same values in each of the layouts that Arrow has for them."""

import numpy as np
import pyarrow as pa
from pyarrow import types


def disguised(array, random):
    """The array's values, with a layout drawn at every level: views, wide offsets, dictionaries, runs, extensions."""
    inner = _relaid(array, random)
    choice = random.integers(6)
    if choice == 0 and not types.is_null(array.type):
        return pa.DictionaryArray.from_arrays(pa.array(np.arange(len(inner)), mask=_nulls(array)), inner)
    if choice == 1 and not types.is_null(array.type):
        return pa.RunEndEncodedArray.from_arrays(pa.array(np.arange(1, len(inner) + 1)), inner)
    if choice == 2:
        return pa.ExtensionArray.from_storage(pa.opaque(inner.type, "thing", "tests"), inner)
    return inner


def _nulls(array):
    return np.asarray(array.is_null(), dtype=bool)


def _relaid(array, random):
    kind, mask = array.type, pa.array(_nulls(array))
    if kind == pa.string():
        return array.cast([pa.string(), pa.large_string(), pa.string_view(), pa.json_()][random.integers(4)])
    if kind == pa.binary():
        return array.cast([pa.binary(), pa.large_binary(), pa.binary_view()][random.integers(3)])
    if kind == pa.bool_() and random.integers(2):
        return pa.ExtensionArray.from_storage(pa.bool8(), array.cast(pa.int8()))
    if types.is_struct(kind):
        children = [disguised(array.field(index), random) for index in range(kind.num_fields)]
        return pa.StructArray.from_arrays(children, [field.name for field in kind], mask=mask)
    if types.is_fixed_size_list(kind):
        return pa.FixedSizeListArray.from_arrays(disguised(array.values, random), kind.list_size, mask=mask)
    if not types.is_nested(kind):
        return array
    offsets = np.asarray(array.offsets)
    if types.is_map(kind):
        keys = array.keys.cast(pa.large_string())
        return pa.MapArray.from_arrays(offsets, keys, disguised(array.items, random), mask=mask)
    items = disguised(array.values, random)
    layout = [pa.ListArray, pa.LargeListArray, pa.ListViewArray, pa.LargeListViewArray][random.integers(4)]
    if layout in (pa.ListArray, pa.LargeListArray):
        return layout.from_arrays(offsets.tolist(), items, mask=mask)
    return layout.from_arrays(offsets[:-1].tolist(), np.diff(offsets).tolist(), items, mask=mask)
