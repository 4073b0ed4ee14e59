"""Rows as numpy batches. Threads decode them straight into their places in a buffer, from which batches are cut."""

import threading
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shardmill.arrow.nesting import leaf_bytes
from shardmill.arrow.selecting import filter_rows
from shardmill.arrow.values import as_array, lengths
from shardmill.reader.index import Index, Indices, RowGroup
from shardmill.runtime.threads import ordered_map

_DECODE_BYTES = 1 << 22  # at a time, so that rows are moved to their places from the processor's cache
Array = NDArray[Any]
Batch = dict[str, Array]


@dataclass(frozen=True)
class ReadTask:
    group: RowGroup
    rows: Indices  # within the group
    places: Indices
    filled: int  # the place before which all are filled, once this task and all earlier ones have run

    def within(self, wanted: range) -> "ReadTask":
        """Return what goes to the wanted places, which then count from 0."""
        kept = (self.places >= wanted.start) & (self.places < wanted.stop)
        return ReadTask(self.group, self.rows[kept], self.places[kept] - wanted.start, self.filled - wanted.start)


class BatchBuffer:
    """It is kept in slabs of whole batches. A slab is made for its first row, and let go with its last batch."""

    def __init__(self, index: Index, schema: pa.Schema, rows: int, batch_size: int, slab_rows: int) -> None:
        self._index = index
        self._schema = schema
        self._rows = rows
        self._batch_size = batch_size
        self._slab_rows = max(1, slab_rows // batch_size) * batch_size
        self._values: dict[int, Batch] = defaultdict(dict)  # by slab
        self._masks: dict[int, Batch] = defaultdict(dict)
        self._lock = threading.Lock()

    def batches(self, tasks: Iterable[ReadTask], threads: int, ahead: int) -> Generator[Batch, None, None]:
        """Run the tasks in the background, and yield each batch as soon as it is whole."""
        start = 0
        with closing(ordered_map(self._read_into_places, chain(tasks, [None]), threads, ahead)) as progress:
            for filled in progress:
                while start < self._rows and min(start + self._batch_size, self._rows) <= filled:
                    yield self._batch(start)
                    start += self._batch_size

    def _read_into_places(self, task: ReadTask | None) -> int:
        """Return the place before which all are then filled. None comes after the last task."""
        if task is None:
            return self._rows
        if not len(task.rows):
            return task.filled
        span = range(int(task.rows.min()), int(task.rows.max()) + 1)
        places = np.full(len(span), -1)
        places[task.rows - span.start] = task.places
        for table in self._index.tables(task.group, self._schema, _DECODE_BYTES, span):
            own_places, places = places[: len(table)], places[len(table) :]
            if not (wanted := own_places >= 0).all():
                table, own_places = filter_rows(table, wanted), own_places[wanted]
            if len(table):
                self._put(table, own_places)
        return task.filled

    def _put(self, table: pa.Table, places: Indices) -> None:
        slabs, offsets = np.divmod(places, self._slab_rows)
        first, last = int(slabs.min()), int(slabs.max())
        rows_by_slab: dict[int, slice | Indices] = {first: slice(None)}
        if last > first:
            rows_by_slab = {slab: np.flatnonzero(slabs == slab) for slab in np.flatnonzero(np.bincount(slabs)).tolist()}
        for name in self._schema.names:
            values, mask = to_numpy(as_array(table[name]), may_share=True)
            for slab, rows in rows_by_slab.items():
                self._array(self._values, slab, name, values)[offsets[rows]] = values[rows]
                if mask is not None:
                    self._array(self._masks, slab, name, mask)[offsets[rows]] = mask[rows]

    def _array(self, slabs: dict[int, Batch], slab: int, name: str, like: Array) -> Array:
        with self._lock:
            if name not in slabs[slab]:
                slabs[slab][name] = blank(min(self._slab_rows, self._rows - slab * self._slab_rows), like)
            return slabs[slab][name]

    def _batch(self, start: int) -> Batch:
        slab, offset = divmod(start, self._slab_rows)
        rows = slice(offset, offset + self._batch_size)
        with self._lock:
            values, masks = self._values[slab], self._masks[slab]
            if rows.stop == self._slab_rows:
                del self._values[slab], self._masks[slab]
        return {
            name: masked(values[name][rows], masks[name][rows] if name in masks else None)
            for name in self._schema.names
        }


def as_batch(table: pa.Table) -> Batch:
    columns = zip(table.column_names, table.combine_chunks().columns, strict=True)
    return {name: join_columns([masked(*to_numpy(one)) for one in column.chunks]) for name, column in columns}


def to_numpy(array: pa.Array, may_share: bool = False) -> tuple[Array, Array | None]:
    """The values, and a mask of the same shape if some are null. Text, ragged rows and structs become objects.

    Ragged rows can be written to. So they are copies, unless `may_share` says that nothing else uses the array.
    """
    kind = array.type
    if types.is_fixed_size_list(kind):
        size = kind.list_size
        values, mask = to_numpy(array.values.slice(array.offset * size, len(array) * size), may_share)
        values = values.reshape(len(array), size, *values.shape[1:])
        mask = None if mask is None else mask.reshape(values.shape)
        if array.null_count:
            mask = np.zeros(values.shape, bool) if mask is None else mask
            mask[np.asarray(array.is_null())] = True
        return values, mask
    if types.is_list(kind):
        flat = masked(*to_numpy(array.flatten(), may_share))
        if not (may_share and flat.flags.writeable):
            flat = flat.copy()
        ends = np.cumsum(lengths(array)).tolist()
        rows = _objects(map(flat.__getitem__, map(slice, [0, *ends], ends)), len(array))
        rows[np.asarray(array.is_null())] = None
        return rows, None
    is_number = types.is_integer(kind) or types.is_floating(kind)
    if is_number and may_share and not array.null_count:
        return leaf_bytes(array).view(kind.to_pandas_dtype()), None  # Arrow's own conversion is always read-only
    if is_number or types.is_boolean(kind):
        if not array.null_count:
            return np.asarray(array), None
        return np.asarray(array.fill_null(pa.scalar(0).cast(kind))), np.array(array.is_null())
    if types.is_nested(kind):
        return _objects(array.to_pylist(), len(array)), None
    return array.to_numpy(zero_copy_only=False), None  # a null time is NaT, and a null object None


def blank(rows: int, like: Array) -> Array:
    """Room for more such rows. Booleans start as false; numbers are in Arrow's pool, which saves page faults."""
    shape = (rows, *like.shape[1:])
    if like.dtype.kind not in "fiu":
        return np.zeros(shape, like.dtype)
    return np.frombuffer(pa.allocate_buffer(rows * like[0].nbytes), like.dtype).reshape(shape)


def masked(values: Array, mask: Array | None) -> Array:
    return values if mask is None or not mask.any() else np.ma.MaskedArray(values, mask)


def join_columns(parts: Sequence[Array]) -> Array:
    """Return parts of one column as one array, which is masked if any of them is."""
    if len(parts) == 1:
        return parts[0]
    if any(isinstance(part, np.ma.MaskedArray) for part in parts):
        return cast(Array, np.ma.concatenate(parts))
    return np.concatenate(parts, out=blank(sum(map(len, parts)), parts[0]))


def _objects(items: Iterable[Any], count: int) -> Array:
    return np.fromiter(items, dtype=object, count=count)
