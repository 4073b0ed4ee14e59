"""A digest of the bits of Arrow values, without Python work per row."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow import types

from shardmill.names import short_hash
from shardmill.tables.schemas import is_any_list
from shardmill.tables.selecting import drop_nulls
from shardmill.tables.values import as_list, byte_offsets, is_bytes, lengths

_FieldPath = tuple[str, ...]  # a column's name, then a name for each struct field and "[]" for each list within it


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
            array = drop_nulls(array)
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
            offsets, data = byte_offsets(array), array.buffers()[2]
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
