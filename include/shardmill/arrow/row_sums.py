"""The row sum: a hash of each whole row, summed over the rows, without Python work per row.

The sum stays the same however rows are cut, ordered or split, and changes if a value moves to another row. Comparing
the sum of what a source gave with that of the decoded shards checks everything in between. The sum
guards against faults, not against an attacker.

A row's hash is made from streams of bytes: the values of each leaf, and the lengths and the nulls of each level. Each
row owns one run of each stream. A null adds nothing, so a column or field of nulls is the same as none.
"""

import threading
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray
from pyarrow import types

from shardmill.arrow.nesting import FieldPath, Level, leaf_bytes, walk_levels
from shardmill.arrow.run_hashes import Bounds, Hashes, hash_runs, run_lengths, scale_bounds
from shardmill.arrow.schemas import is_any_list
from shardmill.arrow.selecting import drop_nulls
from shardmill.arrow.values import byte_offsets, is_bytes, lengths

_STEP_ROWS = 1 << 16  # so that the arrays with a number for each row stay in the processor's cache


class RowHashes:
    """The hashes of some rows, whose columns may be added in any order and fragments, by several threads at once."""

    def __init__(self, rows: int) -> None:
        self._hashes = np.zeros(rows, np.uint64)
        self._lock = threading.Lock()

    def add(self, column: str, array: pa.Array, first_row: int) -> None:
        """Add some rows of a column of a canonical type."""
        for start in range(0, len(array), _STEP_ROWS):
            rows = array.slice(start, _STEP_ROWS)
            hashes = self._hashes[first_row + start :][: len(rows)]
            places = np.asarray(rows.is_valid()) if rows.null_count else slice(None)
            added = _hash_values(drop_nulls(rows), column)
            with self._lock:
                hashes[places] += added

    def total(self) -> int:
        """Return the row sum. Up to here all is linear, so only this scrambling ties a row's columns to each other."""
        total = 0
        for start in range(0, len(self._hashes), _STEP_ROWS):
            mixed = self._hashes[start : start + _STEP_ROWS].copy()
            for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):  # SplitMix64's
                mixed ^= mixed >> np.uint64(shift)
                mixed *= np.uint64(factor)
            total = add_row_sums(total, int(mixed.sum()))
        return total


def sum_rows(table: pa.Table) -> int:
    """Return the row sum of a table of canonical types."""
    hashes = RowHashes(len(table))
    for name, column in zip(table.column_names, table.columns, strict=True):
        first_row = 0
        for array in column.chunks:
            hashes.add(name, array, first_row)
            first_row += len(array)
    return hashes.total()


def hash_rows(array: pa.Array) -> Hashes:
    """Return a hash of each value of an array of a canonical type. That of a null is 0."""
    hashes = np.zeros(len(array), np.uint64)
    hashes[np.asarray(array.is_valid())] = _hash_values(drop_nulls(array), "")
    return hashes


def add_row_sums(first: int, second: int) -> int:
    return (first + second) % 2**64


def _hash_values(array: pa.Array, column: str) -> Hashes:
    """Add up the hashes of a column's streams, each times a number that stands for the stream."""
    hashes = np.zeros(len(array), np.uint64)
    for stream, stream_hashes in _hash_streams(array, column):
        hashes += stream_hashes * np.uint64(xxhash.xxh3_64_intdigest(repr(stream).encode()) | 1)
    return hashes


def _hash_streams(array: pa.Array, column: str) -> Iterator[tuple[tuple[FieldPath, str], Hashes]]:
    """Yield the name of each stream of a column, with the hash of each row's run in it."""
    child_bounds: dict[FieldPath, Bounds] = {(): range(len(array) + 1)}  # of each row, in the levels below a path
    for level in walk_levels(array, (column,)):
        path, values = level.path, level.values
        if not len(values):
            continue
        bounds = child_bounds[path[:-1]]
        if level.array.null_count:
            bounds, null_hashes = _skip_nulls(level, bounds)
            yield (path, "nulls"), null_hashes
        yield (path, "count"), run_lengths(bounds).view(np.uint64)

        if types.is_struct(values.type):
            child_bounds[path] = bounds
        elif types.is_fixed_size_list(values.type):
            child_bounds[path] = scale_bounds(bounds, values.type.list_size)
        elif is_any_list(values.type):
            item_counts = lengths(values)
            yield (path, "lengths"), _hash_numbers(item_counts, bounds)
            child_bounds[path] = _at_bounds(_running_total(item_counts), bounds)
        elif is_bytes(values.type):
            offsets = byte_offsets(values).astype(np.int64)
            yield (path, "lengths"), _hash_numbers(np.diff(offsets), bounds)
            yield (path, "values"), hash_runs(leaf_bytes(values), _at_bounds(offsets - offsets[0], bounds))
        else:
            data = leaf_bytes(values)
            if types.is_float64(values.type):  # `hash_runs` knows only the parity of top bits, which are the signs here
                data = data.view(np.uint64).byteswap().view(np.uint8)
            yield (path, "values"), hash_runs(data, scale_bounds(bounds, len(data) // len(values)))


def _skip_nulls(level: Level, bounds: Bounds) -> tuple[Bounds, Hashes]:
    """Return the rows' bounds among the values that are not null, and for each row a hash of where its nulls are."""
    is_valid = np.asarray(level.array.is_valid())
    valid_bounds = _at_bounds(_running_total(is_valid), bounds)
    valid_counts = run_lengths(valid_bounds)
    has_both = (valid_counts > 0) & (valid_counts < run_lengths(bounds))  # or else the count says it all
    return valid_bounds, _hash_numbers(is_valid, bounds) * has_both


def _hash_numbers(numbers: NDArray[np.generic], bounds: Bounds) -> Hashes:
    return hash_runs(numbers.view(np.uint8), scale_bounds(bounds, numbers.itemsize))


def _running_total(counts: NDArray[np.generic]) -> NDArray[np.int64]:
    """Return the total before each count, and after the last."""
    totals = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=totals[1:])
    return totals


def _at_bounds(totals: NDArray[np.int64], bounds: Bounds) -> Bounds:
    return totals[:: bounds.step] if isinstance(bounds, range) else totals[bounds]
