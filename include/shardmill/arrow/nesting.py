"""Nested arrays: walking through their levels, and putting them together again around other children."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shardmill.arrow.schemas import is_any_list
from shardmill.arrow.selecting import drop_nulls, take_rows
from shardmill.arrow.values import (
    as_list,
    byte_offsets,
    is_bytes,
    lengths,
    list_items,
    list_slots,
    null_mask,
    run_indices,
)

ConvertChild = Callable[[pa.Field, pa.Array], pa.Array]
RowOf = Callable[[int], int]  # from the place of a value within a column to the number of its row
FieldPath = tuple[str, ...]  # a column's name, then a name for each struct field and "[]" for each list within it
InnerPath = tuple[str | None, ...]  # within a column: a name for each struct field, and None for each list


def child_fields(kind: pa.DataType) -> list[pa.Field]:
    """Return the fields that `map_children` converts in an array of this type; none for a leaf."""
    if isinstance(kind, pa.BaseExtensionType):
        return [pa.field("storage", kind.storage_type)]
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return [pa.field("values", kind.value_type)]
    if types.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.field(index) for index in range(kind.num_fields)]


def map_children(array: pa.Array, convert: ConvertChild) -> pa.Array:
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


def _decoded(field: pa.Field, values: pa.Array, indices: pa.Array, convert: ConvertChild) -> pa.Array:
    """Convert before taking: Arrow cannot take from every layout, and there are fewer values than rows."""
    return take_rows(convert(field, values), indices)


def map_at(
    array: pa.Array, path: InnerPath, convert: Callable[[pa.Array, RowOf], pa.Array], row_of: RowOf = int
) -> pa.Array:
    """Return a column of a canonical type with its values at one path converted, or unchanged if it has no such path.

    Arrow lets a null row have any items or fields. They are nobody's values, so `convert` gets nulls in their place.
    """
    if not path:
        return convert(array, row_of)
    name, rest = path[0], path[1:]
    if not (is_any_list(array.type) if name is None else types.is_struct(array.type)):
        return array

    parent_of = cache(partial(_parent_finder, array))  # most conversions never ask for a row

    def convert_child(field: pa.Field, child: pa.Array) -> pa.Array:
        if name not in (None, field.name):
            return child
        return map_at(_blank_null_rows(array, child), rest, convert, lambda place: row_of(parent_of()(place)))

    return map_children(array, convert_child)


def _parent_finder(array: pa.Array) -> RowOf:
    """Return a function from a place in one of an array's children to the row of the array that holds it."""
    if types.is_list(array.type):
        return partial(bisect_right, np.cumsum(lengths(array)))
    slots = int(getattr(array.type, "list_size", 1))
    return lambda place: place // slots


def _blank_null_rows(array: pa.Array, child: pa.Array) -> pa.Array:
    """The items of a list of varying length need nothing, since `map_children` leaves out those of null rows."""
    if not array.null_count or child.null_count == len(child) or types.is_list(array.type):
        return child
    is_hidden = np.repeat(np.asarray(array.is_null()), len(child) // len(array))
    # Flattening a struct adds its nulls to those of its field, of any type, without copying the values.
    (blanked,) = pa.StructArray.from_arrays([child], ["item"], mask=pa.array(is_hidden)).flatten()
    return blanked


@dataclass(frozen=True)
class Level:
    """All that a column holds at one path."""

    path: FieldPath
    array: pa.Array
    values: pa.Array  # the same without its nulls, whose slots may hold anything


def walk_levels(array: pa.Array, path: FieldPath) -> Iterator[Level]:
    """Yield each level of an array of a canonical type, before the levels within it. A map is a list of entries."""
    if not len(array):
        return
    values = as_list(drop_nulls(array))
    yield Level(path, array, values)
    if types.is_struct(values.type):
        for field, child in zip(values.type, values.flatten(), strict=True):
            yield from walk_levels(child, (*path, field.name))
    elif is_any_list(values.type):
        yield from walk_levels(values.flatten(), (*path, "[]"))


def leaf_bytes(values: pa.Array) -> NDArray[np.uint8]:
    """Return the bytes of flat values without nulls, one after another. A boolean takes a byte."""
    if types.is_boolean(values.type):
        return np.asarray(values).view(np.uint8)
    if is_bytes(values.type):
        offsets = byte_offsets(values)
        return np.frombuffer(values.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    width = values.type.byte_width
    return np.frombuffer(values.buffers()[1] or b"", np.uint8)[values.offset * width :][: len(values) * width]
