"""Measuring Arrow values, without Python work per row: their raw size and a digest of their bits."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray
from pyarrow import types

from shardmill.names import short_hash
from shardmill.tables.schemas import is_any_list

Sizes = NDArray[np.int64]
_FieldPath = tuple[str, ...]  # a column's name, then a name for each struct field and "[]" for each list within it
_OFFSET_BYTES = 4


def as_array(column: pa.ChunkedArray) -> pa.Array:
    """Return a column as one array, copied only if it is in pieces."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def nested(values: pa.Array, shape: Sequence[int]) -> pa.Array:
    """Return flat values as rows of this shape, without a copy."""
    for size in reversed(shape):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def list_slots(array: pa.FixedSizeListArray) -> pa.Array:
    """Return the items of all rows. Unlike `flatten`, this keeps the slots of null rows."""
    size = array.type.list_size
    return array.values.slice(array.offset * size, len(array) * size)


def list_items(array: pa.Array) -> pa.Array:
    """Return the items of all rows that are not null. Arrow's `flatten` fails on no items of an extension type."""
    return array.flatten() if lengths(array).any() else array.values[:0]


def null_mask(array: pa.Array) -> pa.Array | None:
    """Return which rows are null, or None if none is, as pyarrow's `mask` arguments expect."""
    return array.is_null() if array.null_count else None


def run_indices(array: pa.RunEndEncodedArray) -> Sizes:
    """Return, for each row, the place of its value in `array.values`."""
    rows = np.arange(array.offset, array.offset + len(array))
    return np.searchsorted(np.asarray(array.run_ends), rows, side="right")


def as_list(array: pa.Array) -> pa.Array:
    """Return a map as the list of entries that it is, and any other array unchanged."""
    if types.is_map(array.type):
        kind = pa.list_(array.values.type)
        return pa.Array.from_buffers(
            kind, len(array), array.buffers()[:2], offset=array.offset, children=[array.values]
        )
    return array


def is_bytes(kind: pa.DataType) -> bool:
    """Whether this is text or binary data of varying length."""
    return kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary(), pa.string_view(), pa.binary_view())


def lengths(array: pa.Array) -> Sizes:
    """Return the bytes of each text, or the items of each list; 0 for null."""
    if array.type in (pa.string_view(), pa.binary_view()):
        array = array.cast(pa.large_binary())
    measure = pc.binary_length if is_bytes(array.type) else pc.list_value_length
    return np.asarray(measure(array).fill_null(0), dtype=np.int64)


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
        return np.asarray(entry_sizes.take(array.indices).fill_null(0))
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


def table_row_sizes(table: pa.Table) -> Sizes:
    """Estimate what each row takes in memory: its raw bytes, and an offset for each column that has them."""
    sizes = np.ones(len(table), np.int64)
    for column in table.columns:
        try:
            sizes += row_sizes(column) + (0 if is_fixed_size(column.type) else _OFFSET_BYTES)
        except pa.ArrowNotImplementedError:  # Arrow cannot flatten every nesting of runs and extension types
            sizes += column.get_total_buffer_size() // len(table)
    return sizes


class Digest:
    """A digest of rows, bit for bit, that does not depend on how they were cut into batches.

    Each leaf's values, each level's lengths and each level's null positions are hashed as streams of their own.
    Stored names depend on it: it must give the same result in every release.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._streams: dict[tuple[_FieldPath, str], xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        self._counts: dict[_FieldPath, int] = defaultdict(int)  # values so far, nulls included
        self._types: dict[_FieldPath, str] = {}  # only where a value that is not null has been seen

    def update(self, table: pa.Table) -> None:
        """Add the next rows, whose columns must have plain types."""
        self.rows += len(table)
        for name, column in zip(table.column_names, table.columns, strict=True):
            for array in column.chunks:
                self._add(array, (name,))

    def name(self) -> str:
        """Return the digest of the rows so far. A column or field that holds only nulls counts as absent."""
        streams = sorted(
            ((*path, stream_name), stream.hexdigest())
            for (path, stream_name), stream in self._streams.items()
            if path in self._types
        )
        fields = [(path, kind, self._counts[path]) for path, kind in sorted(self._types.items())]
        return short_hash(self.rows, streams, fields)

    def _add(self, array: pa.Array, path: _FieldPath) -> None:
        if not len(array):
            return
        values_before = self._counts[path]
        self._counts[path] += len(array)
        if array.null_count:
            null_positions = np.flatnonzero(np.asarray(array.is_null())).astype("<i8")
            self._feed(path, "nulls", null_positions + values_before)
            if array.null_count == len(array):
                return
            array = array.drop_null()
        array = as_list(array)
        kind = array.type
        if types.is_struct(kind):
            self._types[path] = "struct"
            for field, child in zip(kind, array.flatten(), strict=True):
                self._add(child, (*path, field.name))
        elif types.is_fixed_size_list(kind):
            self._types[path] = str(kind.list_size)
            self._add(array.flatten(), (*path, "[]"))
        elif is_any_list(kind):
            self._types[path] = "list"
            self._feed(path, "lengths", lengths(array))
            self._add(array.flatten(), (*path, "[]"))
        else:
            self._types[path] = str(kind)
            self._add_leaf(array, path)

    def _add_leaf(self, array: pa.Array, path: _FieldPath) -> None:
        if is_bytes(array.type):
            offset_buffer, data = array.buffers()[1:3]
            offsets = np.frombuffer(offset_buffer, np.int32, count=len(array) + 1, offset=_OFFSET_BYTES * array.offset)
            self._feed(path, "lengths", np.diff(offsets))
            self._feed(path, "values", memoryview(data or b"")[offsets[0] : offsets[-1]])
        elif types.is_boolean(array.type):
            self._feed(path, "values", np.asarray(array).view(np.uint8))
        else:
            data = array.buffers()[1]
            width = array.type.byte_width
            self._feed(path, "values", data.slice(array.offset * width, len(array) * width))

    def _feed(self, path: _FieldPath, stream_name: str, data: Any) -> None:
        self._streams[path, stream_name].update(data)
