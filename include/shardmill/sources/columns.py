"""One column brought to its declared dtype and shape, or refused with the row that does not fit."""

import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.errors import DataError, RowError
from shardmill.format.manifest import Loss
from shardmill.format.schemas import describe, is_any_list, plain_type, quoted, tensor_parts, tensor_type
from shardmill.format.values import nested, whole
from shardmill.sources.batches import REFUSALS, first_refused, shape_error
from shardmill.sources.loss import rounded
from shardmill.spec import Column


def arrow_type(dtype: str) -> pa.DataType:
    if match := re.fullmatch(r"timestamp\[(\w+), ?tz=(.+)\]", dtype):
        return pa.timestamp(*match.groups())
    if match := re.fullmatch(r"decimal\((\d+), ?(\d+)\)", dtype):
        return (pa.decimal128 if int(match[1]) <= 38 else pa.decimal256)(int(match[1]), int(match[2]))
    return pa.type_for_alias(dtype)


def plain(field: pa.Field, column: pa.ChunkedArray, copy: bool) -> pa.Array:
    """The column as one array of a plain type; tensors in others' extension types become nested lists."""
    kind = plain_type(field.type, field.name)
    if isinstance(field.type, pa.BaseExtensionType):
        column = pa.chunked_array([chunk.storage for chunk in column.chunks], field.type.storage_type)
    # A slice is compacted before a cast, which would otherwise trip over the offsets of the whole.
    array = pa.concat_arrays(column.chunks) if copy or column.type != kind else whole(column)
    array = array if array.type == kind else array.cast(kind)
    if isinstance(field.type, pa.FixedShapeTensorType):
        if field.type.permutation not in (None, sorted(field.type.permutation or ())):
            raise DataError(f"column {quoted(field.name)} is a permuted tensor. Make it contiguous first.")
        values = nested(_values(array), field.type.shape[1:])
        return pa.FixedSizeListArray.from_arrays(values, field.type.shape[0], mask=_nulls(array))
    if shape := _datasets_shape(field):
        return shaped(field.name, array, Column(shape=shape))
    return array


def plain_table(table: pa.Table) -> pa.Table:
    return pa.table({field.name: plain(field, table[field.name], copy=False) for field in table.schema})


def _datasets_shape(field: pa.Field) -> tuple[int | None, ...] | None:
    """The shape of a `datasets` ArrayND column, whether or not that library has registered its types."""
    metadata = field.metadata or {}
    name = getattr(field.type, "extension_name", None) or metadata.get(b"ARROW:extension:name", b"").decode()
    if not re.fullmatch(r"datasets\..*Array\dDExtensionType", name):
        return None
    return tuple(getattr(field.type, "shape", None) or json.loads(metadata[b"ARROW:extension:metadata"])[0])


def shaped(name: str, array: pa.Array, declared: Column) -> pa.Array:
    if declared.shape is None:
        return array
    leaf, found = tensor_parts(array.type)
    target = tensor_type(leaf, declared.shape)

    def convert(rows: pa.Array) -> pa.Array:
        if rows.null_count == len(rows):
            return pa.nulls(len(rows), target)
        if len(found) != len(declared.shape or ()) and not types.is_null(leaf):
            raise TypeError("another rank")
        return pa.concat_arrays([rows]).cast(target)

    try:
        return array if array.type == target else convert(array)
    except REFUSALS:
        row = first_refused(array, convert)
        expected = describe(tensor_type(arrow_type(declared.dtype) if declared.dtype else leaf, declared.shape))
        raise shape_error(row, name, expected, _shape_of(array[row].as_py()), declared=True) from None


def _shape_of(value: Any) -> list[int | None]:
    """None stands for a dimension whose length varies within the value."""
    shape: list[int | None] = []
    level = [value]
    while level := [item for item in level if isinstance(item, list)]:
        sizes = set(map(len, level))
        shape.append(sizes.pop() if len(sizes) == 1 else None)
        level = [inner for item in level for inner in item]
    return shape


def typed(name: str, array: pa.Array, declared: Column) -> tuple[pa.Array, Loss | None]:
    """Only floats may be rounded; any other cast must keep every value."""
    found = tensor_parts(array.type)[0]
    target = arrow_type(declared.dtype) if declared.dtype else found
    if declared.keep_bits and not (types.is_floating(target) or types.is_null(target)):
        raise DataError(f"column {quoted(name)} is {describe(array.type)}, but `keep_bits` is for floats.")
    if (target == found and not declared.keep_bits) or types.is_null(target):
        return array, None
    losses: list[Loss] = []

    def convert(leaf: pa.Array) -> pa.Array:
        if not types.is_floating(target):
            return _exactly(leaf, target)
        leaf = leaf if types.is_floating(leaf.type) else leaf.cast(pa.float64())
        values, loss = rounded(np.asarray(leaf), np.dtype(describe(target)), declared.keep_bits)
        losses.append(loss)
        return pa.array(values, mask=np.asarray(leaf.is_null()) if leaf.null_count else None)

    try:
        converted = _map_leaf(array, convert)
    except REFUSALS as error:
        row = first_refused(array, lambda rows: _map_leaf(rows, convert))
        value = f"{array[row].as_py()!r:.80}"
        raise RowError(
            row, f"column {quoted(name)} is declared {describe(target)}, which cannot hold {value}: {error}."
        ) from None
    return converted, losses[0] if losses and (losses[0].absolute or declared.keep_bits) else None


def _exactly(leaf: pa.Array, target: pa.DataType) -> pa.Array:
    cast = leaf.cast(target)
    # Arrow's safe casts still drop the time of day, round decimals and turn 2 into true.
    forgiving = types.is_boolean(target) or types.is_date(target) or types.is_decimal(target)
    if forgiving and leaf.type not in (pa.string(), pa.null()) and not cast.cast(leaf.type).equals(leaf):
        raise ValueError("it would change")
    return cast


def fits_float32(array: pa.Array) -> bool:
    """Whether this is float64 that would lose nothing as float32."""
    if not types.is_float64(tensor_parts(array.type)[0]):
        return False
    while is_any_list(array.type):
        array = array.flatten()
    with np.errstate(all="ignore"):
        parts = (np.asarray(part) for part in (array[:1000], array[1000:]))  # most columns give themselves away at once
        return all(np.array_equal(part.astype(np.float32), part, equal_nan=True) for part in parts)


def _map_leaf(array: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    if types.is_fixed_size_list(array.type):
        inner = _map_leaf(_values(array), convert)
        return pa.FixedSizeListArray.from_arrays(inner, array.type.list_size, mask=_nulls(array))
    if types.is_list(array.type):
        offsets = np.asarray(array.offsets)
        inner = _map_leaf(array.values[offsets[0] : offsets[-1]], convert)
        return pa.ListArray.from_arrays(offsets - offsets[0], inner, mask=_nulls(array))
    return convert(array)


def _values(array: pa.FixedSizeListArray) -> pa.Array:
    """Unlike `flatten`, this keeps the slots of null rows."""
    return array.values.slice(array.offset * array.type.list_size, len(array) * array.type.list_size)


def _nulls(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None
