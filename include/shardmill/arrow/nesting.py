"""Taking nested and encoded arrays apart, and putting them together again around other children."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.selecting import take_rows
from shardmill.arrow.values import as_list, lengths, list_items, list_slots, null_mask, run_indices

Convert = Callable[[pa.Field, pa.Array], pa.Array]


def child_fields(kind: pa.DataType) -> list[pa.Field]:
    """Return the fields that `with_children` converts in an array of this type; none for a leaf."""
    if isinstance(kind, pa.BaseExtensionType):
        return [pa.field("storage", kind.storage_type)]
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return [pa.field("values", kind.value_type)]
    if types.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.field(index) for index in range(kind.num_fields)]


def with_children(array: pa.Array, convert: Convert) -> pa.Array:
    """Return the array with each child converted.

    Extension types, dictionaries and runs give way to their values, and lists of any layout become ordinary ones.
    """
    kind = array.type
    fields = child_fields(kind)
    if isinstance(kind, pa.BaseExtensionType):
        return convert(fields[0], array.storage)
    if types.is_dictionary(kind):
        return _decoded(fields[0], array.dictionary, array.indices, convert)
    if types.is_run_end_encoded(kind):
        return _decoded(fields[0], array.values, pa.array(run_indices(array)), convert)
    mask = null_mask(array)
    if types.is_struct(kind):
        children = [convert(field, array.field(index)) for index, field in enumerate(fields)]
        return pa.StructArray.from_arrays(children, names=[field.name for field in fields], mask=mask)
    if types.is_fixed_size_list(kind):
        return pa.FixedSizeListArray.from_arrays(convert(fields[0], list_slots(array)), kind.list_size, mask=mask)
    lists = as_list(array)
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths(lists))]), pa.int32())
    if types.is_map(kind):
        entries = list_items(lists)
        keys, items = (convert(field, entries.field(index)) for index, field in enumerate(fields))
        return pa.MapArray.from_arrays(offsets, pa.concat_arrays([keys]), items, mask=mask)
    return pa.ListArray.from_arrays(offsets, convert(fields[0], list_items(lists)), mask=mask)


def _decoded(field: pa.Field, values: pa.Array, indices: pa.Array, convert: Convert) -> pa.Array:
    """Convert before taking: Arrow cannot take from every layout, and there are fewer values than rows."""
    return take_rows(convert(field, values), indices)
