"""A reader's output: arrays into which threads decode rows at their places, and from which batches are cut."""

import threading
from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import chain

import numpy as np
import pyarrow as pa

from shardmill.arrow.selecting import filter_rows
from shardmill.arrow.values import as_array
from shardmill.reader.arrays import Array, Batch, blank, masked, to_numpy
from shardmill.reader.index import Index
from shardmill.reader.training.deliveries import Delivery
from shardmill.reader.training.positions import Indices
from shardmill.runtime.threads import ordered_map

_DECODE_BYTES = 1 << 22  # at a time, so that rows are moved to their places from the processor's cache


class Output:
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

    def batches(self, deliveries: Iterable[Delivery], threads: int, ahead: int) -> Generator[Batch, None, None]:
        """Make the deliveries in the background, and yield each batch as soon as it is whole."""
        start = 0
        with closing(ordered_map(self._deliver, chain(deliveries, [None]), threads, ahead)) as progress:
            for filled in progress:
                while start < self._rows and min(start + self._batch_size, self._rows) <= filled:
                    yield self._batch(start)
                    start += self._batch_size

    def _deliver(self, delivery: Delivery | None) -> int:
        """Return the place before which all are then filled. None comes after the last delivery."""
        if delivery is None:
            return self._rows
        if not len(delivery.rows):
            return delivery.filled
        span = range(int(delivery.rows.min()), int(delivery.rows.max()) + 1)
        places = np.full(len(span), -1)
        places[delivery.rows - span.start] = delivery.places
        for table in self._index.tables(delivery.group, self._schema, _DECODE_BYTES, span):
            own_places, places = places[: len(table)], places[len(table) :]
            if not (wanted := own_places >= 0).all():
                table, own_places = filter_rows(table, wanted), own_places[wanted]
            if len(table):
                self._put(table, own_places)
        return delivery.filled

    def _put(self, table: pa.Table, places: Indices) -> None:
        slabs, offsets = np.divmod(places, self._slab_rows)
        first, last = int(slabs.min()), int(slabs.max())
        rows_by_slab: dict[int, slice | Indices] = {first: slice(None)}
        if last > first:
            rows_by_slab = {slab: np.flatnonzero(slabs == slab) for slab in np.flatnonzero(np.bincount(slabs)).tolist()}
        for name in self._schema.names:
            values, mask = to_numpy(as_array(table[name]))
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
