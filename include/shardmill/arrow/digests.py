"""The bits of Arrow values: a digest of them, and comparing them, without Python work per row."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow import types

from shardmill.arrow.nesting import FieldPath, Level, leaf_bytes, walk_levels
from shardmill.arrow.values import as_list, byte_offsets, is_bytes, lengths
from shardmill.names import short_hash


class Digest:
    """A digest of rows, bit for bit, that does not depend on how they were cut into batches.

    Each leaf's values, each level's lengths and each level's null positions are hashed as streams of their own.
    Stored names depend on it: it must give the same result in every release.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._streams: dict[tuple[FieldPath, str], Any] = defaultdict(xxhash.xxh3_128)
        self._counts: dict[FieldPath, int] = defaultdict(int)  # values so far, nulls included
        self._types: dict[FieldPath, str] = {}  # only where a value that is not null has been seen

    def update(self, table: pa.Table) -> None:
        """Add the next rows, whose columns must have canonical types."""
        self.rows += len(table)
        for name, column in zip(table.column_names, table.columns, strict=True):
            for array in column.chunks:
                for level in walk_levels(array, (name,)):
                    self._add(level)

    def name(self) -> str:
        """Return the digest of the rows so far. A column or field that holds only nulls counts as absent."""
        streams = sorted(
            ((*path, stream_name), stream.hexdigest())
            for (path, stream_name), stream in self._streams.items()
            if path in self._types
        )
        fields = [(path, kind, self._counts[path]) for path, kind in sorted(self._types.items())]
        return short_hash(self.rows, streams, fields)

    def _add(self, level: Level) -> None:
        path, values = level.path, level.values
        if level.array.null_count:
            null_positions = np.flatnonzero(np.asarray(level.array.is_null())).astype("<i8")
            self._streams[path, "nulls"].update(null_positions + self._counts[path])
        self._counts[path] += len(level.array)
        if not len(values):
            return
        self._types[path] = _type_name(values.type)
        if types.is_list(values.type):
            self._streams[path, "lengths"].update(lengths(values))
        if is_bytes(values.type):
            self._streams[path, "lengths"].update(np.diff(byte_offsets(values)))
        if not types.is_nested(values.type):
            self._streams[path, "values"].update(leaf_bytes(values))


def _type_name(kind: pa.DataType) -> str:
    """Name one level of a type, without the levels within it."""
    if types.is_struct(kind):
        return "struct"
    if types.is_fixed_size_list(kind):
        return str(kind.list_size)
    return "list" if types.is_list(kind) else str(kind)


def same_bits(first: pa.Array, second: pa.Array) -> bool:
    """Whether two arrays of one canonical type are the same. To Arrow's `equals`, -0.0 is 0.0 and NaN is never NaN."""
    kind = first.type
    if types.is_floating(kind):
        unsigned = pa.from_numpy_dtype(f"u{kind.byte_width}")
        return bool(first.view(unsigned).equals(second.view(unsigned)))
    if not types.is_nested(kind):
        return bool(first.equals(second))
    if not first.is_null().equals(second.is_null()):
        return False
    if types.is_struct(kind):
        return all(map(same_bits, first.flatten(), second.flatten()))
    first, second = as_list(first), as_list(second)
    if not types.is_fixed_size_list(kind) and not np.array_equal(lengths(first), lengths(second)):
        return False
    return same_bits(first.flatten(), second.flatten())
