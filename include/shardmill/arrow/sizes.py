"""The raw size of Arrow values, without Python work per row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shardmill.arrow.selecting import take_rows
from shardmill.arrow.values import Sizes, as_list, byte_offsets, is_bytes, lengths, list_items, run_indices

_OFFSET_BYTES = 4


def _fixed_size(kind: pa.DataType) -> int | None:
    """Return the raw bytes of one value of this type, or None if that varies."""
    if types.is_fixed_size_list(kind):
        inner = _fixed_size(kind.value_type)
        return None if inner is None else int(inner * kind.list_size)
    if types.is_null(kind):
        return 0
    if types.is_primitive(kind) or types.is_decimal(kind) or types.is_fixed_size_binary(kind):
        return max(1, int(kind.bit_width) // 8)
    return None


def is_fixed_size(kind: pa.DataType) -> bool:
    """Whether every value of this type has the same raw size."""
    return _fixed_size(kind) is not None


def row_sizes(array: pa.Array | pa.ChunkedArray) -> Sizes:
    """Return the raw bytes of each row: dense values at their dtype, and UTF-8 bytes for text."""
    fixed_size = _fixed_size(array.type)
    if fixed_size is not None:
        return np.full(len(array), fixed_size, dtype=np.int64)
    if isinstance(array, pa.ChunkedArray):
        chunk_sizes = [row_sizes(chunk) for chunk in array.chunks]
        return np.concatenate([np.zeros(0, np.int64), *chunk_sizes])  # there may be no chunks
    if isinstance(array, pa.ExtensionArray):
        return row_sizes(array.storage)
    if types.is_dictionary(array.type):
        entry_sizes = pa.array(row_sizes(array.dictionary))
        return np.asarray(take_rows(entry_sizes, array.indices).fill_null(0))
    if types.is_run_end_encoded(array.type):
        return row_sizes(array.values)[run_indices(array)]
    if types.is_union(array.type) or not len(array):  # a union is refused later, by its column's name
        return np.zeros(len(array), np.int64)
    if is_bytes(array.type):
        return lengths(array)
    if types.is_struct(array.type):
        return sum(map(row_sizes, _struct_children(array)), start=np.zeros(len(array), np.int64))
    return _list_row_sizes(as_list(array))


def _struct_children(array: pa.StructArray) -> list[pa.Array]:
    """Return the fields, null where the struct is, unless one of them has no place for a null of its own."""
    kinds = [getattr(field.type, "storage_type", field.type) for field in array.type]
    if any(types.is_union(kind) or types.is_run_end_encoded(kind) for kind in kinds):
        return [array.field(index) for index in range(len(kinds))]
    return list(array.flatten())


def _list_row_sizes(array: pa.Array) -> Sizes:
    item_counts = lengths(array)
    item_size = _fixed_size(array.type.value_type)
    if item_size is not None:
        return item_counts * item_size
    bytes_before_item = np.concatenate([[0], np.cumsum(row_sizes(list_items(array)))])
    row_ends = bytes_before_item[np.cumsum(item_counts)]
    return np.diff(row_ends, prepend=0)


def raw_size(array: pa.Array | pa.ChunkedArray) -> int:
    """Return the sum of `row_sizes`, where possible without looking at each row."""
    fixed_size = _fixed_size(array.type)
    if fixed_size is not None:
        return len(array) * fixed_size
    if isinstance(array, pa.ChunkedArray):
        return sum(map(raw_size, array.chunks))
    if array.type in (pa.string(), pa.binary()) and len(array) and not array.null_count:  # a null may span bytes
        offsets = byte_offsets(array)
        return int(offsets[-1] - offsets[0])
    return int(row_sizes(array).sum())


def largest_row(array: pa.Array) -> int:
    """Return the largest of `row_sizes`."""
    fixed_size = _fixed_size(array.type)
    if fixed_size is not None:
        return fixed_size
    if is_bytes(array.type):
        return int(pc.max(pc.binary_length(array)).as_py() or 0)
    return int(row_sizes(array).max(initial=0))


def is_simple(kind: pa.DataType) -> bool:
    """Whether `raw_size` is quick for this type."""
    return is_fixed_size(kind) or kind in (pa.string(), pa.binary())


def table_size(table: pa.Table) -> int:
    """Return the sum of `table_row_sizes`, for a table of canonical types."""
    offset_columns = sum(not is_fixed_size(kind) for kind in table.schema.types)
    return sum(map(raw_size, table.columns)) + len(table) * (1 + _OFFSET_BYTES * offset_columns)


def rows_within(table: pa.Table, size: int) -> int:
    """Return how many of a table's rows take about `size` on average; at least one."""
    return max(1, len(table) * size // max(size, table_size(table)))


def table_row_sizes(table: pa.Table) -> Sizes:
    """Estimate what each row takes in memory: its raw bytes, and an offset for each column that has them."""
    fixed_sizes = [_fixed_size(kind) for kind in table.schema.types]
    sizes = np.full(len(table), 1 + sum(filter(None, fixed_sizes)), np.int64)
    for column, fixed_size in zip(table.columns, fixed_sizes, strict=True):
        try:
            if fixed_size is None:
                sizes += row_sizes(column) + _OFFSET_BYTES
        except pa.ArrowNotImplementedError:  # Arrow cannot flatten every nesting of runs and extension types
            sizes += column.get_total_buffer_size() // len(table)
    return sizes
