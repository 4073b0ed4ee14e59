"""Cutting a chunk's rows into row groups."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.arrow.schemas import conform, quoted
from shardmill.arrow.sizes import row_sizes, table_row_sizes, table_size
from shardmill.errors import DataError
from shardmill.names import MAX_ROW_BYTES

GROUP_BYTES = 32_000_000  # decoded; the Hub's viewer reads at most 300 MB at once
_GROUP_ROWS = 1 << 22  # however small they are, since the check from end to end holds 8 bytes for each
_MEASURED_ROWS = 1 << 18  # at a time, since a size for each row may take more memory than the rows


class RowGroups:
    """Takes the tables of one chunk, whose schema may only grow, and gives the row groups of each split."""

    def __init__(self, shard_size: int) -> None:
        self._cutters: dict[str, _Cutter] = defaultdict(lambda: _Cutter(min(GROUP_BYTES, shard_size // 4)))
        self._latest_schema = pa.schema([])

    def add(self, split: str, table: pa.Table) -> Iterator[pa.Table]:
        self._latest_schema = table.schema
        return self._cutters[split].add(table)

    def rest(self) -> Iterator[tuple[str, pa.Table]]:
        return ((split, group) for split, cutter in self._cutters.items() for group in cutter.rest(self._latest_schema))


class _Cutter:
    """Gathers tables and cuts them into row groups, at the same rows however they were batched."""

    def __init__(self, target_bytes: int) -> None:
        self._target_bytes = target_bytes
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0
        self._waiting_rows = 0

    def add(self, table: pa.Table) -> Iterator[pa.Table]:
        """Take more rows, and yield the row groups that they complete."""
        for start in range(0, len(table), _MEASURED_ROWS):
            rows = table.slice(start, _MEASURED_ROWS)
            size = table_size(rows)
            if size > MAX_ROW_BYTES:
                _check_row_limit(rows)
            if self._waiting_bytes + size < self._target_bytes and self._waiting_rows + len(rows) < _GROUP_ROWS:
                self._keep(rows, size)
            else:
                yield from self._cut(rows)

    def rest(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield the rows that are left, if there are any, as a last row group."""
        if self._waiting_bytes:
            yield self._take_waiting(schema)

    def _cut(self, table: pa.Table) -> Iterator[pa.Table]:
        """End a group with each row that reaches the target, or the most rows that a group may have."""
        sizes = table_row_sizes(table)
        bytes_before = np.concatenate([[0], np.cumsum(sizes)])  # for each row, and for the end
        start = 0
        while True:
            room = self._target_bytes - self._waiting_bytes
            last_row = int(np.searchsorted(bytes_before, bytes_before[start] + room)) - 1
            last_row = min(last_row, start + _GROUP_ROWS - self._waiting_rows - 1)
            if last_row == len(table):
                break
            has_other_rows = last_row > start or bool(self._waiting_bytes)
            if has_other_rows and sizes[last_row] > GROUP_BYTES:  # alone, it can be encoded in far less memory
                last_row -= 1
            self._waiting.append(table[start : last_row + 1])
            yield self._take_waiting(table.schema)
            start = last_row + 1
        self._keep(table[start:], int(bytes_before[-1] - bytes_before[start]))

    def _keep(self, table: pa.Table, size: int) -> None:
        if len(table):  # even no rows would hold on to their table's memory
            self._waiting.append(table)
            self._waiting_bytes += size
            self._waiting_rows += len(table)

    def _take_waiting(self, schema: pa.Schema) -> pa.Table:
        group = pa.concat_tables(conform(table, schema) for table in self._waiting if len(table))
        self._waiting = []
        self._waiting_bytes = 0
        self._waiting_rows = 0
        return group


def _check_row_limit(table: pa.Table) -> None:
    """Refuse a row whose values, without the offsets that `table_row_sizes` adds, are past the limit."""
    sizes = np.stack([row_sizes(column) for column in table.columns])
    largest_row = sizes[:, sizes.sum(axis=0).argmax()]
    if largest_row.sum() > MAX_ROW_BYTES:
        column_name = table.column_names[largest_row.argmax()]
        raise DataError(
            f"a row has {largest_row.sum():,} bytes, most in column {quoted(column_name)}, "
            f"and the limit is {MAX_ROW_BYTES / 1e9:g} GB. Cut it into several rows."
        )
