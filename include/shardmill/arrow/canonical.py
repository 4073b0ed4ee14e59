"""Columns in their canonical types, without what only concerns their layout in memory."""

import json
import re
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.nesting import child_fields, map_children
from shardmill.arrow.schemas import canonical_type, quoted, with_dtype_of
from shardmill.arrow.selecting import take_rows
from shardmill.arrow.shapes import cast_to_shape
from shardmill.arrow.values import as_array, list_slots, nest_values, null_mask
from shardmill.errors import DataError
from shardmill.spec import Column


def canonical_column(field: pa.Field, column: pa.ChunkedArray, copy: bool) -> pa.Array:
    """Return the column as one array of a canonical type; tensors in others' extension types become nested lists."""
    kind = canonical_type(field.type, field.name)
    try:
        chunks = [canonical_array(field.name, field, chunk) for chunk in column.chunks if len(chunk)]
        chunks = chunks or [pa.nulls(0, kind)]
        array = pa.concat_arrays(chunks) if copy else as_array(pa.chunked_array(chunks))
    except pa.ArrowException as error:
        raise DataError(
            f"column {quoted(field.name)} holds {field.type}, which cannot be stored as {kind}: {error}. "
            "Convert it first."
        ) from None
    if isinstance(field.type, pa.FixedShapeTensorType):
        return tensor_rows(field.name, field.type, array)
    if shape := _datasets_shape(field):
        return cast_to_shape(field.name, array, Column(shape=shape))
    return array


def canonical_array(column: str, field: pa.Field, array: pa.Array) -> pa.Array:
    """Return a column, or a part at any depth within it, in its `canonical_type`."""
    kind = canonical_type(field.type, column)
    if array.type == kind:
        return array
    if child_fields(array.type):
        return map_children(array, partial(canonical_array, column))
    # A slice is compacted before a cast, which would otherwise trip over the offsets of the whole.
    return pa.concat_arrays([array]).cast(kind)


def canonical_table(table: pa.Table) -> pa.Table:
    """Return the table with every column in its canonical type."""
    arrays = [canonical_column(field, table[field.name], copy=False) for field in table.schema]
    fields = [
        with_dtype_of(field, pa.field(field.name, array.type))
        for field, array in zip(table.schema, arrays, strict=True)
    ]
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _datasets_shape(field: pa.Field) -> tuple[int | None, ...] | None:
    """The shape of a `datasets` ArrayND column, whether or not that library has registered its types."""
    if not re.fullmatch(r"datasets\..*Array\dDExtensionType", extension_name(field)):
        return None
    return tuple(getattr(field.type, "shape", None) or extension_settings(field)[0])


def extension_name(field: pa.Field) -> str:
    """Return the name of the field's extension type, or "" if it has none."""
    if isinstance(field.type, pa.BaseExtensionType):
        return str(field.type.extension_name)
    return str((field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace"))


def extension_settings(field: pa.Field) -> Any:
    """Return the parameters of an extension type that keeps them as JSON."""
    if isinstance(field.type, pa.ExtensionType):
        return json.loads(field.type.__arrow_ext_serialize__())
    return json.loads((field.metadata or {}).get(b"ARROW:extension:metadata", b"{}"))


def tensor_rows(column: str, kind: pa.FixedShapeTensorType, storage: pa.Array) -> pa.Array:
    """Return the flat rows of Arrow's tensor type as nested lists of their logical shape."""
    shape = list(kind.shape) or [1]
    values = list_slots(storage)
    axes = list(kind.permutation or ())
    if axes != sorted(axes):
        if np.argsort(axes).tolist() != axes:
            # pyarrow's `from_numpy_ndarray` writes the inverse of the permutation that Arrow's specification asks for.
            raise DataError(
                f"column {quoted(column)} is a tensor with the permutation {axes}, which Arrow libraries read in two "
                "ways. Make it contiguous first, with `numpy.ascontiguousarray`."
            )
        places = np.arange(len(values)).reshape(len(storage), *shape)
        values = take_rows(values, places.transpose(0, *(axis + 1 for axis in axes)).ravel())
        shape = [shape[axis] for axis in axes]
    return pa.FixedSizeListArray.from_arrays(nest_values(values, shape[1:]), shape[0], mask=null_mask(storage))
