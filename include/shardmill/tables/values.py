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


def as_array(column: pa.ChunkedArray) -> pa.Array:
    """One array, copied only if the column is in pieces."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def nested(values: pa.Array, shape: Sequence[int]) -> pa.Array:
    """Flat values as rows of this shape, without a copy."""
    for size in reversed(shape):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def list_slots(array: pa.FixedSizeListArray) -> pa.Array:
    """Unlike `flatten`, this keeps the slots of null rows."""
    return array.values.slice(array.offset * array.type.list_size, len(array) * array.type.list_size)


def null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def as_list(array: pa.Array) -> pa.Array:
    """A map as the list of entries that it is; any other array as it is."""
    if types.is_map(array.type):
        return array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
    return array


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary(), pa.string_view(), pa.binary_view())


def lengths(array: pa.Array) -> Sizes:
    """The bytes of each text, or the items of each list; 0 for null."""
    if array.type in (pa.string_view(), pa.binary_view()):
        array = array.cast(pa.large_binary())
    measure = pc.binary_length if is_bytes(array.type) else pc.list_value_length
    return np.asarray(measure(array).fill_null(0), dtype=np.int64)


def _fixed_size(kind: pa.DataType) -> int | None:
    if types.is_fixed_size_list(kind):
        inner = _fixed_size(kind.value_type)
        return None if inner is None else int(inner * kind.list_size)
    if types.is_null(kind):
        return 0
    if types.is_primitive(kind) or types.is_decimal(kind) or types.is_fixed_size_binary(kind):
        return max(1, int(kind.bit_width) // 8)
    return None


def is_fixed_size(kind: pa.DataType) -> bool:
    return _fixed_size(kind) is not None


def row_sizes(array: pa.Array | pa.ChunkedArray) -> Sizes:
    """The raw bytes of each row: dense values at their dtype, and UTF-8 bytes for text."""
    if (size := _fixed_size(array.type)) is not None:
        return np.full(len(array), size, dtype=np.int64)
    if isinstance(array, pa.ChunkedArray):
        return np.concatenate([np.zeros(0, np.int64), *map(row_sizes, array.chunks)])
    if isinstance(array, pa.ExtensionArray):
        return row_sizes(array.storage)
    if types.is_dictionary(array.type):
        return np.asarray(pa.array(row_sizes(array.dictionary)).take(array.indices).fill_null(0))
    if is_bytes(array.type):
        return lengths(array)
    if types.is_struct(array.type):
        return sum(map(row_sizes, array.flatten()), np.zeros(len(array), np.int64))
    array = as_list(array)
    counts = lengths(array)
    if (size := _fixed_size(array.type.value_type)) is not None:
        return counts * size
    running = np.concatenate([[0], np.cumsum(row_sizes(array.flatten()))])
    return np.diff(running[np.cumsum(counts)], prepend=0)


def table_row_sizes(table: pa.Table) -> Sizes:
    """About what each row takes in memory: its raw bytes, and an offset for each column that has them."""
    sizes = np.ones(len(table), np.int64)
    for column in table.columns:
        sizes += row_sizes(column) + (0 if is_fixed_size(column.type) else 4)
    return sizes


class Digest:
    """A digest of rows, bit for bit, that does not depend on how they were cut into batches.

    Each leaf's values, each level's lengths and each level's null positions are hashed as streams of their own.
    Stored names depend on it: it must give the same result in every release.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._streams: dict[tuple[str, ...], xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        self._counts: dict[tuple[str, ...], int] = defaultdict(int)
        self._types: dict[tuple[str, ...], str] = {}

    def update(self, table: pa.Table) -> None:
        self.rows += len(table)
        for name, column in zip(table.column_names, table.columns, strict=True):
            for array in column.chunks:
                self._add(array, (name,))

    def name(self) -> str:
        """A column or field that holds only nulls counts as absent."""
        streams = sorted((key, stream.hexdigest()) for key, stream in self._streams.items() if key[:-1] in self._types)
        return short_hash(
            self.rows, streams, [(path, kind, self._counts[path]) for path, kind in sorted(self._types.items())]
        )

    def _add(self, array: pa.Array, path: tuple[str, ...]) -> None:
        if not len(array):
            return
        start = self._counts[path]
        self._counts[path] += len(array)
        if array.null_count:
            self._feed(path, "nulls", np.flatnonzero(np.asarray(array.is_null())).astype("<i8") + start)
            if array.null_count == len(array):
                return
            array = array.drop_null()
        array = as_list(array)
        kind = array.type
        if types.is_struct(kind):
            self._types[path] = "struct"
            for field, child in zip(kind, array.flatten(), strict=True):
                self._add(child, (*path, field.name))
        elif is_any_list(kind):
            self._types[path] = str(getattr(kind, "list_size", "list"))
            if not types.is_fixed_size_list(kind):
                self._feed(path, "lengths", lengths(array))
            self._add(array.flatten(), (*path, "[]"))
        else:
            self._types[path] = str(kind)
            self._add_leaf(array, path)

    def _add_leaf(self, array: pa.Array, path: tuple[str, ...]) -> None:
        if is_bytes(array.type):
            offsets = np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)
            self._feed(path, "lengths", np.diff(offsets))
            self._feed(path, "values", memoryview(array.buffers()[2] or b"")[offsets[0] : offsets[-1]])
        elif types.is_boolean(array.type):
            self._feed(path, "values", np.asarray(array).view(np.uint8))
        else:
            width = array.type.byte_width
            self._feed(path, "values", array.buffers()[1].slice(array.offset * width, len(array) * width))

    def _feed(self, path: tuple[str, ...], stream: str, data: Any) -> None:
        self._streams[(*path, stream)].update(data)
