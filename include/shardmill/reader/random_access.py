"""Rows by their numbers. The pieces that hold them are fetched side by side, and kept decoded for the next rows."""

import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.selecting import take_rows
from shardmill.errors import SpecError
from shardmill.parquet.decoding import BATCH_BYTES
from shardmill.reader.buffer import Array, Batch, as_batch, to_numpy
from shardmill.reader.index import Index, Indices, RowGroup
from shardmill.runtime.caching import cached_property
from shardmill.runtime.threads import parallel_map

_THREADS = 8
_MAX_SLICES = 64  # more rows of a piece are quicker to take at once


class NoRowError(SpecError, IndexError):
    """As an `IndexError`, this ends a `for` loop over a dataset."""


@dataclass(frozen=True)
class _PieceRows:
    """Some rows of one piece."""

    group: RowGroup
    piece: range
    rows: Indices  # within the group, in order


class RandomAccess:
    """Keeps up to `capacity` bytes of pieces. Those that were used longest ago go first."""

    def __init__(self, index: Index, capacity: int) -> None:
        self.index = index
        self.capacity = capacity
        self._pieces: OrderedDict[Hashable, tuple[pa.Table, int]] = OrderedDict()  # each with its size
        self._size = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomAccess, (self.index, self.capacity)

    def batch(self, schema: pa.Schema, given: Any) -> Batch:
        numbers = _check_numbers(given, self._count)
        if not len(numbers):
            return {field.name: to_numpy(pa.nulls(0, field.type))[0] for field in schema}
        distinct, repeats = np.unique(numbers, return_inverse=True)
        columns = tuple(schema.names)
        wanted = list(self._by_piece(distinct))
        kept = [self._kept(one, columns) for one in wanted]
        missing = [one for one, parts in zip(wanted, kept, strict=True) if not parts]
        fetched = iter(parallel_map(lambda one: self._fetch(one, schema), missing, _THREADS))
        table = pa.concat_tables([part for parts in kept for part in parts or next(fetched)])
        return {name: values[repeats] for name, values in as_batch(table).items()}

    def rows(self, given: Any) -> list[dict[str, Any]]:
        return rows_of_batch(self.batch(self.index.schema, given))

    @cached_property
    def _count(self) -> int:
        return self.index.num_rows

    @cached_property
    def _row_bytes(self) -> float:
        return self.index.row_bytes

    def _by_piece(self, numbers: Indices) -> Iterator[_PieceRows]:
        listed, done = numbers.tolist(), 0
        while done < len(listed):
            group, first = self.index.group_at(listed[done])
            piece = next(piece for piece in group.pieces if listed[done] - first < piece.stop)
            stop = bisect_right(listed, first + piece.stop - 1)
            yield _PieceRows(group, piece, numbers[done:stop] - first)
            done = stop

    def _kept(self, wanted: _PieceRows, columns: tuple[str, ...]) -> list[pa.Table]:
        key = (wanted.group, wanted.piece, columns)
        with self._lock:
            if key not in self._pieces:
                return []
            self._pieces.move_to_end(key)
            table, _ = self._pieces[key]
        return _rows_of(table, wanted.rows - wanted.piece.start)

    def _fetch(self, wanted: _PieceRows, schema: pa.Schema) -> list[pa.Table]:
        """A piece that is too large to keep is decoded a little at a time, and only as far as it is needed."""
        if len(wanted.piece) * self._row_bytes <= self.capacity:
            table = pa.concat_tables(self.index.tables(wanted.group, schema, BATCH_BYTES, wanted.piece))
            self._keep((wanted.group, wanted.piece, tuple(schema.names)), table)
            return [pa.concat_tables(_rows_of(table, wanted.rows - wanted.piece.start)).combine_chunks()]
        return [self.index.take_from(wanted.group, schema, wanted.rows)]

    def _keep(self, key: Hashable, table: pa.Table) -> None:
        size = table.get_total_buffer_size()
        with self._lock:
            if key not in self._pieces:
                self._pieces[key] = table, size
                self._size += size
            while self._size > self.capacity:
                _, (_, freed) = self._pieces.popitem(last=False)
                self._size -= freed


def _rows_of(table: pa.Table, rows: Indices) -> list[pa.Table]:
    return [take_rows(table, rows)] if len(rows) > _MAX_SLICES else [table.slice(row, 1) for row in rows.tolist()]


def rows_of_batch(batch: Batch) -> list[dict[str, Any]]:
    cells = zip(*map(_cells, batch.values()), strict=True)
    return [dict(zip(batch, row, strict=True)) for row in cells]


def _cells(column: Array) -> list[Any]:
    """Return a value for each row, with None for a null number."""
    if isinstance(column, np.ma.MaskedArray):
        return [
            None if cell is np.ma.masked else cell if np.ma.is_masked(cell) else np.asarray(cell)[()] for cell in column
        ]
    return list(column)


def _check_numbers(given: Any, total: int) -> Indices:
    indices = np.asarray(given)
    if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "iu"):
        raise SpecError(f"expected a list of row numbers, such as [3, 0], found {given!r:.80}.")
    if len(outside := indices[(indices >= total) | (indices < -total)]):
        raise NoRowError(f"there is no row {outside[0]}: the dataset has {total:,}.")
    return indices.astype(np.intp) % max(1, total)
