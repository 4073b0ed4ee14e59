"""Columns in their plain types, without what only concerns their layout in memory."""

import json
import re

import pyarrow as pa

from shardmill.errors import DataError
from shardmill.spec import Column
from shardmill.tables.schemas import plain_type, quoted
from shardmill.tables.shapes import shaped
from shardmill.tables.values import as_array, list_slots, nested, null_mask


def plain(field: pa.Field, column: pa.ChunkedArray, copy: bool) -> pa.Array:
    """Return the column as one array of a plain type; tensors in others' extension types become nested lists."""
    kind = plain_type(field.type, field.name)
    if isinstance(field.type, pa.BaseExtensionType):
        column = pa.chunked_array([chunk.storage for chunk in column.chunks], field.type.storage_type)
    # A slice is compacted before a cast, which would otherwise trip over the offsets of the whole.
    array = pa.concat_arrays(column.chunks) if copy or column.type != kind else as_array(column)
    array = array if array.type == kind else array.cast(kind)
    if isinstance(field.type, pa.FixedShapeTensorType):
        if field.type.permutation not in (None, sorted(field.type.permutation or ())):
            raise DataError(f"column {quoted(field.name)} is a permuted tensor. Make it contiguous first.")
        values = nested(list_slots(array), field.type.shape[1:])
        return pa.FixedSizeListArray.from_arrays(values, field.type.shape[0], mask=null_mask(array))
    if shape := _datasets_shape(field):
        return shaped(field.name, array, Column(shape=shape))
    return array


def plain_table(table: pa.Table) -> pa.Table:
    """Return the table with every column in its plain type."""
    return pa.table({field.name: plain(field, table[field.name], copy=False) for field in table.schema})


def _datasets_shape(field: pa.Field) -> tuple[int | None, ...] | None:
    """The shape of a `datasets` ArrayND column, whether or not that library has registered its types."""
    metadata = field.metadata or {}
    name = getattr(field.type, "extension_name", None) or metadata.get(b"ARROW:extension:name", b"").decode()
    if not re.fullmatch(r"datasets\..*Array\dDExtensionType", name):
        return None
    return tuple(getattr(field.type, "shape", None) or json.loads(metadata[b"ARROW:extension:metadata"])[0])
