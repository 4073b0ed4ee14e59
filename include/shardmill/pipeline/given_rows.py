"""The check from end to end for rows that are only sliced: they are compared with the source's own batches.

That spares hashing each row twice. Such rows count in the row sum by their positions, so that it still shows a row
group that is lost or doubled on its way into a shard.
"""

from collections import deque
from dataclasses import dataclass, replace
from functools import reduce

import pyarrow as pa

from shardmill.arrow.row_sums import add_row_sums, sum_rows
from shardmill.errors import CheckError
from shardmill.parquet.writing.groups import CheckedGroup, encode_group
from shardmill.runtime.threads import ThreadPool
from shardmill.spec import Settings


@dataclass(frozen=True)
class GivenSlice:
    """Rows as the source gave them, with the position of the first in its chunk."""

    table: pa.Table
    start: int

    @property
    def row_sum(self) -> int:
        """However a run of rows is sliced, these add up to the same."""
        return ((self.start + len(self.table)) ** 2 - self.start**2) % 2**64


class GivenRows:
    """Those of one split, handed out again by their count alone. It shares no logic with what cuts row groups."""

    def __init__(self) -> None:
        self._waiting: deque[GivenSlice] = deque()

    def add(self, rows: GivenSlice) -> None:
        self._waiting.append(rows)

    def next_rows(self, count: int) -> list[GivenSlice]:
        taken = []
        while count and self._waiting:
            first = self._waiting.popleft()
            if len(first.table) > count:
                self._waiting.appendleft(GivenSlice(first.table.slice(count), first.start + count))
            taken.append(GivenSlice(first.table.slice(0, count), first.start))
            count -= len(taken[-1].table)
        return taken


def encode_given(rows: pa.Table, given: list[GivenSlice], settings: Settings, pool: ThreadPool) -> CheckedGroup:
    """Encode a row group, which must decode to the `given` rows."""
    tables = [one.table for one in given]
    if all(table.schema == rows.schema for table in tables):
        group = encode_group(rows, settings, pool, given=pa.concat_tables(tables))
    else:  # the schema has grown within the group. To a row sum, a column of nulls is the same as none
        group = encode_group(rows, settings, pool)
        if group.row_sum != reduce(add_row_sums, map(sum_rows, tables)):
            raise CheckError("expected the values that were generated, found others. Nothing was published.")
    return replace(group, row_sum=reduce(add_row_sums, (one.row_sum for one in given)))
